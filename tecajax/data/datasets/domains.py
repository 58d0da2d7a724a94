"""Opens directories with the layout `<domain>/<class>/<image>`."""

import dataclasses
from collections.abc import Sequence
from pathlib import Path

from tecajax.data.datasets.directory import open_directory, sort_class_names
from tecajax.data.decoding import decode_image
from tecajax.data.discovery import list_class_directories, require_directory
from tecajax.data.image_set import Example, ImageSet
from tecajax.data.labels import require_classes
from tecajax.errors import InputError, check_choice


def open_domain_directories(
    root: Path,
    domains: Sequence[str],
    names: Sequence[str] | None = None,
    bit_depth: int | None = None,
) -> list[ImageSet]:
    """Returns each domain's images, named `domain/class/file`, with the classes of all `domains`.

    Args:
      root: An existing directory.
      domains: The names of one or more of its subdirectories.
      names: The relative paths to open, in order, or `None` for all images in sorted order. Paths
        in other subdirectories of `root` are ignored.
      bit_depth: The significant bits, in [1, 16], of 16-bit files that declare none.
    """
    available = sorted(list_class_directories(require_directory(root)))
    if not available:
        raise InputError(f"{root} has no subdirectories: lay it out as domain/class/image.")
    for domain in domains:
        check_choice("domain", domain, available)
    if outside := [name for name in names or () if name.partition("/")[0] not in available]:
        raise InputError(
            f"The listed image {outside[0]!r} is in no domain of {root}: list paths as "
            "domain/class/image."
        )
    parts = [_open_domain(root, domain, names) for domain in domains]
    classes = sort_class_names({name for part in parts for name in part.classes})

    def get_class_name(name: str) -> str:
        return name.split("/")[1]

    def read_example(name: str) -> Example:
        return Example(decode_image(root / name, bit_depth), get_class_name(name))

    images = ImageSet(str(root), [], classes, read_example, get_class_name, root, bit_depth)
    return [
        dataclasses.replace(images, origin=part.origin, names=[f"{domain}/{n}" for n in part.names])
        for domain, part in zip(domains, parts, strict=True)
    ]


def _open_domain(root: Path, domain: str, names: Sequence[str] | None) -> ImageSet:
    prefix = f"{domain}/"
    if names is not None:
        names = [name.removeprefix(prefix) for name in names if name.startswith(prefix)]
        if not names:
            raise InputError(
                f"--image-list has no image of the domain {domain!r}: list some, or remove it from "
                "--domains."
            )
    images = open_directory(root / domain, names)
    require_classes(images)
    return images
