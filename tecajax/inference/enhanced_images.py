"""Writes the images of `tecajax enhance`."""

import io
from collections.abc import Iterable
from pathlib import Path

import jax.numpy as jnp
import numpy as np
from PIL import Image

from tecajax.core.adaptation import State
from tecajax.core.export import enhance
from tecajax.evaluation.stream import Block, LabelledBatch, Stream
from tecajax.runtime.sharding import gather_to_host
from tecajax.storage.files import write_atomically


class EnhancedImageWriter:
    """A step callback that writes each batch of `stream`, enhanced by the step's new state."""

    def __init__(self, stream: Stream, directory: Path) -> None:
        self._directory, self._names = directory, stream.segments[0].images.names
        self._input_names = {name.casefold() for name in self._names}

    def __call__(self, state: State, batch: LabelledBatch, step: Block) -> None:
        levels = (255 * jnp.nan_to_num(enhance(state, batch.images)).clip(0, 1)).round()
        images, mask = gather_to_host((levels.astype(jnp.uint8), batch.mask))
        for (_, index), image, is_usable in zip(step.entries, images, mask, strict=False):
            if is_usable:
                path, content = self._get_path(index), io.BytesIO()
                path.parent.mkdir(parents=True, exist_ok=True)
                Image.fromarray(np.asarray(image)).save(content, "PNG", compress_level=1)
                write_atomically(path, content.getvalue())

    def has_files(self, indices: Iterable[int]) -> bool:
        """Returns whether the image at each of the stream's `indices` exists on disk."""
        return all(self._get_path(index).is_file() for index in indices)

    def _get_path(self, index: int) -> Path:
        name = self._names[index]
        if not name.lower().endswith(".png"):
            name += ".png"
            while name.casefold() in self._input_names:
                name += ".png"
        return self._directory / name
