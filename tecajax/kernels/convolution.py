"""The 2-D convolution of every model. On a CPU it selects an algorithm by shape."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.custom_derivatives import CustomVJPPrimal, SymbolicZero

from tecajax.kernels.conv_algorithms import NHWC, Direct, choose_algorithm
from tecajax.kernels.depthwise import Depthwise
from tecajax.kernels.fusion import is_cpu_backend
from tecajax.kernels.windows import Windows

_MAX_MERGED_CHANNELS = 128


def conv_general_dilated(
    x: jax.Array,
    kernel: jax.Array,
    strides: Sequence[int],
    padding: Any,
    lhs_dilation: Sequence[int] | None = None,
    rhs_dilation: Sequence[int] | None = None,
    dimension_numbers: Any = None,
    feature_group_count: int = 1,
    precision: Any = None,
) -> jax.Array:
    """Replaces `jax.lax.conv_general_dilated`. On a CPU, it has no forward-mode derivative."""
    options = (lhs_dilation, rhs_dilation, dimension_numbers, feature_group_count, 1, precision)
    layout = functools.partial(jax.lax.conv_dimension_numbers, x.shape, kernel.shape)
    if is_cpu_backend() and x.ndim == 4 and layout(dimension_numbers) == layout(NHWC):
        dilation = tuple(rhs_dilation or (1, 1))
        extent = tuple((n - 1) * step + 1 for n, step in zip(kernel.shape, dilation, strict=False))
        edges = padding
        if isinstance(padding, str):
            edges = jax.lax.padtype_to_pads(x.shape[1:3], extent, strides, padding)
        windows = Windows(extent, tuple(strides), tuple((int(a), int(b)) for a, b in edges))
        if max(lhs_dilation or [1]) == 1 and min(windows.count_windows(x.shape[1:3])) > 0:
            return _convolve_groups(x, kernel, windows, dilation)
    return jax.lax.conv_general_dilated(x, kernel, strides, padding, *options)


def _convolve_groups(
    x: jax.Array, kernel: jax.Array, windows: Windows, dilation: tuple[int, ...]
) -> jax.Array:
    """Merges groups into dense convolutions with block-diagonal kernels.

    XLA's own gradient of a grouped kernel is up to 200 times slower.
    """
    group_inputs, output_channels = kernel.shape[2:]
    groups = x.shape[3] // group_inputs
    if groups == 1:
        return _convolve_dense(x, kernel, windows, dilation)
    if group_inputs == 1 and output_channels == groups:
        shape = (len(x), *windows.count_windows(x.shape[1:3]), groups)
        return _apply_algorithm(Depthwise(windows, dilation, x.shape, shape), x, kernel)
    merged = math.gcd(groups, max(_MAX_MERGED_CHANNELS // group_inputs, 1))
    block_mask = np.kron(np.eye(merged), np.ones((group_inputs, output_channels // groups))) > 0
    pairs = zip(*(jnp.split(array, groups // merged, -1) for array in (x, kernel)), strict=True)
    dense = [(block, jnp.tile(k, (1, 1, merged, 1)) * block_mask) for block, k in pairs]
    return jnp.concatenate([_convolve_dense(*pair, windows, dilation) for pair in dense], -1)


def _convolve_dense(
    x: jax.Array, kernel: jax.Array, windows: Windows, dilation: tuple[int, ...]
) -> jax.Array:
    return _apply_algorithm(choose_algorithm(x, kernel.shape[3], windows, dilation), x, kernel)


def _apply_algorithm(algorithm: Direct, x: jax.Array, kernel: jax.Array) -> jax.Array:
    # Under `shard_map`, this zero marks the kernel as varying over devices, as its gradient does.
    return _convolve_maps(algorithm, x, kernel + jnp.zeros_like(x, shape=()))


@functools.partial(jax.jit, static_argnums=(0, 1), inline=True)
def _run_algorithm(algorithm: Direct, name: str, a: jax.Array, b: jax.Array) -> jax.Array:
    """Calls the method `name` under `jit`, so that layers of equal shape are traced once."""
    return getattr(algorithm, name)(a, b).astype(a.dtype)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _convolve_maps(algorithm: Direct, x: jax.Array, kernel: jax.Array) -> jax.Array:
    return _run_algorithm(algorithm, "compute_output", x, kernel)


def _convolve_forward(algorithm: Direct, x: CustomVJPPrimal, kernel: CustomVJPPrimal) -> Any:
    """Saves each operand as a residual only if the other one needs a gradient."""
    residuals = (x.value if kernel.perturbed else None, kernel.value if x.perturbed else None)
    return _run_algorithm(algorithm, "compute_output", x.value, kernel.value), residuals


def _convolve_backward(algorithm: Direct, residuals: Any, gradient: Any) -> tuple[Any, Any]:
    if isinstance(gradient, SymbolicZero):
        return None, None
    x, kernel = residuals
    run_method = functools.partial(_run_algorithm, algorithm)
    return (
        None if kernel is None else run_method("compute_input_gradient", gradient, kernel),
        None if x is None else run_method("compute_kernel_gradient", x, gradient),
    )


_convolve_maps.defvjp(_convolve_forward, _convolve_backward, symbolic_zeros=True)
