"""Traces a module with `torch.export`. Importing this module imports PyTorch."""

import contextlib
import copy
import io
import itertools
import logging
import warnings
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode

from tecajax.errors import InputError, summarize_error
from tecajax.models.pytorch.archive import Program, count_logits, read_archive
from tecajax.models.pytorch.graph import Node
from tecajax.models.pytorch.operators.registry import find_operator

_EXAMPLE_BATCH_SIZE = 2  # `torch.export` treats a size of 1 as a constant.
_PREFIX = "wrapped"
_HEAD_NAMES = ("fc", "head", "heads", "classifier")


class LogitsModule(torch.nn.Module):
    """Returns the logits of a module alone, and bypasses `torch.compile` and data parallelism."""

    def __init__(self, module: torch.nn.Module) -> None:
        super().__init__()
        self.add_module(_PREFIX, module)

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        module: Any = getattr(self, _PREFIX)
        parallel_types = torch.nn.DataParallel | torch.nn.parallel.DistributedDataParallel
        while hasattr(module, "_orig_mod") or isinstance(module, parallel_types):
            module = module.module if isinstance(module, parallel_types) else module._orig_mod
        output = module(images.clone())
        logits = output.get("logits") if isinstance(output, Mapping) else output
        logits = getattr(logits, "logits", logits)
        if isinstance(logits, tuple | list) and len(logits) == 1:
            (logits,) = logits
        if not isinstance(logits, torch.Tensor):
            raise InputError(
                f"{type(module).__name__} returns a {type(output).__name__} without 'logits': "
                "a classifier must return one row of logits per image."
            )
        return logits


@contextlib.contextmanager
def prepare_module(module: Any) -> Iterator[LogitsModule]:
    """Yields `module` in evaluation mode, on the CPU and in float32, and leaves it unchanged."""
    if not isinstance(module, torch.nn.Module) or isinstance(module, torch.jit.ScriptModule):
        raise InputError(f"from_torch takes a Python torch.nn.Module, not {type(module).__name__}.")
    tensors = itertools.chain(module.parameters(), module.buffers())
    if any(not x.is_cpu or (x.is_floating_point() and x.dtype != torch.float32) for x in tensors):
        module = copy.deepcopy(module).cpu().float()
    modes = [(submodule, submodule.training) for submodule in module.modules()]
    try:
        yield LogitsModule(module).eval()
    finally:
        for submodule, is_training in modes:
            submodule.training = is_training


def find_example_images(module: LogitsModule, size: tuple[int, ...], name: str) -> torch.Tensor:
    """Returns a batch with the channel count that `module` accepts, if it is a classifier."""
    errors = []
    for channel_count in (3, 1):
        images = torch.zeros(_EXAMPLE_BATCH_SIZE, channel_count, *size)
        try:
            with torch.no_grad():
                shape = tuple(module(images).shape)
        except InputError:
            raise
        except Exception as error:  # The user's code can reject a shape with any exception type.
            errors.append(error)
        else:
            count_logits(tuple(images.shape), shape, name)
            return images
    raise InputError(
        f"{name} cannot take NCHW images of size {size} ({summarize_error(errors[0])}): check "
        "input_size, and that its forward method needs no other argument."
    ) from errors[0]


def has_removed_head(module: torch.nn.Module) -> bool:
    """Returns whether `module` was made a feature extractor, in timm's or torchvision's way."""
    heads = (getattr(module, name, None) for name in _HEAD_NAMES)
    has_identity = any(isinstance(head, torch.nn.Identity) for head in heads)
    return has_identity or getattr(module, "num_classes", None) == 0


def export_module(module: LogitsModule, images: torch.Tensor, name: str) -> Any:
    """Returns the `ExportedProgram`, with a dynamic batch size if the module allows one."""
    try:
        with _silence_pytorch():
            dynamic_shapes = ({0: torch.export.Dim.AUTO},)
            return torch.export.export(module, (images,), dynamic_shapes=dynamic_shapes)
    except GuardOnDataDependentSymNode as error:
        raise InputError(
            f"{name} has data-dependent control flow, which a graph cannot hold: replace each "
            "`if` or loop on a tensor's value with torch.where."
        ) from error
    except Exception as error:  # Tracing runs the user's code.
        raise InputError(
            f"torch.export cannot trace {name} ({summarize_error(error)}): change that call."
        ) from error


def decompose_program(exported: Any) -> Any:
    """Returns `exported` without in-place calls, and with unsupported operators decomposed."""
    table = torch.export.default_decompositions()
    for overload in list(table.keys()):
        if find_operator(Node(str(overload), [], {}, [], [])):
            table.pop(overload)
    with _silence_pytorch():
        return exported.run_decompositions(table)


def read_exported_program(exported: Any, name: str) -> Program:
    """Returns the graph and the tensors, under the names that they have in the user's module."""
    file = io.BytesIO()
    with _silence_pytorch():
        torch.export.save(exported, file)
    graph, tensors, fixed_batch_size = read_archive(file, name)

    def remove_prefix(path: str) -> str:
        return path[len(_PREFIX) + 1 :] if path.startswith(_PREFIX) else path

    graph = graph._replace(
        nodes=[
            n._replace(modules=[p for p in map(remove_prefix, n.modules) if p]) for n in graph.nodes
        ],
        variables=[v._replace(key=remove_prefix(v.key)) for v in graph.variables],
        layers={remove_prefix(path): type_name for path, type_name in graph.layers.items()},
    )
    return Program(graph, {remove_prefix(key): x for key, x in tensors.items()}, fixed_batch_size)


@contextlib.contextmanager
def _silence_pytorch() -> Iterator[None]:
    """A failed export prints its partial graph, and a successful one deprecation warnings."""
    level = logging.root.manager.disable
    logging.disable(logging.WARNING)
    try:
        with warnings.catch_warnings(action="ignore"), contextlib.redirect_stderr(io.StringIO()):
            yield
    finally:
        logging.disable(level)
