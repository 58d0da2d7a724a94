"""Recovers the PyTorch module's tensors from a converted model, without PyTorch."""

import jax.numpy as jnp
import numpy as np
from flax import traverse_util

from tecajax.models.model import Model
from tecajax.models.pytorch.graph import Graph, Variable, parse_graph
from tecajax.models.pytorch.interpreter import TorchGraph


def is_converted(model: Model) -> bool:
    """Returns whether `model` runs a PyTorch graph."""
    return isinstance(model.network.module, TorchGraph)


def get_graph(model: Model) -> Graph:
    assert isinstance(model.network.module, TorchGraph)
    return parse_graph(model.network.module.graph)


def list_tensors(model: Model) -> list[tuple[Variable, np.ndarray]]:
    """Returns each variable of a converted model, with its current value in PyTorch's layout."""
    arrays = traverse_util.flatten_dict(model.variables, sep="/")
    tensors = [
        (variable, np.asarray(arrays[variable.path])) for variable in get_graph(model).variables
    ]
    return [(v, x.transpose(np.argsort(v.axes).tolist()) if v.axes else x) for v, x in tensors]


def to_state_dict(model: Model) -> dict[str, np.ndarray]:
    """Returns the module's `state_dict()`, with its dtypes and the current values of `model`."""
    return {
        variable.key: np.array(array, jnp.dtype(variable.dtype), order="C")
        for variable, array in list_tensors(model)
        if variable.in_state_dict
    }
