"""ROID and CMF: weighted self-training with weight ensembling."""

from collections.abc import Sequence
from typing import Any, Self

import jax
import jax.numpy as jnp
import optax
from flax import struct
from jax.typing import ArrayLike

from tecajax.core.batch import Batch, Outcome
from tecajax.core.pipeline import Pipeline
from tecajax.core.transforms import interpolate_filtered_params, interpolate_params
from tecajax.errors import InputError
from tecajax.losses import entropy, masked_mean, symmetric_cross_entropy
from tecajax.method import Method
from tecajax.methods.options import check_counts, check_fractions
from tecajax.methods.presets import build_base_fields
from tecajax.methods.registry import register_method
from tecajax.methods.views import Augment, make_sharp_view
from tecajax.models.model import Params
from tecajax.trainable import Selector, normalization_layers

_NOISE_PER_SCALAR = 0.005 / 38_400


def compute_sample_weights(
    logits: jax.Array,
    mask: jax.Array,
    mean_probs: jax.Array,
    momentum: ArrayLike = 0.9,
    temperature: ArrayLike = 1 / 3,
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """Selects the predictions least similar to `mean_probs`, and weights them by their certainty.

    Returns:
      The mask of the selected rows, their weights, and the updated `mean_probs`.
    """
    logits = jax.lax.stop_gradient(logits)
    probs = jax.nn.softmax(logits)
    diversity = _scale_to_unit_range(
        -optax.cosine_similarity(probs, mean_probs, epsilon=1e-12), mask
    )
    selected = mask & (diversity >= masked_mean(diversity, mask))
    weights = jnp.exp(diversity * _scale_to_unit_range(-entropy(logits), mask) / temperature)
    updated = momentum * mean_probs + (1 - momentum) * masked_mean(probs, mask)
    return selected, jnp.where(selected, weights, 0), updated


def compute_soft_likelihood_ratio(logits: jax.Array) -> jax.Array:
    """Returns a loss like entropy, whose gradient does not vanish below a probability of 0.99."""
    probs = jnp.minimum(jax.nn.softmax(logits), 0.99)
    return -(probs * jnp.log(probs / (1 - probs) + 1e-5)).sum(-1)


def correct_prior(logits: jax.Array, mask: jax.Array) -> jax.Array:
    """Multiplies the logits by a smoothed estimate of the unmasked rows' class distribution."""
    prior, class_count = masked_mean(jax.nn.softmax(logits), mask), logits.shape[1]
    smoothing = jnp.maximum(1 / jnp.maximum(mask.sum(), 1), 1 / class_count)
    smoothing /= jnp.maximum(prior.max(), 1e-12)
    return logits * (prior + smoothing) / (1 + smoothing * class_count)


def _scale_to_unit_range(values: jax.Array, mask: jax.Array) -> jax.Array:
    """Maps the valid rows linearly to [0, 1], or to 0 if they are all equal."""
    low, high = values.min(where=mask, initial=jnp.inf), values.max(where=mask, initial=-jnp.inf)
    return jnp.where(mask & (high > low), (values - low) / (high - low), 0)


class Roid(Method):
    source_momentum: Any
    probs_momentum: Any
    temperature: Any
    batch_size: Any
    augment: Augment = struct.field(pytree_node=False)

    def init_memory(self, pipeline: Pipeline) -> jax.Array:
        return jnp.full(pipeline.num_classes, 1 / pipeline.num_classes, jnp.float32)

    def loss(self, params: Params, memory: jax.Array, batch: Batch) -> tuple[jax.Array, Outcome]:
        loss, outcome = self.compute_uncorrected_loss(params, memory, batch)
        logits = correct_prior(outcome.outputs.logits, batch.mask)
        return loss, outcome._replace(outputs=outcome.outputs._replace(logits=logits))

    def compute_uncorrected_loss(
        self, params: Params, memory: jax.Array, batch: Batch
    ) -> tuple[jax.Array, Outcome]:
        """Returns the loss, and the outcome before `correct_prior`."""
        outputs, mask = batch.forward(params), batch.mask
        logits, count = outputs.logits, jnp.maximum(mask.sum(), 1)
        selected, weights, memory = compute_sample_weights(
            logits, mask, memory, self.probs_momentum, self.temperature
        )
        view = batch.with_images(self.augment(batch.key, batch.pixels), selected, batch.key)
        # An unselected row is excluded from the batch statistics, so its logits may overflow.
        view_logits = jnp.where(selected[:, None], view.forward(params).logits, 0)
        consistency = symmetric_cross_entropy(logits, view_logits)
        losses = compute_soft_likelihood_ratio(logits) + consistency
        loss = (weights * losses).sum() / (count if self.batch_size is None else self.batch_size)
        return loss, Outcome(outputs, selected, memory)

    def after_update(self, source: Params) -> Sequence[optax.GradientTransformation]:
        return (interpolate_params(source, self.source_momentum),)


class Cmf(Roid):
    persistence: Any
    noise: Any

    def resolve(self, params: Params, num_classes: int) -> Self:
        noise = _NOISE_PER_SCALAR * optax.tree.size(params)
        if self.noise is None and noise >= 1:
            raise InputError("CMF's default noise suits normalisation layers only: give noise=.")
        return self.with_defaults(noise=noise)

    def after_update(self, source: Params) -> Sequence[optax.GradientTransformation]:
        return (
            interpolate_filtered_params(source, self.source_momentum, self.persistence, self.noise),
        )


def roid(
    *,
    optimizer: optax.GradientTransformation | None = None,
    trainable: Selector = normalization_layers,
    source_momentum: ArrayLike = 0.99,
    probs_momentum: ArrayLike = 0.9,
    temperature: ArrayLike = 1 / 3,
    batch_size: int | None = None,
    augment: Augment = make_sharp_view,
) -> Method:
    """Trains on certain and diverse predictions, and averages the parameters with the source's.

    The loss is a soft likelihood ratio, plus the symmetric cross-entropy with an augmented view.
    As published, the logits are multiplied by a smoothed estimate of the batch's class
    distribution, so their softmax is not a calibrated probability.

    Args:
      optimizer: Any optax optimiser. The default is SGD at 2.5e-4 with Nesterov momentum 0.9.
      trainable: A predicate that selects the parameters to update; see `tecajax.trainable`.
        The default selects the scales and biases of the normalisation layers.
      source_momentum: The factor m of θ ← m·θ + (1 − m)·θ₀ after each step, in [0, 1].
      probs_momentum: The decay rate of the running mean of the probabilities, in [0, 1].
      temperature: The T of an image's weight exp(diversity · certainty / T), above 0.
      batch_size: The divisor of the summed loss, at least 1. The default is the number of valid
        images in the batch.
      augment: A function `(key, pixels) -> pixels` that augments a whole NHWC batch in [0, 1].

    Example:
      >>> method = roid(source_momentum=0.995)

    Reference:
      Marsden et al., "Universal Test-time Adaptation through Weight Ensembling, Diversity
      Weighting, and Prior Correction", WACV 2024.
    """
    check_fractions(source_momentum=source_momentum, probs_momentum=probs_momentum)
    check_counts(batch_size=1 if batch_size is None else batch_size)
    fields = build_base_fields("roid", optimizer, trainable, "batch")
    return Roid(source_momentum, probs_momentum, temperature, batch_size, augment, **fields)


def cmf(
    *,
    optimizer: optax.GradientTransformation | None = None,
    trainable: Selector = normalization_layers,
    source_momentum: ArrayLike = 0.99,
    probs_momentum: ArrayLike = 0.9,
    temperature: ArrayLike = 1 / 3,
    batch_size: int | None = None,
    augment: Augment = make_sharp_view,
    persistence: ArrayLike = 0.99,
    noise: ArrayLike | None = None,
) -> Method:
    """Runs `roid` with a Kalman filter's estimate of the parameters as θ₀, instead of the source's.

    Args:
      optimizer: Any optax optimiser. The default is SGD at 2.5e-4 with Nesterov momentum 0.9.
      trainable: A predicate that selects the parameters to update; see `tecajax.trainable`.
        The default selects the scales and biases of the normalisation layers.
      source_momentum: The factor m of θ ← m·θ + (1 − m)·θ₀ after each step, in [0, 1].
      probs_momentum: The decay rate of the running mean of the probabilities, in [0, 1].
      temperature: The T of an image's weight exp(diversity · certainty / T), above 0.
      batch_size: The divisor of the summed loss, at least 1. The default is the number of valid
        images in the batch.
      augment: A function `(key, pixels) -> pixels` that augments a whole NHWC batch in [0, 1].
      persistence: The fraction of its distance from the source that the estimate retains at each
        step, in [0, 1].
      noise: The filter's process noise q, in [0, 1]. The default is 0.005 per 38,400 trainable
        scalars.

    Example:
      >>> method = cmf(noise=0.005)

    Reference:
      Lee and Chang, "Continual Momentum Filtering on Parameter Space for Online Test-time
      Adaptation", ICLR 2024.
    """
    check_fractions(persistence=persistence, noise=noise)
    base = roid(
        optimizer=optimizer,
        trainable=trainable,
        source_momentum=source_momentum,
        probs_momentum=probs_momentum,
        temperature=temperature,
        batch_size=batch_size,
        augment=augment,
    )
    return Cmf(**vars(base), persistence=persistence, noise=noise)


register_method("roid", roid, title="ROID")
register_method("cmf", cmf, title="CMF")
