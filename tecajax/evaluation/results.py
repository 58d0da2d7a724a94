"""The results of an experiment, and their conversion to and from `results.json`.

Field names are the stored keys. A field with a default is optional: it is omitted from the file
while it has that value. Errors and shares are in percent, and entropies in nats.
"""

import dataclasses
import enum
import statistics
from collections.abc import Mapping, Sequence
from pathlib import Path
from types import NoneType
from typing import Any, Self, get_args

from tecajax.errors import InputError
from tecajax.methods.registry import METHODS
from tecajax.storage.files import read_json, write_json
from tecajax.storage.formats import RESULTS_VERSION

RESULTS_FILE = "results.json"


class Absent(enum.Enum):
    """The default of an optional field that can also be stored as null."""

    ABSENT = enum.auto()


@dataclasses.dataclass(frozen=True, kw_only=True)
class JsonRecord:
    """Base class for dataclasses that are stored as JSON objects.

    Attributes:
      extras: The stored keys that have no field, which are written back unchanged.
    """

    extras: Mapping[str, Any] = dataclasses.field(default_factory=dict)

    @classmethod
    def from_json(cls, stored: Mapping[str, Any]) -> Self:
        """Converts the JSON object `stored`. Raises `KeyError` if a required value is missing."""
        extras, values = {**stored}, {}
        for field in dataclasses.fields(cls)[1:]:
            if field.name in stored or field.default is dataclasses.MISSING:
                values[field.name] = _decode_value(extras.pop(field.name), field.type)
                if values[field.name] is None and NoneType not in get_args(field.type):
                    raise KeyError(field.name)
        return cls(extras=extras, **values)

    def to_json(self) -> dict[str, Any]:
        """Returns the JSON object, as the inverse of `from_json`."""
        fields = [f for f in dataclasses.fields(self)[1:] if getattr(self, f.name) is not f.default]
        return {f.name: _encode_value(getattr(self, f.name)) for f in fields} | {**self.extras}


@dataclasses.dataclass(frozen=True, kw_only=True)
class SegmentResult(JsonRecord):
    """The metrics of one segment. `extras` has its tags, such as "order", "seed" and "supports".

    Attributes:
      name: The corruption or the domain.
      severity: From 1 to 5, or 0 without a corruption.
      samples: The number of images.
      error: The share of wrong predictions.
      enhanced_share: The share of predictions that came from the enhanced image.
      entropy: The mean entropy of the finite predictions.
      updates: The number of steps that updated the parameters.
      restarts: The number of resets to the source parameters.
      trust: The mean weight of the adapted model in a prediction, in [0, 1].
      not_finite: The number of images whose logits were not finite.
      shift: The mean shift score, if the run had a flow.
    """

    name: str
    severity: int
    samples: int
    error: float
    enhanced_share: float
    entropy: float | None = None
    updates: int
    restarts: int | None = None
    trust: float | None = None
    not_finite: int
    shift: float | None = None


@dataclasses.dataclass(frozen=True, kw_only=True)
class Collapse(JsonRecord):
    """An interval in which the predictions collapsed onto one class.

    Attributes:
      first: The 1-based index of its first image in the stream.
      last: The 1-based index of its last image.
      recovered: Whether the interval ended before the stream did.
      segment: The name of the first image's segment.
      image: The name of the first image.
    """

    first: int
    last: int
    recovered: bool
    segment: str
    image: str


@dataclasses.dataclass(frozen=True, kw_only=True)
class ModelRecord(JsonRecord):
    """A model that a run used.

    Attributes:
      name: The name under which it was loaded.
      sha256: The hash of its weights file.
      parameters: The number of parameters.
      blind: For an enhancer, whether it was trained without the test corruptions; None if unknown.
      recipe: The training configuration, if the file has one.
    """

    name: str
    sha256: str | None
    parameters: int | None = None
    blind: bool | Absent | None = Absent.ABSENT
    recipe: Mapping[str, Any] | None


@dataclasses.dataclass(frozen=True, kw_only=True)
class FisherRecord(JsonRecord):
    """A Fisher estimate: the number of source `images`, and its `largest` entry."""

    images: int
    largest: float


@dataclasses.dataclass(frozen=True, kw_only=True)
class ClassSubset(JsonRecord):
    """A data set that has only some of the classifier's classes.

    Attributes:
      class_count: The number of classes of the data set.
      model_class_count: The number of outputs of the classifier, before any masking.
      kept_indices: The classifier's outputs that masking kept, in increasing order, or None without
        masking. Labels and predictions are indices into this list.
    """

    class_count: int
    model_class_count: int
    kept_indices: Sequence[int] | None


@dataclasses.dataclass(frozen=True, kw_only=True)
class ExampleRow(JsonRecord):
    """One segment's examples. `confidence` and `correct` are indexed by branch, then by image.

    Branch 0 is the original image and branch 1 the enhanced image.
    """

    segment: str
    severity: int
    images: Sequence[str]
    confidence: Sequence[Sequence[float]]
    correct: Sequence[Sequence[bool]]


@dataclasses.dataclass(frozen=True, kw_only=True)
class ExampleGrid(JsonRecord):
    """The PNG `file` of example images, which has two rows of tiles for each of `rows`."""

    file: str
    rows: Sequence[ExampleRow]


