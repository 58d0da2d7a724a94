"""Trains a ResNet with cross-entropy, alone or together with a self-supervised head."""

import dataclasses
import functools
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from tecajax.data.image_set import ImageSet
from tecajax.data.labels import require_classes
from tecajax.errors import InputError, check_choice
from tecajax.models.linen import from_flax
from tecajax.models.model import Model, ModelMetadata
from tecajax.models.preprocessing import (
    MAX_SMALL_IMAGE_SIZE,
    get_default_crop_fraction,
    resize_if_needed,
)
from tecajax.networks.registry import get_trainable_architectures
from tecajax.networks.state_dict import IMAGENET_MEAN, IMAGENET_STD
from tecajax.storage.loading import HEAD_FILE
from tecajax.storage.model_files import save_model
from tecajax.training import heads
from tecajax.training.crops import sample_training_crop
from tecajax.training.loop import Objective, Row, TrainingConfig, train_model
from tecajax.training.optimizers import sgd
from tecajax.training.supervised import compute_classification_loss

# Module-level objects let equal runs in one process share their compiled programs.
_init_variables = jax.jit(lambda module, key, images: module.init(key, images), static_argnums=0)
_compute_loss = functools.partial(compute_classification_loss, "training")
_JOINT_LOSSES: dict[str, Any] = {
    "rotation": heads.compute_rotation_loss,
    "contrastive": heads.compute_contrastive_joint_loss,
}


@dataclasses.dataclass(frozen=True, kw_only=True)
class ClassifierTrainingConfig(TrainingConfig):
    architecture: str = "resnet18"
    """The network. resnet8 and resnet20 are for small images, and _gn marks TTT's GroupNorm."""
    auxiliary: str | None = None
    """A self-supervised head to train jointly: rotation for TTT, or contrastive for TTT++.
    Default: none."""
    size: int | None = None
    """The input size in pixels. Default: that of the images if it is 64 or less, else 224."""
    stem_stride: int | None = None
    """The stem's downsampling factor: 1, 2 or 4. Default: 1 up to size 64, else 4."""
    steps: int = 10_000
    """The number of optimizer steps, at least 1."""
    batch_size: int = 128
    """The number of images per step, at least 1."""
    lr: float = 0.1
    """The peak learning rate of SGD with Nesterov momentum, a positive number."""
    weight_decay: float = 5e-4
    """The non-negative weight decay coefficient."""


def train_classifier(
    images: ImageSet,
    config: ClassifierTrainingConfig,
    output_directory: Path,
    worker_count: int = 2,
    initial_model: Model | None = None,
) -> Model:
    """Trains a classifier on random crops and flips, writes it, and returns it.

    Args:
      images: The labelled images, at least one batch, of two or more classes.
      config: The architecture and the optimizer settings.
      output_directory: A directory that is new, or holds the same run, which then resumes.
      worker_count: The number of threads that prepare images, at least 1.
      initial_model: A model with the same network and classes to take weights from, or `None`.
    """
    check_choice("architecture", config.architecture, get_trainable_architectures())
    check_choice("auxiliary task", config.auxiliary or "rotation", _JOINT_LOSSES)
    require_classes(images)
    if len(classes := images.classes) < 2:
        raise InputError(f"{images.origin} has one class directory: add a second class.")
    if config.auxiliary == "contrastive" and len(images) < 4:
        raise InputError(f"{images.origin} is too small for TTT++: give 4 images or more.")
    model, record = _init_classifier(images, config), {"task": "classifier"}
    if initial_model is not None:
        if (initial_model.network, initial_model.metadata.classes) != (model.network, classes):
            raise InputError(
                f"{initial_model.metadata.name} is not a {config.architecture} for these classes: "
                "start from a model with the same data, --architecture and --stem-stride."
            )
        model = model.replace(variables=initial_model.variables)
        record["start"] = initial_model.compute_fingerprint()
    size = model.metadata.image_size
    labels = {name: index for index, name in enumerate(classes)}

    def prepare_row(rng: np.random.Generator, name: str, row: int, step: int) -> Row:
        image, class_name = images.read(name)
        if config.auxiliary == "contrastive":
            # The loss samples its views from the first row's seed.
            return resize_if_needed(image, size), labels[class_name], int(rng.integers(2**31))
        return sample_training_crop(rng, image, size), labels[class_name]

    objective = Objective(prepare_row, _compute_loss)
    if config.auxiliary:
        template = heads.init_head(config.auxiliary, model, config.seed)

        def save_head(merged: Model) -> Model:
            classifier, head = heads.split_head(merged, template)
            head = heads.finalize_head(head, classifier, images, config.batch_size, worker_count)
            save_model(output_directory / HEAD_FILE, head)
            return classifier

        model = heads.merge_head(model, template)
        compute_loss = _JOINT_LOSSES[config.auxiliary]
        objective = Objective(prepare_row, compute_loss, template, finalize_model=save_head)
    optimizer = sgd(config, config.weight_decay, nesterov=True)
    return train_model(
        model, objective, optimizer, images, config, record, output_directory, worker_count
    )


def _init_classifier(images: ImageSet, config: ClassifierTrainingConfig) -> Model:
    data_size = min(images.read(images.names[0]).image.shape[:2])
    size = config.size or (data_size if data_size <= MAX_SMALL_IMAGE_SIZE else 224)
    stem_stride = config.stem_stride or (1 if size <= MAX_SMALL_IMAGE_SIZE else 4)
    check_choice("stem stride", str(stem_stride), ("1", "2", "4"))

    module = get_trainable_architectures()[config.architecture]
    module = module.clone(num_classes=len(images.classes), stem_stride=stem_stride)
    variables = _init_variables(module, jax.random.key(config.seed), jnp.zeros((1, 32, 32, 3)))
    metadata = ModelMetadata(
        config.architecture,
        input_size=size,
        crop_fraction=get_default_crop_fraction(size),
        classes=images.classes,
        names=images.label_names,
    )
    model = from_flax(module, variables, mean=IMAGENET_MEAN, std=IMAGENET_STD)
    return model.replace(metadata=metadata)
