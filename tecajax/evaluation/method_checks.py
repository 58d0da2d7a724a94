"""`check_method`, and the checks that run a method."""

import functools
import operator
import tempfile
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import numpy as np
from jax.typing import ArrayLike

from tecajax.core.adaptation import State, adapt_step
from tecajax.core.pipeline import check_roles
from tecajax.data.image_set import from_arrays
from tecajax.errors import InputError, summarize_error
from tecajax.evaluation.assignments import format_assignment
from tecajax.evaluation.contract import structure
from tecajax.evaluation.contract.comparison import StepResult, find_difference
from tecajax.evaluation.contract.structure import build_contract_error
from tecajax.evaluation.contract.toy_problem import build_toy_classifier, draw_toy_images
from tecajax.evaluation.run_config import build_run_configs
from tecajax.evaluation.settings import AdaptationSettings
from tecajax.methods.presets import PRESETS
from tecajax.methods.user_methods import MethodSource, register_temporarily
from tecajax.models.model import Model
from tecajax.models.pixels import check_images, pad_batch
from tecajax.models.preprocessing import get_size_family
from tecajax.storage.states import restore, save

_IMAGES_PER_BATCH = 8
_PADDED_BATCH_SIZE = 16
_DEVICE_COUNT = 4  # Two devices hold the images, and two only padding.
_AXIS_NAME = "devices"


def check_method(
    method: MethodSource,
    classifier: Model | None = None,
    *,
    enhancer: Model | None = None,
    images: ArrayLike | None = None,
    options: Mapping[str, Any] | None = None,
) -> None:
    """Checks a method against the contract that the commands and JAX's transformations rely on.

    It adapts on batches of 8 images. Padding a batch must not change a step's result, and neither
    must splitting it over four devices, which are simulated with `vmap`. A saved and restored state
    must continue identically. All steps, and all calls of a factory, must share one compilation.

    Args:
      method: A factory or a value of `--method`, which receives the arguments that a command
        supplies; or a `Method`, which omits the checks that compare two calls of a factory.
      classifier: The classifier to adapt. `None` selects a tiny ResNet with random weights, ten
        classes and inputs of 8 × 8 pixels.
      enhancer: An enhancer, to check the method with TECA, or `None`.
      images: At least 16 uint8 RGB images, NHWC, on which the method updates at least once. They
        also serve as source images. `None` selects 32 random images.
      options: One value for each of some keys of `--set`.

    Raises:
      InputError: If the method fails a check. The message names the check, the value that differs
        and the usual remedy. An exception inside the method propagates unchanged.

    Example:
      >>> import tecajax
      >>> check_method(tecajax.methods.tent)
    """
    classifier = build_toy_classifier() if classifier is None else classifier
    check_roles(classifier, enhancer)
    array = _check_images(
        draw_toy_images(classifier.metadata.input_size or 32) if images is None else images
    )
    starts = range(0, len(array) - _IMAGES_PER_BATCH + 1, _IMAGES_PER_BATCH)
    batches = [array[start : start + _IMAGES_PER_BATCH] for start in starts]
    with register_temporarily(method) as name, jax.default_matmul_precision("highest"):
        init_state = _make_state_factory(name, classifier, enhancer, array, options or {})
        state, other_state = init_state(), init_state()
        first_batch = _pad_images(batches[0])
        structure.check_memory_structure(state, *first_batch)
        structure.check_stable_types(state, *first_batch)
        structure.check_equal_static_fields(state, other_state)
        structure.check_pure_trace(state, *first_batch)

        results = _run_stream(state, batches)
        states = [state, *(next_state for next_state, _ in results[:-1])]
        for before, batch, expected in zip(states, batches, results, strict=True):
            _check_padding(before, batch, expected)
            _check_devices(before, batch, expected)
        _check_restoration(states[-1], other_state, batches[-1], results[-1])
        _check_updates(results)


def _check_images(images: ArrayLike) -> np.ndarray:
    array = np.asarray(check_images(images))
    if array.dtype != np.uint8 or len(array) < 2 * _IMAGES_PER_BATCH:
        raise InputError(
            f"images has {len(array)} {array.dtype} images: give at least {2 * _IMAGES_PER_BATCH}, "
            "as uint8."
        )
    return array


