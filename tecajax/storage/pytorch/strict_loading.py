"""Loads a checkpoint into a PyTorch module, and refuses any missing, extra or mismatched tensor."""

import re
from collections.abc import Callable, Collection, Iterable
from typing import Any, NamedTuple

from tecajax.errors import InputError
from tecajax.networks.state_dict import Tensors, TensorSource
from tecajax.storage.pytorch.tensor_conversion import to_torch

# Path components that `torch.compile`, data parallelism and training frameworks add.
WRAPPER_NAMES = ("module", "_orig_mod", "model", "timm_model", "state_dict", "model_state_dict")
AVERAGE_COUNT_KEY = "n_averaged"  # The update count of PyTorch's `AveragedModel`.
_DEFAULT_CLASS_COUNT = 1000
# Buffers that do not affect inference, or that newer releases of a library recompute.
_OPTIONAL_BUFFERS = (".num_batches_tracked", ".relative_position_index", ".attn_mask")


class LoadedModule(NamedTuple):
    """A PyTorch module with a checkpoint's weights.

    Attributes:
      module: The module, in float32.
      sources: Locates the checkpoint's tensors in `module.state_dict()`, or `None` if unknown.
      defaults: The library's preprocessing for the architecture, as in `ConvertedNetwork.settings`.
      class_count: The number of logits.
      config: The keys of a `config.json` from which the module can be built again.
    """

    module: Any
    sources: dict[str, TensorSource] | None
    defaults: dict[str, Any]
    class_count: int
    config: dict[str, Any]


def remove_common_wrappers(keys: Iterable[str]) -> dict[str, str]:
    """Maps the keys, without the wrapper modules that enclose the whole network, to `keys`."""
    keys = [key for key in keys if key != AVERAGE_COUNT_KEY]
    paths = [[name for name in key.split(".") if name != "_orig_mod"] for key in keys]
    while len({path[0] for path in paths if path}) == 1 and all(
        len(path) > 1 and path[0] in WRAPPER_NAMES for path in paths
    ):
        paths = [path[1:] for path in paths]
    checkpoint_keys = {".".join(path): key for path, key in zip(paths, keys, strict=True)}
    if len(checkpoint_keys) < len(keys):
        duplicate = min(set(keys) - set(checkpoint_keys.values()))
        raise InputError(f"There are several tensors for {duplicate!r}: save one state_dict().")
    return checkpoint_keys


def build_and_load_module(
    build_module: Callable[[int, int], Any], tensors: Tensors, title: str, channel_count: int = 3
) -> tuple[Any, dict[str, TensorSource], int, int]:
    """Builds a module whose class and channel counts are inferred from `tensors`, and loads them.

    Args:
      build_module: Returns a new module for a class count and an input channel count.
      tensors: The checkpoint.
      title: The checkpoint's and the architecture's names, for error messages.
      channel_count: The input channel count to try first, 1 or 3.

    Returns:
      The module, `LoadedModule.sources`, the class count and the channel count.
    """
    counts = (_DEFAULT_CLASS_COUNT, channel_count)
    module = build_module(*counts)
    keys = _rename_head(remove_common_wrappers(tensors), module.state_dict())
    state = {name: tensors[key] for name, key in keys.items()}
    if (inferred_counts := _infer_counts(module.state_dict(), state, *counts)) != counts:
        module = build_module(*inferred_counts)
    expected, buffer_names = module.state_dict(), dict(module.named_buffers()).keys()
    check_keys(
        title,
        missing=[name for name in expected if name not in state],
        extra=[name for name in state if name not in expected and name not in buffer_names],
        mismatched=[
            (name, state[name].shape, tensor.shape)
            for name, tensor in expected.items()
            if name in state and state[name].shape != tensor.shape
        ],
    )
    names = [name for name in state if name in expected]
    module.load_state_dict(expected | {name: to_torch(state[name]) for name in names})
    return module, {keys[name]: TensorSource((name,)) for name in names}, *inferred_counts


def check_keys(
    title: str, missing: Iterable[str], extra: Iterable[str], mismatched: Iterable[Any]
) -> None:
    """Raises `InputError` for any of them. `mismatched` holds (key, shape, expected shape)."""
    missing = [name for name in missing if not name.endswith(".num_batches_tracked")]
    extra = [name for name in extra if not name.endswith(_OPTIONAL_BUFFERS)]
    problems = [
        *(f"{name} is missing" for name in missing),
        *(f"{name} is extra" for name in extra),
        *(f"{name} has shape {tuple(a)}, not {tuple(b)}" for name, a, b in mismatched),
    ]
    is_head = re.compile(r"(classifier|fc|head|heads)\.").match
    if missing and all(map(is_head, missing)) and not any(map(is_head, extra)):
        raise InputError(
            f"{title} has no classification head ({missing[0]} is missing): choose a checkpoint "
            "that was fine-tuned for classification."
        )
    if problems:
        raise InputError(
            f"{title} does not match its weights: {problems[0]} ({len(problems)} tensors in all). "
            "Name the right architecture or, for a modified network, use tecajax.from_torch or a "
            ".pt2 file."
        )


def _rename_head(keys: dict[str, str], expected: Collection[str]) -> dict[str, str]:
    """Matches a head's only linear layer whose index in a `Sequential` was added or changed.

    The other layers of that `Sequential` have no tensors, and are assumed to be dropout.
    """

    def get_layers(names: Iterable[str]) -> set[str]:
        return {name.rpartition(".")[0] for name in names if name.endswith(".weight")}

    expected_layers, actual_layers = get_layers(expected), get_layers(keys)
    missing, extra = expected_layers - actual_layers, actual_layers - expected_layers
    if len(missing) != 1 or len(extra) != 1:
        return keys
    (new,), (old,) = missing, extra
    head, old_head = (re.sub(r"(\.\d+)+$", "", layer) for layer in (new, old))
    if head != old_head or any(layer.startswith(f"{head}.") for layer in actual_layers - extra):
        return keys
    return {re.sub(rf"^{re.escape(old)}\.", f"{new}.", name): key for name, key in keys.items()}


def _infer_counts(
    expected: dict[str, Any], state: Tensors, class_count: int, channel_count: int
) -> tuple[int, int]:
    """Returns the class and channel counts that explain differences between the shapes."""
    for name, tensor in expected.items():
        if name not in state or state[name].ndim != tensor.ndim or not state[name].size:
            continue
        shape = state[name].shape
        if tensor.shape[:1] == (_DEFAULT_CLASS_COUNT,) and shape[0] != _DEFAULT_CLASS_COUNT:
            class_count = shape[0]
        if tensor.ndim == 4 and {tensor.shape[1], shape[1]} == {1, 3}:
            channel_count = shape[1]
    return class_count, channel_count
