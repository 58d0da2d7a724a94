"""The flags of commands that read clean images."""

import dataclasses
from collections.abc import Collection
from pathlib import Path

from tecajax.cli.command import ConfigurableCommand
from tecajax.data.datasets.clean import open_clean_dataset
from tecajax.data.datasets.registry import DATASETS, Split
from tecajax.data.discovery import check_output_directory
from tecajax.data.image_set import ImageSet
from tecajax.data.text_files import read_image_list
from tecajax.evaluation.settings import BitDepth, WorkerCount


@dataclasses.dataclass(frozen=True, kw_only=True)
class CleanInputCommand(ConfigurableCommand):
    """A command that reads clean images and writes an output directory."""

    output: Path
    """The output directory. Repeating the command resumes from it."""
    dataset: str = "folder"
    """The data set's name."""
    data_dir: Path | None = None
    """The data set's directory."""
    image_list: Path | None = None
    """A text file that lists the images to use."""
    bit_depth: BitDepth = None
    """The number of significant bits in 16-bit files that declare none, from 1 to 16."""
    workers: WorkerCount = 2
    """The number of threads that read and preprocess images. Results do not depend on it."""

    @classmethod
    def list_choices(cls) -> dict[str, Collection[str]]:
        return {"dataset": sorted(name for name, spec in DATASETS.items() if spec.open_split)}

    def open_images(self, split: Split) -> ImageSet:
        """Opens `split` of the data set, and checks that the output directory is outside it."""
        names = read_image_list(self.image_list) if self.image_list else None
        images = open_clean_dataset(self.dataset, self.data_dir, split, names, self.bit_depth)
        if images.root is not None:
            check_output_directory(self.output, images.root, images.names)
        return images
