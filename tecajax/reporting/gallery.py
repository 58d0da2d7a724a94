"""Splits a section's example grids into pairs of original and enhanced images."""

import io
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from PIL import Image

from tecajax.data.decoding import decode_image
from tecajax.evaluation.results import ExampleGrid, RunResult
from tecajax.models.preprocessing import MAX_SMALL_IMAGE_SIZE
from tecajax.reporting.sections import Section


class Tile(NamedTuple):
    """An encoded image, with the unadapted classifier's confidence and correctness on it."""

    webp: bytes
    confidence: float
    is_correct: bool


class Gallery(NamedTuple):
    """The examples of `run`: by segment name, each image's name, original and enhanced copy."""

    run: RunResult
    rows: dict[str, list[tuple[str, Tile, Tile]]]


def build_galleries(section: Section) -> Iterator[Gallery]:
    """Yields one gallery for each enhancer of `section`, from its first run with examples."""
    seen_enhancers = set()
    for entry in section.entries:
        if entry.run.examples and entry.pipeline.enhancer not in seen_enhancers:
            seen_enhancers.add(entry.pipeline.enhancer)
            yield Gallery(entry.run, _read_tiles(entry.directory, entry.run.examples))


def _read_tiles(directory: Path, examples: ExampleGrid) -> dict[str, list[tuple[str, Tile, Tile]]]:
    grid = Image.fromarray(decode_image(directory / Path(examples.file).name))
    size = grid.height // (2 * len(examples.rows))

    def crop_tile(index: int, column: int, branch: int) -> Tile:
        row, left, top = examples.rows[index], column * size, (2 * index + branch) * size
        image = grid.crop((left, top, left + size, top + size))
        image.save(file := io.BytesIO(), "WEBP", quality=90, lossless=size <= MAX_SMALL_IMAGE_SIZE)
        return Tile(file.getvalue(), row.confidence[branch][column], row.correct[branch][column])

    return {
        row.segment: [
            (name, crop_tile(index, column, 0), crop_tile(index, column, 1))
            for column, name in enumerate(row.images)
        ]
        for index, row in enumerate(examples.rows)
    }
