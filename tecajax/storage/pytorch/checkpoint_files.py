"""Reads the tensors of a safetensors file, a PyTorch pickle or a sharded checkpoint."""

import argparse
import hashlib
import json
from pathlib import Path
from typing import Any, NamedTuple

from tecajax.errors import InputError
from tecajax.networks.publisher_config import ConfigSection
from tecajax.networks.state_dict import Tensors
from tecajax.storage.model_files import read_tensors
from tecajax.storage.pytorch.extras import require_packages
from tecajax.storage.pytorch.tensor_conversion import to_numpy
from tecajax.storage.pytorch.training_config import read_training_config

INDEX_SUFFIX = ".index.json"
PROGRAM_SUFFIX = ".pt2"  # From `torch.export.save`.
PICKLE_SUFFIXES = (".pth", ".pt", ".bin", ".ckpt", ".tar")
# The weights files of a directory or a repository, in order of precedence.
WEIGHTS_FILES = (
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
)
EXPORTED_WEIGHTS_FILE = "model-torch.safetensors"
# The keys under which training scripts save a state dict, in order of precedence.
_WRAPPER_KEYS = ("state_dict", "model", "model_state_dict", "model_state", "net", "module")


class Checkpoint(NamedTuple):
    """The content of a weights file.

    Attributes:
      tensors: The arrays by name, with their stored dtypes.
      file_metadata: The metadata in a safetensors header.
      training_config: The result of `read_training_config` for a pickle.
    """

    tensors: Tensors
    file_metadata: dict[str, str]
    training_config: dict[str, Any]


def hash_checkpoint(path: Path) -> str:
    """Returns the SHA-256 of a weights file, or of its shards' hashes in filename order."""
    if not path.name.endswith(INDEX_SUFFIX):
        return _hash_file(path)
    hashes = "".join(_hash_file(path.parent / filename) for filename in read_shard_index(path))
    return hashlib.sha256(hashes.encode()).hexdigest()


def read_checkpoint(path: Path) -> Checkpoint:
    """Reads a weights file, or all shards if `path` is an index file."""
    if not path.name.endswith(INDEX_SUFFIX):
        return _read_weights_file(path)
    tensors: Tensors = {}
    for filename, keys in read_shard_index(path).items():
        shard = _read_weights_file(path.parent / filename)
        if mismatched_keys := keys ^ shard.tensors.keys():
            raise InputError(
                f"{path} and its shard {filename} disagree on tensor {min(mismatched_keys)!r}: "
                "download the checkpoint again."
            )
        tensors |= shard.tensors
    return Checkpoint(tensors, {}, {})


def read_shard_index(path: Path) -> dict[str, set[str]]:
    """Returns the tensor names of each shard, sorted by filename."""
    index = ConfigSection.from_file(path)
    weight_map = index.get("weight_map")
    if not (
        weight_map and isinstance(weight_map, dict) and all(map(_is_filename, weight_map.values()))
    ):
        index.reject_value("weight_map", "a map from tensor names to files in the same directory")
    return {
        filename: {key for key in weight_map if weight_map[key] == filename}
        for filename in sorted(set(weight_map.values()))
    }


def _is_filename(value: Any) -> bool:
    return isinstance(value, str) and value.isprintable() and Path(value).name == value


def _hash_file(path: Path) -> str:
    try:
        with path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()
    except OSError as error:
        raise InputError(
            f"Cannot read the weights file {path} ({error.strerror}): check the path."
        ) from error


def _read_weights_file(path: Path) -> Checkpoint:
    return (
        _read_pickle(path)
        if path.suffix in PICKLE_SUFFIXES
        else Checkpoint(*read_tensors(path), {})
    )


def _read_pickle(path: Path) -> Checkpoint:
    require_packages("torch", f"{path} is a PyTorch pickle, and reading it", "torch")
    import torch

    try:
        with torch.serialization.safe_globals([argparse.Namespace]):  # timm's script saves one.
            stored = torch.load(path, map_location="cpu", weights_only=True)
        tensors = {str(key): to_numpy(x) for key, x in _unwrap_state_dict(stored).items()}
    except Exception as error:  # The unpickler raises many types on a corrupt file.
        raise InputError(
            f"{path} is not a plain state dict: save model.state_dict() alone."
        ) from error
    # As JSON, tuples become lists, and other objects become text that the config's reader refuses.
    text = json.dumps(read_training_config(stored), default=repr, skipkeys=True)
    return Checkpoint(tensors, {}, json.loads(text))


def _unwrap_state_dict(stored: dict[str, Any]) -> dict[str, Any]:
    for key in _WRAPPER_KEYS:
        if isinstance(stored.get(key), dict):
            return _unwrap_state_dict(stored[key])
    return stored
