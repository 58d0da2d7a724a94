"""Runs a graph in PyTorch, as the reference for a `.pt2` file and for ONNX export.

Importing this module imports PyTorch.
"""

import functools
import operator
from typing import Any

import numpy as np
import torch

from tecajax.models.model import Model
from tecajax.models.pytorch.graph import Graph, Node
from tecajax.models.pytorch.operators.registry import find_operator
from tecajax.models.pytorch.state_dict import get_graph, list_tensors


class GraphModule(torch.nn.Module):
    """Maps normalised NCHW images to logits, in float32. `tensors` are by `Variable.key`."""

    def __init__(self, graph: Graph, tensors: dict[str, np.ndarray]) -> None:
        super().__init__()
        self._graph = graph
        for variable in graph.variables:
            dtype = "float32" if "float" in variable.dtype else variable.dtype
            array = np.array(tensors[variable.key], dtype, order="C")
            self.register_buffer(variable.name, torch.from_numpy(array))

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        values = {variable.name: getattr(self, variable.name) for variable in self._graph.variables}
        return self._graph.compute_output(values | {self._graph.input: images.clone()}, _run_node)


def _run_node(node: Node) -> Any:
    assert find_operator(node), f"{node.target} is not in the table of operators"
    namespace, *names = node.target.split(".")
    function = functools.reduce(getattr, names, torch.ops.aten if namespace == "aten" else operator)
    args, kwargs = list(node.args), dict(node.kwargs)
    if namespace == "aten":
        for index, argument in enumerate(function._schema.arguments):  # type: ignore[union-attr]
            if argument.name == "dtype" and index < len(args) and not argument.kwarg_only:
                args[index] = args[index] and getattr(torch, args[index])
    if kwargs.get("dtype"):
        kwargs["dtype"] = getattr(torch, kwargs["dtype"])
    result = function(*args, **kwargs)  # type: ignore[operator]
    return list(result) if isinstance(result, tuple) else result


def to_torch_module(model: Model) -> torch.nn.Module:
    """Returns a converted model's graph and current weights, without its preprocessing."""
    tensors = {variable.key: array for variable, array in list_tensors(model)}
    return GraphModule(get_graph(model), tensors).eval()
