"""The random augmentations of CoTTA, RoTTA and ROID."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from tecajax.errors import InputError

Augment = Callable[[jax.Array, jax.Array], jax.Array]  # (key, NHWC pixels) -> NHWC pixels

COLOR_RANGES = {
    "brightness": (0.6, 1.4),
    "contrast": (0.7, 1.3),
    "saturation": (0.5, 1.5),
    "hue": (-0.06, 0.06),
    "gamma": (0.7, 1.3),
}
_NOISE_STD = 0.005
_BLUR_RADIUS = 2


class ViewParameters(NamedTuple):
    """The parameters of one view, which all its images share.

    Attributes:
      colors: The strength of each operation of `COLOR_RANGES`.
      order: The indices of those operations, in order of application.
      angle: The rotation in degrees.
      shift: The translation down and right, in pixels.
      scale: The zoom factor.
      sigma: The standard deviation of the blur, in pixels.
      flip: Whether the image is flipped horizontally.
    """

    colors: jax.Array
    order: jax.Array
    angle: jax.Array
    shift: jax.Array
    scale: jax.Array
    sigma: jax.Array
    flip: jax.Array


def make_random_view(key: jax.Array, pixels: jax.Array) -> jax.Array:
    """Applies CoTTA's augmentation: colour jitter, an affine map, a blur, a flip and noise."""
    _check_channels(pixels)
    sample_key, noise_key = jax.random.split(key)
    view = apply_view(sample_view_parameters(sample_key, *pixels.shape[1:3]), pixels)
    return (view + _NOISE_STD * jax.random.normal(noise_key, view.shape, view.dtype)).clip(0, 1)


def make_sharp_view(key: jax.Array, pixels: jax.Array) -> jax.Array:
    """Applies ROID's augmentation: CoTTA's with mirrored edges, and without blur or noise."""
    _check_channels(pixels)
    view = sample_view_parameters(key, *pixels.shape[1:3])
    planes = jitter_colors(pixels, view.colors, view.order)
    return _warp_planes(planes, view, margin=0, mirror=True).transpose(3, 1, 2, 0)


def _check_channels(pixels: jax.Array) -> None:
    if pixels.shape[3] not in (1, 3):
        raise InputError(
            f"The default augmentation takes grey or RGB images, not {pixels.shape[3]} channels: "
            "give your own augment=."
        )


def sample_view_parameters(key: jax.Array, height: int, width: int) -> ViewParameters:
    shifts = [(-size / 8, size / 8) for size in (height, width)]
    orders = [(0, 1)] * len(COLOR_RANGES)
    ranges = [*COLOR_RANGES.values(), *orders, *shifts, (-15, 15), (0.9, 1.1), (0.001, 0.5), (0, 1)]
    low, high = np.array(ranges, np.float32).T
    values = jax.random.uniform(key, low.shape, jnp.float32, low, high)
    colors, ranks, shift, (angle, scale, sigma, flip) = jnp.split(values, [5, 10, 12])
    return ViewParameters(colors, ranks.argsort(), angle, shift.round(), scale, sigma, flip < 0.5)


def apply_view(view: ViewParameters, pixels: jax.Array) -> jax.Array:
    planes = jitter_colors(pixels, view.colors, view.order)
    warped = _warp_planes(planes, view, _BLUR_RADIUS, mirror=False)
    return _blur_planes(warped, view.sigma).transpose(3, 1, 2, 0)


def jitter_colors(pixels: jax.Array, colors: jax.Array, order: jax.Array) -> jax.Array:
    """Maps NHWC to CHWN. `colors` has one strength per operation, or one per image for each."""
    # With the batch last, colour planes and the rows that the warp gathers are both contiguous.
    planes = pixels.clip(0, 1).transpose(3, 1, 2, 0)

    def apply_operation(planes: jax.Array, index: jax.Array) -> tuple[jax.Array, None]:
        return jax.lax.switch(index, _OPERATIONS, planes, colors[index]), None

    return jax.lax.scan(apply_operation, planes, order)[0]


def to_grey(planes: jax.Array) -> jax.Array:
    if len(planes) == 1:
        return planes[0]
    return 0.2989 * planes[0] + 0.587 * planes[1] + 0.114 * planes[2]


