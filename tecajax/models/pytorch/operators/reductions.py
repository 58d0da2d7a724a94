"""Reductions along axes, and products of tensors."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp

from tecajax.kernels.conv_algorithms import multiply_matrices
from tecajax.models.pytorch.operators.registry import (
    Function,
    register_operator,
    to_jax_dtype,
    use_arrays,
)
from tecajax.models.pytorch.operators.shapes import squeeze_axes
from tecajax.models.pytorch.tensor import Tensor

_Axes = int | Sequence[int] | None  # `None` and an empty list mean every axis.


def _reduce_axes(
    function: Function,
    x: Tensor,
    dim: _Axes = None,
    keepdim: bool = False,
    dtype: str | None = None,
) -> Tensor:
    axes = [dim] if isinstance(dim, int) else dim or range(x.ndim)
    array = x.array.astype(to_jax_dtype(dtype, x.array.dtype))
    reduced = x.with_array(function(array, tuple(map(x.find_axis, axes)), keepdims=True))
    return reduced if keepdim else squeeze_axes(reduced, axes)


def _take_first_maximum(array: jax.Array, axes: tuple[int], keepdims: bool) -> jax.Array:
    """Unlike `jnp.max`, which shares it, this gives the gradient to the first of equal maxima."""
    return jnp.take_along_axis(array, array.argmax(axes[0], keepdims=keepdims), axes[0])


def _compute_norm(order: float, array: jax.Array, axes: Any, keepdims: bool) -> jax.Array:
    """The gradient of a zero vector's norm is zero, as in PyTorch."""
    if math.isinf(order) or order == 0:
        return jnp.linalg.vector_norm(array, axis=axes, keepdims=keepdims, ord=order)
    powers = jnp.square(array) if order == 2 else jnp.abs(array) ** order
    total = powers.sum(axes, keepdims=keepdims)
    return jnp.where(total == 0, 0, jnp.where(total == 0, 1, total) ** (1 / order))


_REDUCTIONS: dict[str, Function] = {
    "mean": jnp.mean,
    "sum": jnp.sum,
    "amax max.default": jnp.max,
    "amin min.default": jnp.min,
    "max.dim": _take_first_maximum,
}
for _names, _function in _REDUCTIONS.items():
    register_operator(_names)(functools.partial(_reduce_axes, _function))


@register_operator("linalg_vector_norm")
def _reduce_to_norm(x: Tensor, ord: float = 2, *args: Any, **kwargs: Any) -> Tensor:
    return _reduce_axes(functools.partial(_compute_norm, ord), x, *args, **kwargs)


def _register_spread(name: str, function: Function) -> None:
    @register_operator(f"{name}.correction")
    def reduce_with_correction(
        x: Tensor, dim: _Axes = None, correction: float | None = None, keepdim: bool = False
    ) -> Tensor:
        corrected = functools.partial(function, ddof=1 if correction is None else correction)
        return _reduce_axes(corrected, x, dim, keepdim)

    @register_operator(f"{name}.dim")
    def reduce_unbiased(x: Tensor, dim: _Axes, unbiased: bool = True, keepdim: bool = False) -> Any:
        return reduce_with_correction(x, dim, int(unbiased), keepdim)


_register_spread("var", jnp.var)
_register_spread("std", jnp.std)


def _apply_along_axis(function: Function, x: Tensor, dim: int, *_: Any, **unused: Any) -> Tensor:
    return x.with_array(function(x.array, x.find_axis(dim)))


_AXIS_FUNCTIONS: dict[str, Function] = {
    "softmax _softmax": jax.nn.softmax,
    "log_softmax _log_softmax": jax.nn.log_softmax,
    "cumsum": jnp.cumsum,
}
for _names, _function in _AXIS_FUNCTIONS.items():
    register_operator(_names)(functools.partial(_apply_along_axis, _function))


@register_operator("matmul mm bmm")
@use_arrays
def _multiply_tensors(x: jax.Array, other: jax.Array) -> jax.Array:
    return multiply_matrices(x, other).astype(jnp.result_type(x, other))


@register_operator("addmm baddbmm")
@use_arrays
def _add_product(
    x: jax.Array, first: jax.Array, second: jax.Array, beta: float = 1, alpha: float = 1
) -> jax.Array:
    return beta * x + alpha * multiply_matrices(first, second)


@register_operator("einsum")
@use_arrays
def _contract_tensors(equation: str, tensors: Sequence[jax.Array], path: Any = None) -> jax.Array:
    return jnp.einsum(equation, *tensors)
