"""Gives a classifier's weights the names, layouts and dtypes of its PyTorch checkpoint."""

import os
import re
from pathlib import Path
from typing import Any

import jax.numpy as jnp
import numpy as np
import safetensors.numpy
from flax.traverse_util import flatten_dict

from tecajax.core.adaptation import State
from tecajax.core.export import export
from tecajax.core.exported_pipeline import ExportedPipeline
from tecajax.errors import InputError
from tecajax.models.model import Model
from tecajax.models.pytorch.state_dict import is_converted, to_state_dict
from tecajax.networks.registry import find_family
from tecajax.networks.state_dict import Tensors, TorchNaming
from tecajax.storage.files import write_atomically, write_json
from tecajax.storage.model_files import is_model_file
from tecajax.storage.pytorch.checkpoint_files import EXPORTED_WEIGHTS_FILE, WEIGHTS_FILES
from tecajax.storage.pytorch.config_export import build_config_files
from tecajax.storage.pytorch.origin import Origin, rebuild_tensor, report_damaged_origin
from tecajax.storage.pytorch.published_config import CONFIG_FILE

_LEAF_NAMES = {"kernel": "weight", "scale": "weight", "mean": "running_mean", "var": "running_var"}


def export_state_dict(state: State | Model) -> dict[str, np.ndarray]:
    """Returns the weights and statistics of `export(state)` as the source checkpoint stores them.

    The result has the checkpoint's keys, layouts and dtypes. A model from `from_torch` has those of
    its module, and a built-in network that tecajax trained has torchvision's or timm's. PyTorch
    is not needed.

    Args:
      state: A single state without an enhancer, or a classifier such as `export` returns.

    Returns:
      NumPy arrays by key. `torch.from_numpy` converts all but those of dtype bfloat16.

    Example:
      >>> import tecajax
      >>> state = tecajax.init(tecajax.methods.tent(), tecajax.load_classifier("demo"))
      >>> export_state_dict(state)["layer2.0.downsample.0.weight"].shape
      (32, 16, 1, 1)
    """
    model = freeze_classifier(state)
    origin = Origin.from_model(model)
    tensors = to_state_dict(model) if is_converted(model) else to_torch_layout(model)
    if origin and origin.tensors:
        return _rebuild_checkpoint(origin.tensors, tensors, model)
    if not is_converted(model):
        tensors = _rename_tensors(tensors, _get_naming(model))
    return {key: np.array(tensor, order="C") for key, tensor in tensors.items()}


def save_torch(directory: str | os.PathLike[str], state: State | Model) -> None:
    """Writes `export_state_dict(state)` as `model-torch.safetensors`, with its config files.

    transformers' `from_pretrained`, timm's "local-dir:" and `load_classifier` take the directory.
    PyTorch is not needed.

    Args:
      directory: The output directory, which is created if needed. Files of the same names, such as
        `config.json`, are replaced. It must not hold another checkpoint, such as the source.
      state: A single state without an enhancer, or a classifier such as `export` returns.

    Example:
      >>> import tempfile, tecajax
      >>> with tempfile.TemporaryDirectory() as directory:
      ...     save_torch(directory, tecajax.load_classifier("demo"))
      ...     sorted(os.listdir(directory))
      ['config.json', 'model-torch.safetensors']
    """
    model, root = freeze_classifier(state), Path(directory).expanduser()
    check_checkpoint_directory(root)
    content = safetensors.numpy.save(export_state_dict(model), {"format": "pt"})
    files = describe_config_files(model)
    root.mkdir(parents=True, exist_ok=True)
    for filename, config in files.items():
        write_json(root / filename, config)
    write_atomically(root / EXPORTED_WEIGHTS_FILE, content)


