"""`evaluate_method`: the `ctta` benchmark on Python objects."""

import contextlib
import dataclasses
import numbers
import os
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jax.typing import ArrayLike

from tecajax.core.pipeline import check_roles
from tecajax.data.datasets.registry import DATASETS, DatasetSpec
from tecajax.data.image_set import from_arrays
from tecajax.errors import InputError, check_choice
from tecajax.evaluation.assignments import format_assignment
from tecajax.evaluation.benchmark import ResourceCache
from tecajax.evaluation.corrupted_benchmark import CorruptedBenchmark
from tecajax.evaluation.experiment import OUTPUT_PATTERNS, run_experiment
from tecajax.evaluation.flags import Flag, list_flags
from tecajax.evaluation.grid import GRID_FIELDS, build_seed_groups
from tecajax.evaluation.identity import build_identity, build_program_identity
from tecajax.evaluation.results import RunResult
from tecajax.evaluation.settings import CttaSettings
from tecajax.method import Method
from tecajax.methods.user_methods import MethodSource, register_temporarily
from tecajax.models.model import Model, hash_arrays
from tecajax.runtime.hosts import mirror_output_directory

_ARRAYS_DATASET = "arrays"
_FIELDS_FROM_ARGUMENTS = ("method", "model", "enhancer", "teca", "dataset", "set")
_ACCEPTED_TYPES: dict[type, Any] = {
    int: numbers.Integral,
    float: numbers.Real,
    Path: (str, os.PathLike),
}


def evaluate_method(
    method: MethodSource,
    classifier: Model,
    dataset: str | tuple[ArrayLike, ArrayLike],
    *,
    enhancer: Model | None = None,
    task: str = "standard",
    seed: int | Sequence[int] = 0,
    lr: float | Sequence[float] | None = None,
    options: Mapping[str, Any] | None = None,
    name: str | None = None,
    output_directory: str | os.PathLike[str] | None = None,
    **settings: Any,
) -> list[RunResult]:
    """Evaluates a method on a labelled stream, as `tecajax ctta` does.

    Args:
      method: A `Method`, which runs as it is; or a factory, whose arguments are supplied as
        `register_method` describes; or a value of `--method`, such as "source,tent".
      classifier: Any classifier. One from a `from_` function needs an integer `input_size`.
      dataset: A value of `--dataset`, such as "demo" or "folder"; or a pair of uint8 RGB images of
        shape (N, height, width, 3) and their N integer labels, which are the classifier's output
        indices. The images of a pair are shuffled and corrupted like those of any clean data set.
      enhancer: The enhancer, which adds TECA, or `None` to run without it.
      task: The stream order: any value of `--task`.
      seed: The seed, 0 or more, or a list with one for each run.
      lr: The learning rate, 0 or more, or a list with one per run. `None` selects the preset's.
      options: The values of `--set` by key. A list gives one run per item, unless the option itself
        takes a list; then a list of lists does.
      name: The name of a `Method` or a factory in the results. `None` selects that of the class or
        the function.
      output_directory: The directory to write, which `tecajax report` reads and from which the same
        call resumes. `None` keeps no files.
      **settings: Other flags of `ctta`, with underscores, such as `data_dir`, `corruptions`,
        `severity`, `samples`, `batch_size` and `mask_classes`. A list of texts is joined with
        commas.

    Returns:
      One result for each seed, method and combination of listed values, in that order.

    Example:
      >>> import tecajax
      >>> classifier = tecajax.load_classifier("demo")
      >>> settings = {"corruptions": "fog", "samples": 24, "batch_size": 16}
      >>> runs = evaluate_method("bn_adapt", classifier, "demo", seed=[0, 1], **settings)
      >>> [(run.title, run.seed) for run in runs]
      [('BN Adapt', 0), ('BN Adapt', 1)]
    """
    check_roles(classifier, enhancer)
    if classifier.metadata.input_size is None and classifier.metadata.sha256 is None:
        raise InputError(
            f"The image size of {classifier.metadata.name} is unknown: wrap it with input_size=, "
            "as one integer."
        )
    if isinstance(method, Method) and (lr is not None or "optimizer" in (options or {})):
        raise InputError("A Method already has its optimiser: pass a factory to choose another.")
    values = _convert_settings({"task": task, "seed": seed, "lr": lr, **settings})
    values["set"] = [format_assignment(*item) for item in (options or {}).items()]
    values |= {"model": classifier.metadata.name, "teca": enhancer is not None}
    values["enhancer"] = enhancer and enhancer.metadata.name
    if not isinstance(dataset, str):  # Its labels are indices, even if class names are numbers.
        metadata = dataclasses.replace(classifier.metadata, classes=None, names=None)
        classifier = classifier.replace(metadata=metadata)
    cache = ResourceCache(_with_hash(classifier), enhancer and _with_hash(enhancer))

    with contextlib.ExitStack() as stack:
        values["method"] = stack.enter_context(register_temporarily(method, name))
        values["dataset"] = stack.enter_context(_register_dataset(dataset, classifier))
        groups = build_seed_groups(CttaSettings, values)
        if output_directory is None:
            directory = Path(stack.enter_context(tempfile.TemporaryDirectory()))
            return run_experiment(groups, CorruptedBenchmark, directory, cache, build_identity)
        output = Path(output_directory).expanduser()
        directory = stack.enter_context(mirror_output_directory(output, OUTPUT_PATTERNS))
        return run_experiment(groups, CorruptedBenchmark, directory, cache, build_program_identity)


