"""Checks an output directory of release 0.7.0, whose identity has no labels or preprocessing."""

from collections.abc import Sequence
from pathlib import Path

from tecajax.errors import InputError
from tecajax.evaluation.image_metrics import ImageMetrics
from tecajax.evaluation.predictions import read_labels
from tecajax.evaluation.stream import Stream
from tecajax.models.model import ModelMetadata
from tecajax.storage.progress_files import load_progress


def check_stored_labels(output_directory: Path, streams: Sequence[Stream]) -> None:
    """Raises `InputError` if a run in `output_directory` has other labels than its stream.

    `streams` has one item per run.
    """
    for index, stream in enumerate(streams):
        paths = [*output_directory.glob(f"predictions-{index}-*.csv")]
        paths += output_directory.glob(f"progress-{index}.safetensors")
        for path in paths:
            stored_labels = _read_stored_labels(path, stream)
            entries = (entry for block in stream.blocks for entry in block.entries.tolist())
            for stored_label, (segment, image) in zip(stored_labels, entries, strict=False):
                images = stream.segments[segment].images
                class_name = images.get_class_name(images.names[image])
                if stored_label != stream.labels[class_name]:
                    raise InputError(
                        f"{path} gives the class {class_name!r} the label {stored_label}, not "
                        f"{stream.labels[class_name]}: choose another --output."
                    )


def discard_outdated_progress(
    progress_file: Path, step_count: int, metadata: ModelMetadata, bit_depth: int | None
) -> None:
    """Deletes the progress of `predict`, unless the run is unfinished and its pixels are unchanged.

    A finished run did not record how it decoded its images or read its checkpoint's config, so its
    rows must not be returned as current.

    Args:
      progress_file: The run's progress file, which need not exist.
      step_count: The number of steps of the finished run.
      metadata: The classifier's metadata.
      bit_depth: The value of `--bit-depth`, from 1 to 16, or None.
    """
    if not progress_file.exists():
        return
    has_same_resize = (metadata.interpolation, metadata.crop_mode) == ("bilinear", "center")
    has_same_pixels = has_same_resize and bit_depth is None
    if not has_same_pixels or load_progress(progress_file)[0] >= step_count:
        progress_file.unlink()


def _read_stored_labels(path: Path, stream: Stream) -> Sequence[int]:
    if path.suffix == ".csv":
        return read_labels(path)
    metrics = ImageMetrics.from_arrays(load_progress(path)[1], stream)
    return metrics.label[metrics.is_processed].tolist()
