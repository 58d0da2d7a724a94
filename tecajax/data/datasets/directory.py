"""Opens a directory with one subdirectory per class as an `ImageSet`."""

from collections.abc import Collection, Sequence
from pathlib import Path

from tecajax.data.datasets.registry import DatasetRequest, DatasetSpec, Split, register_dataset
from tecajax.data.decoding import decode_image
from tecajax.data.discovery import find_image_files, list_class_directories, require_directory
from tecajax.data.image_formats import UNSUPPORTED_SUFFIXES
from tecajax.data.image_set import Example, ImageSet
from tecajax.errors import InputError


def open_directory(
    root: Path, names: Sequence[str] | None = None, bit_depth: int | None = None
) -> ImageSet:
    """Opens the images below a directory.

    An image's class is the first directory in its path, and "" if it is directly in `root`.

    Args:
      root: An existing directory.
      names: The relative paths to open, in order, or `None` for all images in sorted order.
      bit_depth: The significant bits, in [1, 16], of 16-bit files that declare none.
    """
    require_directory(root)
    if names is None:
        paths = find_image_files(root)
        if not paths:
            raise InputError(f"{root} holds no images: check the directory and --dataset.")
    else:  # Checking each name is faster than walking a large data set.
        paths = [name for name in names if (root / name).is_file()]
    class_names = {_get_class_name(name) for name in paths} | list_class_directories(root)

    def read_example(name: str) -> Example:
        return Example(decode_image(root / name, bit_depth), _get_class_name(name))

    for name in paths:
        if name.lower().endswith(UNSUPPORTED_SUFFIXES):
            read_example(name)  # Fails early, unless the content has a supported format.
    classes = sort_class_names(class_names)
    images = ImageSet(str(root), paths, classes, read_example, _get_class_name, root, bit_depth)
    return images if names is None else images.select_images(names)


def open_directory_split(request: DatasetRequest, split: Split) -> ImageSet:
    """Opens `request.data_dir`, which serves as both values of `split`."""
    return open_directory(request.require_data_dir(), request.names, request.bit_depth)


def sort_class_names(names: Collection[str]) -> tuple[str, ...]:
    """Sorts `names` by value if all are numbers, and otherwise as text."""
    return tuple(sorted(names, key=int if all(name.isdecimal() for name in names) else str))


def _get_class_name(name: str) -> str:
    return name.partition("/")[0] if "/" in name else ""


register_dataset(DatasetSpec("folder", open_directory_split))
