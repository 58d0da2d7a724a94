"""MEMO's random views: AugMix at severity 1 on a random crop, with Pillow's operations in JAX."""

import functools
import math
from collections.abc import Callable

import jax
import jax.numpy as jnp

from tecajax.methods.views import find_neighbors

OPERATIONS = (
    *("autocontrast", "equalize", "posterize", "solarize"),
    *("rotate", "shear_x", "shear_y", "translate_x", "translate_y"),
)
_CHAIN_COUNT = _MAX_DEPTH = 3
_CROP_ATTEMPTS = 10


def make_resized_views(key: jax.Array, pixels: jax.Array) -> jax.Array:
    """Applies a random resized crop, a random flip and AugMix to each NHWC image independently."""
    return _make_views(crop_and_resize, key, pixels)


def make_shifted_views(key: jax.Array, pixels: jax.Array) -> jax.Array:
    """As `make_resized_views`, with CIFAR's crop: a shift by up to an eighth of the size."""
    return _make_views(shift_image, key, pixels)


def _make_views(
    crop: Callable[[jax.Array, jax.Array], jax.Array], key: jax.Array, pixels: jax.Array
) -> jax.Array:
    def make_view(inputs: tuple[jax.Array, jax.Array]) -> jax.Array:
        crop_key, flip_key, mix_key = jax.random.split(inputs[0], 3)
        image = crop(crop_key, inputs[1])
        return mix_chains(mix_key, jnp.where(jax.random.bernoulli(flip_key), image[:, ::-1], image))

    # Unlike `vmap`, a loop evaluates only the operations that were drawn.
    return jax.lax.map(make_view, (jax.random.split(key, len(pixels)), pixels))


def crop_and_resize(key: jax.Array, image: jax.Array) -> jax.Array:
    """Resizes a random crop with 8% to 100% of the area and an aspect ratio of 3/4 to 4/3."""
    shape = jnp.array(image.shape[:2], jnp.float32)
    areas, ratios, corners = jax.random.uniform(key, (3, _CROP_ATTEMPTS), jnp.float32)
    aspects = (4 / 3) ** ((2 * ratios[:, None] - 1) * jnp.array([-1, 1], jnp.float32))
    sizes = jnp.sqrt(shape.prod() * (0.08 + 0.92 * areas[:, None]) * aspects).round().clip(1)
    fits = (sizes <= shape).all(1)
    size = jnp.where(fits.any(), sizes[fits.argmax()], shape)
    corner = jnp.floor(corners[:2] * (shape - size + 1))
    for axis, length in enumerate(image.shape[:2]):
        offsets = (jnp.arange(length, dtype=jnp.float32) + 0.5) * size[axis] / length - 0.5
        centered = corner[axis] + offsets.clip(0, size[axis] - 1) - (length - 1) / 2
        first, second = (
            image.take(indices, axis, mode="clip") * jnp.expand_dims(weights, (1 - axis, 2))
            for indices, weights in find_neighbors(centered, length, mirror=False)
        )
        image = first + second
    return image


def shift_image(key: jax.Array, image: jax.Array) -> jax.Array:
    """Translates by up to an eighth of the height in each direction, with zero padding."""
    padding = len(image) // 8
    padded = jnp.pad(image, [(padding, padding), (padding, padding), (0, 0)])
    top, left = jax.random.randint(key, (2,), 0, 2 * padding + 1, jnp.int32)
    return jax.lax.dynamic_slice(padded, (top, left, jnp.int32(0)), image.shape)


