"""Reads timm's `config.json`, in the nested and the older flat format."""

import re
from typing import Any

from tecajax.networks.publisher_config import ConfigSchema, ConfigSection
from tecajax.storage.pytorch.transformers_config import BASE_CONFIG_KEYS

PREPROCESSING_KEYS = ("input_size", "mean", "std", "crop_pct", "crop_mode", "interpolation")
_INTERPOLATIONS = ("nearest", "bilinear", "bicubic", "box", "hamming", "lanczos")

# Provenance, and values that timm's default evaluation transform does not use.
_METADATA_KEYS = """
    architecture classifier custom_load description file first_conv fixed_input_size hf_hub
    hf_hub_filename hf_hub_id license min_input_size notes num_classes num_features origin_url
    paper_ids paper_name pool_size source tag test_crop_pct test_input_size test_pool_size url
"""


def has_timm_preprocessing(config: ConfigSection) -> bool:
    return any(key in config for key in ("pretrained_cfg", *PREPROCESSING_KEYS))


def is_timm_config(config: ConfigSection) -> bool:
    return has_timm_preprocessing(config) or "architecture" in config or "model_args" in config


def read_timm_network(config: ConfigSection, schema: ConfigSchema) -> dict[str, Any]:
    """Validates the architecture and its arguments, and returns the module's settings."""
    architecture = str(config.get("architecture", "")).partition(".")[0]  # Without the tag.
    if "architecture" in config and not re.fullmatch(schema.timm_pattern, architecture):
        config.reject_value("architecture", f"a plain {schema.title}")
    config.require_values({"model_type": ["timm_wrapper", schema.model_type], "do_pooling": [True]})
    config.ignore_keys(["architectures", *_METADATA_KEYS.split()])

    arguments = config.get_section("model_args")
    for section in (config, arguments):
        section.require_values(schema.timm.supported_values)
    arguments.ignore_keys(schema.timm.ignored_keys.split())
    settings = schema.timm.read_settings(arguments, architecture)
    arguments.reject_unknown_keys()
    return settings


def reject_unknown_keys(config: ConfigSection) -> None:
    """Refuses the keys that neither timm's factory nor a reader of the preprocessing has used."""
    config.require_values({"model_type": ["timm_wrapper"], "do_pooling": [True]})
    config.ignore_keys(["architectures", "global_pool", "model_args", *_METADATA_KEYS.split()])
    config.ignore_keys(BASE_CONFIG_KEYS.split())
    config.reject_unknown_keys()
    config.get_section("pretrained_cfg").reject_unknown_keys()


def read_timm_preprocessing(
    section: ConfigSection, has_architecture: bool, channel_counts: tuple[int, ...]
) -> dict[str, Any]:
    """Returns the preprocessing settings of `pretrained_cfg`, or of a flat config.

    timm's default interpolation applies if `has_architecture`, that is, to timm's own networks.
    """
    section.ignore_keys(_METADATA_KEYS.split())
    section.require_values({"label_offset": [0]})
    default_interpolation = "bicubic" if has_architecture else None
    return {
        "mean": section.get_channel_values("mean", -1, 1),
        "std": section.get_channel_values("std", 1e-6, 255),
        "input_size": section.get_square_size("input_size", None, channel_counts),
        "crop_fraction": section.get_number("crop_pct", 0.1, 2),
        "crop_mode": section.get_choice("crop_mode", ("center", "squash", "border")),
        "interpolation": section.get_choice(
            "interpolation", _INTERPOLATIONS, default_interpolation
        ),
    }
