"""A user's directory of unlabelled images, some of which may be unreadable or blank."""

import collections
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from tecajax.data.decoding import UnreadableImageError, decode_image
from tecajax.data.discovery import find_image_files, get_natural_sort_key
from tecajax.data.image_set import Example, ImageSet
from tecajax.errors import InputError
from tecajax.models.model import ModelMetadata
from tecajax.models.preprocessing import preprocess_image

USABLE, UNUSABLE = "usable", "unusable"


def find_images(root: Path) -> list[str]:
    """Returns the image names below `root` in natural order: frame2 precedes frame10."""
    names = find_image_files(root)
    if not names:
        raise InputError(f"{root} holds no images: check the directory.")
    return sorted(names, key=get_natural_sort_key)


def interleave_directories(names: Sequence[str]) -> list[str]:
    """Spreads each subdirectory evenly over the stream, in its own order.

    Subdirectories often hold one class each, and adaptation needs a mix.

    Example:
      >>> interleave_directories(["a/1", "a/2", "b/1", "b/2", "b/3", "b/4"])
      ['b/1', 'a/1', 'b/2', 'b/3', 'a/2', 'b/4']
    """
    directories = collections.defaultdict(list)
    for name in names:
        directories[name.rpartition("/")[0]].append(name)
    positions = {
        name: (rank + 0.5) / len(members)
        for members in directories.values()
        for rank, name in enumerate(members)
    }
    return sorted(names, key=positions.__getitem__)


def open_unlabeled_images(
    root: Path, names: Sequence[str], metadata: ModelMetadata, bit_depth: int | None
) -> ImageSet:
    """Opens images at the model's size. An unreadable or blank one is black and `UNUSABLE`.

    Args:
      root: The directory that `names` are relative to.
      names: The image paths, in stream order.
      metadata: Determines the input size and the resize.
      bit_depth: The significant bits, in [1, 16], of 16-bit files that declare none.
    """

    def read_example(name: str) -> Example:
        try:
            image = _decode_usable_image(root / name, bit_depth)
        except UnreadableImageError:
            return Example(np.zeros((size, size, 3), np.uint8), UNUSABLE)
        return Example(preprocess_image(image, metadata), USABLE)

    size, classes = metadata.image_size, (USABLE, UNUSABLE)
    return ImageSet(str(root), names, classes, read_example, lambda n: read_example(n).class_name)


def get_failure_status(path: Path, bit_depth: int | None) -> str:
    """Returns the reason why a file was `UNUSABLE`."""
    try:
        _decode_usable_image(path, bit_depth)
    except UnreadableImageError as error:
        return error.reason
    return "was unreadable during the run"


def _decode_usable_image(path: Path, bit_depth: int | None) -> np.ndarray:
    image = decode_image(path, bit_depth)
    if (image[0] == image[0, 0]).all() and (image == image[0]).all():
        raise UnreadableImageError(path, "blank")
    return image
