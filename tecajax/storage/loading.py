"""Loads models by short name, Hugging Face id, file or directory."""

import dataclasses
import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jax.numpy as jnp

from tecajax.core.exported_pipeline import ExportedPipeline
from tecajax.errors import InputError, check_choice
from tecajax.models.linen import parse_channel_values
from tecajax.models.model import Model, ModelMetadata
from tecajax.networks.registry import get_short_names
from tecajax.runtime.limits import MAX_IMAGE_SIZE
from tecajax.storage.formats import METADATA_KEY
from tecajax.storage.hub import download_checkpoint
from tecajax.storage.model_files import from_model_file, is_model_file, read_tensors
from tecajax.storage.pytorch.checkpoint_files import (
    EXPORTED_WEIGHTS_FILE,
    INDEX_SUFFIX,
    PICKLE_SUFFIXES,
    PROGRAM_SUFFIX,
    WEIGHTS_FILES,
    hash_checkpoint,
)
from tecajax.storage.pytorch.checkpoint_loading import load_pytorch_checkpoint
from tecajax.storage.pytorch.converted_classifiers import MODULE_LOADERS
from tecajax.storage.pytorch.load_request import LoadRequest

HEAD_FILE = "head.safetensors"
_WEIGHTS_FILE = WEIGHTS_FILES[0]
_WEIGHTS_SUFFIXES = (".safetensors", INDEX_SUFFIX, PROGRAM_SUFFIX, *PICKLE_SUFFIXES)
_ARCHITECTURE_PATTERN = re.compile(rf"((?:{'|'.join(MODULE_LOADERS)}):[^:]+):(.+)", re.DOTALL)


def load_classifier(
    name: str | os.PathLike[str],
    *,
    like: Model | None = None,
    mean: float | Sequence[float] | None = None,
    std: float | Sequence[float] | None = None,
    input_size: int | None = None,
) -> Model:
    """Loads a classifier from a model file, or from a PyTorch checkpoint and its config files.

    A plain ResNet or ViT loads without PyTorch. Any other classifier of timm, transformers or
    torchvision, and a `.pt2` file, needs the `torch` extra; its conversion is cached on disk.

    Args:
      name: A short name, a Hugging Face id, a weights file, or a directory with one. The short
        names are "demo"; "resnet18", "resnet34", "resnet50", "resnet101", "resnet152", "resnext50"
        and "wide_resnet50", which mean torchvision's V1 weights; and "deit_tiny", "deit_small" and
        "deit_base". A short name takes precedence over a local path. The prefix in
        "timm:convnext_tiny:weights.pth" or "torchvision:convnext_tiny:weights.pth" names the
        architecture of a state dict.
      like: A model that supplies the network, if `save_model` wrote the file from a network that is
        not built in; otherwise `None`. If the enhancer inside an exported model is not built in
        either, it must be an `export` that has both networks.
      mean: Replaces the checkpoint's mean for pixels in [0, 1]: one number or three, at most 1.
      std: Replaces the checkpoint's standard deviation: one positive number or three.
      input_size: Replaces the checkpoint's image height and width, from 1 to 8,192 pixels.

    Returns:
      The classifier, with its preprocessing and class names.

    Example:
      >>> load_classifier("demo").network.num_classes
      10
    """
    overrides = _parse_overrides(mean, std, input_size)
    model = _load_model(os.fspath(name), "classifier", like, overrides)
    for key in overrides.keys() & {"mean", "std"}:
        if ExportedPipeline.from_model(model):
            raise InputError(f"{model.metadata.name} normalises images itself: drop --{key}.")
    return model


def load_enhancer(name: str | os.PathLike[str], *, like: Model | None = None) -> Model:
    """Loads an enhancer from a model file, or from a PyTorch checkpoint of URIE.

    Args:
      name: A short name, a Hugging Face id, a weights file, or a directory with one. The short
        names are "fast-imagenet", "general-imagenet", "urie-imagenet", "fast-cifar" and "demo", and
        for states that were saved with them, "general-imagenet-0.5" and "urie-imagenet-0.6".
      like: A model that supplies the network, if `save_model` wrote the file from a network that is
        not built in; otherwise `None`.

    Returns:
      The enhancer, which maps images to pixels of the same shape.

    Example:
      >>> load_enhancer("demo").kind
      'enhancer'
    """
    return _load_model(os.fspath(name), "enhancer", like)


def load_flow(name: str | os.PathLike[str]) -> Model:
    """Loads a normalising flow for TTTFlow.

    Args:
      name: "demo", or the file, the directory or the Hugging Face id of a flow that
        `tecajax train-flow` wrote.

    Returns:
      The flow. Its `metadata.feature_spec` identifies the classifier and the layer that it models.

    Example:
      >>> load_flow("demo").kind
      'flow'
    """
    return _load_model(os.fspath(name), "flow")


