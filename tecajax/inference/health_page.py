"""The diagnostics of a run without labels, and their page, `health.html`."""

import base64
import io
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import jinja2
import numpy as np

from tecajax.assets import ASSETS
from tecajax.core.collapse import COLLAPSE_WINDOW
from tecajax.evaluation.diagnostics import describe_collapses, find_collapses
from tecajax.evaluation.image_metrics import ImageMetrics
from tecajax.evaluation.results import Collapse
from tecajax.evaluation.stream import Stream
from tecajax.storage.files import write_atomically

_MAX_POINT_COUNT, _MAX_CLASS_COUNT = 200, 20


class Diagnostics(NamedTuple):
    """A run's display name, its messages for the user, and its intervals of collapse."""

    title: str
    findings: list[str]
    collapses: list[Collapse]


def diagnose_run(title: str, metrics: ImageMetrics, stream: Stream) -> Diagnostics:
    """Returns the diagnostics of the run named `title`, from its `metrics` over `stream`."""
    has_prediction, collapses = metrics.has_prediction, find_collapses(metrics, stream)
    findings = [f"{title} predicted {has_prediction.sum():,} of {len(stream):,} images."]
    if failure_count := (~has_prediction).sum():
        findings.append(f"{failure_count:,} have no prediction: the status column gives the cause.")
    if low_trust_count := (metrics.trust[has_prediction] <= 0.5).sum():
        findings.append(
            f"For {low_trust_count:,} predictions the source model had at least half of the "
            "weight, which is expected with few images or few classes."
        )
    if restart_count := metrics.restarted.sum():
        findings.append(f"The method reset to the source weights {restart_count:,} time(s).")
    findings.append(
        describe_collapses("The run", collapses) if collapses else "No collapse was detected."
    )
    return Diagnostics(title, findings, collapses)


def write_health_page(
    path: Path, diagnostics: Diagnostics, metrics: ImageMetrics, class_names: Sequence[str]
) -> None:
    """Atomically writes a self-contained HTML page.

    Args:
      path: The file to write.
      diagnostics: The result of `diagnose_run`.
      metrics: The metrics of the finished run.
      class_names: The name of each of the classifier's outputs.
    """
    counts = np.bincount(metrics.prediction[metrics.has_prediction], minlength=len(class_names))
    top_labels = np.argsort(-counts, kind="stable")[:_MAX_CLASS_COUNT].tolist()
    environment = jinja2.Environment(loader=jinja2.FileSystemLoader(ASSETS), autoescape=True)
    page = environment.get_template("health.html.jinja").render(
        diagnostics=diagnostics,
        plot=base64.b64encode(_plot_metrics(metrics, diagnostics.collapses)).decode(),
        classes=[(class_names[label], counts[label]) for label in top_labels if counts[label]],
    )
    write_atomically(path, page.encode(errors="backslashreplace"))


def _plot_metrics(metrics: ImageMetrics, collapses: Sequence[Collapse]) -> bytes:
    from matplotlib.figure import Figure  # Slow to import, and needed only after the run.

    indices = np.flatnonzero(metrics.has_prediction)
    point_count = int(np.clip(len(indices) // COLLAPSE_WINDOW, 1, _MAX_POINT_COUNT))
    windows = [window for window in np.array_split(indices, point_count) if len(window)]
    top_class_shares = [np.bincount(metrics.prediction[w]).max() / len(w) for w in windows]
    curves = {
        "Mean confidence": [metrics.confidence[w].mean() for w in windows],
        "Share of the most predicted class": top_class_shares,
        "Weight of the adapted model": [metrics.trust[w].mean() for w in windows],
    }
    if metrics.use_enhanced.any():
        curves["Share of enhanced images"] = [metrics.use_enhanced[w].mean() for w in windows]
    figure = Figure(figsize=(9, 1.8 * len(curves)), layout="constrained")
    panels = figure.subplots(len(curves), sharex=True)
    for axes, (label, values) in zip(panels, curves.items(), strict=True):
        axes.plot([window.mean() + 1 for window in windows], values, marker=".")
        axes.set(ylim=(-0.05, 1.05), xlim=(0, len(metrics.label) + 1))
        axes.set_title(label, loc="left", fontsize="medium")
        axes.grid(alpha=0.3)
        for collapse in collapses:
            axes.axvspan(collapse.first, collapse.last, color="red", alpha=0.15)
    panels[-1].set_xlabel("Image index, in stream order")
    figure.savefig(png := io.BytesIO(), format="png", dpi=110)
    return png.getvalue()
