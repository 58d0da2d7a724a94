"""A traced network as plain data. Model files store it as JSON, under these field names."""

import functools
import json
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

_REFERENCE_KEY = "value"


class Node(NamedTuple):
    """One call of an operator.

    Attributes:
      target: The operator, such as "aten.add.Tensor", or "operator.mul" for arithmetic on sizes.
      args: The positional arguments: JSON values, dtype names and results of `make_reference`.
      kwargs: The keyword arguments, in the same form.
      outputs: The names of the results.
      modules: The paths of the modules that enclose the call, outermost first.
      layer: The path of the layer whose parameters or statistics the call uses, if any.
    """

    target: str
    args: list[Any]
    kwargs: dict[str, Any]
    outputs: list[str]
    modules: list[str]
    layer: str | None = None

    @property
    def operator_name(self) -> str:
        """The target without its namespace, its overload and any in-place suffix."""
        name = self.target.split(".")[1]
        return name.strip("_") if name.startswith("__") else name.removesuffix("_")

    @property
    def is_in_place(self) -> bool:
        return self.target.split(".")[1] == f"{self.operator_name}_"

    def list_inputs(self) -> list[str]:
        """Returns the names of the values that the call reads."""
        return list(_find_references([self.args, list(self.kwargs.values())]))

    def get_input(self, index: int) -> str | None:
        """Returns the name of positional argument `index`, or `None` unless it is a value."""
        argument = self.args[index] if index < len(self.args) else None
        return argument[_REFERENCE_KEY] if isinstance(argument, dict) else None

    def map_inputs(self, function: Callable[[str], Any]) -> Node:
        """Returns a copy with `function(name)` in place of each reference."""

        def map_argument(argument: Any) -> Any:
            if isinstance(argument, dict):
                return function(argument[_REFERENCE_KEY])
            return list(map(map_argument, argument)) if isinstance(argument, list) else argument

        kwargs = {name: map_argument(argument) for name, argument in self.kwargs.items()}
        return self._replace(args=map_argument(self.args), kwargs=kwargs)


class Variable(NamedTuple):
    """One tensor of the PyTorch module, and its location in `Model.variables`.

    Attributes:
      key: Its name in the module, such as "layer1.0.conv1.weight".
      name: The name by which nodes refer to it.
      dtype: Its dtype in the module.
      is_parameter: Whether it is an `nn.Parameter`.
      in_state_dict: Whether the module's `state_dict()` has it.
      path: Its "collection/layer/.../leaf" in the model. Tied tensors have the same.
      axes: The PyTorch axis of each axis of the model's array, or `None` for the same order.
    """

    key: str
    name: str
    dtype: str
    is_parameter: bool
    in_state_dict: bool
    path: str = ""
    axes: list[int] | None = None


class Graph(NamedTuple):
    """The calls that compute a classifier's logits.

    Attributes:
      nodes: The calls, in order.
      variables: The module's tensors.
      input: The name of the NCHW images.
      output: The name of the logits.
      image_shape: The channel count, the height and the width of an image.
      logit_count: The number of logits per image.
      layers: The type of each layer with parameters, by path, in call order.
      head: The path of the dense layer that outputs the logits, if there is one.
    """

    nodes: list[Node]
    variables: list[Variable]
    input: str
    output: str
    image_shape: list[int]
    logit_count: int
    layers: dict[str, str]
    head: str | None = None

    def to_json(self) -> str:
        lists: dict[str, Any] = {"nodes": self.nodes, "variables": self.variables}
        records = {name: [item._asdict() for item in items] for name, items in lists.items()}
        return json.dumps(self._asdict() | records, separators=(",", ":"))

    def find_image_dependents(self) -> set[str]:
        """Returns the names of the values that are computed from the images."""
        names = {self.input}
        for node in self.nodes:
            if node.operator_name != "sym_size" and names.intersection(node.list_inputs()):
                names.update(node.outputs)
        return names

    def compute_output(self, values: dict[str, Any], run_node: Callable[[Node], Any]) -> Any:
        """Returns the output, given the input and the variables by name.

        `run_node` receives each node with values in place of references. For an operator with
        several results, it returns a list.
        """
        last_uses = {name: node for node in self.nodes for name in node.list_inputs()}
        for node in self.nodes:
            results = run_node(node.map_inputs(values.__getitem__))
            for name in node.list_inputs():
                if last_uses[name] is node and name != self.output:
                    values.pop(name, None)
            results = results if isinstance(results, list) else [results]
            values.update(zip(node.outputs, results, strict=False))
        return values[self.output]


@functools.lru_cache(maxsize=8)
def parse_graph(text: str) -> Graph:
    """Inverts `Graph.to_json`. The result is shared, and must not be modified."""
    fields = json.loads(text)
    nodes = [Node(**node) for node in fields.pop("nodes")]
    return Graph(nodes, [Variable(**variable) for variable in fields.pop("variables")], **fields)


def make_reference(name: str) -> dict[str, str]:
    """Returns the argument that stands for the value `name`."""
    return {_REFERENCE_KEY: name}


def _find_references(argument: Any) -> Iterator[str]:
    if isinstance(argument, dict):
        yield argument[_REFERENCE_KEY]
    elif isinstance(argument, list):
        for item in argument:
            yield from _find_references(item)
