"""Runs a graph on JAX arrays, as the module of a `Model`."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from flax import traverse_util

from tecajax.errors import InputError, summarize_error
from tecajax.kernels.fusion import prevent_fusion
from tecajax.models.linen import parse_channel_values
from tecajax.models.model import Model, ModelMetadata
from tecajax.models.network import ForwardResult, InterpretedModule, Network, Params, PassOptions
from tecajax.models.pytorch.analysis import describe_module
from tecajax.models.pytorch.graph import Graph, Node, parse_graph
from tecajax.models.pytorch.operators.registry import LayerContext, find_operator
from tecajax.models.pytorch.tensor import CHANNELS_LAST, Tensor

_LUMA_WEIGHTS = (0.299, 0.587, 0.114)  # Those of Pillow's mode "L" and torchvision's `Grayscale`.


class TorchGraph(InterpretedModule):
    """A PyTorch classifier.

    Attributes:
      graph: The result of `Graph.to_json`.
      top_modules: The paths of the layers for which `Parameter.top` is true.
    """

    graph: str
    top_modules: tuple[str, ...] = ()

    @property
    def fixed_input_size(self) -> int | None:
        _, height, width = parse_graph(self.graph).image_shape
        return height if height == width else None

    @nn.nowrap
    def run_pass(
        self, network: Network, variables: Params, inputs: jax.Array, options: PassOptions
    ) -> ForwardResult:
        return _Pass(parse_graph(self.graph), network, variables, options).run_graph(inputs)

    @nn.nowrap
    def list_call_events(self) -> list[tuple[str, str]]:
        events: list[tuple[str, str]] = []
        active: list[str] = []
        for node in parse_graph(self.graph).nodes:
            paths = list(dict.fromkeys([*node.modules, *filter(None, [node.layer])]))
            events += [("end", path) for path in reversed(active) if path not in paths]
            events += [("start", path) for path in paths if path not in active]
            active = paths
        return events + [("end", path) for path in reversed(active)]


class _Pass:
    """The state of one forward pass."""

    def __init__(
        self, graph: Graph, network: Network, variables: Params, options: PassOptions
    ) -> None:
        self._graph, self._network, self._options = graph, network, options
        self._arrays = traverse_util.flatten_dict(variables, sep="/")
        self._features: jax.Array | None = None
        self._taps: dict[str, jax.Array] = {}
        self._statistics: dict[str, jax.Array] = {}
        self._relu_inputs = {n.get_input(0) for n in graph.nodes if n.operator_name == "relu"}
        # A module's output is the result of its last call.
        calls = [node for node in graph.nodes if node.target.startswith("aten.")]
        self._output_names = {
            path: node.outputs[0]
            for node in calls
            for path in reversed(node.modules)
            if path in options.taps and node.operator_name != "sym_size"
        }

    def run_graph(self, inputs: jax.Array) -> ForwardResult:
        graph = self._graph
        channel_count, height, width = graph.image_shape
        if channel_count == 1 and inputs.shape[3] == 3:
            inputs = (inputs @ jnp.array(_LUMA_WEIGHTS, inputs.dtype))[..., None]
        if inputs.shape[1:] != (height, width, channel_count):
            raise TypeError(f"it was converted for shape {(height, width, channel_count)}")
        self._dtype = inputs.dtype
        values = {
            variable.name: Tensor.from_array(self._arrays[variable.path], variable.axes)
            for variable in graph.variables
        }
        output = graph.compute_output(
            values | {graph.input: Tensor(inputs, CHANNELS_LAST)}, self._run_node
        )
        batch_stats = traverse_util.unflatten_dict(self._arrays, sep="/").get("batch_stats", {})
        logits = output.to_array().reshape(len(inputs), graph.logit_count).astype(jnp.float32)
        return ForwardResult(logits, self._features, self._taps, batch_stats, {})

    def _run_node(self, node: Node) -> Any:
        operator = find_operator(node)
        assert operator is not None
        args, statistics = node.args, dict[str, jax.Array]()
        if operator.layer_type:
            is_head = node.layer is not None and node.layer == self._graph.head
            if is_head:
                features = args[0].to_array()
                self._features = features.reshape(len(features), -1)
            dtype = jnp.promote_types(self._dtype, jnp.float32) if is_head else self._dtype
            args = [LayerContext(node.layer, dtype, self._options.normalization, statistics), *args]
        try:
            result = operator.function(*args, **node.kwargs)
        except InputError:
            raise
        except (IndexError, NotImplementedError, TypeError, ValueError) as error:
            raise InputError(
                f"{node.target} in {describe_module(node, 'the model')} cannot run on these "
                f"arguments ({summarize_error(error)}): replace that call."
            ) from error
        if self._is_chained_sum(node):
            result = result.with_array(prevent_fusion(result.array))
        for name, value in statistics.items():
            self._arrays[f"batch_stats/{node.layer}/{name}"] = value
        for path, name in self._output_names.items():
            if name == node.outputs[0] and isinstance(result, Tensor):
                edit = self._options.edits.get(path, lambda array: array)
                result = result.map_in_order(self._choose_tap_axes(result), edit)
                self._taps[path] = result.array
        return result

    def _is_chained_sum(self, node: Node) -> bool:
        """Returns whether XLA would recompute this residual sum for each later block.

        It does not if a ReLU follows, since the next convolution materialises that output.
        """
        if node.operator_name != "add" or node.outputs[0] in self._relu_inputs:
            return False
        shapes = [x.shape for x in node.args if isinstance(x, Tensor) and x.ndim > 2]
        return len(shapes) == 2 and shapes[0] == shapes[1]

    def _choose_tap_axes(self, x: Tensor) -> Sequence[int]:
        """Returns the order with the channels last, for NCHW, NHWC or token outputs."""
        if x.ndim != 4:
            return range(x.ndim)
        _, height, width = self._graph.image_shape

        def measure_distortion(axes: Sequence[int]) -> tuple[float, bool]:
            aspect_ratio = x.shape[axes[1]] / x.shape[axes[2]]
            return abs(math.log(aspect_ratio * width / height)), axes[3] != x.axes[3]

        return min(CHANNELS_LAST, (0, 1, 2, 3), key=measure_distortion)


def build_graph_model(
    graph: Graph,
    arrays: dict[str, np.ndarray],
    mean: float | Sequence[float] | None,
    std: float | Sequence[float] | None,
    metadata: ModelMetadata,
) -> Model:
    """Returns the classifier of a complete `graph`, given its arrays by `Variable.path`."""
    network = Network(
        TorchGraph(graph.to_json()),
        "classifier",
        layers=tuple(graph.layers.items()),
        head=graph.head,
        num_classes=max(graph.logit_count, 2),
        has_single_logit=graph.logit_count == 1,
        head_kernel_name="weight",
    )
    variables = {
        path: jax.device_put(x.astype(np.float32) if "float" in x.dtype.name else x)
        for path, x in arrays.items()
    }
    normalization = parse_channel_values("mean", mean), parse_channel_values("std", std)
    if any(x is not None and x.size not in (1, graph.image_shape[0]) for x in normalization):
        raise InputError(
            f"{metadata.name} takes {graph.image_shape[0]} channels: give mean and std as one "
            "number, or as one per channel."
        )
    model = Model(
        traverse_util.unflatten_dict(variables, sep="/"), *normalization, network, metadata
    )
    module = network.module.clone(top_modules=_find_top_layers(model))
    return model.replace(network=dataclasses.replace(network, module=module))


def _find_top_layers(model: Model) -> tuple[str, ...]:
    """Returns the layers from the last stage on or, with one stage, the last quarter of blocks."""
    blocks, layers = model.find_block_paths(), [path for path, _ in model.network.layers]
    stages = list(dict.fromkeys(path.rpartition("/")[0] for path in blocks))
    if len(blocks) < 2:
        return ()
    first = stages[-1] if len(stages) > 1 else blocks[len(blocks) * 3 // 4]
    start = next((i for i, path in enumerate(layers) if path.startswith(f"{first}/")), len(layers))
    return tuple(layers[start:])
