"""`tecajax corrupt`."""

import dataclasses
from pathlib import Path

from tecajax.cli.clean_input import CleanInputCommand
from tecajax.data.corruptions import Corruptor, parse_corruptions
from tecajax.data.corruptions.export import write_corrupted_images
from tecajax.data.datasets.registry import get_dataset_spec
from tecajax.errors import check_choice
from tecajax.evaluation.settings import ImageSize, Seed
from tecajax.models import preprocessing


@dataclasses.dataclass(frozen=True, kw_only=True)
class Corrupt(CleanInputCommand):
    """Writes corrupted copies of clean images, in ImageNet-C's layout."""

    corruptions: str = "standard"
    """Comma-separated corruption names, or standard (15), extra (4) or all."""
    severity: str = "5"
    """Comma-separated severities, each from 1 to 5."""
    samples: int | None = None
    """The number of images. Default: all."""
    size: ImageSize = None
    """The height and width that images are resized and cropped to first, in pixels. Default: 224
    for imagenet; otherwise each image keeps its size."""
    constants: str | None = None
    """The set of corruption constants: imagenet or cifar. Default: cifar if the first image's
    height or width is 64 or less."""
    frost_dir: Path | None = None
    """The directory of the original frost photos. Default: a generated texture."""
    seed: Seed = 0
    """The seed of the image sample and of the corruptions."""

    def run_command(self) -> None:
        corruptions = list(dict.fromkeys(parse_corruptions(self.corruptions)))
        severities = sorted({text.strip() for text in self.severity.split(",")})
        for text in severities:
            check_choice("severity", text, ("1", "2", "3", "4", "5"))
        images = self.open_images("test")
        if not self.image_list:
            images = images.shuffle_images(self.seed)
        images = images.take_first(self.samples)
        if size := self.size or get_dataset_spec(self.dataset).default_export_size:
            images = images.map(lambda image, _: preprocessing.resize_if_needed(image, size))
        image_size = min(images.read(images.names[0]).image.shape[:2])
        constants = self.constants or preprocessing.get_size_family(image_size)
        corruptor = Corruptor(constants, self.seed, self.frost_dir)
        image_count = write_corrupted_images(
            images, corruptor, corruptions, [*map(int, severities)], self.output, self.workers, size
        )
        print(f"{image_count} images at the {corruptor.constants} constants are in {self.output}")
        if "frost" in corruptions and self.frost_dir is None:
            print("Frost uses our own texture; --frost-dir takes the original photos.")
