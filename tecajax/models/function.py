"""Converts a function of parameters and images to a `Model`."""

import dataclasses
import functools
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import flax.linen as nn
import jax
from flax import traverse_util
from jax.tree_util import Partial

from tecajax.errors import InputError
from tecajax.kernels.linen_interception import OpaqueModule
from tecajax.models.equivalence import check_equivalence
from tecajax.models.linen import build_model, list_image_shapes
from tecajax.models.model import Model, Params
from tecajax.models.network import Network


@dataclasses.dataclass(frozen=True)
class Layout:
    """Maps the leaves of a pytree with `structure` to `paths` in a model's variables."""

    structure: Any
    paths: tuple[tuple[str, ...], ...]

    @classmethod
    def from_tree(cls, tree: Any) -> Layout:
        """Returns the layout that stores every leaf in "params", under its path in `tree`."""
        leaves, structure = jax.tree.flatten_with_path(tree)
        paths = ([jax.tree_util.keystr((key,), simple=True) for key in path] for path, _ in leaves)
        return cls(structure, tuple(("params", *(path or ["value"])) for path in paths))

    def to_variables(self, tree: Any) -> Params:
        leaves_by_path = dict(zip(self.paths, jax.tree.leaves(tree), strict=True))
        return {"params": {}} | traverse_util.unflatten_dict(leaves_by_path)

    def to_tree(self, variables: Mapping[str, Any]) -> Any:
        leaves = (functools.reduce(operator.getitem, path, variables) for path in self.paths)
        return self.structure.unflatten(leaves)


class Function(OpaqueModule):
    """Adapts `function(tree, images)` to the interface of a Linen module."""

    function: Callable[[Any, jax.Array], jax.Array]
    layout: Layout

    @nn.nowrap
    def apply(self, variables: Any, images: jax.Array, mutable: Any = False) -> Any:  # type: ignore[override]
        """Runs outside any Linen scope, so that the function can create modules of its own."""
        output = self.function(self.layout.to_tree(variables), images)
        return (output, {}) if mutable else output


def from_function(
    apply: Callable[[Any, jax.Array], jax.Array],
    params: Any,
    *,
    mean: float | Sequence[float] | None = None,
    std: float | Sequence[float] | None = None,
    input_size: int | tuple[int, int] | None = None,
) -> Model:
    """Wraps `apply(params, images)` as a classifier or an enhancer.

    Layers are not discovered in a function, so a method that learns needs `trainable=`, and no
    statistics adapt to the stream. Each image's output must depend on that image alone.

    Args:
      apply: Maps `params` and NHWC images to one row of logits each, or to images of the
        same shape.
      params: The first argument of `apply`, which is any pytree of arrays.
      mean: The value subtracted from pixels in [0, 1]: one number, or one per channel, each at
        most 1. `None` subtracts nothing.
      std: The positive divisor applied after `mean`: one number, or one per channel.
      input_size: The positive image size in pixels, or (height, width). It is required only if
        `apply` rejects all the common sizes from 8 to 512.

    Returns:
      A classifier if `apply` returns logits, and an enhancer if it returns images.

    Example:
      >>> params = {"weights": jax.numpy.ones((3, 10))}
      >>> classifier = from_function(lambda p, x: x.mean((1, 2)) @ p["weights"], params)
      >>> classifier.network.num_classes
      10
    """
    if not callable(apply):
        raise InputError(f"from_function takes apply(params, images), not {type(apply).__name__}.")
    layout = Layout.from_tree(params)
    network = Network(Function(apply, layout), "classifier")
    model = build_model(network, layout.to_variables(params), mean, std, None, input_size)
    # The lambda is hashable, which `jit` requires and `apply` need not be.
    reference = Partial(lambda params, images: apply(params, images), params)
    check_equivalence(model, reference, list_image_shapes(input_size))
    return model
