"""Linen proxies of NNX's standard layers, which Linen's interceptors can discover and control.

Workaround: this module depends on three internals of Flax, which
tests/kernels/test_nnx_proxies.py checks.

- An NNX layer is a plain Python object whose `__class__` can be reassigned, and `nnx.merge`
  creates new layer objects, so that the reassignment does not reach the user's module.
- NNX layers store their constructor arguments in the attributes that `_read_fields` lists.
- Linen layers read their parameters through `Module.param(name, init_fn, shape, ...)`.
"""

import functools
from collections.abc import Callable
from typing import Any

import flax.core
import flax.linen as nn
import jax
from flax import nnx

_NORM_FIELDS = ("epsilon", "use_bias", "use_scale", "dtype")
_REDUCTION_FIELDS = ("reduction_axes", "use_fast_variance", "axis_name", "axis_index_groups")
_PRODUCT_FIELDS = ("use_bias", "dtype", "precision")
_WINDOW_FIELDS = ("kernel_size", "strides", "padding", "input_dilation", "kernel_dilation")


class _ParameterProxy:
    """Reads parameters from the NNX layer, where `nnx.WeightNorm` and others modify them."""

    nnx_layer: Any

    def param(self, name: str, init_fn: Any, shape: Any, *args: Any) -> jax.Array:
        # For an input with the wrong channel count, `reshape` raises TypeError.
        return self.get_variable("params", name).reshape(shape)

    def get_variable(self, collection: str, name: str, default: Any = None) -> Any:
        if collection == "params":
            return getattr(self.nnx_layer, name)[...]
        return super().get_variable(collection, name, default)  # type: ignore[misc]


def _call_proxy(layer: Any, *args: Any, **kwargs: Any) -> jax.Array:
    proxy = _PROXY_TYPES[layer.nnx_type](**_read_fields(layer), parent=layer.get_linen_scope())
    object.__setattr__(proxy, "nnx_layer", layer)
    return proxy(*args, **kwargs)


_LINEN_TYPES: dict[type, type] = {
    nnx.BatchNorm: nn.BatchNorm,
    nnx.LayerNorm: nn.LayerNorm,
    nnx.GroupNorm: nn.GroupNorm,
    nnx.Linear: nn.Dense,
    nnx.Conv: nn.Conv,
}
_PROXY_TYPES = {
    nnx_type: type(linen_type.__name__, (_ParameterProxy, linen_type), {})
    for nnx_type, linen_type in _LINEN_TYPES.items()
}
_DELEGATING_TYPES = {
    nnx_type: type(nnx_type.__name__, (nnx_type,), {"__call__": _call_proxy, "nnx_type": nnx_type})
    for nnx_type in _LINEN_TYPES
}


def has_proxy(layer: Any) -> bool:
    """Returns false for other types, for subclasses, and for weights stacked by `nnx.vmap`."""

    def has_rank(variables: Any, rank: int) -> bool:
        return all(leaf.ndim == rank for leaf in jax.tree.leaves(variables))

    layer_type = type(layer)
    if layer_type is nnx.BatchNorm:
        return has_rank(layer.mean, 1)
    if layer_type in (nnx.LayerNorm, nnx.GroupNorm):
        return has_rank((layer.scale, layer.bias), 1)
    if layer_type is nnx.Linear:
        return has_rank(layer.kernel, 2)
    return layer_type is nnx.Conv and has_rank(layer.kernel, 4) and len(layer.kernel_size) == 2


def delegate_to_proxy(layer: Any, scope: flax.core.Scope) -> None:
    """Modifies `layer` in place, so that each call runs its Linen proxy in `scope`."""
    object.__setattr__(layer, "get_linen_scope", lambda: scope)
    swap_class(layer, _DELEGATING_TYPES[type(layer)])


def swap_class(layer: Any, subclass: type) -> None:
    """Makes `layer` an instance of `subclass` in place, so that every reference to it changes."""
    object.__setattr__(layer, "__class__", subclass)


def _read_fields(layer: Any) -> dict[str, Any]:
    """Returns the constructor arguments of the Linen layer that is equivalent to `layer`."""

    def read_attributes(*names: str) -> dict[str, Any]:
        return {name: getattr(layer, name) for name in names}

    if isinstance(layer, nnx.BatchNorm):
        return read_attributes("axis", *_NORM_FIELDS) | {"use_running_average": True}
    if isinstance(layer, nnx.LayerNorm):
        return read_attributes("feature_axes", *_REDUCTION_FIELDS, *_NORM_FIELDS)
    if isinstance(layer, nnx.GroupNorm):
        return read_attributes("num_groups", *_REDUCTION_FIELDS, *_NORM_FIELDS)
    fields = read_attributes(*_PRODUCT_FIELDS) | {
        "features": layer.out_features,
        "promote_dtype": lambda *arrays, dtype: layer.promote_dtype(arrays, dtype=dtype),
    }
    if isinstance(layer, nnx.Linear):
        return fields | {"dot_general": _bind_product(layer, "dot_general")}
    fields |= read_attributes(*_WINDOW_FIELDS, "feature_group_count", "mask")
    return fields | {"conv_general_dilated": _bind_product(layer, "conv_general_dilated")}


def _bind_product(layer: Any, name: str) -> Callable[..., jax.Array] | None:
    """Binds the keywords that only NNX passes. `None` selects the default, tuned product."""
    product = getattr(layer, name)
    if layer.preferred_element_type is not None:
        product = functools.partial(product, preferred_element_type=layer.preferred_element_type)
    if product is getattr(jax.lax, name):
        return None
    return functools.partial(product, out_sharding=None)
