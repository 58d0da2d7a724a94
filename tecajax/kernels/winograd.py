"""A 3×3 convolution at stride 1 with a quarter of the multiplications: F(4×4, 3×3).

Each 6×6 tile of the input and the kernel are transformed, multiplied element by element (over
channels, 36 matrix products), and transformed back to a 4×4 tile of the output.

Reference: Lavin and Gray, "Fast Algorithms for Convolutional Neural Networks", CVPR 2016.
"""

import functools
import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np

from tecajax.kernels.fusion import prevent_fusion
from tecajax.kernels.windows import Windows, pad_maps

OUTPUT_TILE, INPUT_TILE = 4, 6
_POINTS = (0, 2 / 3, -2 / 3, 3 / 2, -3 / 2)  # And infinity. More accurate than 0, ±1, ±2.


def _build_vandermonde(term_count: int) -> np.ndarray:
    """Returns the matrix that evaluates a polynomial of `term_count` coefficients at `_POINTS`."""
    return np.vstack([np.vander(_POINTS, term_count, increasing=True), np.eye(term_count)[-1]])


_FROM_INPUT = np.linalg.inv(_build_vandermonde(INPUT_TILE)).T
_FROM_KERNEL = np.kron(_build_vandermonde(3), _build_vandermonde(3))
_TO_OUTPUT = _build_vandermonde(OUTPUT_TILE).T


def count_tiles(output_shape: Sequence[int]) -> int:
    return output_shape[0] * math.prod(-(-length // OUTPUT_TILE) for length in output_shape[1:3])


def transform_kernel(kernel: jax.Array) -> jax.Array:
    """(3, 3, inputs, outputs) → (6, 6, inputs, outputs)."""
    flat = _FROM_KERNEL.astype(kernel.dtype) @ kernel.reshape(9, -1)
    return flat.reshape(INPUT_TILE, INPUT_TILE, *kernel.shape[2:])


def transpose_kernel_transform(gradient: jax.Array) -> jax.Array:
    """Maps the gradient of a transformed kernel to that of the 3×3 kernel."""
    flat = _FROM_KERNEL.T.astype(gradient.dtype) @ gradient.reshape(INPUT_TILE**2, -1)
    return flat.reshape(3, 3, *gradient.shape[2:])


def convolve_tiles(x: jax.Array, transformed: jax.Array, windows: Windows, flip: bool) -> jax.Array:
    """Convolves `x` with a `transformed` kernel. `flip` transposes the convolution at no cost."""
    order = slice(None, None, -1 if flip else 1)
    tiles = _transform_input(x, windows, _FROM_INPUT[:, order])
    subscripts = "abnijc,aboc->abnijo" if flip else "abnijc,abco->abnijo"
    products = jnp.einsum(subscripts, tiles, transformed)
    for source, target in ((1, 4), (0, 2)):
        products = _combine_slices(_TO_OUTPUT[order], jnp.unstack(products, axis=source), target)
    height, width = windows.count_windows(x.shape[1:3])
    output = products.reshape(len(x), OUTPUT_TILE * tiles.shape[3], -1, products.shape[-1])
    return prevent_fusion(output[:, :height, :width])


def compute_kernel_gradient(x: jax.Array, gradient: jax.Array, windows: Windows) -> jax.Array:
    """Returns the gradient of the transformed kernel."""
    padding = [(0, -length % OUTPUT_TILE) for length in gradient.shape[1:3]]
    tiles = _transform_tiles(pad_maps(gradient, padding), _TO_OUTPUT.T)
    return jnp.einsum("abnijc,abnijo->abco", _transform_input(x, windows, _FROM_INPUT), tiles)


def _transform_input(x: jax.Array, windows: Windows, matrix: np.ndarray) -> jax.Array:
    axes = zip(windows.padding, windows.count_windows(x.shape[1:3]), strict=True)
    padding = [(before, after + -length % OUTPUT_TILE) for (before, after), length in axes]
    return _transform_tiles(pad_maps(x, padding), matrix)


def _transform_tiles(x: jax.Array, matrix: np.ndarray) -> jax.Array:
    """(n, h, w, c) → (6, 6, n, rows of tiles, columns of tiles, c)."""
    span = matrix.shape[1]
    # A tile's transformed rows are adjacent, so that its input rows are read from the cache.
    rows = _combine_slices(matrix, _get_tile_slices(prevent_fusion(x), 1, span), 2)
    return _combine_slices(matrix, _get_tile_slices(jnp.moveaxis(rows, 2, 0), 3, span), 1)


def _get_tile_slices(x: jax.Array, axis: int, span: int) -> list[jax.Array]:
    """Returns, for each offset within a tile along `axis`, every tile's element at that offset."""
    last = x.shape[axis] - span
    return [jax.lax.slice_in_dim(x, i, i + last + 1, OUTPUT_TILE, axis) for i in range(span)]


def _combine_slices(matrix: np.ndarray, slices: Sequence[jax.Array], axis: int) -> jax.Array:
    """Multiplies a small matrix by the stacked `slices`, and puts its rows on a new `axis`."""
    shape = (len(slices), -1, *[1] * (slices[0].ndim - axis))
    columns = matrix.T.astype(slices[0].dtype).reshape(shape)
    terms = [c * jnp.expand_dims(array, axis) for c, array in zip(columns, slices, strict=True)]
    return prevent_fusion(functools.reduce(jnp.add, terms))
