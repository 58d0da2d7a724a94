"""Groups finished runs by protocol, and finds each run's baselines within its group."""

import collections
import dataclasses
import functools
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from tecajax.errors import InputError
from tecajax.evaluation.identity import count_planned_runs
from tecajax.evaluation.results import RESULTS_FILE, RunResult, read_runs
from tecajax.reporting.entries import (
    Assignments,
    Entry,
    PipelineKey,
    differ_only_in_seed,
    format_assignments,
    list_changed_keys,
    read_entry,
)

_KEY_LABELS = {
    "data.corruptions": "origin of the corruptions",
    "data.images": "image fingerprint",
    "data.masked_to_classes": "class masking",
}


class RunLabel(NamedTuple):
    """A run's title, and what distinguishes it in its section. `str` gives the display name."""

    title: str
    assignments: Assignments
    directory: Path | None

    def __str__(self) -> str:
        details = format_assignments(self.assignments)
        details += [f"from {self.directory}"] if self.directory else []
        return self.title + (f" ({', '.join(details)})" if details else "")


@dataclasses.dataclass(frozen=True, eq=False)
class Section:
    """The runs of one protocol, over all seeds. Every `entry` argument must be one of `entries`."""

    entries: Sequence[Entry]

    @property
    def first_run(self) -> RunResult:
        return self.entries[0].run

    @property
    def seeds(self) -> list[int]:
        """The distinct seeds, in increasing order."""
        return sorted({entry.seed for entry in self.entries})

    @functools.cached_property
    def variants(self) -> list[list[Entry]]:
        """The runs of each table row, which differ only in their seed.

        Rows are grouped by classifier. Within a group, TECA's and TTTFlow's come first.
        """
        variants = collections.defaultdict(list)
        seen_keys: list[object] = []
        for entry in self.entries:
            key = (entry.run.method, self.get_label(entry), entry.pipeline)
            variants[key, seen_keys.count((key, entry.seed))].append(entry)  # A run can repeat.
            seen_keys.append((key, entry.seed))
        classifiers = [entry.pipeline.classifier for entry in self.entries]

        def get_sort_key(entries: Sequence[Entry]) -> tuple[int, bool]:
            is_own_method = entries[0].run.teca or entries[0].run.method == "tttflow"
            return classifiers.index(entries[0].pipeline.classifier), not is_own_method

        return sorted(variants.values(), key=get_sort_key)

    def list_first_entries(self) -> list[Entry]:
        """Returns the first seed's run of each of `variants`."""
        return [entries[0] for entries in self.variants]

    def has_multiple_models(self, role: str) -> bool:
        """Returns whether the weights of `role`, "classifier" or "enhancer", differ among runs."""
        return len({getattr(entry.pipeline, role) for entry in self.entries} - {None}) > 1

    def get_label(self, entry: Entry) -> RunLabel:
        """Returns the label of `entry`. It has a directory only if another run looks identical."""
        peers = [other for other in self.entries if other.run.method == entry.run.method]
        options = [
            (key, value)
            for key, value in entry.options.items()
            if any(peer.options.get(key) != value for peer in peers)
        ]
        is_ambiguous = any(
            peer is not entry
            and _get_label_key(peer) == _get_label_key(entry)
            and (peer.seed == entry.seed or peer.pipeline != entry.pipeline)
            for peer in peers
        )
        directory = entry.directory if is_ambiguous else None
        return RunLabel(entry.run.title, (*entry.pipeline.switches, *options), directory)

    def find_without_enhancer(self, entry: Entry) -> Entry | None:
        """Returns the base method's run for a TECA run, and Source for Input Adapt."""
        if not entry.run.enhancer:
            return None
        method = "source" if entry.run.method == "input_adapt" else entry.run.method
        return self._find_run(entry, method, entry.options, PipelineKey(entry.pipeline.classifier))

    def find_default_teca(self, entry: Entry) -> Entry | None:
        """Returns the run with TECA's default switches, for a run that changed one."""
        if not entry.pipeline.switches:
            return None
        pipeline = entry.pipeline._replace(switches=())
        return self._find_run(entry, entry.run.method, entry.options, pipeline)

    def find_input_adapt(self, entry: Entry) -> Entry | None:
        """Returns Input Adapt for a TECA run, if some run updates only one of the two models."""
        has_partial_update = any("update" in dict(e.pipeline.switches) for e in self.entries)
        if not (entry.run.teca and has_partial_update):
            return None
        return self._find_run(entry, "input_adapt", {}, entry.pipeline._replace(switches=()))

    def _find_run(
        self, entry: Entry, method: str, options: Mapping[str, Any], pipeline: PipelineKey
    ) -> Entry | None:
        """Returns a matching run of the same seed, preferably from the directory of `entry`."""
        expected = (method, options, pipeline)
        peers = [other for other in self.entries if other.seed == entry.seed]
        matches = [e for e in peers if (e.run.method, e.options, e.pipeline) == expected]
        return min(matches, key=lambda other: other.directory != entry.directory, default=None)


def read_sections(directories: Iterable[Path]) -> tuple[list[Section], list[str]]:
    """Reads the runs in `directories`, of which there must be at least one.

    Returns:
      A section per protocol, and notices of unfinished experiments and of protocol differences.
    """
    entries_by_protocol, notices = collections.defaultdict(list), []
    for directory in {directory.resolve(): directory for directory in directories}.values():
        if not (path := directory / RESULTS_FILE).is_file():
            raise InputError(f"{directory} has no {RESULTS_FILE}: give a benchmark's --output.")
        if not (runs := read_runs(directory)):
            raise InputError(f"{path} has no runs: finish the experiment.")
        try:
            for entry in [read_entry(directory, run) for run in runs]:
                entries_by_protocol[repr(sorted(entry.protocol.items()))].append(entry)
        except (AttributeError, KeyError, TypeError) as error:
            raise InputError(f"{path} is damaged, at {error}: restore the file.") from error
        if (run_count := count_planned_runs(directory)) > len(runs):
            notices.append(f"{directory} is unfinished: it has {len(runs)} of {run_count} runs.")

    sections = [Section(entries) for entries in _merge_seeds(entries_by_protocol.values())]
    first, *others = (section.entries[0].protocol for section in sections)
    for number, protocol in enumerate(others, 2):
        keys = list_changed_keys(protocol, first)
        labels = ", ".join(_KEY_LABELS.get(key, key.removeprefix("data.")) for key in keys)
        notices.append(
            f"Protocol {number} differs from protocol 1 in: {labels}. Its runs are compared only "
            "with each other."
        )
    return sections, notices


def _merge_seeds(groups: Iterable[list[Entry]]) -> list[list[Entry]]:
    """Concatenates those of `groups`, each of one protocol, that differ only in their seed."""
    clusters: list[list[list[Entry]]] = []
    for group in groups:
        for cluster in clusters:
            if all(differ_only_in_seed(other[0], group[0]) for other in cluster):
                cluster.append(group)
                break
        else:
            clusters.append([group])
    return [[entry for group in cluster for entry in group] for cluster in clusters]


def _get_label_key(entry: Entry) -> tuple[Any, ...]:
    model_names = [model.name for model in entry.run.models]
    return entry.run.teca, entry.pipeline.switches, entry.options, model_names
