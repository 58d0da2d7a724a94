"""Extracts the sliding windows of NHWC feature maps, and sums overlapping windows."""

import functools
import itertools
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp

from tecajax.kernels.fusion import prevent_fusion


class Windows(NamedTuple):
    """The geometry of a sliding window. Each field has an entry for height and one for width."""

    size: tuple[int, ...]
    strides: tuple[int, ...]
    padding: tuple[tuple[int, int], ...]

    def count_windows(self, image_size: Sequence[int]) -> list[int]:
        """Returns the numbers of window rows and columns for an input of this (height, width)."""
        axes = zip(image_size, *self, strict=True)
        return [(length + sum(pads) - size) // stride + 1 for length, size, stride, pads in axes]

    def transpose(self) -> Windows:
        """Returns the windows of the transposed convolution, for a stride of 1."""
        padding = zip(self.size, self.padding, strict=True)
        return self._replace(padding=tuple((n - 1 - a, n - 1 - b) for n, (a, b) in padding))

    def get_slices(
        self, x: jax.Array, dilation: Sequence[int] = (1, 1), fill: float = 0
    ) -> list[jax.Array]:
        """Returns, for each window offset in row-major order, every window's pixel at it."""
        x = pad_maps(x, self.padding, fill)
        rows, columns = (
            [slice(i, i + length - size + 1, stride) for i in range(0, size, step)]
            for length, size, stride, step in zip(x.shape[1:3], *self[:2], dilation, strict=True)
        )
        return [x[:, row, column] for row in rows for column in columns]


def pad_maps(x: jax.Array, padding: Sequence[tuple[int, int]], value: float = 0) -> jax.Array:
    """Pads all axes but the first and the last. Negative padding crops."""
    return jax.lax.pad(x, jnp.array(value, x.dtype), [(*e, 0) for e in ((0, 0), *padding, (0, 0))])


def extract_patches(x: jax.Array, windows: Windows) -> jax.Array:
    """(n, h, w, c) → (n, rows, columns, window height, window width, c)."""
    counts, channels = windows.count_windows(x.shape[1:3]), x.shape[3]
    height, width = windows.size
    # Within a row of a window, pixels and channels are one contiguous run.
    runs = jax.lax.collapse(prevent_fusion(pad_maps(x, windows.padding)), 2)
    steps, shape = (windows.strides[0], windows.strides[1] * channels), (len(x), *counts, 2)
    rows, columns, dimension = (jax.lax.broadcasted_iota(jnp.int32, shape, i) for i in (1, 2, 3))
    corners = jnp.where(dimension == 0, rows * steps[0], columns * steps[1])
    layout = jax.lax.GatherDimensionNumbers((3, 4), (), (1, 2), (0,), (0,))
    sizes = (1, height, width * channels)
    patches = jax.lax.gather(runs, corners, layout, sizes, mode="promise_in_bounds")
    return prevent_fusion(patches).reshape(len(x), *counts, height, width, channels)


def overlap_add(patches: jax.Array, windows: Windows, image_size: Sequence[int]) -> jax.Array:
    """Computes the transpose of `extract_patches` by shifted sums, since XLA's scatter is slow."""
    row_stride, column_stride = windows.strides
    span = [-(-size // stride) for size, stride in zip(windows.size, windows.strides, strict=True)]

    def shift_patches(i: int, j: int) -> jax.Array:
        top, left = i * row_stride, j * column_stride
        block = patches[:, :, :, top : top + row_stride, left : left + column_stride]
        rows = [(i, span[0] - 1 - i), (0, row_stride - block.shape[3])]
        columns = [(j, span[1] - 1 - j), (0, column_stride - block.shape[4])]
        return pad_maps(block.swapaxes(2, 3), rows + columns)

    terms = itertools.starmap(shift_patches, itertools.product(*map(range, span)))
    total = prevent_fusion(functools.reduce(jnp.add, terms))
    total = total.reshape(len(total), total.shape[1] * row_stride, -1, total.shape[-1])
    axes = zip(image_size, total.shape[1:3], windows.padding, strict=True)
    padding = [(-before, length + before - actual) for length, actual, (before, _) in axes]
    return pad_maps(total, padding)
