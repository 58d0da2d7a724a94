"""Opens clean images by data set name."""

from collections.abc import Sequence
from pathlib import Path

from tecajax.data.datasets.registry import DATASETS, DatasetRequest, Split, get_dataset_spec
from tecajax.data.image_set import ImageSet
from tecajax.errors import InputError


def open_clean_dataset(
    dataset: str,
    data_dir: Path | None,
    split: Split,
    names: Sequence[str] | None = None,
    bit_depth: int | None = None,
) -> ImageSet:
    """Opens one split of a registered data set of clean images.

    Args:
      dataset: The value of `--dataset`.
      data_dir: The data set's directory, or `None` if its reader needs none.
      split: "train" or "test". A directory of images has one split, which serves as both.
      names: The images to select, in order, or `None` for all.
      bit_depth: The significant bits, in [1, 16], of 16-bit images that declare none.
    """
    open_split = get_dataset_spec(dataset).open_split
    if open_split is None:
        choices = ", ".join(name for name in sorted(DATASETS) if DATASETS[name].open_split)
        raise InputError(f"--dataset={dataset} has no clean images. Choose from: {choices}.")
    images = open_split(DatasetRequest(dataset, data_dir, names, bit_depth), split)
    return images if names is None else images.select_images(names)
