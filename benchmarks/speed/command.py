"""The whole `tecajax ctta` command, from JPEG files to its table."""

import csv
import tempfile
from collections.abc import Mapping
from pathlib import Path

import numpy as np
from PIL import Image

from benchmarks.speed.cases import COMMAND_IMAGE_COUNT, Case, generate_random_images
from benchmarks.speed.processes import Measurement, Process

_CLASS = "n01440764"  # ImageNet's first class.


def write_photos(directory: Path) -> None:
    """Writes JPEGs of ImageNet's typical size, and an image list that names them."""
    (directory / "photos" / _CLASS).mkdir(parents=True, exist_ok=True)
    names = [f"{_CLASS}/{index:05}.jpg" for index in range(COMMAND_IMAGE_COUNT)]
    for seed, name in enumerate(names):
        image = Image.fromarray(generate_random_images(seed, 1, 375, 500)[0])
        image.save(directory / "photos" / name, quality=90)
    (directory / "photos.txt").write_text("\n".join(names))


def measure_command(
    directories: Mapping[Case, Path], dtype: str, environment: Mapping[str, str]
) -> dict[Case, Measurement]:
    """Runs the command for each case. Its outputs are the confidences of the first batches."""
    results = {
        case: _run_command(case, dtype, directory, environment)
        for case, directory in directories.items()
    }
    return {case: result for case, result in results.items() if result}


def _run_command(
    case: Case, dtype: str, directory: Path, environment: Mapping[str, str]
) -> Measurement | None:
    with tempfile.TemporaryDirectory() as output:
        flags = {
            "method": case.method,
            "model": directory / f"{case.network}.safetensors",
            "dataset": "imagenet",
            "data-dir": directory / "photos",
            "image-list": directory / "photos.txt",
            "corruptions": "clean",
            "batch-size": case.batch_size,
            "dtype": dtype,
            "output": output,
        }
        arguments = ["-m", "tecajax", "ctta", *(f"--{key}={value}" for key, value in flags.items())]
        process = Process(arguments, environment)
        process.wait()
        if process.has_failed:
            return None
        with next(Path(output).glob("predictions-*.csv")).open(encoding="utf-8") as file:
            confidences = [float(row["confidence"]) for row in csv.DictReader(file)]
    checked = np.reshape(confidences, (-1, case.batch_size))[: case.checked_step_count]
    return Measurement(process.seconds, None, process.peak_bytes, checked)