def check_checkpoint_directory(directory: Path) -> None:
    """Refuses a file, and a directory with a checkpoint that timm would load instead."""
    if directory.exists() and not directory.is_dir():
        raise InputError(f"{directory} is a file: give a directory.")
    for path in (directory / filename for filename in WEIGHTS_FILES):
        if path.exists() and not is_model_file(path):
            raise InputError(
                f"{path} would be loaded instead of {EXPORTED_WEIGHTS_FILE}: choose another "
                "directory."
            )


def describe_config_files(model: Model) -> dict[str, dict[str, Any]]:
    """Returns the content of the config files that `save_torch` writes, by filename."""
    origin = Origin.from_model(model)
    if origin is None:
        module = model.network.module
        config = {} if is_converted(model) else _get_naming(model).describe_module(module)
        origin = Origin(None, {CONFIG_FILE: config})
    return build_config_files(model, origin)


def freeze_classifier(state: State | Model) -> Model:
    """Returns the classifier to export, and refuses one that its weights do not determine."""
    if isinstance(state, State):
        check_without_enhancer(state.frozen.enhancer is not None)
    model = export(state) if isinstance(state, State) else state
    if not isinstance(model, Model) or model.kind != "classifier":
        raise InputError("Only a state or a classifier can be exported to PyTorch or ONNX.")
    check_without_enhancer(ExportedPipeline.from_model(model) is not None)
    if model.network.class_indices:
        raise InputError(
            f"{model.metadata.name} is restricted to {model.network.num_classes} of its classes, "
            "which its weights do not record: adapt the whole classifier, or use save_model."
        )
    return model


def check_without_enhancer(has_enhancer: bool) -> None:
    if has_enhancer:
        raise InputError(
            "With an enhancer, as under TECA, the classifier's weights alone predict something "
            "else: adapt without the enhancer, or export in tecajax's own format."
        )


def to_torch_layout(model: Model) -> Tensors:
    """Returns a Linen network's variables by "collection/layer/.../leaf", in PyTorch's layout."""

    def transpose_kernel(name: str, array: np.ndarray) -> np.ndarray:
        if name.endswith("/kernel"):  # (h, w, in, out) → (out, in, h, w)
            return array.transpose(-1, -2, *range(array.ndim - 2))
        return array

    variables = flatten_dict(model.variables, sep="/")
    return {name: transpose_kernel(name, np.asarray(x)) for name, x in variables.items()}


def _rebuild_checkpoint(entries: dict[str, Any], tensors: Tensors, model: Model) -> Tensors:
    model_name = model.metadata.name
    with report_damaged_origin(model):
        state = {key: rebuild_tensor(entry, tensors) for key, entry in entries.items()}
    for key, tensor in state.items():
        if list(tensor.shape) != entries[key]["shape"]:
            raise InputError(
                f"In {model_name}, {key} has shape {tensor.shape}, unlike in its checkpoint: use "
                "save_model for a modified network."
            )
        if tensor.dtype == jnp.float16 and "data" not in entries[key] and np.isinf(tensor).any():
            raise InputError(
                f"In {model_name}, the adapted {key} exceeds the range of the checkpoint's "
                "float16: save the checkpoint as float32, and adapt that."
            )
    return state


def _get_naming(model: Model) -> TorchNaming:
    family = find_family(model.network.module)
    if family is None or family.torch_naming is None:
        raise InputError(
            f"{model.metadata.name} has no counterpart in PyTorch whose tensor names are known: "
            "export it in tecajax's own format."
        )
    return family.torch_naming


def _rename_tensors(tensors: Tensors, naming: TorchNaming) -> Tensors:
    state = {}
    for name, tensor in tensors.items():
        _, *layers, leaf = name.split("/")
        key = ".".join([*layers, _LEAF_NAMES.get(leaf, leaf)])
        for pattern, replacement in naming.renames:
            key = re.sub(pattern, replacement, key)
        state[key] = tensor
        if leaf == "var":
            state[key.replace("running_var", "num_batches_tracked")] = np.zeros((), np.int64)
    return state
