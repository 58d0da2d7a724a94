"""Plots of results. In a report each method has one colour, and an enhancer dashes the line."""

import collections
import io
import itertools
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from tecajax.evaluation.results import Absent, RunResult
from tecajax.reporting.entries import Entry, PipelineKey, format_assignments
from tecajax.reporting.notes import describe_protocol
from tecajax.reporting.sections import Section

_MAX_POINT_COUNT, _MIN_IMAGES_PER_POINT = 135, 400
_MARKERS = "o^sDv<>PX*"
_SEVERITY_PLOT_SETTINGS = ("task", "preprocess", "samples", "batch_size", "seed")


class Plot(NamedTuple):
    """An encoded plot. `name` becomes part of its file name."""

    name: str
    caption: str
    png: bytes


def save_error_plot(runs: Sequence[RunResult], path: Path) -> None:
    """Writes the error of `runs`, which share one protocol, by corruption or domain to `path`."""
    figure = Figure(figsize=(9, 4.5), layout="constrained")
    axes, names = figure.subplots(), runs[0].segment_names
    for run, marker in zip(runs, itertools.cycle("osD^v<>"), strict=False):
        errors = list(run.average_by_segment_name("error").values())
        axes.plot(errors, marker=marker, label=f"{run.title} (mean {run.mean_error:.1f})")
    axes.set_xticks(range(len(names)), names, rotation=35, ha="right", parse_math=False)
    axes.set(ylabel="Error (%)", ylim=(0, None))
    axes.set_title(describe_protocol(runs[0]), fontsize="small", parse_math=False)
    axes.grid(alpha=0.3)
    _add_legend(figure)
    figure.savefig(path, dpi=120)


def plot_over_time(section: Section) -> Iterator[Plot]:
    """Yields a plot for each pipeline of `section`, with its classifier's unenhanced runs."""
    runs = {entry.pipeline: entry.run for entry in section.entries}
    enhanced_classifiers = {key.classifier for key in runs if key.enhancer}
    pipelines = [key for key in runs if key.enhancer or key.classifier not in enhanced_classifiers]
    for number, pipeline in enumerate(pipelines, 1):
        figure = Figure(figsize=(11, 7), layout="constrained")
        panels = figure.subplots(3 if pipeline.enhancer else 2, sharex=True)
        styles = _LineStyles([section])
        for entry in section.list_first_entries():
            if entry.pipeline in (pipeline, PipelineKey(pipeline.classifier)):
                x, *series = _average_over_windows(entry)
                style = styles.assign_style(entry.run, str(section.get_label(entry)), 3)
                for panel, values in zip(panels, series[: 2 + entry.run.teca], strict=False):
                    panel.plot(x, values, **style)
        labels = ("Error (%)", "Entropy (nats)", "Enhanced share (%)")
        for panel, label in zip(panels, labels, strict=False):
            panel.set_ylabel(label)
        _mark_segments(panels, section.first_run)
        models = " with ".join(model.name for model in runs[pipeline].models)
        details = ", ".join([models, *format_assignments(pipeline.switches)])
        caption = f"Metrics over the stream: {details}.{_describe_seed([section])}"
        yield _render_plot(figure, f"time-{number}", caption)


def plot_trade_offs(section: Section) -> Plot | None:
    """Returns the paper's Figures 4 and 5 for `section`, or None if no run recorded its costs.

    A line joins one method's runs on different classifiers.
    """
    lines, shows_enhancer = collections.defaultdict(list), section.has_multiple_models("enhancer")
    for entry in section.list_first_entries():
        if entry.run.step_seconds_per_image is not Absent.ABSENT:
            enhancer_names = [model.name for model in entry.run.models[1:] if shows_enhancer]
            lines[section.get_label(entry), *enhancer_names].append(entry)
    if not lines:
        return None
    costs: dict[str, Callable[[Any], float]] = {
        "Parameters (millions)": lambda run: sum(model.parameters for model in run.models) / 1e6,
        "Measured time per image (ms)": lambda run: 1e3 * (run.step_seconds_per_image or np.nan),
    }
    figure = Figure(figsize=(11, max(4, 0.22 * len(lines))), layout="constrained")
    panels = figure.subplots(1, 2, sharey=True)
    for panel, (cost_label, get_cost) in zip(panels, costs.items(), strict=True):
        styles = _LineStyles([section])
        for key, entries in lines.items():
            x, y = zip(*sorted((get_cost(e.run), e.error.value) for e in entries), strict=True)
            panel.plot(x, y, **styles.assign_style(entries[0].run, ", ".join(map(str, key)), 7))
        panel.set_xlabel(cost_label)
    panels[0].set_ylabel("Mean error (%)")
    devices = section.first_run.devices
    caption = (
        f"Error against size and time, on {devices['kind']} ({devices['cores']} cores). The time "
        "is that of the steps after the first, without compilation or data loading."
    )
    return _render_plot(figure, "trade-offs", caption + _describe_seed([section]))


