"""A transformer's attention and activation, with gradients that take few passes over memory."""

import math
from typing import Any

import jax
import jax.numpy as jnp

from tecajax.kernels.activations import define_activation
from tecajax.kernels.conv_algorithms import get_accumulation_dtype, multiply_matrices
from tecajax.kernels.fusion import prevent_fusion


def compute_attention(
    query: jax.Array, key: jax.Array, value: jax.Array, bias: jax.Array | None = None
) -> jax.Array:
    """Returns softmax(query · keyᵀ + bias) · value, over the last two axes.

    `query` is not scaled, and has the leading axes of `key` and `value`. `bias` is broadcastable
    to the scores, and must leave at least one finite score in each row.
    """
    if bias is not None:
        shape = (*query.shape[:-1], key.shape[-2])
        bias = jnp.broadcast_to(
            bias + jnp.zeros_like(query, get_accumulation_dtype(query), ()), shape
        )
    return _apply_attention(query, key, value, bias)


@jax.custom_vjp
def _apply_attention(query: jax.Array, key: jax.Array, value: jax.Array, bias: Any) -> jax.Array:
    return _attend_forward(query, key, value, bias)[0]


def _attend_forward(query: jax.Array, key: jax.Array, value: jax.Array, bias: Any) -> tuple:
    # Dividing the output by the total is cheaper than dividing the larger matrix of weights.
    scores = multiply_matrices(query, key.mT)
    scores = scores if bias is None else scores + bias
    weights = prevent_fusion(jnp.exp(scores - scores.max(-1, keepdims=True)))
    total, weights = weights.sum(-1, keepdims=True), weights.astype(value.dtype)
    output = (multiply_matrices(weights, value) / total).astype(value.dtype)
    return output, (query, key, value, weights, total, output, None if bias is None else ())


def _attend_backward(residuals: tuple, gradient: jax.Array) -> tuple:
    query, key, value, weights, total, output, bias_marker = residuals
    gradient = prevent_fusion((gradient / total).astype(value.dtype))
    mean = (gradient * output).sum(-1, keepdims=True)
    weight_gradient = multiply_matrices(gradient, value.mT)
    score_gradient = prevent_fusion((weights * (weight_gradient - mean)).astype(value.dtype))

    def multiply_transposed(wide: jax.Array, narrow: jax.Array) -> jax.Array:
        return prevent_fusion(multiply_matrices(prevent_fusion(narrow.mT), wide)).mT

    query_gradient = multiply_matrices(score_gradient, key).astype(value.dtype)
    key_gradient = multiply_transposed(score_gradient, query).astype(value.dtype)
    value_gradient = multiply_transposed(weights, gradient).astype(value.dtype)
    bias_gradient = None if bias_marker is None else score_gradient.astype(total.dtype)
    return query_gradient, key_gradient, value_gradient, bias_gradient


_apply_attention.defvjp(_attend_forward, _attend_backward)


def _compute_gelu_slope(x: jax.Array) -> jax.Array:
    density = jnp.exp(x * x * -0.5) * (2 * math.pi) ** -0.5
    return 0.5 - 0.5 * jax.lax.erf(x * -math.sqrt(0.5)) + x * density


# The exact GELU. In XLA, `erf` is cheaper than `jax.nn.gelu`'s `erfc`.
gelu = define_activation(
    lambda x: x * (0.5 + 0.5 * jax.lax.erf(x * math.sqrt(0.5))), _compute_gelu_slope
)
