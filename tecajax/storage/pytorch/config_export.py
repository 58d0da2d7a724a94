"""Builds the config files of an exported checkpoint, from those that it was loaded with."""

import math
from typing import Any

from PIL.Image import Resampling

from tecajax.models.model import Model
from tecajax.storage.pytorch.checkpoint_files import EXPORTED_WEIGHTS_FILE
from tecajax.storage.pytorch.config_labels import LABEL_KEYS
from tecajax.storage.pytorch.image_processor_config import PREPROCESSOR_FILE
from tecajax.storage.pytorch.origin import Origin, describe_preprocessing
from tecajax.storage.pytorch.published_config import CONFIG_FILE
from tecajax.storage.pytorch.timm_config import PREPROCESSING_KEYS


def build_config_files(model: Model, origin: Origin) -> dict[str, dict[str, Any]]:
    """Returns `origin.files`, updated where the model's preprocessing or class names differ."""
    files, preprocessing = dict(origin.files), describe_preprocessing(model)
    config = dict(files.get(CONFIG_FILE, {}))
    is_transformers = "model_type" in config and "architecture" not in config
    if preprocessing != origin.preprocessing:
        config = {key: value for key, value in config.items() if key not in PREPROCESSING_KEYS}
        if is_transformers:
            files = {PREPROCESSOR_FILE: _describe_processor(preprocessing)}
        else:
            nested = config.get("pretrained_cfg") or {}
            channel_count = 1 if (config.get("model_args") or {}).get("in_chans") == 1 else 3
            config["pretrained_cfg"] = nested | _describe_timm_transform(
                preprocessing, channel_count
            )
    names = model.metadata.names or model.metadata.classes
    if names and not (is_transformers and model.network.has_single_logit):
        config = _replace_names(config, list(names), is_transformers)
    if "model_type" in config:
        config["transformers_weights"] = EXPORTED_WEIGHTS_FILE
    return files | {CONFIG_FILE: config}


def _replace_names(
    config: dict[str, Any], names: list[str], is_transformers: bool
) -> dict[str, Any]:
    id2label = {str(index): name for index, name in enumerate(names)}
    if config.get("id2label") == id2label or config.get("label_names") == names:
        return config
    config = {key: value for key, value in config.items() if key not in LABEL_KEYS}
    if is_transformers:
        return config | {"id2label": id2label, "label2id": {x: i for i, x in enumerate(names)}}
    return config | {"label_names": names}


def _get_resize_size(preprocessing: dict[str, Any]) -> int:
    round_size = math.floor if preprocessing["resize_rounding"] == "floor" else round
    return round_size(preprocessing["input_size"] / preprocessing["crop_fraction"])


def _describe_timm_transform(preprocessing: dict[str, Any], channel_count: int) -> dict[str, Any]:
    size, crop_fraction = preprocessing["input_size"], preprocessing["crop_fraction"]
    if math.floor(size / crop_fraction) != (resize_size := _get_resize_size(preprocessing)):
        crop_fraction = size / (resize_size + 0.25)  # timm rounds the resized size down.
    return {
        **{key: preprocessing[key] for key in ("mean", "std", "interpolation", "crop_mode")},
        "input_size": [channel_count, size, size],
        "crop_pct": crop_fraction,
    }


def _describe_processor(preprocessing: dict[str, Any]) -> dict[str, Any]:
    size, resize_size = preprocessing["input_size"], _get_resize_size(preprocessing)
    edges = ("height", "width") if preprocessing["crop_mode"] == "squash" else ("shortest_edge",)
    mean, std = (preprocessing[key] for key in ("mean", "std"))
    return {
        "image_processor_type": "BitImageProcessor",  # It resizes, crops and normalises.
        "size": dict.fromkeys(edges, resize_size),
        "crop_size": {"height": size, "width": size},
        "resample": int(Resampling[preprocessing["interpolation"].upper()]),
        "image_mean": mean[0] if len(mean) == 1 else mean,
        "image_std": std[0] if len(std) == 1 else std,
    }
