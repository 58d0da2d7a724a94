"""Combines the table rows of runs that differ only in their seed."""

from collections.abc import Sequence

import numpy as np

from tecajax.reporting.formats import Cell, Number, Row


def average_rows(rows: Sequence[Row]) -> Row:
    """Returns each number's mean and sample standard deviation over `rows`, one row per seed.

    Text is that of the first row. A number that only one row has gets no standard deviation.
    """
    return {name: _average_cells([row.get(name) for row in rows]) for name in rows[0]}


def _average_cells(cells: Sequence[Cell]) -> Cell:
    if not (numbers := [cell for cell in cells if isinstance(cell, Number)]):
        return cells[0]
    values = [number.value for number in numbers]
    deviation = float(np.std(values, ddof=1)) if len(values) > 1 else None
    return Number(float(np.mean(values)), None, numbers[0].digits, deviation)
