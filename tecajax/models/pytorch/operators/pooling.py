"""Pooling and resizing of feature maps."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from tecajax.kernels.resampling import pool_max
from tecajax.kernels.windows import Windows
from tecajax.models.pytorch.operators.registry import Function, register_operator
from tecajax.models.pytorch.operators.shapes import insert_axis, squeeze_axes
from tecajax.models.pytorch.tensor import CHANNELS_LAST, Tensor

_CUBIC_COEFFICIENT = -0.75


def to_pair(values: Sequence[int]) -> tuple[int, ...]:
    """Returns the height's and the width's value. PyTorch lets one value stand for both."""
    return tuple(values) * (2 // len(values))


def _map_features(x: Tensor, function: Function) -> Tensor:
    """Applies `function` to NHWC maps. An input with three axes has no batch axis."""
    if x.ndim == 3:
        return squeeze_axes(_map_features(insert_axis(x, 0), function), 0)
    return x.map_in_order(CHANNELS_LAST, function)


def _build_windows(
    x: Tensor, size: Sequence[int], stride: Sequence[int], padding: Sequence[int], ceil_mode: bool
) -> Windows:
    size, stride, edges = to_pair(size), to_pair(stride or size), []
    for length, extent, step, edge in zip(
        x.shape[-2:], size, stride, to_pair(padding), strict=True
    ):
        extra = -(length + 2 * edge - extent) % step if ceil_mode else 0
        starts_in_padding = edge + extra >= extent  # PyTorch drops such a last window.
        edges.append((edge, edge + (0 if starts_in_padding else extra)))
    return Windows(size, stride, tuple(edges))


@register_operator("max_pool2d max_pool2d_with_indices")
def _pool_maximum(
    x: Tensor,
    kernel_size: Sequence[int],
    stride: Sequence[int] = (),
    padding: Sequence[int] = (0,),
    dilation: Sequence[int] = (1,),
    ceil_mode: bool = False,
) -> Tensor:
    dilation = to_pair(dilation)
    extent = [(n - 1) * step + 1 for n, step in zip(to_pair(kernel_size), dilation, strict=True)]
    windows = _build_windows(x, extent, stride or kernel_size, padding, ceil_mode)
    if max(dilation) == 1:
        return _map_features(x, lambda maps: pool_max(maps, windows))
    return _map_features(x, lambda a: jnp.stack(windows.get_slices(a, dilation, -np.inf)).max(0))


@register_operator("avg_pool2d")
def _pool_average(
    x: Tensor,
    kernel_size: Sequence[int],
    stride: Sequence[int] = (),
    padding: Sequence[int] = (0,),
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
) -> Tensor:
    windows, counts = _build_windows(x, kernel_size, stride, padding, ceil_mode), []
    for length, size, step, (before, after) in zip(x.shape[-2:], *windows, strict=True):
        starts = np.arange(-before, length + after - size + 1, step)
        bounds = (-before, length + before) if count_include_pad else (0, length)
        counts.append(np.clip(starts + size, *bounds) - np.clip(starts, *bounds))
    divisor = np.float32(divisor_override or np.outer(*counts)[:, :, None])
    geometry = (1, *windows.size, 1), (1, *windows.strides, 1), ((0, 0), *windows.padding, (0, 0))

    def average_windows(maps: jax.Array) -> jax.Array:
        sums = jax.lax.reduce_window(maps.astype(jnp.float32), 0.0, jax.lax.add, *geometry)
        return (sums / divisor).astype(maps.dtype)

    return _map_features(x, average_windows)


def _pool_adaptively(function: Function, x: Tensor, output_size: Sequence[int]) -> Tensor:
    """Reduces each of the last axes to its entry of `output_size`."""
    axes = [x.find_axis(axis) for axis in range(-len(output_size), 0)]
    if max(output_size) == 1:
        return x.with_array(function(x.array, axes, keepdims=True))
    array = x.array
    for axis, count in zip(axes, output_size, strict=True):
        if (length := array.shape[axis]) != count:
            bounds = [(i * length // count, -(-(i + 1) * length // count)) for i in range(count)]
            parts = [jax.lax.slice_in_dim(array, *pair, axis=axis) for pair in bounds]
            array = jnp.stack([function(part, axis) for part in parts], axis)
    return x.with_array(array)


register_operator("adaptive_avg_pool1d adaptive_avg_pool2d _adaptive_avg_pool2d")(
    functools.partial(_pool_adaptively, jnp.mean)
)
register_operator("adaptive_max_pool2d")(functools.partial(_pool_adaptively, jnp.max))


def _build_resize_matrix(
    mode: str, length: int, count: int, scale: float | None, align_corners: bool
) -> np.ndarray:
    """Returns the weight of each of `length` inputs in each of `count` outputs."""
    indices, step = np.arange(count), 1 / scale if scale else length / count
    if mode == "nearest":  # PyTorch rounds this product to float32 before it truncates.
        sources = (indices.astype(np.float32) * np.float32(step)).astype(int)
        return np.eye(length)[np.minimum(sources, length - 1)]
    positions = (indices + 0.5) * step - 0.5
    if align_corners:
        positions = indices * (length - 1) / max(count - 1, 1)
    sources = np.floor(positions).astype(int)[:, None] + np.arange(-1, 3)
    distance, a = np.abs(positions[:, None] - sources), _CUBIC_COEFFICIENT
    weights = np.maximum(1 - distance, 0)
    if mode == "bicubic":
        near, far = (
            np.polyval([a + 2, -a - 3, 0, 1], distance),
            np.polyval([1, -5, 8, -4], distance),
        )
        weights = np.where(distance <= 1, near, a * far)
    return np.einsum("os,osi->oi", weights, np.eye(length)[sources.clip(0, length - 1)])


def _resize_maps(
    mode: str,
    x: Tensor,
    output_size: Sequence[int] | None,
    align_corners: bool,
    scale_factors: Sequence[Any] | None,
) -> Tensor:
    scales: Sequence[Any] = scale_factors or (None, None)
    counts = output_size or [math.floor(n * s) for n, s in zip(x.shape[2:], scales, strict=True)]
    rows, columns = (
        jnp.asarray(_build_resize_matrix(mode, *sizes, align_corners), x.array.dtype)
        for sizes in zip(x.shape[2:], counts, scales, strict=True)
    )
    return _map_features(x, lambda maps: jnp.einsum("nhwc,ih,jw->nijc", maps, rows, columns))


register_operator("upsample_bilinear2d.vec")(functools.partial(_resize_maps, "bilinear"))
register_operator("upsample_bicubic2d.vec")(functools.partial(_resize_maps, "bicubic"))
register_operator("upsample_nearest2d.vec")(
    lambda x, output_size, scales: _resize_maps("nearest", x, output_size, False, scales)
)


def _resize_antialiased(
    method: str, x: Tensor, output_size: Any, align_corners: bool, scale_factors: Any
) -> Tensor:
    if align_corners or not output_size:
        raise NotImplementedError("antialias needs a size, and align_corners=False")
    shape = (x.shape[0], *output_size, x.shape[1])
    return _map_features(x, lambda maps: jax.image.resize(maps, shape, method))


register_operator("_upsample_bilinear2d_aa.vec")(functools.partial(_resize_antialiased, "linear"))
register_operator("_upsample_bicubic2d_aa.vec")(functools.partial(_resize_antialiased, "cubic"))
