"""Finds the layers and the head of an exported graph, and lays out its tensors as variables."""

import collections

import numpy as np

from tecajax.errors import InputError
from tecajax.models.pytorch.archive import Program
from tecajax.models.pytorch.graph import Graph, Node, Variable
from tecajax.models.pytorch.operators.layers import KERNEL_AXES
from tecajax.models.pytorch.operators.registry import find_operator

_STATISTIC_INDICES = {"mean": 3, "var": 4}  # Among the arguments of a BatchNorm call.
_TRAINING_INDEX = 5
# Operators that can follow the head without changing the predicted probabilities.
_NEUTRAL_OPERATORS = """
    alias clone contiguous dropout flatten log_softmax _log_softmax reshape squeeze to _to_copy
    type_as view _unsafe_view
"""


def analyze_program(program: Program, model_name: str) -> tuple[Graph, dict[str, np.ndarray]]:
    """Returns the complete graph, and the arrays by `Variable.path`."""
    graph, tensors = program.graph, program.tensors
    _check_evaluation_mode(graph, model_name)
    first_keys: dict[int, str] = {}  # Tied tensors are stored once, under their first key.
    locations = {
        variable.name: first_keys.setdefault(id(tensors[variable.key]), variable.key).replace(
            ".", "/"
        )
        for variable in graph.variables
    }
    nodes, statistic_paths, kernel_locations = [], {}, set()
    layers: dict[str, str] = {}
    for node in graph.nodes:
        layers |= {path: graph.layers[path] for path in node.modules[-1:] if path in graph.layers}
        operator = find_operator(node)
        if operator and operator.layer_type:
            is_batch_norm = operator.layer_type == "BatchNorm"
            index = _STATISTIC_INDICES["mean"] if is_batch_norm else operator.weight_index
            if location := locations.get(node.get_input(index) or ""):
                layer, _, leaf = location.rpartition("/")
                if is_batch_norm:
                    layer = layer if leaf == "running_mean" else location
                    for name, index in _STATISTIC_INDICES.items():
                        statistic_paths[locations[node.get_input(index) or ""]] = f"{layer}/{name}"
                elif operator.layer_type in ("Conv", "Dense"):
                    kernel_locations.add(location)
                layers[layer] = operator.layer_type
                node = node._replace(layer=layer)
        nodes.append(node)

    names = (name for node in nodes for name in node.list_inputs())
    use_counts = collections.Counter(locations[name] for name in names if name in locations)
    variables, arrays = [], {}
    for variable in graph.variables:
        location, array = locations[variable.name], tensors[variable.key]
        if not use_counts[location] and not variable.in_state_dict:
            continue
        path = _choose_path(variable, location, statistic_paths, use_counts[location] > 0)
        axes = KERNEL_AXES.get(array.ndim) if location in kernel_locations else None
        variables.append(variable._replace(path=path, axes=list(axes) if axes else None))
        arrays[path] = array.transpose(axes) if axes else array
    graph = graph._replace(nodes=nodes, variables=variables, layers=layers)

    last = _find_logit_source(graph, model_name)
    head_locations = [locations.get(name) for name in last.list_inputs()[1:]]
    expected = [f"{last.layer}/{leaf}".lstrip("/") for leaf in ("weight", "bias")]
    is_dense = last.operator_name == "linear" or _is_pointwise_head(last, graph, arrays)
    # T3A replaces the head's parameters, which must therefore have no other use.
    if (
        is_dense
        and head_locations == expected[: len(head_locations)]
        and use_counts[expected[0]] == 1
    ):
        graph = graph._replace(head=last.layer, layers=layers | {last.layer or "": "Dense"})
    return graph, arrays


def _choose_path(
    variable: Variable, location: str, statistic_paths: dict[str, str], is_used: bool
) -> str:
    if location in statistic_paths:
        return f"batch_stats/{statistic_paths[location]}"
    is_trainable = variable.is_parameter and is_used and "float" in variable.dtype
    return f"{'params' if is_trainable else 'constants'}/{location}"


def _is_pointwise_head(node: Node, graph: Graph, arrays: dict[str, np.ndarray]) -> bool:
    """Returns whether `node` is a dense 1×1 convolution with one output channel per logit."""
    kernel = arrays.get(f"params/{node.layer}/weight")
    if node.operator_name != "conv2d" or kernel is None or node.args[6:] not in ([], [1]):
        return False
    return kernel.shape == (1, 1, kernel.shape[2], graph.logit_count)


def _find_logit_source(graph: Graph, model_name: str) -> Node:
    producers = {name: node for node in graph.nodes for name in node.outputs}
    node = producers[graph.output]
    while node.operator_name in _NEUTRAL_OPERATORS.split() and node.get_input(0) in producers:
        node = producers[node.get_input(0) or ""]
    if node.operator_name in ("softmax", "_softmax", "sigmoid"):
        raise InputError(
            f"{model_name} returns probabilities, not logits: remove its last "
            f"{node.operator_name.strip('_')}."
        )
    return node


def _check_evaluation_mode(graph: Graph, model_name: str) -> None:
    dependents = graph.find_image_dependents()
    for node in graph.nodes:
        if node.operator_name.endswith("dropout") and all(node.args[1:]):  # `p` and `train`.
            raise InputError(
                f"Dropout is active in {describe_module(node, model_name)}: export it in "
                "evaluation mode, and pass training=self.training to the function."
            )
        is_training = node.operator_name == "batch_norm" and node.args[_TRAINING_INDEX]
        if is_training and node.get_input(0) in dependents:
            raise InputError(
                f"BatchNorm in {describe_module(node, model_name)} uses batch statistics: give it "
                "running statistics (track_running_stats=True), and export it in evaluation mode."
            )


def describe_module(node: Node, model_name: str) -> str:
    """Names the innermost module of `node` as PyTorch does, for an error message."""
    if not node.modules:
        return f"the forward method of {model_name}"
    return f"module {node.modules[-1].replace('/', '.')} of {model_name}"
