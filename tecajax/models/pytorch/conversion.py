"""Converts a PyTorch module or a `.pt2` file to a `Model`, and checks it against PyTorch."""

import contextlib
import importlib.util
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np

from tecajax.errors import InputError
from tecajax.models.model import Model, ModelMetadata
from tecajax.models.pytorch.analysis import analyze_program, describe_module
from tecajax.models.pytorch.archive import Program, read_archive
from tecajax.models.pytorch.graph import Graph, Node
from tecajax.models.pytorch.interpreter import build_graph_model
from tecajax.models.pytorch.operators.registry import find_operator
from tecajax.models.pytorch.rewriting import (
    find_shared_mutation,
    generalize_batch_size,
    remove_unused_nodes,
)
from tecajax.runtime.limits import MAX_IMAGE_SIZE

_ChannelValues = float | Sequence[float] | None

_TOLERANCE = 1e-3  # Relative to PyTorch's largest logit.
_INPUT_PERTURBATION = 1e-5
_CHECK_IMAGE_COUNT = 3
_DATA_DEPENDENT_OPERATORS = ("cond", "while_loop", "item", "nonzero", "masked_select")
_DYNAMIC_BATCH_REMEDY = (
    "export it with an example batch of 2 and dynamic_shapes=({0: torch.export.Dim.AUTO},), and "
    "take batch sizes from x.shape[0], not from len(x)"
)


def from_torch(
    module: Any,
    *,
    input_size: int | tuple[int, int],
    mean: _ChannelValues = None,
    std: _ChannelValues = None,
) -> Model:
    """Converts a PyTorch classifier, which stays unchanged, to a model that runs in JAX.

    `torch.export` traces the module in evaluation mode, and the result's logits are checked against
    PyTorch's. Paths are the module's own with "/" for ".", such as "layer1/0/bn1/weight". The model
    takes NHWC pixels like any other, and neither it nor its file from `save_model` needs PyTorch.

    Args:
      module: A `torch.nn.Module` that maps NCHW images of 3 channels or 1 to one row of logits
        each, or to an object with `logits`. A one-channel model takes the luma of RGB images.
      input_size: The image size in pixels, or (height, width), each in [1, 8192]. The model accepts
        only this size.
      mean: The value subtracted from pixels in [0, 1] before the module runs: one number, or one
        per channel, each at most 1. `None` subtracts nothing.
      std: The positive divisor applied after `mean`: one number, or one per channel. `None` divides
        by 1.

    Returns:
      The classifier.

    Example:
      `from_torch(timm.create_model("convnext_tiny", pretrained=True), input_size=224,
      mean=(0.485, 0.456, 0.406), std=(0.229, 0.224, 0.225))` is ready for `init`.
    """
    name = type(module).__name__
    _require_pytorch(name)
    from tecajax.models.pytorch import tracing

    size: Any = (input_size,) * 2 if np.ndim(input_size) == 0 else tuple(np.ravel(input_size))
    if len(size) != 2 or not all(
        isinstance(n, int | np.integer) and 0 < n <= MAX_IMAGE_SIZE for n in size
    ):
        raise InputError(
            f"input_size={input_size!r} is not valid: give a size or (height, width) in "
            f"[1, {MAX_IMAGE_SIZE}]."
        )
    with tracing.prepare_module(module) as prepared:
        images = tracing.find_example_images(prepared, size, name)
        exported = tracing.export_module(prepared, images, name)
        program = tracing.read_exported_program(exported, name)
        unsupported = _find_unsupported_nodes(program.graph)
        if unsupported or find_shared_mutation(program.graph):
            with contextlib.suppress(Exception):  # The error below names the original operator.
                program = tracing.read_exported_program(tracing.decompose_program(exported), name)
            modules = [node.modules for node in _find_unsupported_nodes(program.graph)]
            _reject_nodes([node for node in unsupported if node.modules in modules], name)
        dtypes = {
            key: str(x.dtype).removeprefix("torch.")
            for key, x in module.state_dict().items()
            if hasattr(x, "dtype")
        }
        variables = [v._replace(dtype=dtypes.get(v.key, v.dtype)) for v in program.graph.variables]
        program = program._replace(
            graph=_prepare_graph(program.graph._replace(variables=variables), name)
        )
        model = _build_checked_model(program, prepared, mean, std, name)
    if model.network.head is None and tracing.has_removed_head(module):
        raise InputError(f"{name} has no classification head: give a model that returns logits.")
    return model


