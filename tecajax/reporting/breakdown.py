"""Counts images by whether Source and a method classify them correctly on the same stream."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from tecajax.evaluation.csv_format import format_csv
from tecajax.evaluation.experiment import BREAKDOWN_FILE
from tecajax.evaluation.predictions import read_predictions
from tecajax.evaluation.results import RunResult
from tecajax.storage.files import write_atomically

OUTCOMES = ("good_good", "good_bad", "bad_good", "bad_bad")  # Source's outcome, then the method's.
_STREAM_SETTINGS = ("task", "corruptions", "severity", "seed", "samples", "preprocess")


def write_breakdown(runs: Sequence[RunResult], directory: Path) -> dict[int, list[int]]:
    """Writes `breakdown.csv` to `directory`, for each of `runs` whose stream has a Source run.

    Returns:
      The total count of each of `OUTCOMES`, by index in `runs`. No file is written if it is empty.
    """
    source_runs = {_get_stream_key(run): run for run in runs if _is_source(run)}
    rows, totals = [], {}
    for index, run in enumerate(runs):
        if _is_source(run) or not (source_run := source_runs.get(_get_stream_key(run))):
            continue
        source, adapted = (read_predictions(directory / r.predictions) for r in (source_run, run))
        counts = np.zeros((len(adapted.shifts), len(OUTCOMES)), int)
        np.add.at(counts, (adapted.shift_index, 2 * source.is_wrong + adapted.is_wrong), 1)
        totals[index] = counts.sum(0).tolist()
        pairs = [*zip(adapted.shifts, counts, strict=True), (("all", ""), totals[index])]
        rows += [(index, run.title, *shift, *outcome_counts) for shift, outcome_counts in pairs]
    if rows:
        text = format_csv(("run", "method", "segment", "severity", *OUTCOMES), rows)
        write_atomically(directory / BREAKDOWN_FILE, text.encode())
    return totals


def _is_source(run: RunResult) -> bool:
    return run.method == "source" and not run.teca


def _get_stream_key(run: RunResult) -> tuple[Any, ...]:
    settings = (run.settings[key] for key in _STREAM_SETTINGS)
    return run.classifier.sha256, *run.data.values(), *settings
