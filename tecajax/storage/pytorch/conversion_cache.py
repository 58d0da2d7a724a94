"""Keeps converted models in the user's cache directory, since PyTorch takes seconds to start."""

import contextlib
import hashlib
import importlib.metadata
import json
from pathlib import Path
from typing import Any

import platformdirs

from tecajax.errors import InputError
from tecajax.models.model import Model, ModelMetadata
from tecajax.storage.formats import METADATA_KEY
from tecajax.storage.model_files import from_model_file, read_tensors, save_model
from tecajax.storage.pytorch.extras import EXTRA_PACKAGES

MAX_CACHE_BYTES = 2**32  # The least recently used files are deleted, except the newest.


def get_cache_path(*inputs: Any) -> Path:
    """Returns the file for a conversion of `inputs`, as JSON values, by the installed packages."""
    versions = [
        [distribution.version for distribution in importlib.metadata.distributions(name=package)]
        for package in ("tecajax", *EXTRA_PACKAGES["torch"])
    ]
    key = hashlib.sha256(json.dumps([versions, *inputs]).encode()).hexdigest()
    return platformdirs.user_cache_path("tecajax") / "conversions" / f"{key}.safetensors"


def read_cached_model(path: Path, metadata: ModelMetadata) -> Model | None:
    """Returns the model with the name and hash in `metadata`; `None` if it is absent or damaged."""
    try:
        tensors, header = read_tensors(path)
        model = from_model_file(tensors, header.get(METADATA_KEY, ""), metadata, None)
    except InputError:
        return None
    with contextlib.suppress(OSError):
        path.touch()
    return model


def write_cached_model(path: Path, model: Model) -> None:
    """Does nothing if the directory is read-only or full."""
    with contextlib.suppress(OSError):
        save_model(path, model)
        total_bytes = path.stat().st_size
        older_paths = set(path.parent.glob("*.safetensors")) - {path}
        for older_path in sorted(older_paths, key=lambda path: -path.stat().st_mtime):
            total_bytes += older_path.stat().st_size
            if total_bytes > MAX_CACHE_BYTES:
                older_path.unlink()
