"""CSV formatting, shared by the predictions and the tables."""

import csv
import io
from collections.abc import Iterable


def format_csv(header: Iterable[str], rows: Iterable[Iterable[object]]) -> str:
    """Returns `header` and `rows` as CSV text. Pass user input through `escape_csv_cell` first."""
    writer = csv.writer(text := io.StringIO())
    writer.writerow(header)
    writer.writerows(rows)
    return text.getvalue()


def escape_csv_cell(cell: str) -> str:
    """Prevents a spreadsheet from evaluating `cell` as a formula. Remove one leading ' to undo."""
    return f"'{cell}" if cell.startswith(("=", "+", "-", "@", "\t", "\r", "'")) else cell
