"""Writes the `predictions.csv` of `predict` and `enhance`."""

from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

from tecajax.evaluation.csv_format import escape_csv_cell, format_csv
from tecajax.evaluation.image_metrics import ImageMetrics
from tecajax.storage.files import write_atomically


def write_predictions_file(
    path: Path,
    metrics: ImageMetrics,
    rows: Iterable[tuple[int, str]],
    class_names: Sequence[str],
    get_failure_status: Callable[[str], str],
) -> None:
    """Atomically writes one row per image.

    Args:
      path: The file to write.
      metrics: The metrics of the finished run.
      rows: For each row, its image's index in `metrics` and its image's name.
      class_names: The name of each of the classifier's outputs.
      get_failure_status: A function from a masked image's name to the reason it is unusable.
    """
    header = ["path", "label", "name", "confidence", "status", *["shift"] * metrics.has_shift]

    def format_row(index: int, name: str) -> list[object]:
        cells: dict[str, object] = {"path": escape_csv_cell(name)}
        if metrics.label[index] < 0:
            cells["status"] = escape_csv_cell(get_failure_status(name))
        elif (label := metrics.prediction[index]) < 0:
            cells["status"] = "the model's output is not finite"
        else:
            cells |= {"label": label, "name": escape_csv_cell(class_names[label]), "status": "ok"}
            cells["confidence"] = f"{metrics.confidence[index]:.4f}"
            cells["shift"] = f"{metrics.shift[index]:.3f}"
        return [cells.get(column, "") for column in header]

    text = format_csv(header, (format_row(*row) for row in rows))
    write_atomically(path, text.encode(errors="backslashreplace"))
