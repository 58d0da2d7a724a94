"""ImageNet and ImageNet-C. The output of `tecajax corrupt` has ImageNet-C's layout."""

import dataclasses
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from tecajax.assets import ASSETS
from tecajax.data.corruptions import export
from tecajax.data.datasets.directory import open_directory, open_directory_split
from tecajax.data.datasets.registry import (
    CorruptedSets,
    DatasetRequest,
    DatasetSpec,
    Shift,
    register_dataset,
)
from tecajax.data.discovery import require_directory, resolve_dataset_root
from tecajax.data.image_set import check_sample_count
from tecajax.data.text_files import read_image_list
from tecajax.errors import InputError
from tecajax.storage.files import read_experiment


def read_robustbench_list() -> list[str]:
    """Returns the 5,000 ImageNet validation images that RobustBench evaluates, in its order."""
    return read_image_list(ASSETS / "robustbench-5000.txt")


def _open_imagenet_c(request: DatasetRequest, shifts: Sequence[Shift]) -> CorruptedSets:
    root = resolve_dataset_root(request.require_data_dir(), "ImageNet-C")
    directories = [root / name / str(severity) for name, severity in shifts]
    for path in directories:
        require_directory(path.parent, "add that corruption, or choose others with --corruptions")
        require_directory(path, "add that severity, or choose another with --severity")

    names, description = request.names, {"corruptions": "published"}
    label_fields: dict[str, Any] = {}
    record = read_experiment(root) or {}
    if record.get("task") == export.TASK:
        description = record["description"]
        names = names or _list_generated_images(directories[0], record["count"], request.seed)
        label_fields = {  # A class without images has no directory here, but keeps its index.
            "classes": tuple(record["classes"]),
            "has_label_indices": record.get("has_label_indices", False),
            "label_names": tuple(record.get("label_names") or ()) or None,
        }
    names = names or read_robustbench_list()
    check_sample_count(request.sample_count, len(names), "the image list")
    names = names[: request.sample_count]
    sets = [open_directory(path, names, request.bit_depth) for path in directories]
    return [dataclasses.replace(images, **label_fields) for images in sets], description


def _list_generated_images(directory: Path, expected_count: int, seed: int) -> Sequence[str]:
    images = open_directory(directory)
    if len(images) != expected_count:
        problem = f"{directory} has {len(images)} images, not {expected_count}"
        raise InputError(f"{problem}: run `tecajax corrupt` again.")
    return images.shuffle_images(seed).names


register_dataset(
    DatasetSpec("imagenet", open_directory_split, default_model="resnet50", default_export_size=224)
)
register_dataset(
    DatasetSpec("imagenet_c", open_corrupted=_open_imagenet_c, default_model="resnet50")
)
