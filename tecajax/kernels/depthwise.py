"""A depthwise convolution and its input gradient, each as a weighted sum of shifted slices.

XLA's grouped convolution is 10 to 30 times slower on a CPU. Each input is padded and materialised
first, since XLA would otherwise recompute its producer, such as an activation, for every tap.
"""

import functools
import itertools
from collections.abc import Iterable

import jax
import jax.numpy as jnp
import numpy as np

from tecajax.kernels.conv_algorithms import Direct, get_accumulation_dtype
from tecajax.kernels.fusion import prevent_fusion, sum_chunks
from tecajax.kernels.windows import extract_patches, pad_maps


class Depthwise(Direct):
    """A convolution with one input and one output channel per group."""

    def compute_output(self, x: jax.Array, kernel: jax.Array) -> jax.Array:
        taps = prevent_fusion(kernel).reshape(-1, x.shape[3])
        padded = prevent_fusion(pad_maps(x, self.windows.padding))
        slices = self.windows._replace(padding=((0, 0), (0, 0))).get_slices(padded, self.dilation)
        return _sum_products(zip(slices, taps, strict=True))

    def compute_input_gradient(self, gradient: jax.Array, kernel: jax.Array) -> jax.Array:
        """Computes each phase of the stride separately, so that no zeros are interleaved."""
        (row_shifts, row_taps), (column_shifts, column_taps) = map(self._find_phase_taps, (0, 1))
        shifts, size = (row_shifts, column_shifts), self.input_shape[1:3]
        counts = [-(-n // stride) for n, stride in zip(size, self.windows.strides, strict=True)]
        axes = zip(shifts, counts, gradient.shape[1:3], strict=True)
        edges = [(-shift[0], shift[-1] + count - length) for shift, count, length in axes]
        padded = prevent_fusion(pad_maps(gradient, edges))
        # Index −1 selects the appended zero. The axes are shift, phase, shift, phase, channel.
        taps = jnp.pad(kernel[:, :, 0], ((0, 1), (0, 1), (0, 0)))[row_taps][:, :, column_taps]
        taps = prevent_fusion(taps)
        rows, columns = (
            [slice(offset, offset + count) for offset in shift - shift[0]]
            for shift, count in zip(shifts, counts, strict=True)
        )
        phases = _sum_products(
            (padded[:, row, None, column, None], taps[i, :, None, j])
            for (i, row), (j, column) in itertools.product(enumerate(rows), enumerate(columns))
        )
        height, channels = counts[0] * self.windows.strides[0], gradient.shape[3]
        return phases.reshape(len(gradient), height, -1, channels)[:, : size[0], : size[1]]

    def compute_kernel_gradient(self, x: jax.Array, gradient: jax.Array) -> jax.Array:
        """Reduces one image's patches at a time. A reduction for each tap compiles slowly."""

        def compute_chunk(x: jax.Array, gradient: jax.Array) -> jax.Array:
            patches = extract_patches(x, self.windows)
            taps = patches[:, :, :, :: self.dilation[0], :: self.dilation[1]]
            weights = gradient.astype(get_accumulation_dtype(x))[:, :, :, None, None]
            return (taps * weights).sum((0, 1, 2))

        return sum_chunks(compute_chunk, (x, gradient), 1)[:, :, None]

    def _find_phase_taps(self, axis: int) -> tuple[np.ndarray, np.ndarray]:
        """Returns ascending shifts, and the kernel index for each shift and phase, or −1.

        Input `stride * i + phase` contributes to output `i + shift` through that kernel index.
        """
        size, stride, (before, _) = list(zip(*self.windows, strict=True))[axis]
        shifts = np.arange((before - size) // stride + 1, (before + stride - 1) // stride + 1)
        offsets = before + np.arange(stride) - stride * shifts[:, None]
        is_tap = (offsets >= 0) & (offsets < size) & (offsets % self.dilation[axis] == 0)
        is_used = is_tap.any(1)
        return shifts[is_used], np.where(is_tap, offsets // self.dilation[axis], -1)[is_used]


def _sum_products(pairs: Iterable[tuple[jax.Array, jax.Array]]) -> jax.Array:
    """Returns Σ a · b, accumulated in at least float32 and materialised in the dtype of `a`."""
    factors = list(pairs)
    terms = [a.astype(get_accumulation_dtype(a)) * b for a, b in factors]
    return prevent_fusion(functools.reduce(jnp.add, terms).astype(factors[0][0].dtype))
