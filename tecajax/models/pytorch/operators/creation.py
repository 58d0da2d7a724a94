"""Operators that create tensors."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp

from tecajax.models.pytorch.operators.registry import register_operator, to_jax_dtype, use_arrays
from tecajax.models.pytorch.tensor import Tensor


@register_operator("arange")
@use_arrays
def _create_range(
    start: float, end: float | None = None, step: float | None = None, dtype: str | None = None
) -> jax.Array:
    return jnp.arange(start, end, step, to_jax_dtype(dtype))


@register_operator("linspace")
@use_arrays
def _create_linspace(start: float, end: float, steps: int, dtype: str | None = None) -> jax.Array:
    return jnp.linspace(start, end, steps, dtype=to_jax_dtype(dtype))


@register_operator("full")
@use_arrays
def _create_full(size: Sequence[int], fill_value: Any, dtype: str | None = None) -> jax.Array:
    return jnp.full(size, fill_value, to_jax_dtype(dtype, jnp.result_type(fill_value)))


@register_operator("scalar_tensor")
def _create_scalar(value: float, dtype: str | None = None) -> Tensor:
    return _create_full((), value, dtype or "float32")


@register_operator("new_full")
def _create_new_full(x: Tensor, size: Sequence[int], value: Any, dtype: str | None = None) -> Any:
    return _create_full(size, value, dtype or x.array.dtype.name)


@register_operator("full_like")
def _create_full_like(x: Tensor, fill_value: Any, dtype: str | None = None) -> Tensor:
    return x.with_array(jnp.full_like(x.array, fill_value, to_jax_dtype(dtype)))


def _register_constant(name: str, value: float) -> None:
    register_operator(name)(lambda size, dtype=None: _create_full(size, value, dtype))
    register_operator(f"new_{name}")(
        lambda x, size, dtype=None: _create_new_full(x, size, value, dtype)
    )
    register_operator(f"{name}_like")(lambda x, dtype=None: _create_full_like(x, value, dtype))


_register_constant("zeros", 0.0)
_register_constant("ones", 1.0)
