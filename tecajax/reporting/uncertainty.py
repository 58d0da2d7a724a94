"""Standard errors under resampling of source images, each of which appears in many segments."""

import collections
import dataclasses
from collections.abc import Sequence

import numpy as np

from tecajax.evaluation.predictions import Predictions
from tecajax.evaluation.results import SegmentResult


@dataclasses.dataclass(frozen=True)
class Estimate:
    """A mean in percent, and each image's influence on it. Subtraction gives a paired difference.

    The standard error is the limit of a bootstrap over images, so it needs no random sampling.
    """

    value: float
    influences: np.ndarray

    @property
    def standard_error(self) -> float:
        return float(np.linalg.norm(self.influences))

    def __sub__(self, other: Estimate) -> Estimate:
        return Estimate(self.value - other.value, self.influences - other.influences)


def estimate_mean_error(predictions: Predictions, segments: Sequence[SegmentResult]) -> Estimate:
    """Returns the mean of the errors of `segments`, computed from the same run's `predictions`."""
    segment_counts = collections.Counter((segment.name, segment.severity) for segment in segments)
    weights = np.array([segment_counts[shift] for shift in predictions.shifts]) / len(segments)
    shift_index, row_errors = predictions.shift_index, 100.0 * predictions.is_wrong
    row_counts = np.bincount(shift_index)
    errors = np.bincount(shift_index, row_errors) / row_counts
    row_influences = (weights / row_counts)[shift_index] * (row_errors - errors[shift_index])
    return Estimate(float(weights @ errors), np.bincount(predictions.image_index, row_influences))
