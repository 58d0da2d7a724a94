"""Resizes images to a model's input size, with Pillow's arithmetic as torchvision uses it."""

import math

import numpy as np
from PIL import Image

from tecajax.errors import check_choice
from tecajax.models.model import ModelMetadata

IMAGENET_CROP_FRACTION = 224 / 256
MAX_SMALL_IMAGE_SIZE = 64  # Images up to this size use CIFAR's settings, and others ImageNet's.
_MAX_ASPECT_RATIO = 32
_MAX_RESIZED_PIXELS = 2**22  # Above this, only the region inside the crop is resampled.
_BORDER_COLOR = (124, 116, 104)  # ImageNet's mean.
_RESAMPLING_FILTERS = {member.name.lower(): member for member in Image.Resampling}


def resize_and_crop(image: np.ndarray, size: int, crop_fraction: float) -> np.ndarray:
    """Resizes the shorter edge bilinearly to `size / crop_fraction`, and crops the centre."""
    for axis, length in enumerate(image.shape[:2]):  # Bounds the memory for extreme ratios.
        if (excess := length - _MAX_ASPECT_RATIO * min(image.shape[:2])) > 0:
            image = image.take(range(excess // 2, length - excess // 2), axis)
    min_length, target = min(image.shape[:2]), round(size / crop_fraction)
    height, width = (int(target * length / min_length) for length in image.shape[:2])
    resized = Image.fromarray(image).resize((width, height), Image.Resampling.BILINEAR)
    top, left = round((height - size) / 2), round((width - size) / 2)
    return np.asarray(resized.crop((left, top, left + size, top + size)))


def resize_if_needed(
    image: np.ndarray, size: int, crop_fraction: float | None = None
) -> np.ndarray:
    """Applies `resize_and_crop`, unless `image` is already `size` by `size` pixels."""
    if image.shape[:2] == (size, size):
        return image
    return resize_and_crop(image, size, crop_fraction or get_default_crop_fraction(size))


def preprocess_image(image: np.ndarray, metadata: ModelMetadata) -> np.ndarray:
    """Resizes and crops a uint8 RGB image to the input size of the model that `metadata` describes.

    An image that already has that size is returned unchanged. Any other is resized to
    `size / metadata.crop_fraction` along the axes that `metadata.crop_mode` selects, and then
    centre-cropped. An axis shorter than the input size is padded.
    """
    size = metadata.image_size
    if image.shape[:2] == (size, size):
        return image
    check_choice("interpolation", metadata.interpolation, _RESAMPLING_FILTERS)
    check_choice("crop_mode", metadata.crop_mode, ("center", "squash", "border"))
    check_choice("crop_rounding", metadata.crop_rounding, ("nearest", "floor"))

    source, resample = Image.fromarray(image), _RESAMPLING_FILTERS[metadata.interpolation]
    width, height = _compute_resized_size(source.width, source.height, metadata)
    left = _compute_crop_offset(width, size, metadata.crop_rounding)
    top = _compute_crop_offset(height, size, metadata.crop_rounding)
    if width * height <= _MAX_RESIZED_PIXELS:
        resized = source.resize((width, height), resample)
    else:
        x, y = max(left, 0), max(top, 0)
        region_size = min(width, size), min(height, size)
        box = (
            x * source.width / width,
            y * source.height / height,
            (x + region_size[0]) * source.width / width,
            (y + region_size[1]) * source.height / height,
        )
        resized, left, top = source.resize(region_size, resample, box), left - x, top - y
    output = Image.new("RGB", (size, size), _BORDER_COLOR if metadata.crop_mode == "border" else 0)
    output.paste(resized, (-left, -top))
    return np.asarray(output)


def _compute_resized_size(width: int, height: int, metadata: ModelMetadata) -> tuple[int, int]:
    """Returns the width and height before cropping."""
    round_size = math.floor if metadata.resize_rounding == "floor" else round
    target = max(round_size(metadata.image_size / metadata.crop_fraction), 1)
    if metadata.crop_mode == "squash":
        return target, target
    if metadata.crop_mode == "border":
        ratio = max(width, height) / target
        return max(round(width / ratio), 1), max(round(height / ratio), 1)
    return target * width // min(width, height), target * height // min(width, height)


def _compute_crop_offset(length: int, size: int, rounding: str) -> int:
    """Returns the start of a centred crop of `size`, which is negative if it needs padding."""
    if length < size:
        return -((size - length) // 2)
    return (length - size) // 2 if rounding == "floor" else round((length - size) / 2)


def resize_to_square(image: np.ndarray, size: int) -> np.ndarray:
    """Resizes to `size` by `size` pixels, without preserving the aspect ratio."""
    return np.asarray(Image.fromarray(image).resize((size, size), Image.Resampling.BILINEAR))


def get_default_crop_fraction(size: int) -> float:
    return 1.0 if size <= MAX_SMALL_IMAGE_SIZE else IMAGENET_CROP_FRACTION


def get_size_family(size: int) -> str:
    """Returns the data set whose corruption constants and method presets suit this image size."""
    return "cifar" if size <= MAX_SMALL_IMAGE_SIZE else "imagenet"