def from_pt2(
    path: str | os.PathLike[str], *, mean: _ChannelValues = None, std: _ChannelValues = None
) -> Model:
    """Converts the file of `torch.export.save`, running none of its code. See `from_torch`."""
    name = os.fspath(path)
    program = read_archive(Path(path), name)
    program = program._replace(graph=_prepare_graph(program.graph, name))
    _require_pytorch(name)
    from tecajax.models.pytorch.torch_module import GraphModule

    return _build_checked_model(program, GraphModule(*program[:2]), mean, std, name)


def _require_pytorch(model_name: str) -> None:
    if importlib.util.find_spec("torch") is None:
        raise InputError(f"Converting {model_name} needs PyTorch: install tecajax's `torch` extra.")


def _find_unsupported_nodes(graph: Graph) -> list[Node]:
    return [node for node in remove_unused_nodes(graph).nodes if not find_operator(node)]


def _reject_nodes(nodes: Sequence[Node], model_name: str) -> None:
    for node in nodes:
        if node.operator_name in _DATA_DEPENDENT_OPERATORS:
            raise InputError(
                f"In {describe_module(node, model_name)}, {node.target} makes control flow or "
                "shapes data-dependent: replace it with torch.where."
            )
    if nodes:
        first, *others = dict.fromkeys(node.target for node in nodes)
        raise InputError(
            f"The operator {first} in {describe_module(nodes[0], model_name)} is not supported"
            f"{''.join(f', nor is {target}' for target in others[:4])}: replace that layer, or "
            "choose another model."
        )


def _prepare_graph(graph: Graph, model_name: str) -> Graph:
    """Returns `graph` without unused nodes, or raises `InputError` if it cannot be interpreted."""
    _reject_nodes(_find_unsupported_nodes(graph), model_name)
    if node := find_shared_mutation(graph):
        raise InputError(
            f"In {describe_module(node, model_name)}, {node.target} modifies a buffer or a view in "
            "place: export in evaluation mode, and save program.run_decompositions({})."
        )
    graph = remove_unused_nodes(graph)
    if graph.output not in graph.find_image_dependents() - {graph.input}:
        raise InputError(f"{model_name} does not compute logits from its input: give a classifier.")
    return graph


def _build_checked_model(
    program: Program, reference: Any, mean: _ChannelValues, std: _ChannelValues, name: str
) -> Model:
    """Builds the model, and compares it with `reference` at a batch size that was not traced."""
    import torch

    fixed_size = program.fixed_batch_size
    if fixed_size:
        program = program._replace(graph=generalize_batch_size(program.graph, fixed_size))
    graph, arrays = analyze_program(program, name)
    channel_count, height, width = graph.image_shape
    metadata = ModelMetadata(name, input_size=height if height == width else None)
    model = build_graph_model(graph, arrays, mean, std, metadata)

    image_count = _CHECK_IMAGE_COUNT + (fixed_size == _CHECK_IMAGE_COUNT)
    chunk_size = fixed_size or image_count
    shape = (-(-image_count // chunk_size) * chunk_size, height, width, channel_count)
    pixels: Any = np.random.default_rng(0).random(shape, np.float32)

    def run_reference(pixels: Any) -> np.ndarray:
        inputs = torch.from_numpy(np.array(model.normalize_pixels(pixels))).permute(0, 3, 1, 2)
        with torch.no_grad():
            outputs = [reference(chunk.contiguous()) for chunk in inputs.split(chunk_size)]
        return torch.cat(outputs).numpy().reshape(len(pixels), -1)[:image_count]

    expected = run_reference(pixels)
    if not np.isfinite(expected).all():
        raise InputError(f"{name} returns logits that are not finite: check its weights.")
    try:
        with jax.default_matmul_precision("highest"):
            actual = np.asarray(model(pixels[:image_count]))[:, -graph.logit_count :]
    except InputError, TypeError:
        if not fixed_size:
            raise
        actual = np.full_like(expected, np.nan)
    difference, scale = np.abs(actual - expected).max(), np.abs(expected).max()
    if difference <= _TOLERANCE * scale:
        return model
    # An ill-conditioned network amplifies rounding errors as much as a change of its input.
    if np.array_equal(run_reference(pixels), expected):
        noise = np.random.default_rng(1).normal(0, _INPUT_PERTURBATION, shape).astype(np.float32)
        if difference <= 2 * np.abs(run_reference(pixels + noise) - expected).max():
            return model
    if fixed_size:
        raise InputError(
            f"{name} runs only at a batch size of {fixed_size}: {_DYNAMIC_BATCH_REMEDY}."
        )
    raise InputError(
        f"The converted {name} differs from PyTorch by {difference:.3g}, on logits up to "
        f"{scale:.3g}: make it deterministic in evaluation mode, and compute in float32."
    )
