"""Writes corrupted images in ImageNet-C's layout: `<corruption>/<severity>/<class>/<file>`."""

import itertools
from collections.abc import Sequence
from pathlib import Path

from tecajax.data.content_hash import hash_contents
from tecajax.data.corruptions.corruptor import Corruptor
from tecajax.data.image_set import ImageSet
from tecajax.errors import InputError
from tecajax.runtime.prefetch import prefetch_items
from tecajax.runtime.progress import show_progress
from tecajax.storage.files import claim_output_directory, write_atomically

TASK = "corrupt"


def write_corrupted_images(
    images: ImageSet,
    corruptor: Corruptor,
    corruptions: Sequence[str],
    severities: Sequence[int],
    output_directory: Path,
    worker_count: int,
    image_size: int | None,
) -> int:
    """Writes every corrupted image that does not exist yet, and returns the total file count.

    Args:
      images: The clean images.
      corruptor: Generates and encodes each image.
      corruptions: The keys of `CORRUPTIONS` to write.
      severities: The severities to write, each in [1, 5].
      output_directory: A directory outside the input that is new or holds the same export.
      worker_count: The number of threads, at least 1.
      image_size: The size in pixels that `images` were resized to, or `None` if they were not.
    """
    origin = Path(images.origin)
    if origin.is_dir() and output_directory.resolve().is_relative_to(origin.resolve()):
        raise InputError(f"--output is inside {origin}: choose a directory outside the input.")
    suffixes = (".png",) if corruptor.constants == "cifar" else (".jpg", ".jpeg")
    record = {
        "task": TASK,
        "description": corruptor.describe(),
        "seed": corruptor.seed,
        "images": images.compute_fingerprint(),
        "count": len(set(images.names)),
        "classes": images.classes,
        "has_label_indices": images.has_label_indices,
        "label_names": images.label_names,
        "image content": hash_contents(images),
        "frost textures": corruptor.hash_frost_textures(),
        "size": image_size,
        "bit_depth": images.bit_depth,
    }
    claim_output_directory(output_directory, record, corruptions)
    input_names = set(images.names)

    def write_image(name: str) -> None:
        image, class_name = images.read(name)
        relative_path = f"{class_name}/{name}" if name.isdecimal() else name  # Rows have no path.
        if not name.lower().endswith(suffixes):
            relative_path += suffixes[0]
            while relative_path in input_names:
                relative_path += suffixes[0]
        for corruption, severity in itertools.product(corruptions, severities):
            path = output_directory / corruption / str(severity) / relative_path
            if not path.exists():
                path.parent.mkdir(parents=True, exist_ok=True)
                write_atomically(path, corruptor.to_file(image, corruption, severity, name))

    with show_progress(len(input_names)) as advance:
        for _ in prefetch_items(write_image, sorted(input_names), worker_count):
            advance(1, "images")
    return len(input_names) * len(corruptions) * len(severities)
