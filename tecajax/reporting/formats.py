"""A table, and its conversion to Markdown, LaTeX and CSV, with all user input escaped."""

import dataclasses
import re
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from tecajax.evaluation.csv_format import escape_csv_cell, format_csv

_MARKDOWN_SPECIAL = r"[\\`*\[\]<>|&~$#@]|(?<![^\W_])_|_(?![^\W_])"
_LATEX_ESCAPES = {
    **{char: f"\\{char}" for char in "#$%&_{}"},
    **{char: f"{{{char}}}" for char in '[]*-`"'},  # Prevents ligatures and optional arguments.
    "\\": r"\textbackslash{}",
    "^": r"\textasciicircum{}",
    "~": r"\textasciitilde{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "±": r"$\pm$",
}


class Number(NamedTuple):
    """A numeric cell, which `str` rounds to `digits` decimals. At most one spread is set."""

    value: float
    standard_error: float | None = None
    digits: int = 2
    standard_deviation: float | None = None
    is_best: bool = False

    def __str__(self) -> str:
        parts = (self.value, self.standard_error, self.standard_deviation)
        return " ± ".join(f"{part:z.{self.digits}f}" for part in parts if part is not None)


class TextCell(NamedTuple):
    """A formatted cell, which is set in bold if it `is_best`."""

    text: str
    is_best: bool = False


Cell = Number | str | None
Row = dict[str, Cell]


@dataclasses.dataclass(frozen=True)
class Table:
    """`name` becomes part of a file name. A column whose cells are all None is omitted."""

    name: str
    caption: str
    rows: Sequence[Mapping[str, Cell]]

    @property
    def columns(self) -> list[str]:
        names = dict.fromkeys(name for row in self.rows for name in row)
        return [name for name in names if any(row.get(name) is not None for row in self.rows)]

    @property
    def numeric_mask(self) -> list[bool]:
        return [any(isinstance(row.get(n), Number) for row in self.rows) for n in self.columns]

    @property
    def text_rows(self) -> list[list[TextCell]]:
        columns = self.columns
        return [[_format_cell(row.get(name)) for name in columns] for row in self.rows]


def escape_markdown(text: str) -> str:
    """Returns `text` on one line, with Markdown escaped. An underscore inside a word is safe."""
    return re.sub(_MARKDOWN_SPECIAL, r"\\\g<0>", _replace_unprintable(text))


def escape_latex(text: str) -> str:
    """Returns `text` on one line, with the special characters of LaTeX escaped."""
    return "".join(_LATEX_ESCAPES.get(char, char) for char in _replace_unprintable(text))


def to_markdown(table: Table) -> str:
    """Returns the caption of `table`, followed by a pipe table."""
    rules = ["---:" if numeric else "---" for numeric in table.numeric_mask]
    header = [escape_markdown(name) for name in table.columns]
    rows = (
        [f"**{text}**" if is_best else escape_markdown(text) for text, is_best in row]
        for row in table.text_rows
    )
    lines = (f"| {' | '.join(row)} |" for row in (header, rules, *rows))
    return "\n".join([escape_markdown(table.caption), "", *lines])


def to_latex(table: Table, label: str) -> str:
    """Returns `table` as a float with `label`. It needs the packages adjustbox and booktabs."""

    def format_cell(cell: TextCell, is_numeric: bool) -> str:
        if not (is_numeric and cell.text):
            return escape_latex(cell.text)
        value, *spread = cell.text.split(" ± ")
        value = rf"\mathbf{{{value}}}" if cell.is_best else value
        return "$" + r" \pm ".join([value, *spread]) + "$"

    numeric = table.numeric_mask
    return "\n".join(
        [
            r"\begin{table}[h!]",
            rf"\caption{{{escape_latex(table.caption)}}}",
            rf"\label{{{label}}}",
            r"\begin{adjustbox}{max width=\linewidth}",
            rf"\begin{{tabular}}{{{''.join('r' if n else 'l' for n in numeric)}}}",
            r"\toprule",
            " & ".join(map(escape_latex, table.columns)) + r" \\",
            r"\midrule",
            *(
                " & ".join(map(format_cell, row, numeric, strict=True)) + r" \\"
                for row in table.text_rows
            ),
            r"\bottomrule",
            r"\end{tabular}",
            r"\end{adjustbox}",
            r"\end{table}",
        ]
    )


def to_csv(table: Table) -> str:
    """Returns `table` with four decimals, and with a separate column for each spread."""
    columns: dict[str, list[str]] = {}
    for name in table.columns:
        cells = [row.get(name) for row in table.rows]
        columns[name] = [
            f"{cell.value:z.4f}" if isinstance(cell, Number) else escape_csv_cell(cell or "")
            for cell in cells
        ]
        for field in ("standard_error", "standard_deviation"):
            spreads = [getattr(cell, field, None) for cell in cells]
            if any(spread is not None for spread in spreads):
                texts = ["" if spread is None else f"{spread:.4f}" for spread in spreads]
                columns[f"{name}: {field.replace('_', ' ')}"] = texts
    return format_csv(map(escape_csv_cell, columns), zip(*columns.values(), strict=True))


def _format_cell(cell: Cell) -> TextCell:
    return TextCell(str(cell or ""), isinstance(cell, Number) and cell.is_best)


def _replace_unprintable(text: str) -> str:
    return "".join(char if char.isprintable() else " " for char in text)
