"""The description of a checkpoint to load, and the steps that complete any loaded classifier."""

import dataclasses
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from tecajax.errors import InputError
from tecajax.models.model import Model, ModelMetadata
from tecajax.networks.publisher_config import ConfigSection
from tecajax.networks.state_dict import IMAGENET_MEAN
from tecajax.storage.pytorch.origin import Origin, describe_preprocessing
from tecajax.storage.pytorch.published_config import CONFIG_FILE, CONFIG_FILES


class PreprocessingError(InputError):
    """A checkpoint's network is supported, but its preprocessing is unknown or unsupported."""


class LoadRequest(NamedTuple):
    """A PyTorch checkpoint to load.

    Attributes:
      path: The weights file.
      metadata: The name that the user gave, and the hash of the weights.
      overrides: Those of `mean`, `std` and `input_size` that the user gave.
      architecture: "timm:NAME" or "torchvision:NAME" if the user named one, and otherwise "".
    """

    path: Path
    metadata: ModelMetadata
    overrides: dict[str, Any]
    architecture: str = ""

    def read_config_files(self) -> dict[str, dict[str, Any]]:
        """Returns the content of the config files that exist beside the weights, by filename."""
        sections = {name: ConfigSection.from_file(self.path.parent / name) for name in CONFIG_FILES}
        return {name: section.to_dict() for name, section in sections.items() if section}

    def read_config(self, defaults: dict[str, Any]) -> ConfigSection:
        """Returns `config.json`. Unless it names a network, it is completed with `defaults`."""
        config = ConfigSection.from_file(self.path.parent / CONFIG_FILE)
        config.require_values({"transformers_weights": [self.path.name]})
        values = config.to_dict()
        values.pop("transformers_weights", None)
        if values.keys() & {"architecture", "model_type", "pretrained_cfg"}:
            defaults = {}
        return ConfigSection(
            defaults | values, config.path if config or not defaults else self.path
        )

    def complete_settings(self, settings: dict[str, Any], hint: str = "") -> dict[str, Any]:
        """Returns `settings` with the overrides. `hint` extends the error for an unknown mean."""
        settings = settings | self.overrides
        if not {"mean", "std"} <= settings.keys():
            raise PreprocessingError(
                f"For {self.path}, the mean and std are unknown: write the training values, such "
                'as {"mean": [0.5, 0.5, 0.5], "std": [0.5, 0.5, 0.5]}, to a config.json beside it'
                f"{hint}."
            )
        # timm pads with the mean colour. `preprocess_image` cannot read it, and uses ImageNet's.
        if settings.get("crop_mode") == "border" and not (
            settings["mean"] is not None
            and np.allclose(np.ravel(settings["mean"]), IMAGENET_MEAN, atol=1e-3)
        ):
            raise PreprocessingError(
                f"For {self.path}, crop_mode='border' is supported only with ImageNet's mean: pad "
                "the images to squares with the mean colour, and set crop_mode to 'center'."
            )
        return settings

    def build_metadata(self, settings: dict[str, Any]) -> ModelMetadata:
        """Returns `metadata` with those `settings` that are fields of it."""
        fields = {name: value for name, value in settings.items() if name in vars(self.metadata)}
        return dataclasses.replace(self.metadata, **fields)

    def attach_origin(
        self, model: Model, tensors: dict[str, Any] | None, rebuild_config: dict[str, Any]
    ) -> Model:
        """Records `Origin.tensors` and the config files, with `rebuild_config` if they lack it."""
        files = self.read_config_files()
        config = files.get(CONFIG_FILE, {})
        is_published = "pretrained_cfg" in config or "model_type" in config
        if rebuild_config and (self.architecture or not is_published):
            files[CONFIG_FILE] = config | rebuild_config
        has_preprocessing = "pretrained_cfg" in config or (is_published and len(files) > 1)
        is_current = has_preprocessing and not (self.overrides or self.architecture)
        preprocessing = describe_preprocessing(model) if is_current else None
        return Origin(tensors, files, preprocessing).attach_to_model(model)
