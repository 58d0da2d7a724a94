"""Max-pooling and bilinear upsampling, with PyTorch's results."""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from tecajax.kernels.fusion import prevent_fusion
from tecajax.kernels.windows import Windows, overlap_add

_MAX_SLICE_COUNT = 25  # Compile time grows with the slices, one for each pixel of a window.


def max_pool(x: jax.Array, size: int, padding: int) -> jax.Array:
    """Pools `size` by `size` windows at stride 2. The first of equal maxima gets the gradient."""
    return pool_max(x, Windows((size, size), (2, 2), ((padding, padding),) * 2))


def pool_max(x: jax.Array, windows: Windows) -> jax.Array:
    """Returns each window's maximum in NHWC maps. The first of equal maxima gets the gradient."""
    if math.prod(windows.size) <= _MAX_SLICE_COUNT:
        return _pool_windows(x, windows, x.shape[1:3])
    size, strides = (1, *windows.size, 1), (1, *windows.strides, 1)
    padding = ((0, 0), *windows.padding, (0, 0))
    return jax.lax.reduce_window(x, -np.inf, jax.lax.max, size, strides, padding)


@functools.partial(jax.custom_vjp, nondiff_argnums=(1, 2))
def _pool_windows(x: jax.Array, windows: Windows, shape: tuple[int, ...]) -> jax.Array:
    return prevent_fusion(functools.reduce(jnp.maximum, windows.get_slices(x, fill=-np.inf)))


def _pool_forward(x: jax.Array, windows: Windows, shape: tuple[int, ...]) -> tuple[Any, Any]:
    pooled = _pool_windows(x, windows, shape)
    argmax = jnp.zeros(pooled.shape, jnp.int8)
    for index, pixels in reversed(list(enumerate(windows.get_slices(x, fill=-np.inf)))):
        argmax = jnp.where(pixels == pooled, index, argmax)
    return pooled, prevent_fusion(argmax)


def _pool_backward(windows: Windows, shape: tuple[int, ...], argmax: Any, gradient: Any) -> Any:
    indices = jnp.arange(np.prod(windows.size), dtype=jnp.int8).reshape(*windows.size, 1)
    is_max = argmax[:, :, :, None, None] == indices
    patches = jnp.where(is_max, prevent_fusion(gradient)[:, :, :, None, None], 0)
    return (overlap_add(patches, windows, shape),)


_pool_windows.defvjp(_pool_forward, _pool_backward)


def upsample_bilinear(x: jax.Array) -> jax.Array:
    """Doubles the height and the width bilinearly, with aligned corners."""
    for axis in (2, 1):
        x = _double_axis(x, axis)
    return x


def _build_weights(size: int, axis: int, dtype: jnp.dtype) -> jax.Array:
    """Returns the weights of inputs i − 1, i and i + 1 in outputs 2i and 2i + 1."""
    # Output 2i lies i/(2n−1) before input i, and output 2i+1 lies (n−1−i)/(2n−1) after it.
    previous = np.arange(size) / (2 * size - 1)
    following, zero = previous[::-1], np.zeros(size)
    weights = np.array([[previous, zero], [1 - previous, 1 - following], [zero, following]])
    return jnp.asarray(weights.swapaxes(1, 2).reshape(3, size, 2, *[1] * (3 - axis)), dtype)


@functools.partial(jax.custom_vjp, nondiff_argnums=(1,))
def _double_axis(x: jax.Array, axis: int) -> jax.Array:
    x, weights = prevent_fusion(x), _build_weights(x.shape[axis], axis, x.dtype)
    terms = [weights[i] * jnp.expand_dims(_shift_axis(x, axis, 1 - i), axis + 1) for i in range(3)]
    return jax.lax.collapse(prevent_fusion(functools.reduce(jnp.add, terms)), axis, axis + 2)


def _double_axis_backward(axis: int, _: None, gradient: jax.Array) -> tuple[jax.Array]:
    size = gradient.shape[axis] // 2
    shape = (*gradient.shape[:axis], size, 2, *gradient.shape[axis + 1 :])
    pairs = prevent_fusion(gradient).reshape(shape)
    weights = _build_weights(size, axis, gradient.dtype)
    terms = [
        _shift_axis(jnp.unstack(weights[i] * pairs, axis=axis + 1)[parity], axis, i - 1)
        for i, parity in ((0, 0), (1, 0), (1, 1), (2, 1))
    ]
    return (functools.reduce(jnp.add, terms),)


_double_axis.defvjp(lambda x, axis: (_double_axis(x, axis), None), _double_axis_backward)


def _shift_axis(x: jax.Array, axis: int, offset: int) -> jax.Array:
    edges = [(offset, -offset, 0) if i == axis else (0, 0, 0) for i in range(x.ndim)]
    return jax.lax.pad(x, jnp.zeros((), x.dtype), edges)
