"""Arithmetic, comparisons, activations and casts, which keep the axis order of their input."""

import functools
import operator
from typing import Any

import jax
import jax.numpy as jnp

from tecajax.kernels.activations import hard_swish, silu
from tecajax.kernels.transformer import gelu
from tecajax.models.pytorch.operators.registry import (
    OPERATORS,
    Function,
    Operator,
    register_operator,
    to_jax_dtype,
)
from tecajax.models.pytorch.tensor import Tensor, align_tensors


def _apply_elementwise(function: Function, *args: Any, **kwargs: Any) -> Tensor:
    arrays, axes = align_tensors(args)
    return Tensor(function(*arrays, **kwargs), axes)


def _add_scaled(x: Any, other: Any, alpha: float = 1) -> jax.Array:
    return x + (other if alpha == 1 else alpha * other)


def _subtract_scaled(x: Any, other: Any, alpha: float = 1) -> jax.Array:
    return x - (other if alpha == 1 else alpha * other)


def _divide_arrays(x: Any, other: Any, rounding_mode: str | None = None) -> jax.Array:
    if rounding_mode == "trunc":
        return jnp.trunc(x / other).astype(jnp.result_type(x, other))
    return x // other if rounding_mode == "floor" else x / other


def _clamp_array(x: jax.Array, min: Any = None, max: Any = None) -> jax.Array:
    """Unlike `jnp.clip`, which halves it, this passes the whole gradient at a bound."""
    x = x if min is None else jnp.where(x < min, min, x)
    return x if max is None else jnp.where(x > max, max, x)


def _apply_hardtanh(x: jax.Array, min_val: float = -1, max_val: float = 1) -> jax.Array:
    return jnp.where(x <= min_val, min_val, jnp.where(x >= max_val, max_val, x))


def _apply_gelu(x: jax.Array, approximate: str = "none") -> jax.Array:
    return gelu(x) if approximate == "none" else jax.nn.gelu(x, approximate=True)


def _apply_softplus(x: jax.Array, beta: float = 1, threshold: float = 20) -> jax.Array:
    return jnp.where(x * beta > threshold, x, jax.nn.softplus(x * beta) / beta)


def _apply_elu(x: jax.Array, alpha: float = 1, scale: float = 1, input_scale: float = 1) -> Any:
    return scale * jnp.where(x > 0, x, alpha * jnp.expm1(jnp.minimum(x, 0) * input_scale))


def _raise_to_power(x: Any, exponent: Any) -> jax.Array:
    is_integral = isinstance(exponent, float) and exponent.is_integer() and x.dtype.kind not in "iu"
    return x ** (int(exponent) if is_integral else exponent)


_FUNCTIONS: dict[str, Function] = {
    "add": _add_scaled,
    "sub": _subtract_scaled,
    "rsub": lambda x, other, alpha=1: _subtract_scaled(other, x, alpha),
    "mul": operator.mul,
    "div": _divide_arrays,
    "floor_divide": operator.floordiv,
    "remainder": operator.mod,
    "pow": _raise_to_power,
    "addcmul": lambda x, first, second, value=1: _add_scaled(x, first * second, value),
    "neg": jnp.negative,
    "abs": lambda x: x * jnp.sign(x),  # Its gradient at 0 is 0, as in PyTorch.
    "reciprocal": lambda x: 1 / x,
    "rsqrt": lambda x: 1 / jnp.sqrt(x),
    "erf": jax.lax.erf,
    **{name: getattr(jnp, name) for name in ("sqrt", "square", "sign", "floor", "sin", "cos")},
    **{name: getattr(jnp, name) for name in ("exp", "log", "log1p", "tanh", "minimum", "maximum")},
    **{name: getattr(operator, name) for name in ("eq", "ne", "lt", "le", "gt", "ge")},
    "max.other": jnp.maximum,
    "min.other": jnp.minimum,
    "and bitwise_and": operator.and_,
    "or bitwise_or": operator.or_,
    "bitwise_not": operator.invert,
    "logical_not": jnp.logical_not,
    "where": jnp.where,
    "masked_fill": lambda x, mask, value: jnp.where(mask, jnp.asarray(value, x.dtype), x),
    "fill": jnp.full_like,
    "copy": lambda x, source, non_blocking=False: jnp.broadcast_to(source, x.shape).astype(x.dtype),
    "clamp clip clamp_min": _clamp_array,
    "clamp_max": lambda x, max: _clamp_array(x, None, max),
    "relu": jax.nn.relu,
    "relu6": lambda x: _apply_hardtanh(x, 0, 6),
    "hardtanh": _apply_hardtanh,
    "leaky_relu": lambda x, negative_slope=0.01: jnp.where(x > 0, x, negative_slope * x),
    "gelu": _apply_gelu,
    "elu": _apply_elu,
    "softplus": _apply_softplus,
    "sigmoid": jax.nn.sigmoid,
    "silu": silu,
    "mish": jax.nn.mish,
    "hardsigmoid": jax.nn.hard_sigmoid,
    "hardswish": hard_swish,
}
for _names, _function in _FUNCTIONS.items():
    register_operator(_names)(functools.partial(_apply_elementwise, _function))

# Python's arithmetic on the symbolic batch size, which is an integer here.
for _name in ("add", "sub", "mul", "floordiv", "mod", "pos"):
    OPERATORS[f"operator.{_name}"] = Operator(getattr(operator, _name))


@register_operator("prelu")
def _apply_prelu(x: Tensor, weight: Tensor) -> Tensor:
    slopes = weight.reshape((-1, *[1] * (x.ndim - 2)))
    return _apply_elementwise(lambda x, slopes: jnp.where(x > 0, x, slopes * x), x, slopes)


@register_operator("alias contiguous dropout feature_dropout", is_view=True)
@register_operator("clone lift_fresh_copy")
def _return_input(x: Tensor, *unused: Any) -> Tensor:
    return x


@register_operator("detach", is_view=True)
def _stop_gradient(x: Tensor) -> Tensor:
    return x.with_array(jax.lax.stop_gradient(x.array))


@register_operator("to", is_view=True)
@register_operator("_to_copy")
def _cast_tensor(x: Tensor, dtype: str | None = None, *unused: Any, **options: Any) -> Tensor:
    target = to_jax_dtype(dtype, x.array.dtype)
    is_float_cast = all(jnp.issubdtype(t, jnp.floating) for t in (target, x.array.dtype))
    return x if is_float_cast else x.with_array(x.array.astype(target))


@register_operator("to.device", is_view=True)
def _cast_on_device(x: Tensor, device: str, dtype: str, *unused: Any) -> Tensor:
    return _cast_tensor(x, dtype)


@register_operator("type_as", is_view=True)
def _cast_like(x: Tensor, other: Tensor) -> Tensor:
    return _cast_tensor(x, other.array.dtype.name)