def mix_chains(key: jax.Array, image: jax.Array) -> jax.Array:
    """Returns m·x + (1 − m)·Σ wₖ·chainₖ(x), with m ~ U(0, 1) and w ~ Dirichlet(1, 1, 1)."""
    chain_key, mix_key = jax.random.split(key)
    original_weight, *draws = jax.random.uniform(mix_key, (1 + _CHAIN_COUNT,), jnp.float32, 1e-7)
    weights = jnp.log(jnp.stack(draws))  # Normalised exponential draws have that distribution.
    weights *= (1 - original_weight) / weights.sum()
    levels = (255 * image.clip(0, 1)).round()

    def add_chain(total: jax.Array, inputs: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, None]:
        (choices, strengths, signs, depths), weight = inputs

        def apply_step(step: jax.Array, levels: jax.Array) -> jax.Array:
            index = (len(OPERATIONS) * choices[step]).astype(jnp.int32)
            sign = jnp.where(signs[step] < 0.5, -1, 1)
            return apply_operation(levels, index, 0.1 + 0.9 * strengths[step], sign)

        depth = 1 + (_MAX_DEPTH * depths[0]).astype(jnp.int32)
        return total + weight / 255 * jax.lax.fori_loop(0, depth, apply_step, levels), None

    chains = jax.random.uniform(chain_key, (_CHAIN_COUNT, 4, _MAX_DEPTH), jnp.float32)
    return jax.lax.scan(add_chain, original_weight * image, (chains, weights))[0]


def apply_operation(
    levels: jax.Array, index: jax.Array, strength: jax.Array, sign: jax.Array
) -> jax.Array:
    """Applies `OPERATIONS[index]` to an HWC image of whole floats in [0, 255].

    `strength` is AugMix's level, in [0.1, 1], and `sign` is the direction of a warp, −1 or 1.
    """
    threshold = 256 - jnp.floor(25.6 * strength)
    branches = (
        _stretch_contrast,
        _equalize_histogram,
        lambda levels: 16 * jnp.floor(levels / 16),
        lambda levels: jnp.where(levels < threshold, levels, 255 - levels),
        functools.partial(_warp_image, index - OPERATIONS.index("rotate"), strength, sign),
    )
    return jax.lax.switch(index, branches, levels)  # It clamps `index` to the last branch.


def _stretch_contrast(levels: jax.Array) -> jax.Array:
    low, high = levels.min(0).min(0), levels.max(0).max(0)
    stretched = jnp.floor((levels - low) * (255 / jnp.maximum(high - low, 1)) + 1e-3)
    return jnp.where(high > low, stretched, levels)


def _equalize_histogram(levels: jax.Array) -> jax.Array:
    channels = levels.shape[2]
    bins = levels.astype(jnp.int32) + 256 * jnp.arange(channels, dtype=jnp.int32)
    counts = jnp.bincount(bins.ravel(), length=256 * channels).reshape(channels, 256)
    below = counts.cumsum(1) - counts
    step = jnp.where(counts > 0, below, 0).max(1, keepdims=True) // 255
    table = jnp.where(step > 0, (below + step // 2) // jnp.maximum(step, 1), jnp.arange(256))
    return table.clip(0, 255).astype(levels.dtype).ravel().at[bins].get(mode="promise_in_bounds")


def _warp_image(
    index: jax.Array, strength: jax.Array, sign: jax.Array, levels: jax.Array
) -> jax.Array:
    """Applies the geometric operation `index` with bilinear interpolation."""
    height, width, channels = levels.shape
    angle = (index == 0) * sign * jnp.floor(3 * strength) * math.pi / 180
    shear_x, shear_y = ((index == i) * sign * 0.03 * strength for i in (1, 2))
    shift_x = (index == 3) * sign * jnp.floor(strength * width / 30)
    shift_y = (index == 4) * sign * jnp.floor(strength * height / 30)

    # The coordinates are relative to the centre. A shear fixes the top left corner.
    y, x = (jnp.arange(size, dtype=jnp.float32) - (size - 1) / 2 for size in (height, width))
    y, cos, sin = y[:, None], jnp.cos(angle), jnp.sin(angle)
    source_x = x * cos - y * sin + shear_x * (y + height / 2) + shift_x
    source_y = y * cos + x * sin + shear_y * (x + width / 2) + shift_y
    flat = levels.reshape(-1, channels)
    corners = [
        flat.at[row * width + column].get(mode="promise_in_bounds") * (a * b)[..., None]
        for row, a in find_neighbors(source_y, height, mirror=False)
        for column, b in find_neighbors(source_x, width, mirror=False)
    ]
    is_inside = (abs(source_x) <= width / 2) & (abs(source_y) <= height / 2)
    fill = 128 * (jnp.arange(channels) == 0)  # The authors' `fillcolor=128` is dark red in RGB.
    return jnp.where(is_inside[..., None], jnp.floor(sum(corners[1:], corners[0]) + 1e-3), fill)
