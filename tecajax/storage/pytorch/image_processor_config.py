"""Reads the config of a transformers image processor."""

import math
import re
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from PIL.Image import Resampling

from tecajax.networks.publisher_config import ConfigSection
from tecajax.networks.state_dict import IMAGENET_NORMALIZATION
from tecajax.runtime.limits import MAX_IMAGE_SIZE

PREPROCESSOR_FILE = "preprocessor_config.json"
PROCESSOR_FILE = "processor_config.json"


class _ProcessorDefaults(NamedTuple):
    """`default_to_square` tells whether a single number as `size` means both edges."""

    size: int
    resample: Resampling
    crop_size: int | None = None
    do_center_crop: bool = False
    default_to_square: bool = True
    mean: tuple[float, ...] = (0.5, 0.5, 0.5)
    std: tuple[float, ...] = (0.5, 0.5, 0.5)


def _build_crop_defaults(size: int, resample: Resampling, **fields: Any) -> _ProcessorDefaults:
    """Returns the defaults of a processor that resizes the shortest edge and crops to 224."""
    return _ProcessorDefaults(size, resample, 224, True, False, **fields)


_BILINEAR, _BICUBIC = Resampling.BILINEAR, Resampling.BICUBIC
_CLIP_NORMALIZATION = {
    "mean": (0.48145466, 0.4578275, 0.40821073),
    "std": (0.26862954, 0.26130258, 0.27577711),
}
_PROCESSOR_DEFAULTS = {
    "Beit": _ProcessorDefaults(224, _BICUBIC, 224),
    "Bit": _build_crop_defaults(224, _BICUBIC, **_CLIP_NORMALIZATION),
    "CLIP": _build_crop_defaults(224, _BICUBIC, **_CLIP_NORMALIZATION),
    "ConvNext": _ProcessorDefaults(384, _BICUBIC, default_to_square=False),
    "DeiT": _ProcessorDefaults(256, _BICUBIC, 224, do_center_crop=True),
    "EfficientNet": _ProcessorDefaults(346, _BICUBIC, 289),
    "Levit": _build_crop_defaults(224, _BICUBIC, **IMAGENET_NORMALIZATION),
    "MobileNetV1": _build_crop_defaults(256, _BILINEAR),
    "MobileNetV2": _build_crop_defaults(256, _BILINEAR),
    "PoolFormer": _build_crop_defaults(224, _BICUBIC, **IMAGENET_NORMALIZATION),
    "Pvt": _ProcessorDefaults(224, _BICUBIC, **IMAGENET_NORMALIZATION),
    "Segformer": _ProcessorDefaults(512, _BILINEAR, **IMAGENET_NORMALIZATION),
    "Siglip": _ProcessorDefaults(224, _BICUBIC, default_to_square=False),
    "ViT": _ProcessorDefaults(224, _BILINEAR),
}
# The model types that use another model's image processor.
_SHARED_PROCESSORS = {
    "Beit": "data2vec-vision",
    "Bit": "dinov2 focalnet hiera",
    "ConvNext": "convnextv2 cvt regnet resnet",
    "Pvt": "pvt_v2",
    "ViT": "dinat ijepa swiftformer swin swinv2 vit_msn",
}
_CONVNEXT_MIN_SQUASH_SIZE = 384
_TYPE_KEYS = ("image_processor_type", "feature_extractor_type")
# Provenance and array formats. A processor that does not use `crop_pct` or `crop_size` ignores it.
_IGNORED_KEYS = """
    _processor_class _valid_processor_keys crop_pct crop_size data_format device disable_grouping
    do_convert_rgb do_reduce_labels input_data_format processor_class reduce_labels return_tensors
"""


def get_default_processor(model_type: Any) -> str | None:
    """Returns the name of the image processor of transformers' `model_type`, if it is supported."""
    for processor in _PROCESSOR_DEFAULTS:
        shared_types = _SHARED_PROCESSORS.get(processor, "").split()
        if model_type in shared_types or str(model_type).replace("_", "") == processor.lower():
            return processor
    return None


def load_processor_config(directory: Path) -> ConfigSection:
    """Returns the image processor's config in `directory`, which is empty if there is none."""
    nested = ConfigSection.from_file(directory / PROCESSOR_FILE).get_section("image_processor")
    return nested or ConfigSection.from_file(directory / PREPROCESSOR_FILE)


def read_processor_settings(config: ConfigSection, default_processor: str | None) -> dict[str, Any]:
    """Returns the preprocessing settings, with transformers' defaults for missing keys."""
    processor = _read_processor_type(config, default_processor)
    config.require_values({"do_pad": [False]})
    if not config.get_boolean("do_resize", True):
        config.reject_value("do_resize", "true")
    resample = config.get_choice("resample", Resampling, _PROCESSOR_DEFAULTS[processor].resample)
    settings = {
        **_read_geometry(config, processor),
        **_read_normalization(config, processor),
        "interpolation": resample.name.lower(),
        "crop_rounding": "floor",
    }
    config.ignore_keys([*_TYPE_KEYS, *_IGNORED_KEYS.split()])
    config.reject_unknown_keys()
    return settings


