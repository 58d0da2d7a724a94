"""The tables of a report, and the remarks that precede them."""

import collections
from collections.abc import Callable, Collection, Sequence
from typing import Any

import numpy as np

from tecajax.evaluation.results import RunResult
from tecajax.reporting.entries import Entry
from tecajax.reporting.formats import Number, Row, Table
from tecajax.reporting.notes import get_segment_kind, list_notes
from tecajax.reporting.paper import TECA_PAPER
from tecajax.reporting.published import Paper
from tecajax.reporting.sections import Section
from tecajax.reporting.seeds import average_rows
from tecajax.reporting.tttflow_paper import TTTFLOW_PAPER

_SUMMARY_CAPTION = "Means over segments. A gain is a reduction of the error, in percentage points."
_IMAGES_CAPTION = "± is one standard error over images, and every difference is paired by image."
_SEEDS_CAPTION = "± is the sample standard deviation over seeds."
_BY_SEED_CAPTION = "Mean error in percent for each seed. ± is one standard error over images."
_DETAILS_CAPTIONS = {
    "domainbed": "Accuracy in percent on each held-out domain. ± is over trials, if several.",
    "diverse": "Error in percent on each {segment}, as a mean over the orders.",
    "gradual": "Error in percent on each corruption, as a mean over its nine severities.",
}
_PER_DATASET_KEYS = ("dataset", "domains", "data.images", "data.not_published")


def build_tables(section: Section) -> list[Table]:
    """Returns the summary of `section`, its details, and each seed's error if it has several."""
    tables = [_build_summary_table(section), _build_details_table(section)]
    if len(section.seeds) > 1:
        rows = []
        for entries in section.variants:
            row = _get_label_cells(section, entries[0])
            row |= {f"Seed {seed}": None for seed in section.seeds}
            row |= {
                f"Seed {e.seed}": Number(e.error.value, e.error.standard_error) for e in entries
            }
            rows.append(row)
        tables.append(Table("seeds", _BY_SEED_CAPTION, rows))
    return tables


def _build_summary_table(section: Section) -> Table:
    """Returns a row for each variant, with its means and its gains over its baselines."""
    rows = _build_rows(section, _get_summary_cells, ("Error %", "Accuracy %"))
    for row, entries in zip(rows, section.variants, strict=True):
        row |= _get_published_cells(section, entries[0])
        if len(section.seeds) > 1:
            row["Seeds"] = ", ".join(map(str, sorted(entry.seed for entry in entries)))
    spread = _SEEDS_CAPTION if len(section.seeds) > 1 else _IMAGES_CAPTION
    return Table("summary", f"{_SUMMARY_CAPTION} {spread}", rows)


def _get_summary_cells(section: Section, entry: Entry) -> Row:
    run, error, is_accuracy = entry.run, entry.error, _is_domainbed(section)
    value = 100 - error.value if is_accuracy else error.value
    return {
        "Accuracy %" if is_accuracy else "Error %": Number(value, error.standard_error),
        "ECE %": None if run.calibration_error is None else Number(run.calibration_error),
        "The paper's": None,  # Reserves the column's position.
        "Gain from the enhancer": _compute_gain(entry, section.find_without_enhancer(entry)),
        "The paper's gain": None,
        "Gain over whole TECA": _compute_gain(entry, section.find_default_teca(entry)),
        "Gain over Input Adapt": _compute_gain(entry, section.find_input_adapt(entry)),
        "Entropy": None if run.entropy is None else Number(run.entropy),
        "Enhanced won %": Number(run.enhanced_share, digits=1) if run.teca else None,
    }


def _get_published_cells(section: Section, entry: Entry) -> Row:
    paper, baseline = _get_paper(section), section.find_without_enhancer(entry)
    if (published := paper.find_result(entry)) is None:
        return {}
    cells: Row = {"The paper's": Number(published.mean), "Paper's table": published.table}
    if baseline and (published_baseline := paper.find_result(baseline)):
        difference = published.mean - published_baseline.mean
        cells["The paper's gain"] = Number(difference if _is_domainbed(section) else -difference)
    return cells


def _build_details_table(section: Section) -> Table:
    """Returns `section` by corruption or domain, as in TECA's Tables II and IX to XIII."""
    run, rows = section.first_run, []
    columns = _list_detail_columns(run)
    own_rows = _build_rows(section, _get_detail_cells, columns)
    for row, entry in zip(own_rows, section.list_first_entries(), strict=True):
        rows.append(row)
        if (published := _get_paper(section).find_result(entry)) and published.segment_values:
            numbers = [Number(value) for value in published.segment_values]
            numbers.append(Number(published.mean, published.standard_error))
            label_cells = _get_label_cells(section, entry)
            label_cells["Method"] = f"{section.get_label(entry)}, the paper's"
            rows.append(label_cells | dict(zip(columns, numbers, strict=True)))
    caption = _DETAILS_CAPTIONS.get(run.task, "Error in percent on each {segment}.")
    spread = f" {_SEEDS_CAPTION}" if len(section.seeds) > 1 else ""
    return Table("details", caption.format(segment=get_segment_kind(run)) + spread, rows)


def _list_detail_columns(run: RunResult) -> list[str]:
    """Renames a user's domain that has the name of another column."""
    reserved = ("Classifier", "Enhancer", "Method", "Mean")
    return [
        *(f"{name} (domain)" if name in reserved else name for name in run.segment_names),
        "Mean",
    ]


def _get_detail_cells(section: Section, entry: Entry) -> Row:
    if _is_domainbed(section):
        numbers = _compute_accuracies(entry.run)
    else:
        errors = [*entry.run.average_by_segment_name("error").values(), entry.error.value]
        numbers = [Number(error) for error in errors]
    return dict(zip(_list_detail_columns(entry.run), numbers, strict=True))


