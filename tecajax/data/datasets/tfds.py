"""Prepared TensorFlow Datasets, read without TensorFlow."""

import threading

import numpy as np
from PIL import Image

from tecajax.data.bit_depth import scale_array_to_8_bits
from tecajax.data.datasets.registry import DatasetRequest, DatasetSpec, Split, register_dataset
from tecajax.data.decoding import composite_on_white
from tecajax.data.image_set import Example, ImageSet, format_indices
from tecajax.errors import InputError

_SPLIT_NAMES = {"train": ("train",), "test": ("test", "validation")}


def _open_tfds_split(request: DatasetRequest, split: Split) -> ImageSet:
    """Opens a data set with `image` and `label` fields, prepared in the ArrayRecord format.

    For "test", the validation split is used if the test split is absent or unlabelled.
    """
    import tensorflow_datasets as tfds  # Slow to import, and seldom needed.

    name, bit_depth = request.dataset.removeprefix("tfds:"), request.bit_depth
    directory = str(request.data_dir or tfds.core.constants.DATA_DIR)
    remedy = (
        f"run `tfds build {name} --file_format=array_record --data_dir={directory}` in an "
        "environment that has TensorFlow, which only that command needs"
    )
    try:
        builder = tfds.core.read_only_builder.builder_from_files(name, data_dir=directory)
    except (tfds.core.DatasetNotFoundError, ValueError) as error:
        raise InputError(f"The TFDS data set {name!r} is not prepared: {remedy}.") from error
    info = builder.info
    if info.file_format != tfds.core.FileFormat.ARRAY_RECORD:
        raise InputError(f"{name!r} is in a format that needs TensorFlow: move it and {remedy}.")
    if not {"image", "label"} <= set(info.features.keys()):
        raise InputError(f"{name!r} lacks an `image` or a `label` field: choose a set with both.")

    sources = (builder.as_data_source(s) for s in _SPLIT_NAMES[split] if s in info.splits)
    source = next((source for source in sources if source[0]["label"] >= 0), None)
    if source is None:
        raise InputError(
            f"{name!r} has no labelled {' or '.join(_SPLIT_NAMES[split])} split, only "
            f"{', '.join(info.splits)}: choose another data set, or give --source-dir for EATA."
        )
    lock = threading.Lock()  # The record readers are not thread-safe.

    def read_example(row: str) -> Example:
        with lock:
            record = source[int(row)]
        image = record["image"][..., 0] if record["image"].shape[-1] == 1 else record["image"]
        if image.dtype == np.uint16:
            image = scale_array_to_8_bits(image, f"Row {row} of tfds:{name}", bit_depth)
        return Example(np.asarray(composite_on_white(Image.fromarray(image))), str(record["label"]))

    def read_record(row: str) -> bytes:
        with lock:
            return source.data_source[int(row)]

    label = info.features["label"]
    classes, label_names = format_indices(label.num_classes), tuple(label.names)
    return ImageSet(
        f"tfds:{name}",
        format_indices(len(source)),
        classes,
        read_example,
        lambda row: read_example(row).class_name,
        bit_depth=bit_depth,
        read_record=read_record,
        has_label_indices=True,
        label_names=None if label_names == classes else label_names,
    )


register_dataset(DatasetSpec("tfds:NAME", _open_tfds_split, has_training_split=True))
