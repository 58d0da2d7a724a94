"""Activations whose value and gradient each take one pass over memory, and save only the input.

Workaround: XLA materialises an expensive subexpression that a value and its derivative share, and
keeps it until the backward pass. Each derivative here therefore shares none with its value.
tests/kernels/test_activations.py checks the temporary memory.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp

from tecajax.kernels.conv_algorithms import get_accumulation_dtype
from tecajax.kernels.fusion import prevent_fusion

Activation = Callable[[jax.Array], jax.Array]


def define_activation(compute_value: Activation, compute_slope: Activation) -> Activation:
    """Returns `compute_value` with the derivative `compute_slope`, both in at least float32."""

    def apply_activation(x: jax.Array) -> jax.Array:
        return compute_value(x.astype(get_accumulation_dtype(x))).astype(x.dtype)

    def compute_gradient(x: jax.Array, gradient: jax.Array) -> tuple[jax.Array]:
        slope = compute_slope(x.astype(get_accumulation_dtype(x)))
        return (prevent_fusion((gradient * slope).astype(x.dtype)),)

    activation = jax.custom_vjp(apply_activation)
    activation.defvjp(lambda x: (apply_activation(x), x), compute_gradient)
    return activation


def _compute_silu_slope(x: jax.Array) -> jax.Array:
    sigmoid = 0.5 + 0.5 * jnp.tanh(0.5 * x)
    return sigmoid * (1 + x * (1 - sigmoid))


def _compute_hard_swish_slope(x: jax.Array) -> jax.Array:
    return jnp.where(x <= -3, 0, jnp.where(x < 3, x * (1 / 3) + 0.5, 1))


silu = define_activation(lambda x: x / (1 + jnp.exp(-x)), _compute_silu_slope)
hard_swish = define_activation(
    lambda x: x * jnp.clip(x * (1 / 6) + 0.5, 0, 1), _compute_hard_swish_slope
)
