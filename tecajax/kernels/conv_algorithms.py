"""CPU algorithms for a dense convolution and its two gradients, and the choice among them.

XLA's matrix products reach the CPU's peak throughput. Its convolutions reach half of that or less,
and its own convolution gradients a fiftieth inside a loop or a conditional.
"""

import dataclasses
import functools
import math

import jax
import jax.numpy as jnp

from tecajax.kernels import winograd
from tecajax.kernels.fusion import choose_chunk_size, map_chunks, prevent_fusion, sum_chunks
from tecajax.kernels.windows import Windows, extract_patches, overlap_add

NHWC = ("NHWC", "HWIO", "NHWC")

_FEW_CHANNELS, _MANY_CHANNELS = 4, 32  # Between the two, XLA's convolution is the fastest.
_MIN_TILE_COUNT = 48  # Fewer tiles do not amortise the kernel's transform.


@dataclasses.dataclass(frozen=True)
class Direct:
    """XLA's convolution, with both gradients expressed in NHWC, its only fast layout.

    Attributes:
      windows: The window geometry, whose size includes the gaps of a dilated kernel.
      dilation: The kernel's dilation along the height and the width.
      input_shape: The NHWC shape of the whole input batch.
      output_shape: The NHWC shape of the whole output batch.
    """

    windows: Windows
    dilation: tuple[int, ...]
    input_shape: tuple[int, ...]
    output_shape: tuple[int, ...]

    def compute_output(self, x: jax.Array, kernel: jax.Array) -> jax.Array:
        _, strides, padding = self.windows
        return jax.lax.conv_general_dilated(x, kernel, strides, padding, None, self.dilation, NHWC)

    def compute_input_gradient(self, gradient: jax.Array, kernel: jax.Array) -> jax.Array:
        axes = zip(self.windows.transpose().padding, self._count_unused_pixels(), strict=True)
        edges = [(before, after + unused) for (before, after), unused in axes]
        options = ((1, 1), edges, self.windows.strides, self.dilation, NHWC)
        return jax.lax.conv_general_dilated(gradient, _transpose_kernel(kernel), *options)

    def compute_kernel_gradient(self, x: jax.Array, gradient: jax.Array) -> jax.Array:
        axes = zip(self.windows.padding, self._count_unused_pixels(), strict=True)
        edges = [(before, after - unused) for (before, after), unused in axes]

        def compute_chunk(x: jax.Array, gradient: jax.Array) -> jax.Array:
            lhs, rhs = x.transpose(3, 1, 2, 0), gradient.transpose(1, 2, 0, 3)  # N and C swap.
            options = (self.dilation, edges, None, self.windows.strides, NHWC)
            dtype = get_accumulation_dtype(x)
            return jax.lax.conv_general_dilated(lhs, rhs, *options, preferred_element_type=dtype)

        chunk_size = choose_chunk_size(len(x), max(x.size, gradient.size))
        return sum_chunks(compute_chunk, (x, gradient), chunk_size).transpose(1, 2, 0, 3)

    def _count_unused_pixels(self) -> list[int]:
        """Returns the numbers of padded rows and columns after the last window."""
        axes = zip(self.input_shape[1:3], *self.windows, strict=True)
        return [(length + sum(edges) - size) % stride for length, size, stride, edges in axes]


class Pointwise(Direct):
    """A 1×1 convolution as one matrix product."""

    def compute_output(self, x: jax.Array, kernel: jax.Array) -> jax.Array:
        return _project_channels(x, kernel[0, 0])

    def compute_input_gradient(self, gradient: jax.Array, kernel: jax.Array) -> jax.Array:
        return _project_channels(gradient, kernel[0, 0].T)

    def compute_kernel_gradient(self, x: jax.Array, gradient: jax.Array) -> jax.Array:
        return _sum_outer_products(x, gradient)[None, None]


class Patches(Direct):
    """One matrix product with a row for each window (im2col)."""

    def compute_output(self, x: jax.Array, kernel: jax.Array) -> jax.Array:
        matrix, size = jax.lax.collapse(kernel, 0, 3), self._get_chunk_size()
        return map_chunks(lambda x: _project_channels(self._flatten_patches(x), matrix), x, size)

    def compute_input_gradient(self, gradient: jax.Array, kernel: jax.Array) -> jax.Array:
        def compute_chunk(gradient: jax.Array) -> jax.Array:
            patches = _project_channels(gradient, jax.lax.collapse(kernel, 0, 3).T)
            patches = patches.reshape(*gradient.shape[:3], *kernel.shape[:3])
            return overlap_add(patches, self.windows, self.input_shape[1:3])

        return map_chunks(compute_chunk, gradient, self._get_chunk_size())

    def compute_kernel_gradient(self, x: jax.Array, gradient: jax.Array) -> jax.Array:
        def compute_chunk(x: jax.Array, gradient: jax.Array) -> jax.Array:
            return _sum_outer_products(gradient, self._flatten_patches(x))

        transposed = sum_chunks(compute_chunk, (x, gradient), self._get_chunk_size())
        return transposed.T.reshape(*self.windows.size, x.shape[3], -1)

    def _flatten_patches(self, x: jax.Array) -> jax.Array:
        return jax.lax.collapse(extract_patches(x, self.windows), 3)

    def _get_chunk_size(self) -> int:
        size = math.prod((*self.output_shape[:3], *self.windows.size, self.input_shape[3]))
        # With few channels, the product is memory-bound, so smaller chunks stay in the cache.
        factor = 8 if self.input_shape[3] <= _FEW_CHANNELS else 1
        return choose_chunk_size(self.input_shape[0], size * factor)


