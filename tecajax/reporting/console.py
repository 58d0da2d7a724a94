"""Prints results to the terminal, and writes the files that the printed text refers to."""

from collections.abc import Sequence
from pathlib import Path

from rich import box
from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

from tecajax.evaluation.experiment import ERROR_PLOT_FILE
from tecajax.evaluation.results import RunResult
from tecajax.reporting.breakdown import OUTCOMES, write_breakdown
from tecajax.reporting.notes import (
    describe_calibration,
    describe_protocol,
    get_segment_kind,
    list_notes,
)


def print_results(runs: Sequence[RunResult], output_directory: Path) -> None:
    """Prints the error table of `runs` and its notes, and plots it in `output_directory`."""
    # Matplotlib is slow to import, and every command imports this module.
    from tecajax.reporting.plots import save_error_plot

    save_error_plot(runs, output_directory / ERROR_PLOT_FILE)
    _print_table(_build_error_table(runs), min_width=20 + 22 * len(runs))
    print(f"{runs[0].classifier.name} on {describe_protocol(runs[0])}.")
    print(*list_notes(runs, [run.title for run in runs]), *describe_calibration(runs), sep="\n")
    print(f"Results, predictions and the plot are in {output_directory}")


def print_breakdown(runs: Sequence[RunResult], output_directory: Path) -> None:
    """Writes `breakdown.csv` to `output_directory` and prints its totals, if `runs` has Source."""
    if totals := write_breakdown(runs, output_directory):
        headings = (name.title().replace("_", "/") for name in OUTCOMES)
        table = Table("Run", "Source/Method", *headings, box=box.MARKDOWN)
        for index, counts in totals.items():
            table.add_row(str(index + 1), runs[index].title, *map(str, counts))
        _print_table(table, min_width=80)


def print_report(result_directories: Sequence[Path], output_directory: Path) -> None:
    """Writes the report on `result_directories` to `output_directory`, and prints a summary."""
    from tecajax.reporting.document import HTML_FILE, write_report  # It imports Matplotlib.

    for chapter in write_report(result_directories, output_directory):
        print(chapter.heading)
        for table in chapter.tables[:1]:
            pairs = zip(table.columns, table.numeric_mask, strict=True)
            columns = (Column(name, justify="right" if right else "left") for name, right in pairs)
            console_table = Table(*columns, box=box.MARKDOWN)
            for row in table.text_rows:
                console_table.add_row(*(Text(text, "bold" * is_best) for text, is_best in row))
            _print_table(console_table, min_width=30 + 16 * len(table.columns))
            print(table.caption)
        print(*chapter.remarks, "", sep="\n")
    print(f"The report is {output_directory / HTML_FILE}")


def _build_error_table(runs: Sequence[RunResult]) -> Table:
    """Returns a row per segment name and a column per run, plus a TECA run's enhanced share."""
    table = Table(Column(get_segment_kind(runs[0]).title(), no_wrap=True), box=box.MARKDOWN)
    columns = []
    for run in runs:
        table.add_column(f"{run.title} error %", justify="right")
        errors = [*run.average_by_segment_name("error").values(), run.mean_error]
        columns.append([f"{error:.2f}" for error in errors])
        if run.teca:
            table.add_column("Enhanced won %", justify="right")
            shares = [*run.average_by_segment_name("enhanced_share").values(), run.enhanced_share]
            columns.append([f"{share:.1f}" for share in shares])
    for row in zip([*runs[0].segment_names, "Mean"], *columns, strict=True):
        table.add_row(*row)
    table.rows[-1].style = "bold"
    return table


def _print_table(table: Table, min_width: int) -> None:
    console = Console(markup=False, highlight=False, emoji=False)
    # A narrow terminal must wrap the table's lines, not truncate its numbers.
    console.width = max(console.width, min_width) if console.is_terminal else 1000
    console.print(table)