def _blend_planes(planes: jax.Array, base: jax.Array | float, factor: jax.Array) -> jax.Array:
    return (factor * planes + (1 - factor) * base).clip(0, 1)


def _adjust_brightness(planes: jax.Array, factor: jax.Array) -> jax.Array:
    return _blend_planes(planes, 0, factor)


def _adjust_contrast(planes: jax.Array, factor: jax.Array) -> jax.Array:
    return _blend_planes(planes, to_grey(planes).mean((0, 1)), factor)


def _adjust_saturation(planes: jax.Array, factor: jax.Array) -> jax.Array:
    return _blend_planes(planes, to_grey(planes), factor)


def _adjust_hue(planes: jax.Array, turns: jax.Array) -> jax.Array:
    """Rotates the HSV hue by `turns`, which preserves the largest and the smallest channel."""
    if len(planes) == 1:
        return planes
    red, green, blue = planes
    value = jnp.maximum(jnp.maximum(red, green), blue)
    chroma = value - jnp.minimum(jnp.minimum(red, green), blue)
    sector = jnp.where(
        value == red,
        green - blue,
        jnp.where(value == green, 2 * chroma + blue - red, 4 * chroma + red - green),
    ) / jnp.where(chroma > 0, chroma, 1)
    position = sector + 6 * turns + jnp.array([5.0, 3.0, 1.0], planes.dtype).reshape(3, 1, 1, 1)
    position -= 6 * jnp.floor(position / 6)
    return value - chroma * jnp.minimum(position, 4 - position).clip(0, 1)


def _adjust_gamma(planes: jax.Array, gamma: jax.Array) -> jax.Array:
    return jnp.exp(gamma * jnp.log(planes.clip(1e-8, 1)))


_OPERATIONS = (_adjust_brightness, _adjust_contrast, _adjust_saturation, _adjust_hue, _adjust_gamma)


def _warp_planes(planes: jax.Array, view: ViewParameters, margin: int, mirror: bool) -> jax.Array:
    """Applies the affine map and the flip, with `margin` extra pixels. Edges repeat or mirror."""
    channels, height, width, count = planes.shape
    down, right = (
        jnp.arange(-margin, size + margin, dtype=planes.dtype) - (size - 1) / 2
        for size in (height, width)
    )
    v = down[:, None] - view.shift[0]
    u = jnp.where(view.flip, -right, right) - view.shift[1]
    cos, sin = (f(jnp.radians(view.angle)) / view.scale for f in (jnp.cos, jnp.sin))
    rows = find_neighbors(v * cos - u * sin, height, mirror)
    columns = find_neighbors(u * cos + v * sin, width, mirror)
    flat = planes.reshape(channels, height * width, count)
    corners = [
        flat.at[:, row * width + column].get(mode="promise_in_bounds") * (a * b)[..., None]
        for row, a in rows
        for column, b in columns
    ]
    return sum(corners[1:], corners[0])


def find_neighbors(centered: jax.Array, size: int, mirror: bool) -> list[tuple[jax.Array, ...]]:
    """Returns the two pixel indices around each position on one axis, with bilinear weights."""
    position = centered + (size - 1) / 2
    if mirror:
        position = size - 1 - abs(size - 1 - abs(position))
    position = position.clip(0, size - 1)
    lower, fraction = position.astype(jnp.int32), position - jnp.floor(position)
    return [(lower, 1 - fraction), (jnp.minimum(lower + 1, size - 1), fraction)]


def _blur_planes(planes: jax.Array, sigma: jax.Array) -> jax.Array:
    offsets = jnp.arange(-_BLUR_RADIUS, _BLUR_RADIUS + 1, dtype=planes.dtype)
    taps = jax.nn.softmax(-0.5 * jnp.square(offsets / sigma))
    for axis in (1, 2):
        size = planes.shape[axis] - 2 * _BLUR_RADIUS
        parts = [
            tap * jax.lax.slice_in_dim(planes, i, i + size, 1, axis) for i, tap in enumerate(taps)
        ]
        planes = sum(parts[1:], parts[0])
    return planes
