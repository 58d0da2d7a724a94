"""The names of a classifier's outputs."""

import functools
from pathlib import Path

from tecajax.assets import ASSETS
from tecajax.data.text_files import read_class_names
from tecajax.errors import InputError
from tecajax.models.model import Model

IMAGENET_CLASS_COUNT = 1000
_DEMO_NAMES = (
    "T-shirt/top",
    "Trouser",
    "Pullover",
    "Dress",
    "Coat",
    "Sandal",
    "Shirt",
    "Sneaker",
    "Bag",
    "Ankle boot",
)


@functools.cache
def read_wordnet_ids() -> tuple[str, ...]:
    """Returns ImageNet's 1,000 WordNet ids, in label order."""
    return read_class_names(ASSETS / "imagenet-classes.txt")


@functools.cache
def read_imagenet_names() -> tuple[str, ...]:
    """Returns the English name of each of ImageNet's classes, in label order."""
    return read_class_names(ASSETS / "imagenet-names.txt")


def get_class_names(classifier: Model, names_file: Path | None = None) -> tuple[str, ...] | None:
    """Returns the names in `names_file`, the model's own, or ImageNet's; `None` if there are none.

    A binary classifier that names only its positive class X has the names "not X" and "X".
    """
    metadata, class_count = classifier.metadata, classifier.network.num_classes
    if names_file is not None:
        names = read_class_names(names_file)
        if len(names) != class_count:
            raise InputError(
                f"{names_file} has {len(names)} names, and {metadata.name} has {class_count} "
                "classes: write one name per line, in the order of the outputs."
            )
        return names
    if metadata.name == "demo":
        return _DEMO_NAMES
    if metadata.names and len(metadata.names) == 1:
        return (f"not {metadata.names[0]}", metadata.names[0])
    default = read_imagenet_names() if class_count == IMAGENET_CLASS_COUNT else None
    return metadata.names or metadata.classes or default