def _build_rows(
    section: Section, get_cells: Callable[[Section, Entry], Row], ranked_columns: Collection[str]
) -> list[Row]:
    """Returns a row per variant, averaged over seeds, with the best of `ranked_columns` marked."""
    rows = []
    for entries in section.variants:
        seed_rows = [get_cells(section, entry) for entry in entries]
        cells = average_rows(seed_rows) if len(section.seeds) > 1 else seed_rows[0]
        rows.append(_get_label_cells(section, entries[0]) | cells)
    _mark_best(rows, ranked_columns, max if _is_domainbed(section) else min)
    return rows


def _mark_best(
    rows: Sequence[Row], columns: Collection[str], select_best: Callable[[list[float]], float]
) -> None:
    """Marks each column's best displayed value in place, among the rows of each classifier."""
    groups = collections.defaultdict(list)
    for row in rows:
        for column in columns:
            if isinstance(number := row.get(column), Number):
                displayed = round(float(number.value), number.digits)
                groups[row.get("Classifier"), column].append((row, number, displayed))
    for (_, column), group in groups.items():
        best = select_best([displayed for _, _, displayed in group])
        for row, number, displayed in group:
            row[column] = number._replace(is_best=len(group) > 1 and displayed == best)


def build_domainbed_table(sections: Sequence[Section]) -> Table | None:
    """Returns the paper's Table III, if the DomainBed `sections` differ only in their data set."""
    sections = [section for section in sections if _is_domainbed(section)]
    protocols = [section.entries[0].protocol for section in sections]
    shared = [{key: v for key, v in p.items() if key not in _PER_DATASET_KEYS} for p in protocols]
    datasets = [protocol["dataset"] for protocol in protocols]
    if len(set(datasets)) < max(len(sections), 2) or any(other != shared[0] for other in shared):
        return None
    rows: dict[tuple[Any, ...], dict[str, Number]] = {}
    labels = {}
    for dataset, section in zip(datasets, sections, strict=True):
        for entry in section.list_first_entries():
            key = (section.get_label(entry), entry.pipeline, *entry.options.items())
            labels[key] = _get_label_cells(section, entry)
            labels[key]["Classifier"] = entry.run.classifier.name
            rows.setdefault(key, {})[dataset] = _compute_accuracies(entry.run)[-1]
    for row in rows.values():
        if len(row) == len(datasets):
            row["Mean"] = Number(float(np.mean([number.value for number in row.values()])))
    caption = "Accuracy in percent on each DomainBed data set. ± is over trials, if several."
    labelled_rows: list[Row] = [{**labels[key], **row} for key, row in rows.items()]
    _mark_best(labelled_rows, [*datasets, "Mean"], max)
    return Table("domainbed", caption, labelled_rows)


def list_remarks(section: Section) -> list[str]:
    """Returns the caveats of `section`, starting with whether the paper's results apply."""
    runs = [entry.run for entry in section.entries]
    paper = _get_paper(section)
    if differences := paper.list_protocol_differences(runs[0]):
        lines = [
            f"This is not the protocol of {paper.title}: {'; '.join(differences)}. Its results are "
            "not comparable, and are omitted."
        ]
    else:
        lines = [f"This is the protocol of {paper.title}."]
        lines += [line for run in runs for line in paper.list_caveats(run)]
        for entry in section.list_first_entries():
            if isinstance(reason := paper.look_up_result(entry), str):
                name = f"{section.get_label(entry)} with {entry.run.classifier.name}"
                lines.append(f"{name} has no published result: {reason}.")
    if any(len(entries) < len(section.seeds) for entries in section.variants):
        lines.append("Some rows lack some of the seeds, so their means cover different streams.")
    if any(run.entropy is None for run in runs):
        lines.append("Some runs recorded no entropy, parameters or step time; the plots lack them.")
    if any(run.devices != runs[0].devices for run in runs):
        lines.append("The runs used different hardware, so their times are not comparable.")
    directories = ", ".join(dict.fromkeys(str(entry.directory) for entry in section.entries))
    titles = [
        f"{section.get_label(entry)}" + f" with seed {entry.seed}" * (len(section.seeds) > 1)
        for entry in section.entries
    ]
    return [*dict.fromkeys(lines), *list_notes(runs, titles), f"The runs are in {directories}."]


def _is_domainbed(section: Section) -> bool:
    return section.first_run.task == "domainbed"


def _get_label_cells(section: Section, entry: Entry) -> Row:
    models = {"classifier": entry.run.classifier, "enhancer": entry.run.enhancer}
    cells: Row = {
        role.title(): model.name if model else ""
        for role, model in models.items()
        if section.has_multiple_models(role)
    }
    return cells | {"Method": str(section.get_label(entry))}


def _get_paper(section: Section) -> Paper:
    return TTTFLOW_PAPER if section.first_run.task == "episodic" else TECA_PAPER


def _compute_gain(entry: Entry, baseline: Entry | None) -> Number | None:
    if baseline is None:
        return None
    gain = baseline.error - entry.error
    return Number(gain.value, gain.standard_error)


def _compute_accuracies(run: RunResult) -> list[Number]:
    """Returns each domain's accuracy, and then their mean.

    As in DomainBed, the standard error is the population standard deviation over √trials.
    """
    trials = run.settings["trials"]
    accuracies = 100 - np.reshape([segment.error for segment in run.segments], (-1, trials))
    return [
        Number(values.mean(), values.std() / np.sqrt(trials) if trials > 1 else None, 1)
        for values in (*accuracies, accuracies.mean(0))
    ]