def _make_state_factory(
    name: str,
    classifier: Model,
    enhancer: Model | None,
    images: np.ndarray,
    options: Mapping[str, Any],
) -> Callable[[], State]:
    """Returns a function that calls the method's factory and `init`, as a command does."""
    assignments = [format_assignment(*item) for item in options.items()]
    settings = AdaptationSettings(method=name, teca=enhancer is not None, set=assignments)
    config, *other_configs = build_run_configs([settings])[0]
    if other_configs:
        raise InputError(f"{name!r} names several methods: check one at a time.")
    preset = PRESETS[get_size_family(images.shape[1])]
    values = config.resolve_options(preset, None, _IMAGES_PER_BATCH)
    source = from_arrays("images", images, np.zeros(len(images), int), 1)
    arguments = (values, classifier, enhancer, source, _IMAGES_PER_BATCH, settings)
    return functools.partial(config.build_initial_state, *arguments)


def _pad_images(images: np.ndarray) -> tuple[Any, Any]:
    return pad_batch(images, _PADDED_BATCH_SIZE)


def _run_stream(state: State, batches: Sequence[np.ndarray]) -> list[StepResult]:
    """Returns the reference results: each batch without padding, on one device."""
    results = []
    for index, images in enumerate(batches):
        state, info = adapt_step(state, images)
        results.append((state, info))
        for name in ("logits", "loss"):
            if not np.isfinite(getattr(info, name)).all():
                raise build_contract_error(
                    state,
                    "finiteness",
                    f"info.{name} is not finite on batch {index}. Avoid a division by zero when no "
                    "image is selected, as tecajax.losses.masked_mean does, and log(0).",
                )
    return results


def _check_padding(state: State, images: np.ndarray, expected: StepResult) -> None:
    if difference := find_difference(state, adapt_step(state, *_pad_images(images)), expected):
        raise build_contract_error(
            state,
            "mask",
            f"when the batch is padded, {difference}. Exclude the rows where batch.mask is false "
            "from every sum, mean and count, as tecajax.losses.masked_mean does.",
        )


def _check_devices(state: State, images: np.ndarray, expected: StepResult) -> None:
    shards = [x.reshape(_DEVICE_COUNT, -1, *x.shape[1:]) for x in _pad_images(images)]
    remedy = (
        "Use batch.pixels, batch.mask and batch.forward, which cover all devices, instead of the "
        "local rows, and batch.minimize or batch.compute_gradients instead of jax.grad."
    )
    try:
        states, infos = jax.device_get(_step_on_devices(state, *shards))
    except (AssertionError, TypeError, ValueError) as error:  # The types of a shape mismatch.
        message = f"a step on {_DEVICE_COUNT} devices fails ({summarize_error(error)}). {remedy}"
        raise build_contract_error(state, "device", message) from error
    rows = {name: np.concatenate(getattr(infos, name)) for name in ("logits", "valid", "selected")}
    for device in range(_DEVICE_COUNT):
        replica, info = jax.tree.map(operator.itemgetter(device), (states, infos))
        actual = (state.replace(**replica), info._replace(**rows))
        if difference := find_difference(state, actual, expected):
            message = (
                f"when the batch is split over {_DEVICE_COUNT} devices, {difference}. {remedy}"
            )
            raise build_contract_error(state, "device", message)


@jax.jit
def _step_on_devices(state: State, images: jax.Array, mask: jax.Array) -> Any:
    """Runs the collectives of `pmap` under `vmap`, which needs only one real device."""

    def step_replica(images: jax.Array, mask: jax.Array) -> Any:
        after, info = adapt_step(state, images, mask, axis_name=_AXIS_NAME)
        return {
            name: getattr(after, name) for name in ("params", "optimizer_state", "memory")
        }, info

    return jax.vmap(step_replica, axis_name=_AXIS_NAME)(images, mask)


def _check_restoration(state: State, like: State, images: np.ndarray, expected: StepResult) -> None:
    with tempfile.TemporaryDirectory() as directory:
        save(directory, state)
        restored = restore(directory, like)
    if difference := find_difference(state, adapt_step(restored, images), expected):
        raise build_contract_error(
            state,
            "save and restore",
            f"after a restore into a new state, {difference}. A method's fields are not saved, so "
            "they must be equal in every call: seed the factory's random numbers, or keep such "
            "values in the memory.",
        )


def _check_updates(results: Sequence[StepResult]) -> None:
    state, _ = results[-1]
    if state.method.optimizer is not None and not any(info.updated for _, info in results):
        raise build_contract_error(
            state,
            "update",
            f"none of {len(results)} steps updated the parameters, so its update is unchecked. "
            "Give options= or images= with which it selects images and updates sooner. If it "
            "already does, its gradient is not finite.",
        )
