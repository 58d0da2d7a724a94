"""Lists of `--seed`, `--lr` and `--set`."""

import json
import re
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tecajax.cli.main import COMMANDS
from tecajax.cli.parser import parse_command
from tecajax.evaluation.assignments import format_assignment, parse_assignments
from tecajax.evaluation.run_config import build_run_configs
from tecajax.methods.options import OptionType
from tests.files import read_prediction_rows


def list_runs(flags):
    command = parse_command(COMMANDS["ctta"], flags.split())
    groups = command.runs or [command]
    return [
        (group.seed, config.method, config.describe_overrides())
        for group, configs in zip(groups, build_run_configs(groups), strict=True)
        for config in configs
    ]


def test_grid_compiles_nothing_after_one_run_and_equals_single_runs(
    run_ctta, tiny_model_path, compilations
):
    flags = f"--model={tiny_model_path} --corruptions=fog --method=eata --set entropy_margin=9"
    values = "--set redundancy_margin={} --set fisher_images={} --lr={} --seed={}"
    (single,) = run_ctta(f"{flags} {values.format(2, 16, 0.25, 1)}", "single")
    compilations.clear()
    runs = run_ctta(f"{flags} {values.format(2, '32,16', '0.5,0.25', '0,1')}")
    assert compilations == []

    assert [run["settings"]["seed"] for run in runs] == [0] * 4 + [1] * 4
    assert [run["fisher"]["images"] for run in runs] == [32, 16] * 4
    assert runs[-1]["overrides"] == {"lr": 0.25, "fisher_images": 16}
    for key in ("settings", "options", "segments", "fisher"):
        assert runs[-1][key] == single[key]
    assert read_prediction_rows(runs[-1]) == read_prediction_rows(single, "single")
    assert len({run["entropy"] for run in runs if run["fisher"]["images"] == 16}) == 4
    assert Path("out/report/report.html").exists()

    stored = json.loads(Path("single/experiment.json").read_text())["experiment"]
    assert (stored["seed"], stored["lr"]) == (1, 0.25) and "learning_rates" not in stored
    assert "overrides" not in single and Path("single/errors.png").exists()


def test_list_applies_only_to_the_methods_that_use_it():
    assert list_runs("--method=source,tent,t3a --lr=0.1,0.2 --set supports=5,all") == [
        (0, "source", None),
        *[(0, "tent", {"lr": rate}) for rate in (0.1, 0.2)],
        *[(0, "t3a", {"supports": count}) for count in (5, -1)],
    ]


def test_experiment_file_takes_lists_and_flags_replace_them():
    Path("c.toml").write_text(
        'method = "tent"\nteca = true\nseed = [3, 4]\nset = { spus = [true, false] }'
    )
    expected = [(seed, "tent", {"spus": spus}) for seed in (3, 4) for spus in (True, False)]
    assert list_runs("--config=c.toml") == expected
    assert list_runs("--config=c.toml --seed=7 --set spus=false") == [(7, "tent", None)]


@given(st.lists(st.lists(st.integers(-9, 9)).map(tuple), min_size=1, unique=True))
def test_list_option_round_trips_as_one_value_and_as_a_grid(values):
    types = {"sizes": OptionType(int, is_signed=True, is_list=True)}
    assert parse_assignments([format_assignment("sizes", values)], types) == {"sizes": values}
    assert parse_assignments([format_assignment("sizes", values[0])], types)["sizes"] == values[:1]


def test_choice_with_a_comma_is_one_value():
    option_type = OptionType.from_choices("a,b", "a", "c")
    assert option_type.parse_values("mode", "a,b") == ["a,b"]
    assert option_type.parse_values("mode", "[a,b],c") == ["a,b", "c"]


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("ctta --seed=0,1,0", "--seed lists 0 twice"),
        ("ctta --lr=0.1,1e-1", "--lr lists 0.1 twice"),
        ("ctta --set fisher_weight=1,1.0", "fisher_weight lists 1.0 twice"),
        ("ctta --seed=0,-1", "--seed=-1 is out of range"),
        ("ctta --lr=0.1,nan", "--lr=nan is out of range"),
        ("ctta --seed=0,", "not one int, or several"),
        ("ctta --set fisher_weight=1,", "fisher_weight= is not valid"),
        ("ctta --method=source --lr=0.1,0.2", "No run would use --lr"),
        ("domainbed --seed=0,1", "one --seed, and --trials"),
        ("predict . --seed=0,1", "invalid int value"),
        ("predict . --model=demo --image-list=list --set window=8,16", "this command takes one"),
    ],
)
def test_invalid_list_is_rejected(command, message, get_error_line):
    Path("list").write_text("a.png")
    assert re.search(message, get_error_line(command))
    assert not Path("results").exists()
