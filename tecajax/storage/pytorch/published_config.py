"""Combines the config files that timm or transformers writes beside a checkpoint."""

from typing import Any

from tecajax.networks.publisher_config import ConfigSchema, ConfigSection
from tecajax.storage.pytorch import timm_config, transformers_config
from tecajax.storage.pytorch.config_labels import read_class_names
from tecajax.storage.pytorch.image_processor_config import (
    PREPROCESSOR_FILE,
    PROCESSOR_FILE,
    get_default_processor,
    load_processor_config,
    read_processor_settings,
)

CONFIG_FILE = "config.json"
CONFIG_FILES = (CONFIG_FILE, PREPROCESSOR_FILE, PROCESSOR_FILE)


def read_published_config(
    config: ConfigSection,
    schema: ConfigSchema,
    logit_count: int,
    use_default_processor: bool = False,
) -> dict[str, Any]:
    """Returns the settings that the files specify, and refuses any unsupported key or value.

    Args:
      config: The content of `config.json`, in the directory of the weights file.
      schema: The configs that the detected network family accepts.
      logit_count: The number of outputs of the network's head, at least 1.
      use_default_processor: Whether the defaults of the family's image processor apply if no file
        specifies the preprocessing.

    Returns:
      A subset of: `mean` and `std`, `ModelMetadata`'s `names` and preprocessing fields, and the
      results of the schema's `read_settings`.
    """
    if timm_config.is_timm_config(config):
        settings = timm_config.read_timm_network(config, schema)
    else:
        settings = transformers_config.read_transformers_network(config, schema)
    processor = get_default_processor(schema.model_type)
    settings |= read_preprocessing(config, processor, use_default_processor)
    settings["names"] = read_names(config, logit_count)
    config.ignore_keys(transformers_config.BASE_CONFIG_KEYS.split())
    config.reject_unknown_keys()
    config.get_section("pretrained_cfg").reject_unknown_keys()
    return {key: value for key, value in settings.items() if value is not None}


def read_preprocessing(
    config: ConfigSection,
    default_processor: str | None,
    use_default_processor: bool = False,
    channel_counts: tuple[int, ...] = (3,),
) -> dict[str, Any]:
    """Returns the preprocessing that timm's `config`, or else an image processor's file, specifies.

    Args:
      config: The content of `config.json`.
      default_processor: The image processor of a file that names none, or `None` to refuse it.
      use_default_processor: Whether that processor's defaults apply if there is no such file.
      channel_counts: The channel counts that timm's `input_size` may have.
    """
    has_timm_keys, settings = timm_config.has_timm_preprocessing(config), {}
    processor_config = None if has_timm_keys else load_processor_config(config.path.parent)
    if processor_config is not None and (processor_config or use_default_processor):
        settings = read_processor_settings(processor_config, default_processor)
    elif timm_config.is_timm_config(config):
        section, has_architecture = config.get_section("pretrained_cfg"), "architecture" in config
        settings = timm_config.read_timm_preprocessing(
            section or config, has_architecture, channel_counts
        )
    if settings.get("crop_fraction"):
        settings["resize_rounding"] = "floor"
    return {key: value for key, value in settings.items() if value is not None}


def read_names(config: ConfigSection, logit_count: int) -> tuple[str, ...] | None:
    """Returns the class names at the top level of `config`, or else those in `pretrained_cfg`."""
    names, nested = read_class_names(config, logit_count), config.get_section("pretrained_cfg")
    if names:  # The nested names may be those of the head before fine-tuning.
        nested.ignore_keys(("label_names", "labels", "label_descriptions"))
    return names or read_class_names(nested, logit_count)
