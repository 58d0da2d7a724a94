"""`tecajax predict` and `tecajax enhance`."""

import dataclasses
from collections.abc import Collection
from pathlib import Path
from typing import ClassVar

from tecajax.cli.command import ConfigurableCommand
from tecajax.errors import InputError
from tecajax.evaluation.settings import PredictSettings
from tecajax.inference.model_export import EXPORT_FILES
from tecajax.inference.predict import (
    HEALTH_PAGE_FILE,
    IMAGE_DIRECTORY,
    PREDICTIONS_FILE,
    predict_directory,
)
from tecajax.methods.registry import METHODS
from tecajax.storage.files import generate_output_path


@dataclasses.dataclass(frozen=True, kw_only=True)
class Predict(ConfigurableCommand, PredictSettings):
    """Adapts on a directory of unlabelled images, and writes their predictions."""

    output: Path | None = None
    """The output directory. Repeating the command resumes from it. Default: a new directory in
    results/."""
    export: bool = False
    """Also writes the adapted model, frozen, in the format of --export-format."""
    export_format: str | None = None
    """The format of --export: tecajax, a file that --model accepts; torch, the source checkpoint's
    tensor names and config files; or onnx. Default: tecajax."""

    writes_images: ClassVar[bool] = False

    @classmethod
    def list_choices(cls) -> dict[str, Collection[str]]:
        return {"method": METHODS}

    def run_command(self) -> None:
        if self.export_format is not None and not self.export:
            raise InputError("--export-format writes nothing by itself: add --export.")
        export_format = (self.export_format or "tecajax") if self.export else None
        output = self.output or generate_output_path(self.get_name())
        writes_images = self.writes_images
        health = predict_directory(
            self, output, writes_images=writes_images, export_format=export_format
        )
        written = [
            PREDICTIONS_FILE,
            HEALTH_PAGE_FILE,
            *[f"{IMAGE_DIRECTORY}/"] * writes_images,
            *([EXPORT_FILES[export_format]] if export_format else []),
        ]
        print(*health.findings, f"{output} holds {', '.join(written)}.", sep="\n")


@dataclasses.dataclass(frozen=True, kw_only=True)
class Enhance(Predict):
    """Runs predict with TECA, and also writes the enhanced images at the model's input size."""

    teca: bool = True
    """Combines the method with TECA, which this command requires."""

    writes_images = True

    def run_command(self) -> None:
        if not self.teca:
            raise InputError("enhance needs the enhancer: drop --no-teca.")
        super().run_command()
