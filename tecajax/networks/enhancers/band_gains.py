"""The last stage of the fast and the general enhancer: a U-Net that predicts a local filter."""

import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from tecajax.errors import InputError
from tecajax.networks.enhancers.spectrum import from_planes, to_planes
from tecajax.networks.layers import Conv

_MIN_ENERGY = 1e-4


class Conditioning(NamedTuple):
    """The input pixels of the preceding stage, and its embedding of each image."""

    original: jax.Array
    code: jax.Array


def check_rgb(pixels: jax.Array) -> None:
    if (channels := pixels.shape[-1]) != 3:
        raise InputError(f"This enhancer takes 3 channels, not {channels}: give RGB images.")


def apply_band_gains(
    pixels: jax.Array,
    width: int,
    patch: int,
    octaves: int,
    dtype: DTypeLike,
    conditioning: Conditioning | None = None,
) -> jax.Array:
    """Adds a U-Net to the calling module. Untrained, it is the identity.

    The image is split into octave bands. The U-Net predicts a gain for each band at each patch,
    which trains far faster than predicting pixels, and a small residual.
    """
    padding = [(0, 0), *((0, -size % patch) for size in pixels.shape[1:3]), (0, 0)]
    padded = jnp.pad(pixels, padding, "edge")
    grid = [size // patch for size in padded.shape[1:3]]
    bands = _split_octaves(to_planes(padded), octaves)

    energies = jnp.concatenate([_resize_planes(jnp.square(band), grid) for band in bands], axis=1)
    levels = jnp.log1p(energies / _MIN_ENERGY).transpose(0, 2, 3, 1) / 2 - 1
    inputs = jnp.concatenate([levels, 4 * _to_patches(padded, patch) - 2], axis=-1)
    if conditioning:
        original = 4 * _to_patches(jnp.pad(conditioning.original, padding, "edge"), patch) - 2
        code = conditioning.code[:, None, None]
        conditioning = Conditioning(original.astype(dtype), code.astype(dtype))
    outputs = _UNet(width, name="unet")(inputs.astype(dtype), conditioning).astype(jnp.float32)
    gains, correction = jnp.split(outputs, [levels.shape[-1]], axis=-1)

    gains = jnp.expm1(2 * jnp.tanh(gains / 2)).transpose(0, 3, 1, 2)
    residual = jnp.zeros_like(bands[-1])
    for band, gain in zip(bands[::-1], jnp.split(gains, octaves, 1)[::-1], strict=True):
        size = band.shape[2:]
        residual = _resize_planes(residual, size) + band * _resize_planes(gain, size)
    enhanced = padded + from_planes(residual) + _from_patches(correction, patch) / 32
    return enhanced[:, : pixels.shape[1], : pixels.shape[2]]


class _UNet(nn.Module):
    """Three levels and a global average. The output has the input's shape, and is initially 0."""

    width: int

    @nn.compact
    def __call__(self, x: jax.Array, conditioning: Conditioning | None) -> jax.Array:
        def apply_layer(
            name: str, x: jax.Array, features: int, size: int, stride: int = 1
        ) -> jax.Array:
            x = nn.relu(nn.LayerNorm(name=f"{name}_norm")(x))
            return Conv(features, size, stride, name=name)(x)

        def add_conditioning(name: str, x: jax.Array) -> jax.Array:
            if conditioning:
                x += apply_layer(f"{name}_code", conditioning.code, x.shape[-1], 1)
            return x

        fine = add_conditioning("fine", Conv(self.width, 3, use_bias=True, name="stem")(x))
        if conditioning:
            fine += Conv(self.width, 1, name="original")(conditioning.original)
        fine += apply_layer("fine", fine, self.width, 3)
        middle = add_conditioning("middle", apply_layer("down1", fine, 2 * self.width, 3, 2))
        middle += apply_layer("middle", middle, 2 * self.width, 3)
        coarse = add_conditioning("coarse", apply_layer("down2", middle, 2 * self.width, 3, 2))
        coarse += apply_layer("whole", coarse.mean((1, 2), keepdims=True), 2 * self.width, 1)
        coarse += apply_layer("coarse", coarse, 2 * self.width, 3)
        middle += _upsample_like(apply_layer("up2", coarse, 2 * self.width, 1), middle)
        middle += apply_layer("middle_out", middle, 2 * self.width, 3)
        fine += _upsample_like(apply_layer("up1", middle, self.width, 1), fine)
        fine += apply_layer("fine_out", fine, self.width, 3)
        head = Conv(x.shape[-1], 3, use_bias=True, kernel_init=nn.initializers.zeros, name="head")
        return head(nn.LayerNorm(name="head_norm")(fine))


def _upsample_like(x: jax.Array, like: jax.Array) -> jax.Array:
    return x.repeat(2, 1).repeat(2, 2)[:, : like.shape[1], : like.shape[2]]


def _resize_planes(planes: jax.Array, size: Sequence[int]) -> jax.Array:
    return jax.image.resize(planes, (*planes.shape[:2], *size), "linear")


def _split_octaves(planes: jax.Array, count: int) -> list[jax.Array]:
    """Returns a Laplacian pyramid, finest first, without its low-pass residual."""
    levels = [planes]
    for _ in range(count):
        half_size = [math.ceil(size / 2) for size in levels[-1].shape[2:]]
        levels.append(_resize_planes(levels[-1], half_size))
    pairs = itertools.pairwise(levels)
    return [fine - _resize_planes(coarse, fine.shape[2:]) for fine, coarse in pairs]


def _to_patches(x: jax.Array, patch: int) -> jax.Array:
    batch_size, height, width, _ = x.shape
    rows = x.reshape(batch_size, height // patch, patch, width // patch, -1).swapaxes(2, 3)
    return jax.lax.collapse(rows, 3)


def _from_patches(x: jax.Array, patch: int) -> jax.Array:
    batch_size, rows, columns, _ = x.shape
    pixel_rows = x.reshape(batch_size, rows, columns, patch, -1).swapaxes(2, 3)
    return pixel_rows.reshape(batch_size, rows * patch, columns * patch, -1)
