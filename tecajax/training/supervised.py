"""The losses for labelled images."""

import jax
import optax

from tecajax.models.model import Model, Params
from tecajax.models.normalization import Normalization, Statistics
from tecajax.models.pixels import to_pixels


def compute_cross_entropy(logits: jax.Array, labels: jax.Array) -> jax.Array:
    """Returns the mean cross-entropy of `logits` against the integer `labels`."""
    return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()


def compute_classification_loss(
    statistics: Statistics, model: Model, constants: None, images: jax.Array, labels: jax.Array
) -> tuple[jax.Array, Params]:
    """An `Objective.compute_loss`, once the BatchNorm mode `statistics` is bound."""
    result = model.apply(to_pixels(images), Normalization(statistics))
    return compute_cross_entropy(result.output, labels), result.batch_stats
