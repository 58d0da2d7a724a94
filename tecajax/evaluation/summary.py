"""Aggregates per-image metrics into the result of a run."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from tecajax.evaluation.diagnostics import compute_calibration_error, find_collapses
from tecajax.evaluation.image_metrics import ImageMetrics
from tecajax.evaluation.results import RunResult, SegmentResult
from tecajax.evaluation.stream import Stream


def summarize_run(
    metrics: ImageMetrics, stream: Stream, tags: Sequence[Mapping[str, Any]], **fields: Any
) -> RunResult:
    """Returns the result of a finished run.

    Args:
      metrics: The metrics of every image of `stream`.
      stream: The run's stream.
      tags: The run's additional tags for each segment, or an empty sequence.
      **fields: The fields of `RunResult` that are not metrics.
    """

    def sum_by_segment(values: np.ndarray | None) -> np.ndarray:
        return np.bincount(metrics.segment, values, len(stream.segments))

    image_counts, is_finite = sum_by_segment(None), metrics.prediction >= 0
    is_correct, finite_counts = metrics.prediction == metrics.label, sum_by_segment(is_finite)
    columns = {
        "samples": image_counts,
        "error": 100 * sum_by_segment(~is_correct) / image_counts,
        "enhanced_share": 100 * sum_by_segment(metrics.use_enhanced) / image_counts,
        "entropy": sum_by_segment(np.where(is_finite, metrics.entropy, 0)) / finite_counts.clip(1),
        "updates": sum_by_segment(metrics.updated).astype(int),
        "restarts": sum_by_segment(metrics.restarted).astype(int),
        "trust": sum_by_segment(np.nan_to_num(metrics.trust, nan=1)) / image_counts,
        "not_finite": sum_by_segment(~is_finite).astype(int),
    }
    if metrics.has_shift:
        columns["shift"] = sum_by_segment(np.nan_to_num(metrics.shift)) / image_counts
    segments = [
        SegmentResult(
            name=segment.name,
            severity=segment.severity,
            extras={**segment.tags, **(tags[index] if tags else {})},
            **{name: values[index].item() for name, values in columns.items()},
        )
        for index, segment in enumerate(stream.segments)
    ]
    step_seconds = metrics.step_seconds[~np.isnan(metrics.step_seconds)]
    seconds = float(metrics.seconds.sum())
    return RunResult(
        mean_error=float(columns["error"].mean()),
        calibration_error=compute_calibration_error(metrics.confidence, is_correct),
        collapses=find_collapses(metrics, stream),
        enhanced_share=float(columns["enhanced_share"].mean()),
        entropy=float(columns["entropy"].mean()),
        images_per_second=len(stream) / seconds,
        seconds=seconds,
        step_seconds_per_image=float(step_seconds.mean()) if len(step_seconds) else None,
        segments=segments,
        **fields,
    )
