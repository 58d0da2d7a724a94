"""The conversion between `RunResult` and `results.json` is lossless."""

import json
from pathlib import Path

import pytest

from tecajax.errors import InputError
from tecajax.evaluation.results import Absent, RunResult, read_runs, write_runs

STORED_RESULTS = Path(__file__).parents[1] / "stored/results-1"


def read_stored_json():
    return json.loads((STORED_RESULTS / "results.json").read_text())


def test_legacy_results_are_typed_and_rewritten_unchanged():
    runs = read_runs(STORED_RESULTS)
    assert [run.title for run in runs] == ["Source+TECA", "Tent+TECA"]
    assert (runs[1].segments[0].updates, runs[1].enhancer.blind) == (2, True)
    assert (runs[1].entropy, runs[1].step_seconds_per_image) == (None, Absent.ABSENT)
    write_runs(Path(), runs)
    assert json.loads(Path("results.json").read_text()) == read_stored_json()


def test_round_trip_preserves_nulls_and_unknown_keys():
    stored = read_stored_json()["runs"][0] | {"step_seconds_per_image": None, "unknown": [1]}
    stored["collapses"] = [{"first": 1, "last": 2, "recovered": True, "segment": "a", "image": "b"}]
    stored["enhancer"]["blind"] = None
    stored["segments"][0] |= {"order": 0, "shift": 0.0}
    run = RunResult.from_json(stored)
    assert run.collapses[0].last == 2 and run.segments[0].extras == {"order": 0}
    assert run.to_json() == stored


@pytest.mark.parametrize(
    ("changes", "expected_message"),
    [
        ({"segments": [{}]}, "is damaged, at 'name'"),
        ({"classifier": 3}, "is damaged"),
        ({"classifier": None}, "is damaged, at 'classifier'"),
    ],
)
def test_malformed_run_is_rejected(changes, expected_message):
    stored = read_stored_json()
    stored["runs"][0] |= changes
    Path("results.json").write_text(json.dumps(stored))
    with pytest.raises(InputError, match=expected_message):
        read_runs(Path())
