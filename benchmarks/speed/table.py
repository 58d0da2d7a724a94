"""The benchmark's table, in Markdown."""

import math
import statistics
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

from benchmarks.speed.cases import Case
from benchmarks.speed.processes import Measurement

_COLUMNS = (
    "Case",
    "Eager, s",
    "Tuned, s",
    "Ours, s",
    "Against eager",
    "Against tuned",
    "Plain library, s",
    "Plain against eager",
    "Eager, GB",
    "Ours, GB",
    "First, cold, s",
    "First, cached, s",
    "Share of rate",
)
HEADER = f"| {' | '.join(_COLUMNS)} |\n{'|---' * len(_COLUMNS)}|"


class Row(NamedTuple):
    """The measurements of one case. A variant that did not run is `None`.

    Attributes:
      operations: The operation count of the baseline's matrix products and direct convolutions.
      library: tecajax with the default allocator and an empty compilation cache.
      command: tecajax with the commands' allocator settings and a warm compilation cache.
    """

    case: Case
    operations: float
    eager: Measurement
    tuned: Measurement | None
    library: Measurement | None
    command: Measurement

    def compute_speedups(self) -> tuple[float, float, float]:
        eager, tuned, library, command = map(_get_seconds, self[2:])
        return eager / command, tuned / command, eager / library


def _get_seconds(variant: Measurement | None) -> float:
    return variant.seconds if variant else math.nan


def _format_number(value: float, template: str) -> str:
    return "" if math.isnan(value) else template.format(value).rstrip(".")


def format_row(row: Row, rate: float) -> str:
    eager, tuned, library, command = (
        _format_number(_get_seconds(variant), "{:#.3g}") for variant in row[2:]
    )
    over_eager, over_tuned, plain = (
        _format_number(ratio, "{:.2f}x") for ratio in row.compute_speedups()
    )
    peaks = (f"{variant.peak_bytes / 1e9:.1f}" for variant in (row.eager, row.command))
    first_times = (variant and variant.first_seconds for variant in (row.library, row.command))
    cells = [f"`{row.case.name}`", eager, tuned, command, over_eager, over_tuned, library, plain]
    cells += [*peaks, *(f"{first:.1f}" if first else "" for first in first_times)]
    return f"| {' | '.join(cells)} | {row.operations / row.command.seconds / rate:.0%} |"


def format_summary(rows: Sequence[Row]) -> str:
    """Aggregates the speed-ups of the cases whose variants do the same work."""
    rows = [row for row in rows if row.case.kind != "fast"]
    if not rows:
        return ""

    def format_aggregate(name: str, aggregate: Callable[[Iterable[float]], float]) -> str:
        columns = zip(*(row.compute_speedups() for row in rows), strict=True)
        eager, tuned, plain = (_format_number(aggregate(column), "{:.2f}x") for column in columns)
        return f"| {name} | | | | {eager} | {tuned} | | {plain} | | | | | |"

    mean_line = format_aggregate("Geometric mean", statistics.geometric_mean)
    return f"{mean_line}\n{format_aggregate('Worst', min)}"
