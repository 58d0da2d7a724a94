"""A run's CSV file of predictions, with one row per image in stream order."""

import contextlib
import csv
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np

from tecajax.errors import InputError, summarize_error
from tecajax.evaluation.csv_format import escape_csv_cell, format_csv
from tecajax.evaluation.image_metrics import ImageMetrics
from tecajax.evaluation.stream import Stream
from tecajax.storage.files import write_atomically


class Predictions(NamedTuple):
    """The columns that reports need, with one element per row.

    Attributes:
      shift_index: The index in `shifts` of the row's segment name and severity.
      shifts: The distinct pairs of segment name and severity, in order of first appearance.
      image_index: The index of the row's image among the sorted distinct image names.
      is_wrong: Whether the prediction differs from the label.
      use_enhanced: Whether the prediction came from the enhanced image.
      entropy: The prediction's entropy, or NaN in a file without that column.
    """

    shift_index: np.ndarray
    shifts: list[tuple[str, int]]
    image_index: np.ndarray
    is_wrong: np.ndarray
    use_enhanced: np.ndarray
    entropy: np.ndarray


def write_predictions(path: Path, metrics: ImageMetrics, stream: Stream) -> None:
    """Atomically writes the `metrics` of every image of `stream` to `path`."""
    segments = [stream.segments[index] for index in metrics.segment]
    names = (s.images.names[index] for s, index in zip(segments, metrics.image, strict=True))
    columns = {
        "segment": (escape_csv_cell(segment.name) for segment in segments),
        "severity": (segment.severity for segment in segments),
        "image": map(escape_csv_cell, names),
        "label": metrics.label,
        "prediction": metrics.prediction,
        "confidence": map("{:.4f}".format, metrics.confidence),
        "use_enhanced": metrics.use_enhanced.astype(int),
        "entropy": map("{:.4f}".format, metrics.entropy),
    }
    if metrics.has_shift:
        columns["shift"] = map("{:.4f}".format, metrics.shift)
    text = format_csv(columns, zip(*columns.values(), strict=True))
    write_atomically(path, text.encode(errors="replace"))


def read_predictions(path: Path) -> Predictions:
    """Reads the file at `path`. Raises `InputError` if it is missing or malformed."""
    shifts: dict[tuple[str, int], int] = {}
    image_names: dict[str, int] = {}
    with _read_rows(path) as rows:
        values = (
            (
                shifts.setdefault((row["segment"], int(row["severity"])), len(shifts)),
                image_names.setdefault(row["image"], len(image_names)),
                int(row["label"]) != int(row["prediction"]),
                int(row["use_enhanced"]),
                float(row.get("entropy", "nan")),
            )
            for row in rows
        )
        shift, image, wrong, enhanced, entropy = np.fromiter(values, (np.float32, 5)).T
    ranks = np.argsort(np.argsort(list(image_names)))[image.astype(int)]
    return Predictions(shift.astype(int), [*shifts], ranks, wrong > 0, enhanced > 0, entropy.copy())


def read_labels(path: Path) -> list[int]:
    """Returns the `label` column of the file at `path`, in stream order."""
    with _read_rows(path) as rows:
        return [int(row["label"]) for row in rows]


@contextlib.contextmanager
def _read_rows(path: Path) -> Iterator[csv.DictReader[str]]:
    """Converts a missing file, and an error in parsing its rows, to `InputError`."""
    try:
        with path.open(encoding="utf-8-sig", newline="") as file:
            yield csv.DictReader(file)
    except (KeyError, OSError, TypeError, ValueError, csv.Error) as error:
        raise InputError(
            f"Cannot read the predictions in {path} ({summarize_error(error)}): restore the file, "
            "or run the experiment again."
        ) from error
