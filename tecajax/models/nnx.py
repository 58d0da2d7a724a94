"""Converts a Flax NNX module to a `Model`.

Each pass rebuilds the module, and delegates each standard layer to a Linen proxy at the same path.
Linen's interception then discovers and controls those layers.
"""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import flax.core
import flax.linen as nn
import jax
import jax.numpy as jnp
from flax import nnx
from jax.tree_util import Partial

from tecajax.errors import InputError
from tecajax.kernels.nnx_proxies import delegate_to_proxy, has_proxy, swap_class
from tecajax.models.equivalence import check_equivalence, resize_features
from tecajax.models.function import Layout
from tecajax.models.linen import build_model, list_image_shapes
from tecajax.models.model import Model
from tecajax.models.network import Network


@dataclasses.dataclass(frozen=True)
class _Graph:
    definition: Any
    layout: Layout
    keywords: tuple[tuple[str, Any], ...]


class _Rebuilt(nn.Module):
    graph: _Graph

    def __call__(self, images: jax.Array) -> jax.Array:
        module = nnx.merge(self.graph.definition, self.graph.layout.to_tree(self.variables))
        for path, layer in list(nnx.iter_graph(module)):
            if type(layer) is nnx.Dropout:
                swap_class(layer, _DisabledDropout)
            elif has_proxy(layer):
                delegate_to_proxy(layer, self._get_scope(path))
        return module(images, **dict(self.graph.keywords))

    @nn.nowrap
    def _get_scope(self, path: Sequence[Any]) -> flax.core.Scope:
        scope: Any = self.scope
        for name in path:
            scope = scope.push(str(name), reuse=True)
        return scope


class _DisabledDropout(nnx.Dropout):
    def __call__(self, inputs: jax.Array, **unused: Any) -> jax.Array:
        return inputs


class _EvaluationBatchNorm(nnx.BatchNorm):
    def __call__(
        self, x: jax.Array, use_running_average: bool | None = None, *, mask: Any = None
    ) -> jax.Array:
        return super().__call__(x, True, mask=mask)


class _ResizingLinear(nnx.Linear):
    def __call__(self, inputs: jax.Array, out_sharding: Any = None) -> jax.Array:
        return super().__call__(resize_features(inputs, self.kernel.shape[-2]), out_sharding)


_REFERENCE_TYPES: dict[Any, Any] = {
    nnx.Dropout: _DisabledDropout,
    nnx.BatchNorm: _EvaluationBatchNorm,
    nnx.Linear: _ResizingLinear,
}


def _apply_in_evaluation_mode(graph: _Graph, state: nnx.State, images: jax.Array) -> jax.Array:
    """Runs NNX's own layers, in evaluation mode even where a call argument requests training."""
    module = nnx.merge(graph.definition, state, copy=True)
    for _, layer in list(nnx.iter_graph(module)):
        if type(layer) is nnx.Dropout or (type(layer) in _REFERENCE_TYPES and has_proxy(layer)):
            swap_class(layer, _REFERENCE_TYPES[type(layer)])
    return module(images, **dict(graph.keywords))


def from_nnx(
    model: nnx.Module,
    *,
    mean: float | Sequence[float] | None = None,
    std: float | Sequence[float] | None = None,
    head: str | None = None,
    input_size: int | tuple[int, int] | None = None,
    tuned_convolutions: bool = True,
    **call_kwargs: Any,
) -> Model:
    """Wraps a copy of an NNX module, in evaluation mode, as a classifier or an enhancer.

    It behaves as `from_flax` does. It discovers `nnx.BatchNorm`, `LayerNorm`, `GroupNorm`, `Linear`
    and `Conv`, but not their subclasses, nor layers that `nnx.vmap` has stacked.

    Args:
      model: Maps NHWC images to one row of logits each, or to images of the same shape.
      mean: The value subtracted from pixels in [0, 1]: one number, or one per channel, each at
        most 1. `None` subtracts nothing.
      std: The positive divisor applied after `mean`: one number, or one per channel.
      head: The path of the classifier's head, such as "top/fc". `None` selects the last
        `nnx.Linear`.
      input_size: The positive image size in pixels, or (height, width). It is required only if the
        module rejects all the common sizes from 8 to 512.
      tuned_convolutions: Whether 2-D `nnx.Conv` layers use tecajax's algorithms on a CPU. These are
        faster, but have no forward-mode derivatives: pass false to use `jax.jvp` or `jax.jacfwd`.
      **call_kwargs: Keyword arguments for each call of the module.

    Returns:
      A classifier if the module returns logits, and an enhancer if it returns images.

    Example:
      >>> layers = nnx.Conv(3, 4, (3, 3), rngs=nnx.Rngs(0)), nnx.Linear(4, 10, rngs=nnx.Rngs(1))
      >>> module = nnx.Sequential(layers[0], lambda x: x.mean((1, 2)), layers[1])
      >>> from_nnx(module).network.head
      'layers/2'
    """
    if not isinstance(model, nnx.Module):
        raise InputError(f"from_nnx takes a flax.nnx.Module, not {type(model).__name__}.")
    copy = nnx.clone(model)
    copy.eval()
    definition, state = nnx.split(copy)
    paths = [
        (_get_collection_name(variable), *map(str, path))
        for path, variable in nnx.to_flat_state(state)
        for _ in jax.tree.leaves(variable)
    ]
    layout = Layout(jax.tree.structure(state), tuple(paths))
    # No pass uses the random keys, and their raw data can be hashed and saved.
    variables = jax.tree.map(_to_key_data, layout.to_variables(state))
    graph = _Graph(definition, layout, tuple(sorted(call_kwargs.items())))
    network = Network(_Rebuilt(graph), "classifier", tuned_convolutions=tuned_convolutions)
    wrapped = build_model(network, variables, mean, std, head, input_size)
    has_custom_head = wrapped.network.head in _find_custom_linear_paths(copy)
    wrapped = wrapped.replace(
        network=dataclasses.replace(wrapped.network, has_custom_head=has_custom_head),
        metadata=dataclasses.replace(wrapped.metadata, name=type(model).__name__),
    )
    reference = Partial(functools.partial(_apply_in_evaluation_mode, graph), state)
    check_equivalence(wrapped, reference, list_image_shapes(input_size))
    return wrapped


def _find_custom_linear_paths(module: nnx.Module) -> set[str]:
    """Finds the `nnx.Linear` layers with a normalised kernel or their own `dot_general`."""
    nodes = list(nnx.iter_graph(module))
    wrappers = [node for _, node in nodes if isinstance(node, nnx.WeightNorm | nnx.SpectralNorm)]
    normalized_ids = {id(child) for wrapper in wrappers for _, child in nnx.iter_graph(wrapper)}
    return {
        "/".join(map(str, path))
        for path, node in nodes
        if isinstance(node, nnx.Linear)
        and (id(node) in normalized_ids or node.dot_general is not jax.lax.dot_general)
    }


def _get_collection_name(variable: Any) -> str:
    if isinstance(variable, nnx.Param):
        return "params"
    return "batch_stats" if isinstance(variable, nnx.BatchStat) else "constants"


def _to_key_data(leaf: Any) -> Any:
    is_key = jnp.issubdtype(jnp.result_type(leaf), jax.dtypes.prng_key)
    return jax.random.key_data(leaf) if is_key else leaf
