"""Saves the first images of each segment with their enhanced copies, before any adaptation."""

from collections.abc import Mapping, Sequence
from pathlib import Path

import jax
import numpy as np
from PIL import Image

from tecajax.evaluation.results import ExampleGrid, ExampleRow
from tecajax.evaluation.stream import Segment
from tecajax.models.model import Model
from tecajax.models.normalization import STREAM_WINDOW
from tecajax.models.pixels import to_pixels

_MAX_IMAGES_PER_SEGMENT = 4


def save_examples(
    path: Path, pairs: Sequence[tuple[Segment, Model]], enhancer: Model, labels: Mapping[str, int]
) -> ExampleGrid:
    """Writes an image grid with two rows per segment, originals first, and returns its record.

    Args:
      path: The PNG file to write.
      pairs: The segments, each with its classifier. There must be at least one.
      enhancer: The unadapted enhancer.
      labels: The classifier's output index by class name.
    """
    image_count = min(_MAX_IMAGES_PER_SEGMENT, *(len(segment.images) for segment, _ in pairs))
    pixel_rows, rows = [], []
    for segment, classifier in pairs:
        names, segment_enhancer = segment.images.names, enhancer
        images, class_names = zip(*map(segment.images.read, names[:image_count]), strict=True)
        if enhancer.stream:
            window = [segment.images.read(name).image for name in names[:STREAM_WINDOW]]
            segment_enhancer = _update_stream_statistics(enhancer, np.stack(window))
        outputs = _classify_branches(classifier, segment_enhancer, np.stack(images))
        pixels, probs = jax.device_get(outputs)
        pixel_rows += [np.hstack(branch) for branch in pixels]
        row = ExampleRow(
            segment=segment.name,
            severity=segment.severity,
            images=list(names[:image_count]),
            confidence=np.nan_to_num(probs.max(2).astype(float)).round(4).tolist(),
            correct=(probs.argmax(2) == [labels[name] for name in class_names]).tolist(),
        )
        rows.append(row)
    grid = np.nan_to_num(np.vstack(pixel_rows)).clip(0, 1)
    Image.fromarray(np.round(255 * grid).astype(np.uint8)).save(path, compress_level=1)
    return ExampleGrid(file=path.name, rows=rows)


@jax.jit
def _update_stream_statistics(enhancer: Model, images: jax.Array) -> Model:
    return enhancer.update_stream_statistics(to_pixels(images))


@jax.jit
def _classify_branches(
    classifier: Model, enhancer: Model, images: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """Returns pixels and probabilities, stacked for the original and the enhanced images."""
    original = to_pixels(images)
    pixels = jax.numpy.stack([original, enhancer.apply(original).output])
    logits = classifier.apply(jax.lax.collapse(pixels, 0, 2)).output
    return pixels, jax.nn.softmax(logits).reshape(2, len(images), -1)
