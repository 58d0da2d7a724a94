"""A finished run with its predictions, and the keys by which reports compare runs."""

import dataclasses
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from tecajax.errors import InputError
from tecajax.evaluation.assignments import SWITCHES
from tecajax.evaluation.predictions import Predictions, read_predictions
from tecajax.evaluation.results import RESULTS_FILE, RunResult
from tecajax.evaluation.settings import remove_path_settings
from tecajax.reporting.uncertainty import Estimate, estimate_mean_error

Assignments = tuple[tuple[str, Any], ...]

_PER_RUN_SETTINGS = ("method", "teca", "lr", "dtype", "mask_classes")  # `data` has masking.
_DATA_PATHS = ("data_dir", "image_list", "frost_dir")


class PipelineKey(NamedTuple):
    """The hashes of a run's models, and those of TECA's switches that are not at their default."""

    classifier: str | None
    enhancer: str | None = None
    switches: Assignments = ()


@dataclasses.dataclass(frozen=True, eq=False)
class Entry:
    """A `run` from `directory`, with its `predictions` and the estimate of its mean `error`."""

    directory: Path
    run: RunResult
    predictions: Predictions
    error: Estimate

    @property
    def options(self) -> dict[str, Any]:
        """The method's options, without TECA's switches."""
        return {key: value for key, value in self.run.options.items() if key not in SWITCHES}

    @property
    def seed(self) -> int:
        return self.run.seed

    @property
    def pipeline(self) -> PipelineKey:
        run = self.run
        defaults = {"logit_switching": True, "spus": True, "update": "both"}
        if run.options.get("update") != "classifier":  # Otherwise FBNS has no effect.
            defaults["fbns"] = run.method != "bn_adapt"
        changed_keys = [key for key in defaults if run.teca and run.options[key] != defaults[key]]
        switches = tuple((key, run.options[key]) for key in changed_keys)
        enhancer = run.enhancer.sha256 if run.enhancer else None
        return PipelineKey(run.classifier.sha256, enhancer, switches)

    @property
    def protocol(self) -> dict[str, Any]:
        """The values that must be equal for two runs to be compared image by image."""
        settings = remove_path_settings({**self.run.settings})
        protocol = {key: value for key, value in settings.items() if key not in _PER_RUN_SETTINGS}
        protocol.setdefault("bit_depth", None)  # Release 0.7.0 did not record it.
        if "corruptions" in protocol:
            protocol["corruptions"] = [segment.name for segment in self.run.segments]
        return protocol | {f"data.{key}": value for key, value in self.run.data.items()}


def differ_only_in_seed(first: Entry, second: Entry) -> bool:
    """Returns whether two runs follow one protocol with different seeds.

    A seed changes the image fingerprint, so the same paths identify the same data instead.
    DomainBed's trials already vary the seed.
    """
    changed_keys = set(list_changed_keys(first.protocol, second.protocol))
    if all(first.run.settings.get(key) == second.run.settings.get(key) for key in _DATA_PATHS):
        changed_keys.discard("data.images")
    return changed_keys == {"seed"} and first.run.task != "domainbed"


def list_changed_keys(first: Mapping[str, Any], second: Mapping[str, Any]) -> list[str]:
    """Returns the keys whose values differ, or that only one of the two mappings sets."""
    return [key for key in {**first, **second} if first.get(key) != second.get(key)]


def read_entry(directory: Path, run: RunResult) -> Entry:
    """Reads the predictions of `run` from `directory`. Raises `InputError` if they disagree."""
    path = directory / Path(run.predictions).name
    predictions = read_predictions(path)
    is_complete = len(predictions.is_wrong) == sum(segment.samples for segment in run.segments)
    error = estimate_mean_error(predictions, run.segments) if is_complete else None
    if error is None or not np.isclose(error.value, run.mean_error):
        raise InputError(f"{path} does not agree with {RESULTS_FILE}: restore the file.")
    return Entry(directory, run, predictions, error)


def format_assignments(assignments: Assignments) -> list[str]:
    """Returns each of `assignments` in the syntax of `--set`."""
    return [f"{key}={str(value).lower()}" for key, value in assignments]
