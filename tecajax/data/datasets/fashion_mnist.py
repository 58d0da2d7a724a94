"""Fashion-MNIST, and the subset of it that is embedded as the demo."""

import dataclasses
import gzip

import numpy as np

from tecajax.assets import ASSETS
from tecajax.data.datasets.registry import DatasetRequest, DatasetSpec, Split, register_dataset
from tecajax.data.image_set import ImageSet, from_arrays
from tecajax.errors import InputError, summarize_error


def _open_fashion_mnist_split(request: DatasetRequest, split: Split) -> ImageSet:
    """Reads the published, gzipped IDX files."""
    root, prefix = request.require_data_dir(), "train" if split == "train" else "t10k"

    def read_idx(name: str, header_length: int) -> np.ndarray:
        data = gzip.decompress((root / f"{prefix}-{name}-ubyte.gz").read_bytes())
        return np.frombuffer(data, np.uint8, offset=header_length)

    try:
        images, labels = read_idx("images-idx3", 16).reshape(-1, 28, 28), read_idx("labels-idx1", 8)
    except (EOFError, OSError, ValueError) as error:
        problem = f"Cannot read Fashion-MNIST ({summarize_error(error)})"
        raise InputError(f"{problem}: point --data-dir at its .gz files.") from error
    return _to_rgb_image_set(str(root), images, labels)


def open_demo(split: Split) -> ImageSet:
    """Opens the embedded images of `split`, which is "train" or "test"."""
    with np.load(ASSETS / f"demo-{split}.npz") as arrays:
        return _to_rgb_image_set("the demo", arrays["images"], arrays["labels"])


def _open_demo_split(request: DatasetRequest, split: Split) -> ImageSet:
    if request.data_dir is not None:
        raise InputError(
            "--data-dir is given but --dataset is the embedded demo: name the data set, "
            "such as --dataset=folder."
        )
    return open_demo(split)


def _to_rgb_image_set(origin: str, images: np.ndarray, labels: np.ndarray) -> ImageSet:
    """Pads to 32×32 and repeats the channel, since the CIFAR corruptions expect that shape."""
    padded = np.pad(images, ((0, 0), (2, 2), (2, 2)))[..., None]
    return from_arrays(origin, np.broadcast_to(padded, (*padded.shape[:3], 3)), labels, 10)


_SPEC = DatasetSpec(
    "fashion_mnist",
    _open_fashion_mnist_split,
    has_training_split=True,
    default_model="demo",
    default_partner_model="demo",
    corruption_size=32,
    preset_name="demo",
    is_demo=True,
)
register_dataset(_SPEC)
register_dataset(
    dataclasses.replace(_SPEC, name="demo", open_split=_open_demo_split, default_sample_count=2000)
)
