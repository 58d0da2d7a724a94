"""DomainBed's four data sets, and its splits.

Reference: Gulrajani and Lopez-Paz, "In Search of Lost Domain Generalization", ICLR 2021.
"""

import dataclasses
import hashlib
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from tecajax.data.datasets.directory import open_directory
from tecajax.data.decoding import decode_image
from tecajax.data.discovery import list_class_directories, require_directory, resolve_dataset_root
from tecajax.data.image_set import Example, ImageSet
from tecajax.errors import InputError, check_choice


class Layout(NamedTuple):
    """The published structure of a data set. `image_counts` has one total per known version."""

    directory_name: str
    domains: tuple[str, ...]
    class_count: int
    image_counts: tuple[int, ...]


LAYOUTS = {
    "vlcs": Layout("VLCS", ("Caltech101", "LabelMe", "SUN09", "VOC2007"), 5, (10_729,)),
    "pacs": Layout("PACS", ("art_painting", "cartoon", "photo", "sketch"), 7, (9_991,)),
    "office_home": Layout(
        "office_home", ("Art", "Clipart", "Product", "Real World"), 65, (15_588,)
    ),
    "terra_incognita": Layout(
        "terra_incognita",
        ("location_100", "location_38", "location_43", "location_46"),
        10,
        (24_330, 24_788),
    ),
}
_OUT_FRACTION = 0.2
_MIN_IMAGE_COUNT = 5  # Leaves one for the "out" split.


def open_domains(
    dataset: str, root: Path, names: Sequence[str] | None = None, bit_depth: int | None = None
) -> dict[str, ImageSet]:
    """Returns each domain's images, named `domain/class/file`, in DomainBed's order.

    Args:
      dataset: A key of `LAYOUTS`.
      root: The data set's directory or its parent.
      names: The relative paths to open, or `None` for all images.
      bit_depth: The significant bits, in [1, 16], of 16-bit files that declare none.
    """
    check_choice("data set", dataset, LAYOUTS)
    layout = LAYOUTS[dataset]
    root = resolve_dataset_root(root, layout.directory_name)
    classes = _check_layout(root, layout)
    image_names = sorted(open_directory(root, names).names, key=lambda name: name.split("/"))
    if unlabeled := next((name for name in image_names if name.count("/") < 2), None):
        raise InputError(f"{root / unlabeled} is outside any class directory: move or remove it.")

    def get_class_name(name: str) -> str:
        return name.split("/")[1]

    def read_example(name: str) -> Example:
        # The published VLCS has truncated JPEG files, which DomainBed decodes partially.
        image = decode_image(root / name, bit_depth, allow_truncated_jpeg=dataset == "vlcs")
        return Example(image, get_class_name(name))

    images = ImageSet(str(root), [], classes, read_example, get_class_name, root, bit_depth)
    domains = {}
    for domain in layout.domains:
        domain_names = [name for name in image_names if name.startswith(f"{domain}/")]
        domains[domain] = dataclasses.replace(images, origin=str(root / domain), names=domain_names)
    return domains


def describe_count_mismatch(dataset: str, domains: Sequence[ImageSet]) -> str | None:
    """Returns how the image count of `domains` differs from the published one, or `None`."""
    total, published = sum(map(len, domains)), LAYOUTS[dataset].image_counts
    if total in published:
        return None
    domain_counts = ", ".join(str(len(images)) for images in domains)
    return (
        f"it has {total} images ({domain_counts} by domain), not {' or '.join(map(str, published))}"
    )


def split_domain(images: ImageSet, domain_index: int, trial_seed: int) -> tuple[ImageSet, ImageSet]:
    """Returns the "in" and "out" splits of a domain, identical to DomainBed's.

    Args:
      images: The domain's images in DomainBed's order, at least 5.
      domain_index: The index of the domain in its `Layout`, in [0, 3].
      trial_seed: The non-negative seed of the trial.
    """
    if len(images) < _MIN_IMAGE_COUNT:
        raise InputError(
            f"{images.origin} gives {len(images)} images: a split needs {_MIN_IMAGE_COUNT} or more."
        )
    digest = hashlib.md5(str((trial_seed, domain_index)).encode(), usedforsecurity=False)
    order = np.random.RandomState(int(digest.hexdigest(), 16) % 2**31).permutation(len(images))
    names, out_count = [images.names[index] for index in order], int(_OUT_FRACTION * len(images))
    return images.select_images(names[out_count:]), images.select_images(names[:out_count])


def _check_layout(root: Path, layout: Layout) -> tuple[str, ...]:
    """Returns the class names, after checking that every domain has a directory for each."""
    for domain in layout.domains:
        require_directory(
            root / domain, f"add that domain of {layout.directory_name}, or check --data-dir"
        )
    if extra := sorted(list_class_directories(root) - set(layout.domains)):
        raise InputError(
            f"{root / extra[0]} is not a domain of {layout.directory_name}: remove it."
        )
    classes_by_domain = {domain: list_class_directories(root / domain) for domain in layout.domains}
    classes = sorted(set.union(*classes_by_domain.values()))
    for name in classes:
        containing_domains = [
            domain for domain in classes_by_domain if name in classes_by_domain[domain]
        ]
        if len(classes) > layout.class_count and len(containing_domains) == 1:
            path = root / containing_domains[0] / name
            raise InputError(f"{path} is a class of no other domain: rename or remove it.")
    for domain in layout.domains:
        for name in classes:
            require_directory(root / domain / name, "add that class, which other domains have")
    if len(classes) != layout.class_count:
        raise InputError(
            f"{root} has {len(classes)} classes, and {layout.directory_name} has "
            f"{layout.class_count}: "
            "complete the data, or check --dataset."
        )
    return tuple(classes)
