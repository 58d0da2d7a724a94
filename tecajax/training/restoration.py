"""The restoration loss, between an enhancer's output and the clean image."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax

from tecajax.models.model import Model, Params
from tecajax.models.normalization import Normalization, Statistics
from tecajax.models.pixels import to_pixels
from tecajax.models.pytorch.state_dict import is_converted
from tecajax.networks.enhancers.spectrum import describe_spectrum


class LossWeights(NamedTuple):
    feature: float
    pixel: float
    logit: float


def compute_restoration_loss(
    weights: LossWeights,
    enhancer: Model,
    partner: Model,
    clean: jax.Array,
    augmented: jax.Array,
    shift_fraction: jax.Array | None = None,
) -> tuple[jax.Array, Params]:
    """Returns the loss and the enhancer's new batch statistics. Each image is a separate stream.

    Args:
      weights: The non-negative weights of the loss terms.
      enhancer: The model being trained.
      partner: The frozen classifier whose features and logits are compared.
      clean: The target images, as uint8 or as float pixels.
      augmented: The input pixels, with the shape of `clean`.
      shift_fraction: Per image, the fraction in [0, 1] of its spectrum shift that the enhancer
        receives as its stream statistics. `None` is for an enhancer that has none.
    """
    clean = to_pixels(clean)
    if shift_fraction is not None:
        shift = shift_fraction[:, None] * (describe_spectrum(augmented) - describe_spectrum(clean))
        enhancer = enhancer.with_stream(jax.tree.map(lambda _: shift, enhancer.stream))
    enhanced = enhancer.apply(augmented, Normalization("training"))
    loss = compute_restoration_distance(weights, partner, clean, enhanced.output)
    return loss, enhanced.batch_stats


def compute_restoration_distance(
    weights: LossWeights,
    partner: Model,
    clean: jax.Array,
    enhanced: jax.Array,
    statistics: Statistics = "stored",
) -> jax.Array:
    """Returns the weighted sum of the feature, pixel and logit losses.

    Args:
      weights: The non-negative weights of the loss terms.
      partner: The frozen classifier whose features and logits are compared.
      clean: The target pixels, in [0, 1].
      enhanced: The enhancer's output, with the shape of `clean`.
      statistics: The BatchNorm statistics that `partner` uses.
    """
    taps = _choose_feature_paths(partner)
    target, actual = (partner.apply(x, Normalization(statistics), taps) for x in (clean, enhanced))
    feature_errors = [
        jnp.square(actual.taps[tap] - expected).mean() / (jnp.square(expected).mean() + 1e-8)
        for tap, expected in target.taps.items()
    ]
    cross_entropy = optax.softmax_cross_entropy(actual.output, jax.nn.softmax(target.output))
    return (
        weights.feature * sum(feature_errors) / max(len(taps), 1)
        + weights.pixel * jnp.abs(enhanced - clean).mean()
        + weights.logit * cross_entropy.mean()
    )


def _choose_feature_paths(partner: Model) -> tuple[str, ...]:
    """Returns every stage but the first. A converted model's stages are quarters of its blocks."""
    if is_converted(partner):  # Its top-level modules may be lists, which have no output.
        blocks = partner.find_block_paths()
        indices = sorted({max(len(blocks) * quarter // 4 - 1, 0) for quarter in (2, 3, 4)})
        return tuple(blocks[index] for index in indices if blocks)
    stages = sorted({path.partition("/")[0] for path, _ in partner.network.layers if "/" in path})
    return tuple(stages[1:])
