"""ImageNet-R, ImageNet-A, ImageNet-V2 and ImageNet-Sketch, in their published layouts.

References:
  Hendrycks et al., "The Many Faces of Robustness", ICCV 2021.
  Hendrycks et al., "Natural Adversarial Examples", CVPR 2021.
  Recht et al., "Do ImageNet Classifiers Generalize to ImageNet?", ICML 2019.
  Wang et al., "Learning Robust Global Representations by Penalizing Local Predictive Power",
  NeurIPS 2019.
"""

import dataclasses
from pathlib import Path
from typing import NamedTuple

from tecajax.assets import ASSETS
from tecajax.data.class_names import IMAGENET_CLASS_COUNT, read_wordnet_ids
from tecajax.data.datasets.directory import open_directory
from tecajax.data.datasets.registry import DatasetRequest, DatasetSpec, Split, register_dataset
from tecajax.data.discovery import list_class_directories, resolve_dataset_root
from tecajax.data.image_set import ImageSet, format_indices
from tecajax.data.text_files import read_class_names
from tecajax.errors import InputError


class Layout(NamedTuple):
    """The published structure of a data set.

    Attributes:
      directory_name: The top directory of the published archive.
      image_count: The number of images.
      classes_file: The asset that lists the class directories, or `None` if they are named by
        ImageNet's label indices.
    """

    directory_name: str
    image_count: int
    classes_file: str | None

    def list_classes(self) -> tuple[str, ...]:
        """Returns the names of the class directories, in label order."""
        if self.classes_file is None:
            return format_indices(IMAGENET_CLASS_COUNT)
        return read_class_names(ASSETS / self.classes_file)


LAYOUTS = {
    "imagenet_r": Layout("imagenet-r", 30_000, "imagenet-r-classes.txt"),
    "imagenet_a": Layout("imagenet-a", 7_500, "imagenet-a-classes.txt"),
    "imagenet_v2": Layout("imagenetv2-matched-frequency-format-val", 10_000, None),
    "imagenet_sketch": Layout("sketch", 50_889, "imagenet-classes.txt"),
}


def _open_real_shift(request: DatasetRequest, split: Split) -> ImageSet:
    layout = LAYOUTS[request.dataset]
    root = resolve_dataset_root(request.require_data_dir(), layout.directory_name)
    _check_classes(root, request.dataset)
    images = open_directory(root, request.names, request.bit_depth)
    if layout.classes_file is None:
        return dataclasses.replace(images, has_label_indices=True, label_names=read_wordnet_ids())
    return images


def _check_classes(root: Path, dataset: str) -> None:
    expected, actual = LAYOUTS[dataset].list_classes(), list_class_directories(root)
    if missing := [name for name in expected if name not in actual]:
        raise InputError(
            f"{root} lacks {len(missing)} of the {len(expected)} class directories of {dataset}, "
            f"first {missing[0]!r}: complete the data, check --data-dir, or evaluate it as "
            "--dataset=folder."
        )
    if extra := sorted(actual - set(expected)):
        raise InputError(
            f"{root / extra[0]} is not a class of {dataset}: remove it, or check --dataset."
        )


for _name, _layout in LAYOUTS.items():
    register_dataset(
        DatasetSpec(
            _name,
            _open_real_shift,
            default_model="resnet50",
            default_export_size=224,
            default_corruptions="clean",
            masks_classes=True,
            published_image_count=_layout.image_count,
        )
    )