def plot_by_severity(sections: Sequence[Section]) -> Plot | None:
    """Returns the paper's Figure 1, if runs of `sections` differ only in severity (clean is 0)."""
    runs: dict[tuple[Any, ...], dict[int, RunResult]] = collections.defaultdict(dict)
    labels = {}
    for section in sections:
        for entry in section.list_first_entries():
            run = entry.run
            severities = {segment.severity for segment in run.segments}
            if len(severities) == 1 and "severity" in run.settings and run.entropy is not None:
                dataset = run.settings["dataset"].removesuffix("_c")
                settings = (run.settings[key] for key in _SEVERITY_PLOT_SETTINGS)
                key = (dataset, *settings, run.method, entry.pipeline, *entry.options.items())
                runs[key, frozenset(run.segment_names)][severities.pop()] = run
                labels[key] = f"{section.get_label(entry)}, {run.classifier.name}"
    clean = frozenset({"clean"})
    lines = [
        (labels[key], dict(sorted((runs_by_severity | runs.get((key, clean), {})).items())))
        for (key, corruptions), runs_by_severity in runs.items()
        if corruptions != clean
    ]
    if not (lines := [(label, points) for label, points in lines if len(points) > 1]):
        return None
    figure = Figure(figsize=(11, 4), layout="constrained")
    metrics = {"mean_error": "Mean error (%)", "entropy": "Mean entropy (nats)"}
    for panel, (metric, metric_label) in zip(figure.subplots(1, 2), metrics.items(), strict=True):
        styles = _LineStyles(sections)
        for label, points in lines:
            values = [getattr(run, metric) for run in points.values()]
            panel.plot(list(points), values, **styles.assign_style(points[min(points)], label, 6))
        panel.set_xticks(range(6), ["clean", *"12345"])
        panel.set(xlabel="Severity", ylabel=metric_label)
    caption = f"Error and entropy by severity, one protocol each.{_describe_seed(sections)}"
    return _render_plot(figure, "severity", caption)


class _LineStyles:
    """Gives each method of `sections` one colour, and each of its lines another marker."""

    def __init__(self, sections: Sequence[Section]) -> None:
        methods = (entry.run.method for section in sections for entry in section.entries)
        self._methods = list(dict.fromkeys(methods))
        self._markers: dict[object, Iterator[str]] = {}

    def assign_style(self, run: RunResult, label: str, marker_size: int) -> dict[str, Any]:
        """Returns the keyword arguments of `Axes.plot` for the next line of the method of `run`."""
        markers = self._markers.setdefault((run.method, run.teca), itertools.cycle(_MARKERS))
        style = {"label": label, "color": f"C{self._methods.index(run.method)}", "linewidth": 1.2}
        style |= {"marker": next(markers), "markersize": marker_size}
        return style | ({"linestyle": "--", "markerfacecolor": "white"} if run.enhancer else {})


def _describe_seed(sections: Sequence[Section]) -> str:
    has_multiple_seeds = any(len(section.seeds) > 1 for section in sections)
    return " Each line shows its first seed." if has_multiple_seeds else ""


def _average_over_windows(entry: Entry) -> list[np.ndarray]:
    """Returns the centre of each window of the stream, and its error, entropy and enhanced share.

    The orders of the diverse task are averaged position by position.
    """
    lengths = [s.samples for s in entry.run.segments if not s.extras.get("order")]
    predictions, starts = entry.predictions, []
    for offset, length in zip(np.cumsum([0, *lengths]), lengths, strict=False):
        count = max(min(length // _MIN_IMAGES_PER_POINT, _MAX_POINT_COUNT // len(lengths)), 1)
        starts += [offset + index * length // count for index in range(count)]
    sizes = np.diff([*starts, sum(lengths)])
    series = (100.0 * predictions.is_wrong, predictions.entropy, 100.0 * predictions.use_enhanced)
    means = (values.reshape(-1, sum(lengths)).mean(0) for values in series)
    return [starts + sizes / 2, *(np.add.reduceat(mean, starts) / sizes for mean in means)]


def _mark_segments(panels: Sequence[Axes], run: RunResult) -> None:
    """Labels the x axis, and shades every second range of consecutive segments of one name."""
    axis_labels = {"mixed": "Image index", "diverse": "Image index, averaged over the orders"}
    if label := axis_labels.get(run.task):
        panels[-1].set_xlabel(label)
        return
    groups = itertools.groupby(run.segments, lambda segment: segment.name)
    spans = [(name, sum(segment.samples for segment in segments)) for name, segments in groups]
    edges = np.cumsum([0, *(length for _, length in spans)])
    for panel in panels:
        for start, end in list(itertools.pairwise(edges))[1::2]:
            panel.axvspan(start, end, color="0.95", linewidth=0, zorder=0)
    centers, names = (edges[:-1] + edges[1:]) / 2, [name for name, _ in spans]
    panels[-1].set_xticks(centers, names, rotation=30, ha="right", parse_math=False)
    panels[-1].set_xlim(0, edges[-1])


def _render_plot(figure: Figure, name: str, caption: str) -> Plot:
    for panel in figure.axes:
        panel.grid(axis="y", alpha=0.3)
    _add_legend(figure, fontsize="small", handlelength=3)
    figure.savefig(file := io.BytesIO(), format="png", dpi=110)
    return Plot(name, caption, file.getvalue())


def _add_legend(figure: Figure, **options: Any) -> None:
    """Labels the first panel's lines. A label is plain text, even with "$" or a leading "_"."""
    lines = figure.axes[0].get_lines()
    legend = figure.legend(lines, ["line"] * len(lines), loc="outside right upper", **options)
    for text, line in zip(legend.get_texts(), lines, strict=True):
        text.set(text=line.get_label(), parse_math=False)