class OutputPatches(Direct):
    """`Patches` of the transposed convolution, for a stride of 1 and few output channels."""

    def compute_output(self, x: jax.Array, kernel: jax.Array) -> jax.Array:
        return self._to_transposed().compute_input_gradient(x, _transpose_kernel(kernel))

    def compute_input_gradient(self, gradient: jax.Array, kernel: jax.Array) -> jax.Array:
        return self._to_transposed().compute_output(gradient, _transpose_kernel(kernel))

    def compute_kernel_gradient(self, x: jax.Array, gradient: jax.Array) -> jax.Array:
        return _transpose_kernel(self._to_transposed().compute_kernel_gradient(gradient, x))

    def _to_transposed(self) -> Patches:
        return Patches(self.windows.transpose(), self.dilation, self.output_shape, self.input_shape)


class Winograd(Direct):
    """Winograd's F(4×4, 3×3), for a 3×3 kernel at stride 1 with many channels."""

    def compute_output(self, x: jax.Array, kernel: jax.Array) -> jax.Array:
        return self._convolve_chunks(x, kernel, flip=False)

    def compute_input_gradient(self, gradient: jax.Array, kernel: jax.Array) -> jax.Array:
        return self._convolve_chunks(gradient, kernel, flip=True)

    def compute_kernel_gradient(self, x: jax.Array, gradient: jax.Array) -> jax.Array:
        compute_chunk = functools.partial(winograd.compute_kernel_gradient, windows=self.windows)
        transformed = sum_chunks(compute_chunk, (x, gradient), self._get_chunk_size())
        return winograd.transpose_kernel_transform(transformed)

    def _convolve_chunks(self, x: jax.Array, kernel: jax.Array, flip: bool) -> jax.Array:
        windows = self.windows.transpose() if flip else self.windows
        options = (winograd.transform_kernel(kernel), windows, flip)
        return map_chunks(lambda x: winograd.convolve_tiles(x, *options), x, self._get_chunk_size())

    def _get_chunk_size(self) -> int:
        channels = max(self.input_shape[3], self.output_shape[3])
        size = winograd.count_tiles(self.output_shape) * winograd.INPUT_TILE**2 * channels
        return choose_chunk_size(self.input_shape[0], size)


def choose_algorithm(
    x: jax.Array, output_channels: int, windows: Windows, dilation: tuple[int, ...]
) -> Direct:
    """Returns the fastest algorithm for these shapes."""
    shape = (len(x), *windows.count_windows(x.shape[1:3]), output_channels)
    is_wide = min(x.shape[3], output_channels) >= _MANY_CHANNELS
    # Winograd's transforms would amplify the rounding errors of bfloat16.
    supports_winograd = windows[:2] == ((3, 3), (1, 1)) and x.dtype == get_accumulation_dtype(x)
    algorithm: type[Direct]
    if windows == Windows((1, 1), (1, 1), ((0, 0), (0, 0))):
        algorithm = Pointwise
    elif max(dilation) > 1:
        algorithm = Direct
    elif is_wide and supports_winograd and winograd.count_tiles(shape) >= _MIN_TILE_COUNT:
        algorithm = Winograd
    elif is_wide or max(windows.strides) > 1 or x.shape[3] <= _FEW_CHANNELS:
        algorithm = Patches
    else:
        algorithm = OutputPatches if output_channels <= _FEW_CHANNELS else Direct
    return algorithm(windows, dilation, x.shape, shape)


def _transpose_kernel(kernel: jax.Array) -> jax.Array:
    return kernel[::-1, ::-1].swapaxes(2, 3)


def get_accumulation_dtype(x: jax.Array) -> jnp.dtype:
    return jnp.promote_types(x.dtype, jnp.float32)


def multiply_matrices(a: jax.Array, b: jax.Array) -> jax.Array:
    """Returns `a @ b`, accumulated and returned in at least float32."""
    return jnp.matmul(a, b, preferred_element_type=get_accumulation_dtype(a))


def _project_channels(x: jax.Array, matrix: jax.Array) -> jax.Array:
    rows = multiply_matrices(jax.lax.collapse(x, 0, 3), matrix)
    return rows.astype(x.dtype).reshape(*x.shape[:3], -1)


def _sum_outer_products(a: jax.Array, b: jax.Array) -> jax.Array:
    a, b = (jax.lax.collapse(maps, 0, 3) for maps in (a, b))
    return multiply_matrices(prevent_fusion(a.T), b)