def load_head(name: str | os.PathLike[str]) -> Model:
    """Loads the self-supervised head that `tecajax train-classifier --auxiliary` wrote.

    Args:
      name: The head's file, or the weights file, the directory or the Hugging Face id of its
        classifier, beside which `head.safetensors` must exist.

    Returns:
      The rotation head for TTT, or the contrastive head for TTT++.

    Example:
      After `tecajax train-classifier --auxiliary=rotation --output=trained`,
      `load_head("trained")` returns the head that belongs to `load_classifier("trained")`.
    """
    path = Path(name).expanduser()
    if _is_repository_id(os.fspath(name)):
        path = download_checkpoint(os.fspath(name), [HEAD_FILE])
    elif path.name == _WEIGHTS_FILE or path.suffix != ".safetensors":
        path = (path.parent if path.name == _WEIGHTS_FILE else path) / HEAD_FILE
    if not path.is_file():
        raise InputError(
            f"{name} has no {HEAD_FILE}, which TTT and TTT++ need: train the classifier with "
            "`tecajax train-classifier --auxiliary=rotation`, or contrastive."
        )
    return _load_model(os.fspath(path), "head")


def _parse_overrides(mean: Any, std: Any, input_size: int | None) -> dict[str, Any]:
    """Returns the arguments that are not `None`, validated, as JSON values."""
    overrides: dict[str, Any] = {}
    for key, values in (("mean", mean), ("std", std)):
        if (array := parse_channel_values(key, values)) is not None:
            if array.size not in (1, 3) or not jnp.isfinite(array).all():
                raise InputError(f"{key}={values} is not valid: give one finite number or three.")
            overrides[key] = array.tolist()
    if input_size is not None:
        if type(input_size) is not int or not 1 <= input_size <= MAX_IMAGE_SIZE:
            raise InputError(
                f"input_size={input_size!r} is not an integer in [1, {MAX_IMAGE_SIZE}]."
            )
        overrides["input_size"] = input_size
    return overrides


def _apply_overrides(model: Model, overrides: dict[str, Any]) -> Model:
    size = overrides.get("input_size", model.metadata.input_size)
    arrays = {k: parse_channel_values(k, x) for k, x in overrides.items() if k != "input_size"}
    return model.replace(metadata=dataclasses.replace(model.metadata, input_size=size), **arrays)


def _load_model(
    name: str, kind: str, like: Model | None = None, overrides: dict[str, Any] | None = None
) -> Model:
    match = _ARCHITECTURE_PATTERN.fullmatch(name) if kind == "classifier" else None
    architecture, location = match.groups() if match else ("", name)
    path = _resolve_path(location, kind)
    metadata = ModelMetadata(name, hash_checkpoint(path))
    if is_model_file(path):
        if architecture:
            raise InputError(
                f"{location} is a tecajax model file: drop the prefix {architecture}:."
            )
        tensors, header = read_tensors(path)
        model = from_model_file(tensors, header[METADATA_KEY], metadata, like)
        model = _apply_overrides(model, overrides or {})
    else:
        request = LoadRequest(path, metadata, overrides or {}, architecture)
        model = load_pytorch_checkpoint(request, kind)
    if not model.kind.endswith(kind):
        raise InputError(f"{name} is {_describe_mismatch(model.kind, kind)}.")
    return model


def _describe_mismatch(actual_kind: str, expected_kind: str) -> str:
    match actual_kind, expected_kind:
        case "enhancer", "classifier":
            return "an enhancer, not a classifier: give it as the enhancer"
        case "classifier", "enhancer":
            return "a classifier, not an enhancer: give it as the model"
    article = "an" if actual_kind == "enhancer" else "a"
    return f"{article} {actual_kind}: give another {expected_kind}"


def _resolve_path(name: str, kind: str) -> Path:
    short_names = get_short_names(kind)
    if source := short_names.get(name):  # A local directory must not shadow a short name.
        return source if isinstance(source, Path) else download_checkpoint(source)
    if _is_repository_id(name):
        return download_checkpoint(name)
    path = Path(name).expanduser()
    if name.partition(":")[0] in MODULE_LOADERS and not path.exists():
        raise InputError(f"{name} names no weights: write LIBRARY:ARCHITECTURE:FILE.")
    if path.is_dir():
        candidates = (path / filename for filename in (*WEIGHTS_FILES, EXPORTED_WEIGHTS_FILE))
        path = next(filter(Path.is_file, candidates), path / _WEIGHTS_FILE)
    elif not path.exists() and not name.endswith(_WEIGHTS_SUFFIXES) and len(path.parts) <= 1:
        check_choice("model" if kind == "classifier" else kind, name, short_names)
    if not path.is_file():
        raise InputError(f"There is no weights file {path}: check the path.")
    return path


def _is_repository_id(name: str) -> bool:
    """Returns whether `name` has the form owner/repository and cannot be a local path."""
    return (
        re.fullmatch(r"\w[\w.-]*/[\w.-]+", name) is not None
        and not name.endswith(_WEIGHTS_SUFFIXES)
        and not Path(name).parent.is_dir()
    )
