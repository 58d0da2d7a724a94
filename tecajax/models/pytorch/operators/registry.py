"""The table of supported operators."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax

from tecajax.models.normalization import Normalization
from tecajax.models.pytorch.graph import Node
from tecajax.models.pytorch.tensor import Tensor

Function = Callable[..., Any]


class LayerContext(NamedTuple):
    """The first argument of an operator that has a `layer_type`.

    Attributes:
      path: The path of the layer, or `None` if the call uses none of the module's own tensors.
      dtype: The dtype of the layer's products and output.
      normalization: The behaviour of BatchNorm in this pass.
      statistics: The layer adds the statistics that it must store, by "mean" and "var".
    """

    path: str | None
    dtype: Any
    normalization: Normalization
    statistics: dict[str, jax.Array]


class Operator(NamedTuple):
    """The implementation of an operator.

    Attributes:
      function: Takes and returns `Tensor`s. It returns a list for several results, without any
        trailing ones that inference does not use, such as indices.
      is_view: Whether PyTorch's result may share memory with the first argument.
      layer_type: The `Parameter.layer` of the call's weights, such as "Conv".
      weight_index: The index of the positional argument that is the layer's weight.
    """

    function: Function
    is_view: bool = False
    layer_type: str | None = None
    weight_index: int = 1


# By name ("aten.add"), or by name and overload ("aten.max.dim"), which takes precedence.
OPERATORS: dict[str, Operator] = {}


def register_operator(names: str, **fields: Any) -> Callable[[Function], Function]:
    """Returns a decorator that registers a function for the space-separated ATen `names`."""

    def register_function(function: Function) -> Function:
        OPERATORS.update({f"aten.{name}": Operator(function, **fields) for name in names.split()})
        return function

    return register_function


def find_operator_key(node: Node) -> str | None:
    """Returns the key of `node` in `OPERATORS`, or `None` if its operator is not supported."""
    namespace, _, *overload = node.target.split(".")
    name = f"{namespace}.{node.operator_name}"
    return next((key for key in (".".join([name, *overload]), name) if key in OPERATORS), None)


def find_operator(node: Node) -> Operator | None:
    return OPERATORS.get(find_operator_key(node) or "")


def use_arrays(function: Function) -> Function:
    """Adapts a function of arrays in PyTorch's axis order to `Tensor`s."""

    @functools.wraps(function)
    def apply_to_tensors(*args: Any, **kwargs: Any) -> Tensor:
        args, kwargs = jax.tree.map(
            lambda x: x.to_array() if isinstance(x, Tensor) else x, (args, kwargs)
        )
        return Tensor.from_array(function(*args, **kwargs))

    return apply_to_tensors


def to_jax_dtype(name: str | None, default: Any = None) -> Any:
    """Returns the dtype `name`, narrowed to 32 bits unless JAX has 64 enabled."""
    return default if name is None else jax.dtypes.canonicalize_dtype(name)