def _convert_settings(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the validated values of `settings` that are not None, as the parser would."""
    flags = {
        f.name: f for f in list_flags(CttaSettings, {}) if f.name not in _FIELDS_FROM_ARGUMENTS
    }
    values: dict[str, Any] = {}
    for name, value in settings.items():
        check_choice("argument of evaluate_method", name, flags)
        if value is None:
            continue
        items = list(value) if isinstance(value, list | tuple | range | np.ndarray) else None
        if name in GRID_FIELDS and items != []:
            values[name] = [_convert_value(flags[name], item) for item in items or [value]]
        elif flags[name].value_type is str and items:
            values[name] = ",".join(_convert_value(flags[name], item) for item in items)
        else:
            values[name] = _convert_value(flags[name], value)
    return values


def _convert_value(flag: Flag, value: Any) -> Any:
    value_type = flag.value_type
    if not isinstance(value, _ACCEPTED_TYPES.get(value_type, value_type)):
        raise InputError(
            f"{flag.name}={value!r:.32} is not valid: give a value of type {value_type.__name__}."
        )
    converted = Path(value).expanduser() if value_type is Path else value_type(value)
    flag.check_range(converted)
    return converted


def _with_hash(model: Model) -> Model:
    """Gives a model without a weights file the hash of its arrays, by which reports identify it."""
    sha256 = model.metadata.sha256 or hash_arrays(jax.tree.leaves(model))
    return model.replace(metadata=dataclasses.replace(model.metadata, sha256=sha256))


@contextlib.contextmanager
def _register_dataset(dataset: Any, classifier: Model) -> Iterator[str]:
    """Yields the name under which `dataset` is registered inside the context."""
    if isinstance(dataset, str):
        yield dataset
        return
    images, labels = _check_arrays(dataset)
    image_set = from_arrays("The dataset", images, labels, classifier.network.num_classes or 0)
    DATASETS[_ARRAYS_DATASET] = DatasetSpec(_ARRAYS_DATASET, lambda request, split: image_set)
    try:
        yield _ARRAYS_DATASET
    finally:
        del DATASETS[_ARRAYS_DATASET]


def _check_arrays(dataset: Any) -> tuple[np.ndarray, np.ndarray]:
    if not isinstance(dataset, tuple | list) or len(dataset) != 2:
        raise InputError(
            f"dataset is a {type(dataset).__name__}: give a data set's name, or (images, labels)."
        )
    images, labels = map(np.asarray, dataset)
    if images.dtype != np.uint8 or images.ndim != 4 or images.shape[3] != 3 or not images.size:
        raise InputError(
            f"The dataset's images are {images.dtype} of shape {images.shape}: give uint8 of shape "
            "(N, height, width, 3)."
        )
    if labels.dtype.kind not in "iu" or labels.shape != images.shape[:1]:
        raise InputError(
            f"The dataset's labels are {labels.dtype} of shape {labels.shape}: give "
            f"{len(images)} integers."
        )
    return images, labels