@dataclasses.dataclass(frozen=True, kw_only=True)
class RunResult(JsonRecord):
    """The result of one method on one stream. Older releases lack some of the optional fields.

    Attributes:
      method: The method's registered name, or its `module:factory` reference.
      method_title: The display name of a method that is not built in.
      teca: Whether the method was combined with TECA.
      mean_error: The mean of the segments' errors.
      calibration_error: The expected calibration error (ECE) over all images.
      collapses: The intervals of collapse, in stream order.
      enhanced_share: The mean of the segments' enhanced shares.
      entropy: The mean of the segments' entropies.
      images_per_second: The throughput, including data loading and compilation.
      seconds: The duration of the stream, including data loading and compilation.
      step_seconds_per_image: The mean time of the steps after the first; None if there are none.
      segments: The metrics of each segment.
      predictions: The name of the CSV file of predictions.
      settings: The command's flags, with defaults resolved, and this run's seed and `lr`.
      options: The method's options and TECA's switches, with defaults resolved. For a user's
        method, "code_hash" identifies its source files.
      overrides: The values that this run took from the lists of `--lr` and `--set`, if any.
      classifier: The classifier.
      enhancer: The enhancer, if the run used one.
      flow: The normalising flow, if the run used one.
      head: The self-supervised head, if the run used one.
      data: The provenance and the fingerprint of the images.
      preprocessing: The input size and the resize method.
      class_subset: The data set's share of the classifier's classes, unless it has all.
      fisher: The Fisher estimate, if the method needs one.
      versions: The version of Python and of each package.
      devices: The hardware.
      examples: The example images, in the first run of each enhancer and data set.
    """

    method: str
    method_title: str | None = None
    teca: bool
    mean_error: float
    calibration_error: float | None = None
    collapses: Sequence[Collapse] | None = None
    enhanced_share: float
    entropy: float | None = None
    images_per_second: float
    seconds: float
    step_seconds_per_image: float | Absent | None = Absent.ABSENT
    segments: Sequence[SegmentResult]
    predictions: str
    settings: Mapping[str, Any]
    options: Mapping[str, Any]
    overrides: Mapping[str, Any] | None = None
    classifier: ModelRecord
    enhancer: ModelRecord | None
    flow: ModelRecord | None = None
    head: ModelRecord | None = None
    data: Mapping[str, Any]
    preprocessing: Mapping[str, Any] | None = None
    class_subset: ClassSubset | None = None
    fisher: FisherRecord | None
    versions: Mapping[str, str]
    devices: Mapping[str, Any]
    examples: ExampleGrid | None = None

    @property
    def title(self) -> str:
        """The display name, such as "Tent+TECA"."""
        return format_run_title(self.method, self.teca, self.method_title)

    @property
    def seed(self) -> int:
        """The seed of the stream and of the method."""
        return self.settings["seed"]

    @property
    def task(self) -> str:
        return self.settings["task"]

    @property
    def segment_names(self) -> list[str]:
        """The distinct corruptions or domains, in order of first appearance."""
        return list(dict.fromkeys(segment.name for segment in self.segments))

    @property
    def models(self) -> list[ModelRecord]:
        """The classifier, followed by the enhancer if there is one."""
        return [model for model in (self.classifier, self.enhancer) if model]

    def average_by_segment_name(self, metric: str) -> dict[str, float]:
        """Returns the mean of `metric`, a field of `SegmentResult`, for each of `segment_names`."""
        return {
            name: statistics.fmean(getattr(s, metric) for s in self.segments if s.name == name)
            for name in self.segment_names
        }


def format_run_title(method: str, teca: bool, title: str | None = None) -> str:
    """Returns a run's display name, such as "Tent+TECA" with `teca`.

    Args:
      method: The method's name, which need not be registered.
      teca: Whether the method is combined with TECA.
      title: The method's title. None selects the registered one, or else `method`.
    """
    title = title or (METHODS[method].title if method in METHODS else method)
    return title + ("+TECA" if teca else "")


def read_runs(directory: Path) -> list[RunResult]:
    """Reads the finished runs from `results.json` in `directory`."""
    path = directory / RESULTS_FILE
    try:
        return [RunResult.from_json(run) for run in read_json(path, RESULTS_VERSION)["runs"]]
    except (KeyError, TypeError) as error:
        raise InputError(f"{path} is damaged, at {error}: restore the file.") from error


def write_runs(directory: Path, runs: Sequence[RunResult]) -> None:
    """Atomically replaces `results.json` in `directory` with `runs`."""
    write_json(directory / RESULTS_FILE, {"version": RESULTS_VERSION, "runs": _encode_value(runs)})


def _decode_value(value: Any, annotation: Any) -> Any:
    record_type = _find_record_type(annotation)
    if record_type is None or value is None:
        return value
    if isinstance(value, list):
        return [record_type.from_json(item) for item in value]
    return record_type.from_json(value)


def _encode_value(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return [_encode_value(item) for item in value]
    return value.to_json() if isinstance(value, JsonRecord) else value


def _find_record_type(annotation: Any) -> type[JsonRecord] | None:
    if isinstance(annotation, type) and issubclass(annotation, JsonRecord):
        return annotation
    return next(filter(None, map(_find_record_type, get_args(annotation))), None)
