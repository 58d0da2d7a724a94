"""Training crops for classifiers, and batched passes over a training set."""

from collections.abc import Callable

import jax
import numpy as np

from tecajax.data import augmentations
from tecajax.data.image_set import ImageSet, read_batches
from tecajax.models.pixels import pad_batch
from tecajax.models.preprocessing import MAX_SMALL_IMAGE_SIZE, resize_if_needed


def sample_training_crop(rng: np.random.Generator, image: np.ndarray, size: int) -> np.ndarray:
    """Returns a random translation of a small image, or a resized crop, of `size` pixels."""
    if size <= MAX_SMALL_IMAGE_SIZE:
        return augmentations.shift_and_flip_image(rng, resize_if_needed(image, size))
    return augmentations.crop_and_flip_image(rng, image, size, (0.08, 1))


def map_images(
    function: Callable[..., jax.Array], images: ImageSet, batch_size: int, worker_count: int
) -> np.ndarray:
    """Returns the concatenated outputs of `function`, one row per image.

    Args:
      function: Maps a batch of images to one row each. The last batch is padded to `batch_size`.
      images: At least one image. All have one shape.
      batch_size: The number of images per call, at least 1.
      worker_count: The number of threads that prepare images, at least 1.
    """
    batches = read_batches(images, batch_size, worker_count)
    outputs = [jax.device_get(function(pad_batch(batch, batch_size)[0])) for batch, _ in batches]
    return np.concatenate(outputs)[: len(images)]
