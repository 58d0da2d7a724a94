"""Reads the `.pt2` archive of `torch.export.save`, from its JSON and its raw tensors alone.

`torch.export.load` is not used, because it unpickles and evaluates parts of an archive.
"""

import json
import re
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from tecajax.errors import InputError, summarize_error
from tecajax.models.pytorch.graph import Graph, Node, Variable, make_reference

# By the `ScalarType` of PyTorch's export schema.
_DTYPES = {1: "uint8", 2: "int8", 3: "int16", 4: "int32", 5: "int64", 12: "bool"}
_FLOAT_DTYPES = {6: "float16", 7: "float32", 8: "float64", 13: "bfloat16"}
_SCHEMA_MAJOR_VERSION = 8
_IGNORED_ARGUMENTS = ("device", "layout", "memory_format", "pin_memory")
# Each runs a subgraph in another mode. Here, all of a graph is differentiable and in float32.
_INLINED_TARGETS = ("higher_order.wrap_with_autocast", "higher_order.wrap_with_set_grad_enabled")
_NORM_CLASS_PATTERN = re.compile(r"(Layer|Group|RMS|Rms)Norm[^.]*$")


class Program(NamedTuple):
    """The contents of an archive.

    Attributes:
      graph: The graph, before `analyze_program`. Its `layers` are the modules whose class is named
        as a normalisation layer is.
      tensors: The array of each variable, by key. Tied variables have the same object.
      fixed_batch_size: The only batch size that the graph accepts, or `None` if it accepts any.
    """

    graph: Graph
    tensors: dict[str, np.ndarray]
    fixed_batch_size: int | None


def read_archive(file: Path | IO[bytes], model_name: str) -> Program:
    """Reads an archive with one program, which maps NCHW images to one tensor."""
    try:
        with zipfile.ZipFile(file) as archive:
            members = {name.partition("/")[2]: name for name in archive.namelist()}
            program = json.loads(archive.read(members["models/model.json"]))
            if (version := program["schema_version"]["major"]) != _SCHEMA_MAJOR_VERSION:
                raise ValueError(f"its schema version is {version}")
            tensors: dict[str, np.ndarray] = {}
            for kind in ("weights", "constants"):
                config = archive.read(members[f"data/{kind}/model_{kind}_config.json"])
                directory = members["models/model.json"].replace("models/model.json", "data/")
                tensors |= _read_tensors(archive, f"{directory}{kind}", json.loads(config))
        return _parse_program(program["graph_module"], tensors, model_name)
    except InputError:
        raise
    except (OSError, zipfile.BadZipFile, LookupError, TypeError, ValueError) as error:
        raise InputError(
            f"{model_name} is not a readable exported program ({summarize_error(error)}): write it "
            "with torch.export.save, in PyTorch 2.9 or later."
        ) from error


def _read_tensors(archive: zipfile.ZipFile, directory: str, config: Any) -> dict[str, np.ndarray]:
    tensors: dict[str, np.ndarray] = {}
    views: dict[Any, np.ndarray] = {}
    for key, entry in config["config"].items():
        if entry["use_pickle"]:
            raise ValueError(f"{key} is a pickled object, not a plain tensor")
        meta = entry["tensor_meta"]
        dtype = jnp.dtype((_DTYPES | _FLOAT_DTYPES)[meta["dtype"]])
        shape, offset = _read_shape(meta), meta["storage_offset"]["as_int"] * dtype.itemsize
        strides = tuple(stride["as_int"] * dtype.itemsize for stride in meta["strides"])
        view = (entry["path_name"], shape, offset, strides)
        if view not in views:
            data = archive.read(f"{directory}/{entry['path_name']}")
            views[view] = np.ndarray(shape, dtype, data, offset, strides)
        tensors[key] = views[view]
    return tensors


def _read_shape(meta: Any) -> tuple[int, ...]:
    """Returns the sizes, taking those of the example input for symbolic ones."""
    return tuple(size.get("as_expr", {}).get("hint", size)["as_int"] for size in meta["sizes"])


def _parse_program(module: Any, tensors: dict[str, np.ndarray], model_name: str) -> Program:
    variables, inputs = [], []
    for spec in module["signature"]["input_specs"]:
        ((kind, fields),) = spec.items()
        if kind == "user_input":
            inputs.append(fields["arg"]["as_tensor"]["name"])
        elif kind != "constant_input":
            key, is_parameter = fields[f"{kind}_name"], kind == "parameter"
            flags = is_parameter, fields.get("persistent", is_parameter)
            variables.append(Variable(key, fields["arg"]["name"], tensors[key].dtype.name, *flags))
    graph = module["graph"]
    if len(inputs) != 1 or len(graph["outputs"]) != 1:
        raise InputError(
            f"{model_name} has {len(inputs)} inputs and {len(graph['outputs'])} outputs or buffer "
            "updates: a classifier in evaluation mode maps images to logits alone."
        )
    names = inputs[0], graph["outputs"][0]["as_tensor"]["name"]
    images, logits = (graph["tensor_values"][name] for name in names)
    logit_count = count_logits(_read_shape(images), _read_shape(logits), model_name)
    if images["dtype"] not in _FLOAT_DTYPES or logits["dtype"] not in _FLOAT_DTYPES:
        raise InputError(f"{model_name} takes or returns integers: it must map floats to logits.")
    layers: dict[str, str] = {}
    nodes = list(_parse_nodes(graph, "", layers))
    parsed = Graph(nodes, variables, *names, list(_read_shape(images)[1:]), logit_count, layers)
    return Program(parsed, tensors, images["sizes"][0].get("as_int"))


