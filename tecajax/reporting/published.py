"""The figures that a paper published, and the comparison of a run's settings with the paper's."""

import csv
import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from tecajax.assets import ASSETS
from tecajax.evaluation.results import RunResult
from tecajax.reporting.entries import Entry


class PublishedResult(NamedTuple):
    """A row of one of a paper's tables: errors, or for DomainBed accuracies, in percent."""

    table: str
    mean: float
    standard_error: float | None
    segment_values: list[float]


class Paper(NamedTuple):
    """A paper whose results a report shows beside runs of its protocol.

    Attributes:
      title: Its name in a sentence.
      list_protocol_differences: Returns a message for each difference between a run's data or task
        and the paper's.
      look_up_result: Returns the result for a run of its protocol, or why there is none.
      list_caveats: Returns the remaining differences between such a run and the paper's.
    """

    title: str
    list_protocol_differences: Callable[[RunResult], list[str]]
    look_up_result: Callable[[Entry], PublishedResult | str]
    list_caveats: Callable[[RunResult], list[str]]

    def find_result(self, entry: Entry) -> PublishedResult | None:
        """Returns the published result that `entry` is comparable with, if there is one."""
        result = None if self.list_protocol_differences(entry.run) else self.look_up_result(entry)
        return result if isinstance(result, PublishedResult) else None


def read_published_file(file_name: str) -> dict[tuple[str, ...], PublishedResult]:
    """Reads an asset, keyed by the unparsed cells between the columns "table" and "mean"."""
    rows = {}
    lines = (ASSETS / file_name).read_text(encoding="utf-8").splitlines()
    for table, *key, mean, segment_values in csv.reader(lines[1:]):
        value, *error = map(float, mean.split(" ± "))
        values = [float(text) for text in segment_values.split()]
        rows[tuple(key)] = PublishedResult(table, value, error[0] if error else None, values)
    return rows


def list_setting_differences(run: RunResult, expected: Mapping[str, Any]) -> list[str]:
    """Returns a message for each setting of `run` that differs from its `expected` value."""
    differences = ["the images come from another list"] if run.settings["image_list"] else []
    if run.class_subset:
        differences.append("the images have only some of the classes")
    return differences + [
        f"{key} is {run.settings[key]}, not {'all' if value is None else value}"
        for key, value in expected.items()
        if run.settings[key] != value
    ]


def describe_changed_option(entry: Entry, expected: Mapping[str, Any]) -> str | None:
    """Names the first option of `entry` that differs from its `expected` value, if any."""
    changed = (
        key for key, value in entry.options.items() if not _is_close(value, expected.get(key))
    )
    return next((f"its {key} is not the paper's" for key in changed), None)


def _is_close(actual: Any, expected: Any) -> bool:
    are_floats = isinstance(actual, float) and isinstance(expected, float)
    return math.isclose(actual, expected, rel_tol=1e-6) if are_floats else actual == expected
