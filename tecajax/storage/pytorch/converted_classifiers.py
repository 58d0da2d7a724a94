"""Loads the classifiers that are not built in: builds each in PyTorch, and converts its graph."""

from typing import Any

import numpy as np

from tecajax.errors import InputError
from tecajax.models.model import Model
from tecajax.models.pytorch.conversion import from_pt2, from_torch
from tecajax.networks.publisher_config import ConfigSection
from tecajax.networks.state_dict import Tensors
from tecajax.storage.pytorch import timm_config
from tecajax.storage.pytorch.extras import require_packages
from tecajax.storage.pytorch.image_processor_config import get_default_processor
from tecajax.storage.pytorch.library_modules import (
    UnknownArchitectureError,
    load_timm_module,
    load_torchvision_module,
    read_model_arguments,
)
from tecajax.storage.pytorch.load_request import LoadRequest
from tecajax.storage.pytorch.origin import describe_tensors
from tecajax.storage.pytorch.published_config import read_names, read_preprocessing
from tecajax.storage.pytorch.strict_loading import LoadedModule
from tecajax.storage.pytorch.transformers_modules import (
    load_transformers_module,
    read_module_config,
)

MODULE_LOADERS = {"timm": load_timm_module, "torchvision": load_torchvision_module}


def convert_checkpoint(request: LoadRequest, tensors: Tensors, config: ConfigSection) -> Model:
    """Converts a state dict whose architecture `request` or `config` names."""
    name = request.metadata.name
    is_transformers = not request.architecture and "architecture" not in config
    default_processor = get_default_processor(config.get("model_type"))
    settings = read_preprocessing(config, default_processor, channel_counts=(1, 3))
    input_size = (settings | request.overrides).get("input_size")
    if is_transformers:
        read_module_config(config)  # Refuses remote code before any package is required.
        require_packages("torch", f"Loading {name} through PyTorch", "torch", "transformers")
        loaded = load_transformers_module(config, tensors, name)
    else:
        architecture = request.architecture or str(config.get("architecture"))
        loaded = _load_named_module(architecture, config, input_size, tensors, name)
    if "model_type" not in config and "pretrained_cfg" not in config:
        # Keys that the config omits have the architecture's defaults, not the library's.
        settings = {
            key: x for key, x in settings.items() if key != "interpolation" or key in config
        }
    settings["names"] = read_names(config, loaded.class_count)
    if not is_transformers:
        timm_config.reject_unknown_keys(config)
    hint = ", or copy the model's preprocessor_config.json there" * is_transformers
    settings = request.complete_settings(loaded.defaults | settings, hint)
    normalization = {key: _fit_channels(settings[key], loaded.module) for key in ("mean", "std")}
    model = from_torch(loaded.module.eval(), input_size=settings["input_size"], **normalization)
    model = model.replace(metadata=request.build_metadata(settings))
    described = loaded.sources and describe_tensors(tensors, loaded.sources)
    return request.attach_origin(model, described, loaded.config)


def convert_exported_program(request: LoadRequest) -> Model:
    """Converts a `.pt2` file, with the preprocessing and class names of the files beside it."""
    config = request.read_config({})
    settings = read_preprocessing(config, None, channel_counts=(1, 3))
    settings = request.complete_settings(settings, "; 0 and 1 if it takes pixels in [0, 1]")
    require_packages("torch", f"Loading {request.metadata.name}", "torch")
    model = from_pt2(request.path, mean=settings["mean"], std=settings["std"])
    size, network = model.metadata.input_size, model.network
    if settings.setdefault("input_size", size) != size:
        raise InputError(
            f"{request.path} was exported for images of {size} pixels, not "
            f"{settings['input_size']}: correct input_size, or export it again."
        )
    settings["names"] = read_names(
        config, 1 if network.has_single_logit else network.num_classes or 0
    )
    if "model_type" not in config:
        timm_config.reject_unknown_keys(config)
    return request.attach_origin(model.replace(metadata=request.build_metadata(settings)), None, {})


def _load_named_module(
    architecture: str, config: ConfigSection, input_size: int | None, tensors: Tensors, name: str
) -> LoadedModule:
    """Without a library's prefix, uses the first library whose network matches the tensors."""
    library, _, short_name = architecture.partition(":")
    candidates = dict.fromkeys(MODULE_LOADERS, architecture)
    if library in MODULE_LOADERS:
        candidates = {library: short_name}
    elif ":" in architecture or "/" in architecture:
        config.reject_value("architecture", "the name of a network of timm or torchvision")
    read_model_arguments(config)  # Refuses file paths before any package is required.
    errors: list[InputError] = []
    for library, short_name in candidates.items():
        require_packages("torch", f"Loading {name} through PyTorch", "torch", library)
        try:
            return MODULE_LOADERS[library](short_name, config, input_size, tensors, name)
        except InputError as error:
            errors.append(error)
    raise min(errors, key=lambda error: isinstance(error, UnknownArchitectureError))


def _fit_channels(values: Any, module: Any) -> Any:
    """For a one-channel module, replaces RGB values with their mean, as timm does."""
    import torch

    channel_counts = (x.in_channels for x in module.modules() if isinstance(x, torch.nn.Conv2d))
    return float(np.mean(values)) if next(channel_counts, 3) == 1 else values
