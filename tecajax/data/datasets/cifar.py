"""CIFAR-10 and CIFAR-100, and the published CIFAR-10-C and CIFAR-100-C."""

import functools
import pickle
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from tecajax.data.datasets import registry
from tecajax.data.datasets.directory import open_directory
from tecajax.data.datasets.registry import CorruptedSets, DatasetRequest, Shift, Split
from tecajax.data.discovery import require_directory, resolve_dataset_root
from tecajax.data.image_set import ImageSet, from_arrays
from tecajax.errors import InputError, summarize_error

_IMAGE_BYTE_COUNT = 3 * 32 * 32
_IMAGES_PER_SEVERITY = 10_000
_DIRECTORY_NAMES = {
    10: ("cifar-10-batches-bin", "cifar-10-batches-py"),
    100: ("cifar-100-binary", "cifar-100-python"),
}
_CIFAR10_FILE_NAMES = {"train": [f"data_batch_{n}" for n in range(1, 6)], "test": ["test_batch"]}


def _open_cifar(class_count: int, request: DatasetRequest, split: Split) -> ImageSet:
    """Reads the binary version, the Python version, or class directories of image files."""
    root = require_directory(request.require_data_dir())
    if (root / split).is_dir():
        return open_directory(root / split, None, request.bit_depth)
    file_names = _CIFAR10_FILE_NAMES[split] if class_count == 10 else [split]
    for directory in (root, *(root / name for name in _DIRECTORY_NAMES[class_count])):
        for suffix, read_batch in ((".bin", _read_binary_batch), ("", _read_pickled_batch)):
            paths = [directory / (name + suffix) for name in file_names]
            if not all(path.is_file() for path in paths):
                continue
            try:
                rows, labels = zip(*(read_batch(path, class_count) for path in paths), strict=True)
                images = np.concatenate(rows).reshape(-1, 3, 32, 32).transpose(0, 2, 3, 1)
            except (EOFError, KeyError, ValueError, pickle.UnpicklingError) as error:
                problem = f"{directory} is not CIFAR-{class_count} ({summarize_error(error)})"
                raise InputError(f"{problem}: download it again.") from error
            return from_arrays(str(directory), images, np.concatenate(labels), class_count)
    return open_directory(root, None, request.bit_depth)


def _read_binary_batch(path: Path, class_count: int) -> tuple[np.ndarray, np.ndarray]:
    header_length = 1 if class_count == 10 else 2  # CIFAR-100 has a coarse label first.
    records = np.fromfile(path, np.uint8).reshape(-1, header_length + _IMAGE_BYTE_COUNT)
    return records[:, header_length:], records[:, header_length - 1]


class _ArrayUnpickler(pickle.Unpickler):
    """Loads NumPy arrays and built-in containers, and rejects every other global."""

    def find_class(self, module: str, name: str) -> Any:
        allowed = {
            "_reconstruct": np.empty(0).__reduce__()[0],
            "ndarray": np.ndarray,
            "dtype": np.dtype,
        }
        if module.partition(".")[0] != "numpy" or name not in allowed:
            raise pickle.UnpicklingError(f"it references {module}.{name}")
        return allowed[name]


def _read_pickled_batch(path: Path, class_count: int) -> tuple[np.ndarray, np.ndarray]:
    with path.open("rb") as file:
        batch = _ArrayUnpickler(file, encoding="latin1").load()
    labels = batch["labels" if class_count == 10 else "fine_labels"]
    return np.asarray(batch["data"], np.uint8), np.asarray(labels)


def _open_cifar_c(
    class_count: int, request: DatasetRequest, shifts: Sequence[Shift]
) -> CorruptedSets:
    root = resolve_dataset_root(request.require_data_dir(), f"CIFAR-{class_count}-C")
    sets = [_open_shift(root, class_count, *shift) for shift in shifts]
    expected_count = len(sets[0]) if request.names or request.sample_count else _IMAGES_PER_SEVERITY
    for images in sets:
        if len(images) != expected_count:
            raise InputError(
                f"{images.origin} has {len(images)} images per severity, and the published files "
                f"have {_IMAGES_PER_SEVERITY}: download them again, or give --samples to use other "
                "files."
            )
    sets = [
        images if request.names is None else images.select_images(request.names) for images in sets
    ]
    return [part.take_first(request.sample_count) for part in sets], {"corruptions": "published"}


def _open_shift(root: Path, class_count: int, corruption: str, severity: int) -> ImageSet:
    path = root / f"{corruption}.npy"
    images, labels = _load_npy(path), _load_npy(root / "labels.npy")
    if images.dtype != np.uint8 or images.shape[1:] != (32, 32, 3) or len(images) % 5:
        raise InputError(
            f"{path} is {images.dtype} of shape {images.shape}, not five severities of uint8 "
            "32x32x3 images: download it again."
        )
    rows = np.split(images, 5)[severity - 1]
    return from_arrays(str(path), rows, labels[: len(rows)], class_count)


def _load_npy(path: Path) -> np.ndarray:
    if not path.is_file():
        raise InputError(f"There is no file {path}: add it, or check --data-dir and --corruptions.")
    try:
        return np.load(path, mmap_mode="r", allow_pickle=False)
    except (EOFError, ValueError) as error:
        reason = summarize_error(error)
        raise InputError(f"{path} is damaged ({reason}): download it again.") from error


def _register_cifar(class_count: int, preset_name: str | None) -> None:
    name = f"cifar{class_count}"
    build_spec = functools.partial(
        registry.DatasetSpec,
        source_dataset=name,
        default_partner_model=None,
        corruption_size=32,
        preset_name=preset_name,
    )
    open_split = functools.partial(_open_cifar, class_count)
    open_corrupted = functools.partial(_open_cifar_c, class_count)
    registry.register_dataset(build_spec(name, open_split, has_training_split=True))
    registry.register_dataset(build_spec(f"{name}_c", open_corrupted=open_corrupted))


_register_cifar(10, preset_name=None)
_register_cifar(100, preset_name="cifar100")