def _read_processor_type(config: ConfigSection, default_processor: str | None) -> str:
    key = next((key for key in _TYPE_KEYS if key in config), _TYPE_KEYS[0])
    if key not in config and default_processor:
        return default_processor
    processor = re.sub(r"(FeatureExtractor|ImageProcessor(Fast|Pil)?)$", "", str(config.get(key)))
    if processor not in _PROCESSOR_DEFAULTS:
        config.reject_value(key, f"the image processor of one of {', '.join(_PROCESSOR_DEFAULTS)}")
    return processor


def _read_size(config: ConfigSection, processor: str) -> tuple[int, str]:
    """Returns `size`, and the crop mode: "center" for the shortest edge, "squash" for both."""
    defaults = _PROCESSOR_DEFAULTS[processor]
    is_square = config.get_boolean("default_to_square", defaults.default_to_square)
    size = config.get("size")
    if isinstance(size, dict) and size.get("shortest_edge") is not None:
        section = config.get_section("size")
        length = section.get_integer("shortest_edge", MAX_IMAGE_SIZE)
        section.reject_unknown_keys()
        assert length is not None
        return length, "center"
    if size is None:
        return (
            defaults.size,
            "squash" if defaults.default_to_square or processor == "Siglip" else "center",
        )
    length = config.get_square_size("size")
    return length, "squash" if is_square or isinstance(size, dict | list) else "center"


def _read_geometry(config: ConfigSection, processor: str) -> dict[str, Any]:
    resize_size, crop_mode = _read_size(config, processor)
    output_size = resize_size if crop_mode == "squash" else None
    if processor == "ConvNext":
        if crop_mode == "squash":
            config.reject_value("size", '{"shortest_edge": N} for a ConvNext image processor')
        output_size = resize_size
        if output_size < _CONVNEXT_MIN_SQUASH_SIZE:
            resize_size = int(output_size / config.get_number("crop_pct", 0.1, 2, 0.875))
        else:
            crop_mode = "squash"
    elif processor == "Levit" and crop_mode == "center":
        resize_size = int(256 / 224 * resize_size)
    elif processor == "PoolFormer":
        resize_size = int(resize_size / config.get_number("crop_pct", 0.1, 2, 0.9))
        output_size, crop_mode = None, "center"

    defaults = _PROCESSOR_DEFAULTS[processor]
    if config.get_boolean("do_center_crop", defaults.do_center_crop):
        crop_size = config.get_square_size("crop_size", defaults.crop_size)
        if crop_size is None:
            config.reject_value("crop_size", "a size, since do_center_crop is true")
        # Two successive crops equal one only if the second has an even, non-negative margin.
        is_second_crop = output_size is not None and output_size != resize_size
        if is_second_crop and crop_size not in range(output_size or 0, 0, -2):
            config.reject_value("crop_size", f"{output_size}, or less by an even number")
        output_size = crop_size
    if output_size is None:
        config.reject_value("size", "a height and a width, or do_center_crop, for a square input")

    crop_fraction = output_size / resize_size
    if math.floor(output_size / crop_fraction) < resize_size:  # Floating-point rounding.
        crop_fraction = math.nextafter(crop_fraction, 0)
    return {"input_size": output_size, "crop_fraction": crop_fraction, "crop_mode": crop_mode}


def _read_normalization(config: ConfigSection, processor: str) -> dict[str, Any]:
    """Returns the mean and std for pixels in [0, 1], with the rescale factor folded in."""
    config.ignore_keys(("rescale_factor", "image_mean", "image_std"))
    scale = 255.0
    if config.get_boolean("do_rescale", True):
        scale *= config.get_number("rescale_factor", 1e-6, 255, 1 / 255)
    if math.isclose(scale, 1, rel_tol=1e-5):
        scale = 1
    defaults, mean, std = _PROCESSOR_DEFAULTS[processor], np.zeros(1), np.ones(1)
    if config.get_boolean("do_normalize", True):
        mean = np.array(config.get_channel_values("image_mean", -scale, scale, defaults.mean))
        std = np.array(config.get_channel_values("image_std", 1e-6, 255, defaults.std))
    if processor == "EfficientNet":
        if config.get_boolean("rescale_offset", False) and config.get_boolean("do_rescale", True):
            mean = mean + 1
        if config.get_boolean("include_top", True):  # It divides by the std a second time.
            std = std * config.get_channel_values("image_std", 1e-6, 255, defaults.std)
    return {"mean": (mean / scale).tolist(), "std": (std / scale).tolist()}
