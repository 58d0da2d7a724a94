"""`ImageSet`: named images that are read lazily."""

import dataclasses
import hashlib
import os
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from tecajax.errors import InputError
from tecajax.runtime.prefetch import prefetch_items


class Example(NamedTuple):
    image: np.ndarray  # uint8, (height, width, 3)
    class_name: str


@dataclasses.dataclass(frozen=True)
class ImageSet:
    """An ordered set of images.

    Attributes:
      origin: The path or name of the source, for error messages.
      names: A path relative to `root`, or a row index, for each image.
      classes: Every class name, in label order. Numbered classes are "0", "1", ...
      read: Decodes the image of that name. Safe to call from several threads.
      get_class_name: Returns that image's class name, without decoding it where that is possible.
      root: The directory that `names` are relative to, if the images are files.
      bit_depth: The `--bit-depth` that `read` applies.
      read_record: Returns an image's stored bytes and label, if the images are not files.
      has_label_indices: Whether `classes` are the data set's own label indices, not directories.
      label_names: The name of each of `classes`, if they are indices that the data set names.
    """

    origin: str
    names: Sequence[str]
    classes: tuple[str, ...]
    read: Callable[[str], Example]
    get_class_name: Callable[[str], str]
    root: Path | None = None
    bit_depth: int | None = None
    read_record: Callable[[str], bytes] | None = None
    has_label_indices: bool = False
    label_names: tuple[str, ...] | None = None

    def __len__(self) -> int:
        return len(self.names)

    def map(self, transform: Callable[[np.ndarray, str], np.ndarray]) -> ImageSet:
        """Applies `transform(image, name)` to each image as it is read."""

        def read_example(name: str) -> Example:
            image, class_name = self.read(name)
            return Example(transform(image, name), class_name)

        return dataclasses.replace(self, read=read_example)

    def select_images(self, names: Sequence[str]) -> ImageSet:
        """Returns the images in `names`, in that order. A missing one raises `InputError`."""
        known_names = set(self.names)
        if missing := [name for name in names if name not in known_names]:
            raise InputError(
                f"{self.origin} lacks {len(missing)} of the {len(names)} listed images, first "
                f"{missing[0]!r}: complete the data, or give an --image-list of existing images."
            )
        return dataclasses.replace(self, names=names)

    def shuffle_images(self, seed: int | Sequence[int]) -> ImageSet:
        """Returns the images in the random order that the non-negative `seed` determines."""
        order = np.random.default_rng(seed).permutation(len(self)).tolist()
        return dataclasses.replace(self, names=[self.names[index] for index in order])

    def take_first(self, count: int | None) -> ImageSet:
        """Returns the first `count` images, in [0, len(self)], or all if `count` is `None`."""
        check_sample_count(count, len(self), self.origin)
        return dataclasses.replace(self, names=self.names[:count])

    def sample_images(self, max_count: int, seed: int | Sequence[int]) -> ImageSet:
        """Returns the first `max_count` images, or all if fewer, of `shuffle_images(seed)`."""
        return self.shuffle_images(seed).take_first(min(max_count, len(self)))

    def compute_fingerprint(self) -> str:
        """Returns the image count, and a hash of all names and of eight images' pixels."""
        digest = hashlib.sha256(os.fsencode("\n".join(self.names)))
        for name in self.names[:: -(-len(self) // 8)]:
            digest.update(self.read(name).image.tobytes())
        return f"{len(self)} images, {digest.hexdigest()[:16]}"


def concatenate_sets(parts: Sequence[ImageSet]) -> ImageSet:
    """Concatenates `parts`, which must be subsets of one set."""
    return dataclasses.replace(parts[0], names=[name for part in parts for name in part.names])


def check_sample_count(count: int | None, available: int, origin: str) -> None:
    """Raises `InputError` if `count` exceeds the `available` image count of `origin`."""
    if count is not None and count > available:
        raise InputError(
            f"--samples={count} is more than the {available} images of {origin}: "
            f"ask for {available} or fewer."
        )


def format_indices(count: int) -> tuple[str, ...]:
    """Returns the decimal strings of `range(count)`."""
    return tuple(map(str, range(count)))


def from_arrays(origin: str, images: np.ndarray, labels: np.ndarray, class_count: int) -> ImageSet:
    """Returns a set whose image names are row indices.

    Args:
      origin: The path or name of the source, for error messages.
      images: A uint8 array of shape (count, height, width, 3), which may be memory-mapped.
      labels: One integer in [0, class_count) per image.
      class_count: The number of classes, at least 1.
    """
    if len(labels) != len(images) or not ((labels >= 0) & (labels < class_count)).all():
        raise InputError(
            f"{origin} needs one label in 0..{class_count - 1} for each of its {len(images)} "
            "images: check --dataset and the files."
        )

    def get_class_name(name: str) -> str:
        return str(int(labels[int(name)]))

    def read_example(name: str) -> Example:
        return Example(np.ascontiguousarray(images[int(name)]), get_class_name(name))

    def read_record(name: str) -> bytes:
        return images[int(name)].tobytes() + get_class_name(name).encode()

    return ImageSet(
        origin,
        format_indices(len(images)),
        format_indices(class_count),
        read_example,
        get_class_name,
        read_record=read_record,
        has_label_indices=True,
    )


def read_batches(
    images: ImageSet, batch_size: int, worker_count: int
) -> Iterator[tuple[np.ndarray, Sequence[str]]]:
    """Yields stacked images and their class names. The last batch may be smaller.

    Args:
      images: A set whose images all have one shape.
      batch_size: The number of images per batch, at least 1.
      worker_count: The number of reader threads, at least 1.
    """

    def read_batch(start: int) -> tuple[np.ndarray, Sequence[str]]:
        examples = [images.read(name) for name in images.names[start : start + batch_size]]
        return np.stack([e.image for e in examples]), [e.class_name for e in examples]

    return prefetch_items(read_batch, range(0, len(images), batch_size), worker_count)
