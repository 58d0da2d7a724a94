"""DomainBed's ERM: fine-tunes a classifier on several domains, and keeps its best checkpoint."""

import dataclasses
import functools
import math
import os
import zlib
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import optax
from flax import traverse_util

from tecajax.data import augmentations
from tecajax.data.image_set import ImageSet, concatenate_sets
from tecajax.errors import InputError
from tecajax.models.model import Model, ModelMetadata
from tecajax.models.pytorch.state_dict import is_converted
from tecajax.storage.model_files import assemble_model
from tecajax.training.crops import map_images
from tecajax.training.loop import Objective, Row, TrainingConfig, Validation, train_model
from tecajax.training.supervised import compute_classification_loss

# Reusing these objects, which are static arguments, lets all trials share one compilation.
_get_adam = functools.cache(optax.adam)
_compute_loss = functools.partial(compute_classification_loss, "stored")


@dataclasses.dataclass(frozen=True, kw_only=True)
class ErmTrainingConfig(TrainingConfig):
    """The settings of ERM. `batch_size` is the total over all training domains."""

    validate_every: int
    """The number of steps between validations, at least 1."""

    lr_flag = "--train-lr"


def train_erm(
    pretrained: Model,
    domains: Sequence[ImageSet],
    validation_sets: Sequence[ImageSet],
    config: ErmTrainingConfig,
    output_directory: Path,
    worker_count: int = 2,
) -> Model:
    """Fine-tunes a classifier, and writes and returns its most accurate checkpoint.

    BatchNorm uses its stored statistics. A batch samples each domain equally, with replacement.

    Args:
      pretrained: A built-in classifier, whose head is replaced.
      domains: The training split of each training domain.
      validation_sets: The splits whose mean accuracy selects the checkpoint.
      config: The optimizer settings and the validation interval.
      output_directory: A directory that is new, or holds the same run, which then resumes.
      worker_count: The number of threads that prepare images, at least 1.
    """
    images = concatenate_sets(domains)
    model = replace_head(pretrained, images.classes, config.seed)
    size, domain_batch_size = model.metadata.image_size, config.batch_size // len(domains)
    labels = {name: index for index, name in enumerate(images.classes)}

    def sample_name(rng: np.random.Generator, row: int) -> str:
        names = domains[row % len(domains)].names
        return names[int(rng.integers(len(names)))]

    def prepare_row(rng: np.random.Generator, name: str, row: int, step: int) -> Row:
        image, class_name = images.read(name)
        return augmentations.apply_domainbed_augmentation(rng, image, size), labels[class_name]

    def compute_accuracy(model: Model, part: ImageSet) -> float:
        views = make_validation_views(part, size, config.seed)
        predictions = map_images(model, views, domain_batch_size, worker_count).argmax(1)
        return np.mean(predictions == [labels[part.get_class_name(name)] for name in part.names])

    def compute_score(model: Model) -> float:
        return float(np.mean([compute_accuracy(model, part) for part in validation_sets]))

    validation = Validation(compute_score, config.validate_every)
    objective = Objective(prepare_row, _compute_loss, None, sample_name, validation)
    record = {"task": "erm", "pretrained_sha256": pretrained.metadata.sha256}
    adam = _get_adam(config.lr)
    return train_model(
        model, objective, adam, images, config, record, output_directory, worker_count
    )


def make_validation_views(images: ImageSet, size: int, seed: int) -> ImageSet:
    """Returns `images` augmented to `size` pixels, as DomainBed augments its validation splits.

    Each image has one fixed augmentation, which depends on `seed` and its name.
    """

    def augment_image(image: np.ndarray, name: str) -> np.ndarray:
        rng = np.random.default_rng((seed, zlib.crc32(os.fsencode(name))))
        return augmentations.apply_domainbed_augmentation(rng, image, size)

    return images.map(augment_image)


def replace_head(model: Model, classes: tuple[str, ...], seed: int) -> Model:
    """Returns `model` with a head for `classes`, initialised from `seed` by PyTorch's rule."""
    if is_converted(model):
        raise InputError(
            f"{model.metadata.name} is a converted PyTorch model, whose head cannot be resized: "
            "fine-tune it in PyTorch, or give a built-in ResNet or ViT."
        )
    tensors = traverse_util.flatten_dict(model.variables, sep="/")
    width, rng = len(model.get_head_params()["kernel"]), np.random.default_rng(seed)
    for leaf, shape in (("kernel", (width, len(classes))), ("bias", (len(classes),))):
        values = rng.uniform(-1, 1, shape) / math.sqrt(width)
        tensors[f"params/{model.network.head}/{leaf}"] = values
    name, size = model.metadata.name, model.metadata.image_size
    metadata = ModelMetadata(name, input_size=size, classes=classes)
    module = model.network.module.clone(num_classes=len(classes))
    return assemble_model(module, tensors, model.mean, model.std, metadata)
