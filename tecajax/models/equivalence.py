"""Checks that a wrapped `Model` computes the same function as the user's own module."""

import re
from collections.abc import Iterable
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import Partial

from tecajax.errors import InputError, summarize_error
from tecajax.kernels.linen_interception import LayerCall, intercept_layers
from tecajax.models.model import Model

_IMAGE_COUNT = 2
# Both tolerances are relative to the reference's largest output. A 16-bit float has 8 to 11 bits.
_FLOAT32_TOLERANCE = 1e-3
_HALF_PRECISION_TOLERANCE = 2**-4
_INPUT_PERTURBATION = 1e-4


def check_equivalence(
    model: Model, reference: Partial, image_shapes: Iterable[tuple[int, ...]]
) -> None:
    """Raises `InputError` if `model` and `reference` differ on random images.

    Traced values cannot be compared, so nothing is checked under `jit` or for mapped weights.

    Args:
      model: The wrapped model. Its `mean` and `std` are not applied.
      reference: Maps images to the output of the user's module in evaluation mode.
      image_shapes: Candidate (height, width, channels). The first that both accept is used.
    """
    model = model.replace(mean=None, std=None)
    if has_tracer((model, reference)):
        return
    images = _generate_images(model, reference, image_shapes)
    with jax.default_matmul_precision("highest"):
        outputs = _compute_outputs(model, reference, images)
        if has_tracer(outputs):
            return
        actual, expected = (np.asarray(output, np.float64) for output in outputs)
        difference = _compute_max_difference(actual, expected)
        scale = np.abs(expected[np.isfinite(expected)]).max(initial=0)
        if difference <= _FLOAT32_TOLERANCE * scale:
            return
        tolerance = _estimate_rounding_error(model, reference, images, expected, scale)
    if difference > tolerance:
        raise InputError(
            f"The wrapped {model.metadata.name} differs from the original in evaluation mode by "
            f"{difference:.3g}, on outputs up to {scale:.3g}: make it deterministic, and replace "
            "customised normalisation layers or wrap it with from_function."
        )


def resize_features(inputs: jax.Array, feature_count: int) -> jax.Array:
    """Repeats or truncates the last axis, so that a flattened image of any size fits a layer."""
    if inputs.shape[-1] == feature_count:
        return inputs
    return inputs[..., np.arange(feature_count) % inputs.shape[-1]]


def _resize_dense_inputs(call: LayerCall) -> Any:
    if not call.is_defined_by(nn.Dense):
        return call.run_layer()
    kernel = call.layer.get_variable("params", "kernel")
    return call.proceed(resize_features(call.inputs, kernel.shape[0]))


def has_tracer(tree: Any) -> bool:
    """Returns whether any leaf of `tree` is traced, so that its value cannot be read."""
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(tree))


def _generate_images(
    model: Model, reference: Partial, image_shapes: Iterable[tuple[int, ...]]
) -> np.ndarray:
    errors = []
    for image_shape in image_shapes:
        images = np.random.default_rng(0).random((_IMAGE_COUNT, *image_shape), np.float32)
        try:
            with jax.default_matmul_precision("highest"):  # The call then reuses this trace.
                _compute_outputs.trace(model, reference, images)
        except Exception as error:  # The user's code can reject a shape with any exception type.
            errors.append(error)
        else:
            return images
    raise InputError(
        f"{model.metadata.name} could not be compared with its wrapper "
        f"({summarize_error(errors[0])}): check its variables, or give input_size=."
    ) from errors[0]


@jax.jit
def _compute_outputs(
    model: Model, reference: Partial, images: jax.Array
) -> tuple[jax.Array, jax.Array]:
    with intercept_layers(model.network.module, _resize_dense_inputs):
        actual, expected = model.apply(images).output, reference(images)
    if model.network.has_single_logit:
        actual = actual[:, 1:]
    if actual.shape != expected.shape:
        raise ValueError(f"expected output shape {expected.shape}, got {actual.shape}")
    return actual.astype(jnp.float32), expected.astype(jnp.float32)


def _compute_max_difference(actual: np.ndarray, expected: np.ndarray) -> float:
    """Ignores the elements where `expected` is not finite."""
    is_finite = np.isfinite(expected)
    differences = np.abs(actual[is_finite] - expected[is_finite])
    return float(np.nan_to_num(differences, nan=np.inf, posinf=np.inf).max(initial=0))


def _estimate_rounding_error(
    model: Model, reference: Partial, images: np.ndarray, expected: np.ndarray, scale: float
) -> float:
    """Bounds the difference that rounding explains in 16-bit, quantised or chaotic networks."""
    jaxpr = _compute_outputs.trace(model, reference, images).jaxpr
    uses_half_precision = re.search(r":b?f16\[", str(jaxpr))
    tolerance = _HALF_PRECISION_TOLERANCE if uses_half_precision else _FLOAT32_TOLERANCE
    noise = np.random.default_rng(1).normal(0, _INPUT_PERTURBATION, images.shape)
    _, perturbed = _compute_outputs(model, reference, (images + noise).astype(np.float32))
    return tolerance * scale + 2 * _compute_max_difference(np.asarray(perturbed), expected)
