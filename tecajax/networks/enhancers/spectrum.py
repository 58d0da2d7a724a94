"""Spectrum matching: a filter that gives a stream the mean spectrum of clean images.

It attenuates noise, sharpens blur and restores contrast, without training on any corruption.
"""

import math
from collections.abc import Sequence

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np

from tecajax.kernels.fusion import prevent_fusion
from tecajax.models.normalization import StreamMean
from tecajax.models.pixels import is_non_blank

KNOT_COUNT = 12  # Per axis. They lie closer together at low frequencies.
DESCRIPTION_SIZE = 3 * KNOT_COUNT**2 + 3

# Luminance and two opponent colours. The rows are orthonormal.
_OPPONENT = np.float32([[1, 1, 1], [1, 0, -1], [1, -2, 1]]) / np.sqrt(np.float32([[3], [2], [6]]))
_MIN_POWER = 1e-6  # About the power of 8-bit quantisation noise.
_MAX_CONTRAST = math.log(32)
_MAX_SHARPENING = 2.2  # In nats of amplitude.


def to_planes(pixels: jax.Array) -> jax.Array:
    """Converts NHWC in RGB to NCHW in opponent colours."""
    return _mix_channels(_OPPONENT, jnp.unstack(pixels, axis=3), axis=1)


def from_planes(planes: jax.Array) -> jax.Array:
    return _mix_channels(_OPPONENT.T, jnp.unstack(planes, axis=1), axis=3)


def _mix_channels(matrix: np.ndarray, channels: Sequence[jax.Array], axis: int) -> jax.Array:
    """Applies the 3×3 `matrix` unrolled, since a matrix product of that size is far slower."""
    first, second, third = channels
    return prevent_fusion(
        jnp.stack([a * first + b * second + c * third for a, b, c in matrix], axis)
    )


def describe_spectrum(pixels: jax.Array) -> jax.Array:
    """Returns a fixed-width row per image: log amplitudes at the knots, then the mean colour."""
    planes = to_planes(pixels)
    power = jnp.square(_apply_dct(planes)).at[:, :, 0, 0].set(0)
    rows, columns = (_compute_axis_weights(size, sum_axis=1) for size in planes.shape[2:])
    levels = 0.5 * jnp.log(rows @ power @ columns.T + _MIN_POWER)
    return jnp.concatenate([levels.reshape(len(pixels), -1), planes.mean((2, 3))], axis=1)


def remove_shift(pixels: jax.Array, shift: jax.Array) -> jax.Array:
    """Filters out `shift`, the offset from a clean description: one row, or one per image."""
    shift = jnp.atleast_2d(shift)
    deficit = -shift[:, :-3].reshape(-1, 3, KNOT_COUNT, KNOT_COUNT)
    contrast = deficit[:, :1, :3, :3].mean((2, 3), keepdims=True)
    detail = deficit - contrast
    # A strongly attenuated frequency is mostly noise, so its gain decays to 1.
    detail = jnp.minimum(detail, nn.relu(3 * _MAX_SHARPENING - 2 * detail))
    rows, columns = (_compute_axis_weights(size, sum_axis=0) for size in pixels.shape[1:3])
    gains = jnp.expm1(rows.T @ (detail + jnp.minimum(contrast, _MAX_CONTRAST)) @ columns)
    residual = _apply_dct(to_planes(pixels)) * gains.at[:, :, 0, 0].set(0)
    return pixels + from_planes(_apply_dct(residual, inverse=True) - shift[:, -3:, None, None])


def _apply_dct(planes: jax.Array, *, inverse: bool = False) -> jax.Array:
    """Applies the orthonormal DCT-II as matrix products, which here are faster than an FFT."""

    def build_basis(size: int) -> np.ndarray:
        basis = np.cos(np.pi * np.arange(size)[:, None] * (np.arange(size) + 0.5) / size)
        basis /= np.linalg.norm(basis, axis=1, keepdims=True)
        return (basis.T if inverse else basis).astype(np.float32)

    rows, columns = map(build_basis, planes.shape[2:])
    return jnp.einsum("ih,nphw,jw->npij", rows, planes, columns, precision="highest")


def _compute_axis_weights(size: int, sum_axis: int) -> np.ndarray:
    positions = (KNOT_COUNT - 1) * np.sqrt(np.arange(size) / size)
    return compute_knot_weights(positions, KNOT_COUNT, 0.5, sum_axis)


def compute_knot_weights(
    positions: np.ndarray, knot_count: int, spread: float, sum_axis: int
) -> np.ndarray:
    """Returns Gaussian (knot, frequency) weights with sum 1 along `sum_axis`. Units are knots."""
    logits = -0.5 * np.square((positions - np.arange(knot_count)[:, None]) / spread)
    weights = np.exp(logits - logits.max(sum_axis, keepdims=True))
    normalized = weights / weights.sum(sum_axis, keepdims=True)
    return np.where(weights > 1e-9, normalized, 0).astype(np.float32)


class SpectrumMatching(nn.Module):
    """Holds the clean images' mean description, and the stream's shift from it."""

    @nn.compact
    def __call__(self, pixels: jax.Array) -> jax.Array:
        clean = self.variable("clean", "description", jnp.zeros, DESCRIPTION_SIZE).value
        shift = StreamMean(name="shift")(describe_spectrum(pixels) - clean, is_non_blank(pixels))
        return remove_shift(pixels, shift)
