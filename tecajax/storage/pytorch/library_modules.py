"""Builds timm's and torchvision's classifiers by name, with no download and no file access."""

import re
from collections.abc import Callable
from typing import Any

from tecajax.errors import InputError, summarize_error
from tecajax.networks.publisher_config import ConfigSection
from tecajax.networks.state_dict import Tensors
from tecajax.storage.pytorch.strict_loading import LoadedModule, build_and_load_module

# Arguments that make a factory read files, download, or build something other than a classifier.
_FACTORY_ARGUMENT_PATTERN = re.compile(
    r"pretrained(?!_window_size).*|weights.*|.*(_path|_dir|file)|model_name|features_only|device"
    r"|dtype"
)
_NAME_PATTERN = re.compile(r"[\w.+-]*")  # Excludes paths, URLs, and timm's "hf-hub:" sources.
# Their pretrained builders rescale the input, their other builders do not, and no tensor tells.
_TRANSFORM_INPUT_ARCHITECTURES = ("googlenet", "inception_v3")


class UnknownArchitectureError(InputError):
    """A library has no classifier of the requested name."""


def read_model_arguments(config: ConfigSection) -> dict[str, Any]:
    """Returns `model_args`, and refuses those that could make the library read a file."""
    section = config.get_section("model_args")
    arguments = section.to_dict()
    for key, value in arguments.items():
        if not _is_plain_value({key: value}):
            section.reject_value(key, "an argument that names no file, source or device")
    return arguments


def load_timm_module(
    architecture: str, config: ConfigSection, input_size: int | None, tensors: Tensors, name: str
) -> LoadedModule:
    """Builds timm's `architecture` with the `model_args` of `config`, and loads `tensors`."""
    import timm

    if not _NAME_PATTERN.fullmatch(architecture) or not timm.is_model(architecture):
        raise UnknownArchitectureError(
            f"timm {timm.__version__} has no architecture {architecture!r}: check the name in "
            "timm.list_models(), or upgrade timm."
        )
    title, arguments = f"{name}, as timm's {architecture},", read_model_arguments(config)
    if "global_pool" in config:
        arguments.setdefault("global_pool", config.get("global_pool"))
    defaults = _call_library(title, timm.models.resolve_pretrained_cfg, architecture)
    image_size = config.get_section("model_args").get_square_size("img_size")
    size = input_size or image_size or defaults.input_size[-1]

    def build_module(class_count: int, channel_count: int) -> Any:
        options = arguments | {"num_classes": class_count, "in_chans": channel_count}
        overlay = {"input_size": (channel_count, size, size)}  # It sets `img_size` where needed.
        return _call_library(
            title, timm.create_model, architecture, pretrained_cfg_overlay=overlay, **options
        )

    module, sources, class_count, channel_count = build_and_load_module(
        build_module, tensors, title, 1 if arguments.get("in_chans") == 1 else 3
    )
    settings = {
        **{key: getattr(defaults, key) for key in ("mean", "std", "interpolation", "crop_mode")},
        "input_size": size,
        "crop_fraction": defaults.crop_pct,
        "resize_rounding": "floor",
    }
    if channel_count == 1:
        arguments["in_chans"] = 1
    if defaults.fixed_input_size and size != defaults.input_size[-1]:
        arguments.setdefault("img_size", size)
    rebuild_config = {"architecture": architecture, "num_classes": class_count}
    rebuild_config |= {"model_args": arguments} if arguments else {}
    return LoadedModule(module, sources, settings, class_count, rebuild_config)


def load_torchvision_module(
    architecture: str, config: ConfigSection, input_size: int | None, tensors: Tensors, name: str
) -> LoadedModule:
    """Builds torchvision's `architecture` with the `model_args` of `config`; loads `tensors`."""
    import torch
    from torchvision import models

    if architecture not in models.list_models(models):
        raise UnknownArchitectureError(
            f"torchvision has no classifier {architecture!r}: check the name in "
            "torchvision.models.list_models()."
        )
    title, arguments = f"{name}, as torchvision's {architecture},", read_model_arguments(config)
    transform = models.get_model_weights(architecture).DEFAULT.transforms()
    size = input_size or transform.crop_size[0]
    if architecture.startswith("vit_"):
        arguments.setdefault("image_size", size)
    if architecture in _TRANSFORM_INPUT_ARCHITECTURES:
        if "transform_input" not in arguments:
            raise InputError(
                f'{title} needs {{"model_args": {{"transform_input": true}}}} in a config.json '
                "beside it if it comes from torchvision's pretrained weights, and false if not."
            )
        has_auxiliary_head = any(re.search(r"(aux\d|AuxLogits)\.", key) for key in tensors)
        arguments |= {"aux_logits": has_auxiliary_head, "init_weights": False}

    def build_module(class_count: int, channel_count: int) -> Any:
        options = arguments | {"num_classes": class_count}
        module = _call_library(title, models.get_model, architecture, **options)
        stem = next(layer for layer in module.modules() if isinstance(layer, torch.nn.Conv2d))
        stem.in_channels = channel_count
        stem.weight = torch.nn.Parameter(stem.weight[:, :channel_count].detach().clone())
        return module

    module, sources, class_count, _ = build_and_load_module(build_module, tensors, title)
    settings = {
        "mean": transform.mean,
        "std": transform.std,
        "input_size": size,
        "crop_fraction": transform.crop_size[0] / transform.resize_size[0],
        "interpolation": transform.interpolation.value,
    }
    rebuild_config = {"architecture": f"torchvision:{architecture}"}
    return LoadedModule(module, sources, settings, class_count, rebuild_config)


def _call_library(
    title: str, function: Callable[..., Any], /, *arguments: Any, **options: Any
) -> Any:
    try:
        return function(*arguments, **options)
    except Exception as error:  # Constructors reject their arguments with errors of any type.
        raise InputError(
            f"{title} cannot be built ({summarize_error(error)}): check its name and model_args."
        ) from error


def _is_plain_value(value: Any) -> bool:
    if isinstance(value, dict):
        has_factory_argument = any(map(_FACTORY_ARGUMENT_PATTERN.fullmatch, value))
        return not has_factory_argument and _is_plain_value(list(value.values()))
    if isinstance(value, list):
        return all(map(_is_plain_value, value))
    return not isinstance(value, str) or bool(_NAME_PATTERN.fullmatch(value))
