"""Builds transformers' own image classifiers from a config, with no download and no remote code."""

import collections
import contextlib
from collections.abc import Iterator
from typing import Any

import numpy as np

from tecajax.errors import InputError, summarize_error
from tecajax.networks.publisher_config import ConfigSection
from tecajax.networks.state_dict import Tensors, TensorSource
from tecajax.storage.pytorch.strict_loading import LoadedModule, check_keys, remove_common_wrappers
from tecajax.storage.pytorch.tensor_conversion import to_torch

# Keys that select code or a network outside transformers' own model classes.
_EXTERNAL_CODE_KEYS = (
    *("auto_map", "custom_pipelines", "trust_remote_code", "quantization_config"),
    *("architecture", "backbone", "backbone_config"),
)
# Keys that select a kernel, possibly from the hub, or a file. They do not change the function.
_DROPPED_KEY_SUFFIXES = ("_implementation", "transformers_weights")


def read_module_config(config: ConfigSection) -> dict[str, Any]:
    """Returns the arguments of transformers' config class, and refuses any that names code."""
    values = {}
    for key, value in config.to_dict().items():
        is_timm_submodel = key == "model_type" and str(value).startswith("timm")
        if is_timm_submodel or (key in _EXTERNAL_CODE_KEYS and value):
            raise InputError(
                f"{config.path} sets {key}, which selects code outside transformers' own "
                "classifiers, and tecajax runs no such code: load the model yourself, and pass it "
                "to tecajax.from_torch."
            )
        if not key.startswith("_") and not key.endswith(_DROPPED_KEY_SUFFIXES):
            is_section = isinstance(value, dict) and key not in ("id2label", "label2id")
            values[key] = read_module_config(config.get_section(key)) if is_section else value
    return values


def load_transformers_module(config: ConfigSection, tensors: Tensors, name: str) -> LoadedModule:
    """Builds the classifier that `config` describes, and loads `tensors` under any known names."""
    import torch
    import transformers
    from transformers.models.auto.modeling_auto import (
        MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING_NAMES as CLASS_NAMES,
    )

    values, model_type = read_module_config(config), str(config.get("model_type"))
    if model_type not in CLASS_NAMES:
        config.reject_value(
            "model_type", f"an image classifier of transformers {transformers.__version__}"
        )
    class_names = np.atleast_1d(CLASS_NAMES[model_type]).tolist()
    class_name = next(
        (x for x in class_names if [x] == values.get("architectures")), class_names[0]
    )
    title, keys = f"{name}, as transformers' {class_name},", remove_common_wrappers(tensors)

    def load_module(state: dict[str, Any]) -> Any:
        try:
            with _suppress_logging():
                module_type = getattr(transformers, class_name)
                module, report = module_type.from_pretrained(
                    None,
                    config=module_type.config_class.from_dict(dict(values)),
                    state_dict=state,
                    dtype=torch.float32,
                    ignore_mismatched_sizes=True,  # `check_keys` refuses them by name.
                    output_loading_info=True,
                )
        except Exception as error:  # Constructors reject their arguments with errors of any type.
            raise InputError(
                f"{title} cannot be built ({summarize_error(error)}): check {config.path}."
            ) from error
        kinds = ("missing_keys", "unexpected_keys", "mismatched_keys")
        check_keys(title, *(sorted(report[kind]) for kind in kinds))
        return module

    state = {short_key: to_torch(tensors[key]) for short_key, key in keys.items()}
    module = load_module(state)
    # transformers renames and splits tensors as it loads them. A second load, of tensors that are
    # filled with their own index, shows where each one goes.
    markers = {
        key: torch.full_like(tensor, index) if tensor.is_floating_point() else tensor
        for index, (key, tensor) in enumerate(state.items())
    }
    sources = _locate_tensors(load_module(markers), module, tensors, list(keys.values()))
    image_size = getattr(getattr(module.config, "vision_config", module.config), "image_size", None)
    defaults = {"input_size": image_size if type(image_size) is int else 224, "crop_mode": "squash"}
    return LoadedModule(module, sources, defaults, module.config.num_labels, {})


def _locate_tensors(
    marked_module: Any, module: Any, tensors: Tensors, keys: list[str]
) -> dict[str, TensorSource] | None:
    """Returns the float tensors' sources, or `None` if a conversion is not a concatenation."""
    names = collections.defaultdict(list)
    for name, marker in marked_module.state_dict().items():
        if marker.is_floating_point() and marker.numel():
            if (index := marker.flatten()[0].item()) not in range(len(keys)):
                return None
            names[keys[int(index)]].append(name)
    sources = {key: TensorSource(tuple(names[key])) for key in names}
    loaded = {name: tensor.numpy() for name, tensor in module.state_dict().items()}
    is_invertible = all(
        np.array_equal(source.extract_tensor(loaded), tensors[key].astype(np.float32))
        for key, source in sources.items()
    )
    return sources if is_invertible else None


@contextlib.contextmanager
def _suppress_logging() -> Iterator[None]:
    """Hides transformers' progress bars and its load report, which `check_keys` replaces."""
    from transformers.utils import logging

    verbosity, has_progress_bar = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        yield
    finally:
        logging.set_verbosity(verbosity)
        if has_progress_bar:
            logging.enable_progress_bar()
