"""A linear filter for each image, predicted from its spectrum.

Unlike spectrum matching it has a phase, so it can invert a blur that negates or shifts detail.
"""

import math
from typing import NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np

from tecajax.networks.enhancers.spectrum import compute_knot_weights, from_planes, to_planes

_MIN_POWER = 1e-8  # Below the whitened power of 8-bit quantisation noise.
_KNOT_COUNT = 28  # From frequency 0 to the highest.
_MARGIN = 32  # In pixels: about the radius of a filter's support.
_COLOR_SCALE = 16  # Weights the three colour means against the summary's many amplitudes.

# In cycles per pixel. The knots lie closer together at low frequencies, where a blur leaves rings.
_POSITIONS = np.linspace(-1, 1, 2 * _KNOT_COUNT - 1)
ROW_KNOTS = 0.5 * (0.45 * _POSITIONS + 0.55 * _POSITIONS**3)
COLUMN_KNOTS = ROW_KNOTS[_KNOT_COUNT - 1 :]
GRID = (2, len(ROW_KNOTS), len(COLUMN_KNOTS))  # Luminance, then both colours as one.


class Filter(NamedTuple):
    """A batch of filters, one per image.

    Attributes:
      response: The complex frequency response on `GRID`.
      offset: The change of the mean of each opponent colour.
      code: The network's embedding of the image.
    """

    response: jax.Array
    offset: jax.Array
    code: jax.Array


class FilterPredictor(nn.Module):
    """Maps `summarize`'s rows to filters. Untrained, it gives the identity."""

    width: int = 128
    rank: int = 48

    @nn.compact
    def __call__(self, summary: jax.Array) -> Filter:
        def apply_layer(name: str, x: jax.Array, features: int) -> jax.Array:
            # No scale or bias, so that a method that adapts norm layers does not change the filter.
            x = nn.gelu(nn.LayerNorm(use_scale=False, use_bias=False)(x))
            return nn.Dense(features, name=name)(x)

        mean_summary = self.variable("typical", "summary", jnp.zeros, summary.shape[1:]).value
        color = summary[:, -3:] / _COLOR_SCALE
        x = nn.Dense(self.width, name="stem")(summary - mean_summary)
        for index in range(3):
            x += apply_layer(f"out{index}", apply_layer(f"in{index}", x, self.width), self.width)
        code = apply_layer("code", x, self.rank)

        def apply_head(name: str, features: int) -> jax.Array:
            dense = nn.Dense(features, kernel_init=nn.initializers.zeros, name=name)
            return dense(code).astype(jnp.float32)

        shape = apply_head("shape", 2 * math.prod(GRID)).reshape(-1, 2, *GRID)
        gain = jnp.exp(4 * jnp.tanh(apply_head("gain", 1) / 4))[:, :, None, None]
        response = jax.lax.complex(gain * (1 + shape[:, 0]), gain * shape[:, 1])
        offset = apply_head("offset", 3) / 8
        offset += apply_head("saturation", 1) * color * np.float32([0, 1, 1])
        return Filter(response, offset, code)


def summarize_spectrum(pixels: jax.Array) -> jax.Array:
    """Returns a fixed-width row per image: log amplitudes, their mean, and the mean colour."""
    spectrum = compute_whitened_spectrum(pixels)
    power = average_at_knots((spectrum.conj() * spectrum).real, pixels.shape[2])
    logs = 0.5 * jnp.log(power + _MIN_POWER)
    level = logs[:, 0].mean((1, 2))[:, None]
    luminance, color = (jax.lax.collapse(x, 1) - level for x in (logs[:, 0], logs[:, 1, ::3, ::3]))
    return jnp.concatenate(
        [luminance, color, 4 * level, _COLOR_SCALE * compute_mean_color(pixels)], 1
    )


def compute_mean_color(pixels: jax.Array) -> jax.Array:
    return to_planes(pixels).mean((2, 3))


def compute_whitened_spectrum(pixels: jax.Array) -> jax.Array:
    """Returns each plane's Fourier transform times the frequency: about flat for a photo."""
    _, height, width, _ = pixels.shape
    window = np.outer(_build_taper(height, height // 4), _build_taper(width, width // 4))
    planes = to_planes(pixels) - compute_mean_color(pixels)[:, :, None, None]
    frequency = np.hypot(np.fft.fftfreq(height)[:, None], np.fft.rfftfreq(width))
    return jnp.fft.rfft2(planes * window) * np.float32(frequency / np.linalg.norm(window))


def average_at_knots(products: jax.Array, width: int) -> jax.Array:
    """Returns local means on `GRID` of real `products` of spectra of images of `width`."""
    rows, columns = _compute_grid_weights(products.shape[2], width, spread=0.35, sum_axis=1)
    return rows @ jnp.stack([products[:, 0], products[:, 1] + products[:, 2]], 1) @ columns.T


def apply_filter(pixels: jax.Array, predicted: Filter) -> jax.Array:
    planes = to_planes(pixels) - compute_mean_color(pixels)[:, :, None, None]
    padded = jnp.pad(planes, [(0, 0), (0, 0), *[(_MARGIN, _MARGIN)] * 2], "edge")
    height, width = padded.shape[2:]
    rows, columns = _compute_grid_weights(height, width, spread=0.5, sum_axis=0)
    parts = (predicted.response.real - 1, predicted.response.imag)
    gains = jax.lax.complex(*(rows.T @ part @ columns for part in parts))[:, (0, 1, 1), :, :]
    window = np.outer(_build_taper(height, _MARGIN), _build_taper(width, _MARGIN))
    residual = jnp.fft.irfft2(jnp.fft.rfft2(padded * window) * gains, (height, width))
    residual = residual[..., _MARGIN:-_MARGIN, _MARGIN:-_MARGIN]
    offset = predicted.offset[:, :, None, None] - residual.mean((2, 3), keepdims=True)
    return pixels + from_planes(residual + offset)


def _build_taper(size: int, ramp_length: int) -> np.ndarray:
    """Returns a window of `size` that falls from 1 to 0 over `ramp_length` at both ends."""
    distance = np.minimum(np.arange(size), np.arange(size)[::-1]) + 0.5
    ramp = np.minimum(distance / max(ramp_length, 0.5), 1)
    return np.sin(np.pi / 2 * ramp, dtype=np.float32) ** 2


def _compute_grid_weights(
    height: int, width: int, spread: float, sum_axis: int
) -> list[np.ndarray]:
    """Returns the (knot, frequency) weights of the rows and of the columns."""
    axes = ((np.fft.fftfreq(height), ROW_KNOTS), (np.fft.rfftfreq(width), COLUMN_KNOTS))
    return [
        compute_knot_weights(np.interp(x, knots, range(len(knots))), len(knots), spread, sum_axis)
        for x, knots in axes
    ]
