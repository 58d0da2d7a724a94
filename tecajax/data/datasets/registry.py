"""The registry of the data sets that `--dataset` selects."""

import dataclasses
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Literal, NamedTuple

from tecajax.data.image_set import ImageSet
from tecajax.errors import InputError, check_choice

Split = Literal["train", "test"]
Shift = tuple[str, int]  # A corruption name and a severity.
CorruptedSets = tuple[list[ImageSet], dict[str, str]]  # One set per shift, and their provenance.


class DatasetRequest(NamedTuple):
    """The flag values that a data set's reader receives.

    Attributes:
      dataset: The value of `--dataset`.
      data_dir: The value of `--data-dir`, or `None` if it is absent.
      names: The image names in `--image-list`, or `None` for all images.
      bit_depth: The significant bits, in [1, 16], of 16-bit images that declare none.
      sample_count: The number of images per shift, at least 1, or `None` for all.
      seed: The non-negative seed of the image order.
    """

    dataset: str
    data_dir: Path | None = None
    names: Sequence[str] | None = None
    bit_depth: int | None = None
    sample_count: int | None = None
    seed: int = 0

    def require_data_dir(self) -> Path:
        """Returns `data_dir`, and raises `InputError` if it is `None`."""
        if self.data_dir is None:
            raise InputError(f"--dataset={self.dataset} needs its directory: give --data-dir.")
        return self.data_dir


@dataclasses.dataclass(frozen=True)
class DatasetSpec:
    """A data set's reader and defaults. Exactly one of the two readers is set.

    Attributes:
      name: The value of `--dataset`. "prefix:NAME" matches every value that starts with "prefix:".
      open_split: Opens a split of clean images with their labels. The caller applies the request's
        `names`, `sample_count` and `seed`, and generates the corruptions.
      open_corrupted: Opens one stored image set per shift, and applies the whole request.
      has_training_split: Whether `open_split` has a "train" split that is disjoint from "test".
        Without one, EATA needs `--source-dir`.
      source_dataset: The name of the data set whose reader opens `--source-dir`.
      default_model: The classifier used without `--model`. If it is `None`, only classes that are
        ImageNet's WordNet ids have a default.
      default_partner_model: The classifier that `train-enhancer` uses without `--model`, if any.
      default_sample_count: The default of `--samples`, at least 1, or `None` for all images.
      default_export_size: The default of `corrupt --size` in pixels, or `None` for no resizing.
      corruption_size: The image size in pixels at which corruptions are generated, or `None` for
        the classifier's input size.
      preset_name: The key of the methods' preset, or `None` to select it by image size.
      is_demo: Whether the demo's models were trained on these images.
      default_corruptions: The default of `--corruptions`. It is "clean" for a real shift.
      masks_classes: Whether the logits of absent classes are masked without `--mask-classes`.
      published_image_count: The number of images that a benchmark requires unless it is asked for
        a subset, or `None` for any number.
    """

    name: str
    open_split: Callable[[DatasetRequest, Split], ImageSet] | None = None
    _: dataclasses.KW_ONLY
    open_corrupted: Callable[[DatasetRequest, Sequence[Shift]], CorruptedSets] | None = None
    has_training_split: bool = False
    source_dataset: str = "folder"
    default_model: str | None = None
    default_partner_model: str | None = "resnet18"
    default_sample_count: int | None = None
    default_export_size: int | None = None
    corruption_size: int | None = None
    preset_name: str | None = None
    is_demo: bool = False
    default_corruptions: str = "standard"
    masks_classes: bool = False
    published_image_count: int | None = None


DATASETS: dict[str, DatasetSpec] = {}


def register_dataset(spec: DatasetSpec) -> None:
    """Makes a data set available to every command that has `--dataset`, except `domainbed`.

    Args:
      spec: The data set, with one reader and a name that is not registered yet.
    """
    if spec.name in DATASETS:
        raise InputError(f"The data set {spec.name!r} is already registered: choose another name.")
    if (spec.open_split is None) == (spec.open_corrupted is None):
        raise InputError(f"{spec.name!r} needs one reader: give open_split or open_corrupted.")
    DATASETS[spec.name] = spec


def get_dataset_spec(name: str) -> DatasetSpec:
    """Returns a registered data set, and raises `InputError` for an unknown one.

    Args:
      name: A value of `--dataset`, such as "cifar10" or "tfds:mnist".
    """
    prefix, separator, _ = name.partition(":")
    if name not in DATASETS and separator and f"{prefix}:NAME" in DATASETS:
        return DATASETS[f"{prefix}:NAME"]
    check_choice("data set", name, sorted(DATASETS))
    return DATASETS[name]