def count_logits(input_shape: tuple[int, ...], shape: tuple[int, ...], model_name: str) -> int:
    """Returns the logits per image, or raises `InputError` unless the shapes are a classifier's."""
    has_images = len(input_shape) == 4 and input_shape[1] in (1, 3)
    if not has_images or len(shape) > 2 or shape[:1] != input_shape[:1]:
        raise InputError(
            f"{model_name} maps shape {input_shape} to {shape}: a classifier must take NCHW images "
            "of 1 or 3 channels, and return one row of logits per image."
        )
    return shape[1] if len(shape) == 2 else 1


def _parse_nodes(graph: Any, prefix: str, layers: dict[str, str]) -> Iterator[Node]:
    """Yields the nodes with `prefix` before each name, and adds the norm classes to `layers`."""
    for node in graph["nodes"]:
        target = node["target"].removeprefix("torch.ops.").removeprefix("_")
        modules = []
        for entry in node["metadata"].get("nn_module_stack", "").split(";"):
            identifier, _, path_and_class = entry.partition(",")
            path, _, class_name = path_and_class.rpartition(",")
            if path and path != identifier:
                modules.append(path.replace(".", "/"))
                if match := _NORM_CLASS_PATTERN.search(class_name):
                    layers[modules[-1]] = "GroupNorm" if match[1] == "Group" else "LayerNorm"
        results = [_parse_argument(output, prefix) for output in node["outputs"]]
        outputs = Node(target, results, {}, [], []).list_inputs()
        if target in _INLINED_TARGETS:
            yield from _inline_subgraph(node, outputs, prefix, modules, layers)
            continue
        args, kwargs = [], {}
        for item in node["inputs"]:
            if item["name"] in _IGNORED_ARGUMENTS and item["kind"] == 2:
                continue
            argument = _parse_argument(item["arg"], prefix)
            if item["kind"] == 1:
                args.append(argument)
            else:
                kwargs[item["name"]] = argument
        yield Node(target, args, kwargs, outputs, modules)


def _inline_subgraph(
    node: Any, outputs: list[str], prefix: str, modules: list[str], layers: dict[str, str]
) -> Iterator[Node]:
    arguments = [item["arg"] for item in node["inputs"]]
    index = next(index for index, argument in enumerate(arguments) if "as_graph" in argument)
    subgraph = arguments[index]["as_graph"]["graph"]
    inner_prefix = f"{prefix}{arguments[index]['as_graph']['name']}/"
    bindings = {
        _parse_argument(inner, inner_prefix)["value"]: _parse_argument(outer, prefix)
        for inner, outer in zip(subgraph["inputs"], arguments[index + 1 :], strict=True)
    }
    inner_nodes = list(_parse_nodes(subgraph, inner_prefix, layers))
    for name, result in zip(outputs, subgraph["outputs"], strict=True):
        target = "aten.alias.default" if "as_tensor" in result else "operator.pos"
        inner_nodes.append(
            Node(target, [_parse_argument(result, inner_prefix)], {}, [name], modules)
        )
    for inner_node in inner_nodes:
        yield inner_node.map_inputs(lambda name: bindings.get(name, make_reference(name)))


def _parse_argument(argument: Any, prefix: str) -> Any:
    """Converts a tagged union of the schema. A kind that no operator takes becomes `None`."""
    if isinstance(argument, list):
        return [_parse_argument(item, prefix) for item in argument]
    if not isinstance(argument, dict):
        return argument
    match next(iter(argument.items())):
        case ("name" | "as_name", name) if len(argument) == 1:
            return make_reference(prefix + name)
        case "as_float", number:
            return float(number)  # Infinity is a string.
        case "as_floats", numbers:
            return list(map(float, numbers))
        case "as_scalar_type", code:
            return "float32" if code in _FLOAT_DTYPES else _DTYPES.get(code)
        case "as_device", _:
            return "cpu"
        case ("as_none" | "as_graph" | "as_layout" | "as_memory_format" | "as_complex", _):
            return None
        case _, value:
            return _parse_argument(value, prefix)
