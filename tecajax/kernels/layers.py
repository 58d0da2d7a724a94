"""Dense layers and LayerNorm, over the last axis of an array of any rank."""

import functools
from typing import Any

import jax
import jax.numpy as jnp

from tecajax.kernels.conv_algorithms import get_accumulation_dtype, multiply_matrices
from tecajax.kernels.fusion import prevent_fusion


def linear(x: jax.Array, kernel: jax.Array, bias: jax.Array | None = None) -> jax.Array:
    """Returns `x @ kernel + bias` in the dtype of `x`, for a `kernel` of (inputs, outputs)."""
    rows = multiply_matrices(x.reshape(-1, x.shape[-1]), kernel.astype(x.dtype))
    output = rows.reshape(*x.shape[:-1], kernel.shape[1])
    return (output if bias is None else output + bias).astype(x.dtype)


def layer_norm(
    x: jax.Array, scale: jax.Array | None, bias: jax.Array | None, epsilon: float
) -> jax.Array:
    """Standardises the last axis in at least float32, and returns the dtype of `x`."""
    rows = x.reshape(-1, x.shape[-1]).astype(get_accumulation_dtype(x))
    # Under `shard_map`, these zeros mark the parameters as varying, as their gradients do.
    zeros = jnp.zeros_like(rows, shape=rows.shape[1:])
    scale, bias = zeros + (1 if scale is None else scale), zeros + (0 if bias is None else bias)
    return _normalize_rows(rows, scale, bias, epsilon).astype(x.dtype).reshape(x.shape)


@functools.partial(jax.custom_vjp, nondiff_argnums=(3,))
def _normalize_rows(x: jax.Array, scale: jax.Array, bias: jax.Array, epsilon: float) -> jax.Array:
    return _normalize_forward(x, scale, bias, epsilon)[0]


def _normalize_forward(x: jax.Array, scale: jax.Array, bias: jax.Array, epsilon: float) -> Any:
    x = prevent_fusion(x)
    centered = prevent_fusion(x - _average_rows(x))
    gain = prevent_fusion(jax.lax.rsqrt(_average_rows(centered * centered) + epsilon))
    return centered * gain * scale + bias, (centered, gain, scale)


def _normalize_backward(_: float, residuals: Any, gradient: jax.Array) -> tuple[jax.Array, ...]:
    (centered, gain, scale), gradient = residuals, prevent_fusion(gradient)
    products = prevent_fusion(gradient * centered * gain)
    slope = prevent_fusion(_average_rows(products * scale) * gain)
    x_gradient = gain * (gradient * scale - _average_rows(gradient * scale) - centered * slope)
    return prevent_fusion(x_gradient), products.sum(0), gradient.sum(0)


_normalize_rows.defvjp(_normalize_forward, _normalize_backward)


def _average_rows(x: jax.Array) -> jax.Array:
    """Returns a column of row means. Fused with its consumers, it would be broadcast in memory."""
    return prevent_fusion(x.sum(1))[:, None] / x.shape[1]
