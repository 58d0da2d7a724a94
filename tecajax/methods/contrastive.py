"""SimCLR's views and loss, and the distances between moments, as TTT++ uses them."""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from tecajax.losses import masked_mean
from tecajax.methods.views import jitter_colors, to_grey

_TEMPERATURE, _BASE_TEMPERATURE = 0.5, 0.07
_JITTER = [(0.6, 1.4)] * 3 + [(-0.1, 0.1), (1, 1)]  # In the order of `views.COLOR_RANGES`.
_NO_JITTER = np.float32([1, 1, 1, 0, 1])


def make_view_pairs(key: jax.Array, pixels: jax.Array) -> jax.Array:
    """Returns two random views of image i in rows 2i and 2i + 1: crop, flip, jitter and grey."""
    pixels = pixels.repeat(2, axis=0)
    crop = [(0.2, 1), (math.log(3 / 4), math.log(4 / 3)), (0, 1), (0, 1)]
    low, high = np.float32([*crop, *_JITTER, *[(0, 1)] * 3]).T
    sample_key, order_key = jax.random.split(key)
    samples = jax.random.uniform(sample_key, (len(pixels), len(low)), jnp.float32, low, high)
    crops, colors, gates = jnp.split(samples, [4, 9], axis=1)
    mirrored, jittered, grey = (gates < np.float32([0.5, 0.8, 0.2])).T

    views = jax.vmap(_crop_and_resize)(pixels, crops)
    views = jnp.where(mirrored[:, None, None, None], views[:, :, ::-1], views)
    colors = jnp.where(jittered[:, None], colors, _NO_JITTER).T
    planes = jitter_colors(views, colors, jax.random.permutation(order_key, 4))
    return jnp.where(grey, to_grey(planes), planes).transpose(3, 1, 2, 0)


def _crop_and_resize(image: jax.Array, parameters: jax.Array) -> jax.Array:
    area, log_aspect, position = parameters[0], parameters[1], parameters[2:]
    fractions = jnp.minimum(jnp.sqrt(area * jnp.exp(jnp.stack([-log_aspect, log_aspect]))), 1)
    corner = position * (1 - fractions) * np.float32(image.shape[:2])
    return jax.image.scale_and_translate(
        image, image.shape, (0, 1), 1 / fractions, -corner / fractions, "linear"
    )


def compute_contrastive_loss(projections: jax.Array, mask: jax.Array) -> jax.Array:
    """Returns the loss over the rows of `make_view_pairs`, with the authors' factor τ / 0.07."""
    units = projections * jax.lax.rsqrt(jnp.square(projections).sum(1, keepdims=True) + 1e-24)
    rows = np.arange(len(units))
    is_other = mask & (rows[:, None] != rows)
    log_probs = jax.nn.log_softmax(jnp.where(is_other, units @ units.T / _TEMPERATURE, -1e4))
    return -_TEMPERATURE / _BASE_TEMPERATURE * masked_mean(log_probs[rows, rows ^ 1], mask)


class Moments(NamedTuple):
    mean: jax.Array
    covariance: jax.Array

    @classmethod
    def from_rows(cls, rows: jax.Array, mask: jax.Array) -> Moments:
        mean = masked_mean(rows, mask)
        centered = jnp.where(mask[:, None], rows - mean, 0)
        return cls(mean, centered.T @ centered / jnp.maximum(mask.sum() - 1, 1))

    def compute_distances(self, other: Moments) -> jax.Array:
        """Returns ‖μ − μ′‖² / d and ‖Σ − Σ′‖² / 4d², for features of dimension d."""
        means, covariances = (jnp.square(a - b).mean() for a, b in zip(self, other, strict=True))
        return jnp.stack([means, covariances / 4])
