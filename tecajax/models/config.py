"""Describes the settings, other than its weights, that determine a model's outputs."""

import hashlib
from typing import Any

import numpy as np

from tecajax.models.model import Model, ModelMetadata
from tecajax.models.pytorch.state_dict import is_converted

_CONFIGURED_ATTRIBUTES = ("heads", "epsilon")  # Tensor shapes imply a network's other settings.
_RESIZE_FIELDS = ("interpolation", "crop_mode", "crop_fraction", "crop_rounding", "resize_rounding")


def describe_resize(metadata: ModelMetadata) -> dict[str, Any]:
    """Returns the fields of `metadata` that determine how images are resized and cropped."""
    return {name: getattr(metadata, name) for name in _RESIZE_FIELDS}


def describe_model_config(model: Model, role: str = "model") -> dict[str, Any]:
    """Returns JSON values for an experiment's identity, under keys that begin with `role`."""
    module = model.network.module
    config = {
        "mean": None if model.mean is None else np.asarray(model.mean).tolist(),
        "std": None if model.std is None else np.asarray(model.std).tolist(),
        "input size": model.metadata.image_size,
        **describe_resize(model.metadata),
        **{name: getattr(module, name, None) for name in _CONFIGURED_ATTRIBUTES},
    }
    if is_converted(model):  # A config file can change the graph without changing the weights.
        config["graph"] = hashlib.sha256(module.graph.encode()).hexdigest()[:16]
    if model.network.class_indices:
        config["class indices"] = list(model.network.class_indices)
    return {f"{role} {key}": value for key, value in config.items()}
