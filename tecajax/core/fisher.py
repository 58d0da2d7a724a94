"""Estimates the diagonal Fisher information on clean images, for EATA's penalty."""

from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax.typing import ArrayLike

from tecajax.core.pipeline import Pipeline, Update, check_roles
from tecajax.errors import InputError
from tecajax.losses import masked_mean
from tecajax.models.model import Model, Params
from tecajax.models.pixels import check_images, check_mask, mask_invalid_images, pad_batch
from tecajax.runtime.collectives import Devices
from tecajax.runtime.memory import check_program_fits
from tecajax.trainable import Selector, normalization_layers, select_parameters


class MaskedBatch(NamedTuple):
    """A padded batch with its mask, such as one that is sharded over devices."""

    images: Any
    mask: Any


def estimate_fisher(
    classifier: Model,
    batches: Iterable[ArrayLike | MaskedBatch],
    *,
    enhancer: Model | None = None,
    trainable: Selector = normalization_layers,
    logit_switching: bool = True,
    fbns: bool = True,
    update: Update = "both",
) -> Params:
    """Estimates the diagonal Fisher information as EATA does.

    F = mean over batches of (∂L/∂θ)², where L is a batch's mean cross-entropy against the model's
    own predicted classes, on batch statistics. The magnitude of F depends on the batch size, so use
    that of the test stream. With an enhancer, the gradient passes through the switch, without SPUS.

    Args:
      classifier: The source classifier that will be passed to `init`.
      batches: At least one NHWC batch of clean, unlabelled images, as uint8 or as floats in [0, 1].
        The paper uses 2,000 images.
      enhancer: The source enhancer that will be passed to `init`, or `None` without TECA.
      trainable: The selector of the parameters, which must include those that the method adapts.
      logit_switching: Whether each image keeps the more confident of its two predictions.
      fbns: Whether the enhancer uses frozen BatchNorm statistics.
      update: The model that adapts: "both", "classifier" or "enhancer".

    Returns:
      A tree with the structure of `State.params`, for `methods.eata(fisher=...)`.

    Reference:
      Niu et al., "Efficient Test-Time Model Adaptation without Forgetting", ICML 2022.
    """
    check_roles(classifier, enhancer)
    pipeline = Pipeline.from_models(classifier, enhancer, "batch", logit_switching, fbns, update)
    params = select_parameters(pipeline.get_adaptable_models(), trainable)
    total, count = optax.tree.zeros_like(params), 0
    for images, mask in pad_batches(batches):
        arguments = (total, pipeline, params, images, mask)
        if count == 0:
            program = _add_squared_gradient.lower(*arguments)
            check_program_fits(program, len(mask), "The Fisher estimate")
        # Blocking on the result keeps one batch's activations in memory at a time.
        total, has_images = _add_squared_gradient(*arguments)
        count += int(has_images)
    if count == 0:
        raise InputError("The Fisher estimate got no source images: give it clean batches.")
    return jax.tree.map(lambda squares: squares / count, total)


def pad_batches(batches: Iterable[ArrayLike | MaskedBatch]) -> Iterator[MaskedBatch]:
    """Pads each batch to the largest size so far, to avoid recompilation."""
    row_count = 0
    for batch in batches:
        if isinstance(batch, MaskedBatch):
            yield batch
        elif len(images := check_images(batch)) < row_count:
            yield MaskedBatch(*pad_batch(images, row_count))
        else:
            row_count = len(images)
            yield MaskedBatch(images, check_mask(None, row_count))


@jax.jit
def _add_squared_gradient(
    total: Params, pipeline: Pipeline, params: Params, images: jax.Array, mask: jax.Array
) -> tuple[Params, jax.Array]:
    pixels, mask = mask_invalid_images(images, mask)

    def compute_loss(params: Params) -> jax.Array:
        logits = pipeline(params, pixels, mask, Devices())[0].logits
        losses = optax.softmax_cross_entropy_with_integer_labels(logits, logits.argmax(-1))
        return masked_mean(losses, mask)

    squares = jax.tree.map(jnp.square, jax.grad(compute_loss)(params))
    return optax.tree.add(total, squares), mask.any()
