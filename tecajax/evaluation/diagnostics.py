"""A run's calibration error and its intervals of collapse."""

from collections.abc import Sequence

import numpy as np

from tecajax.core.collapse import COLLAPSE_WINDOW
from tecajax.evaluation.image_metrics import ImageMetrics
from tecajax.evaluation.results import Collapse
from tecajax.evaluation.stream import Stream

_BIN_COUNT = 15
_MAX_COLLAPSE_GAP = 4 * COLLAPSE_WINDOW  # In images. A longer gap starts a new interval.


def compute_calibration_error(confidence: np.ndarray, is_correct: np.ndarray) -> float:
    """Returns the expected calibration error in percent, over 15 equal-width bins.

    Args:
      confidence: Each image's largest predicted probability, in [0, 1]. NaN counts as 0.
      is_correct: Whether each image's prediction equals its label.

    Example:
      >>> compute_calibration_error(np.array([0.75, 0.75, 1.0, 1.0]), np.array([1, 0, 1, 1]))
      12.5
    """
    confidence = np.nan_to_num(confidence)
    bins = np.ceil(confidence * _BIN_COUNT).astype(int).clip(1, _BIN_COUNT)
    return float(100 * np.abs(np.bincount(bins, confidence - is_correct)).sum() / len(confidence))


def find_collapses(metrics: ImageMetrics, stream: Stream) -> list[Collapse]:
    """Groups the images of `stream` that `metrics` marks as collapsed into intervals."""
    indices, collapses = np.flatnonzero(metrics.collapsed), []
    intervals = np.split(indices, np.flatnonzero(np.diff(indices) > _MAX_COLLAPSE_GAP) + 1)
    for interval in filter(len, intervals):
        first, last = int(interval[0]), int(interval[-1])
        segment = stream.segments[metrics.segment[first]]
        collapse = Collapse(
            first=first + 1,
            last=last + 1,
            recovered=last + 1 < len(stream),
            segment=segment.name,
            image=segment.images.names[metrics.image[first]],
        )
        collapses.append(collapse)
    return collapses


def describe_collapses(title: str, collapses: Sequence[Collapse]) -> str:
    """Returns a message about the run named `title`. `collapses` must not be empty."""
    first, last = collapses[0], collapses[-1]
    count = f" It collapsed {len(collapses)} times." if len(collapses) > 1 else ""
    outcome = f"Recovered after image {last.last:,}." if last.recovered else "It did not recover."
    return (
        f"{title} collapsed at image {first.first:,} ({first.segment or ascii(first.image)}): it "
        f"predicted one class for most images, unlike the source model.{count} {outcome}"
    )
