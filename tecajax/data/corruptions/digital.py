"""The colour and the digital corruptions."""

import io
from typing import Any

import cv2
import numpy as np
from numpy.random import Generator
from PIL import Image

from tecajax.data.corruptions.filters import filter_gaussian

_RED_HUE = np.array([0, 1, 1], np.float32)  # (value - channel) / chroma, for pure red.


def increase_brightness(image: np.ndarray, rng: Generator, offset: float) -> np.ndarray:
    """Adds `offset` to the HSV value, which scales all three channels by one factor."""
    value = _reduce_channels(image, np.maximum)
    new_value = np.minimum(value + 255 * offset, 255)
    return new_value - (value - image) * new_value / np.maximum(value, 1)


def adjust_saturation(image: np.ndarray, rng: Generator, scale: float, offset: float) -> np.ndarray:
    """Sets the HSV saturation to `scale * saturation + offset`. Grey has the hue of red."""
    value = _reduce_channels(image, np.maximum)
    chroma = value - _reduce_channels(image, np.minimum)
    saturation = (scale * chroma / np.maximum(value, 1) + offset).clip(0, 1)
    hue = np.where(chroma > 0, (value - image) / np.maximum(chroma, 1), _RED_HUE)
    return value * (1 - saturation * hue)


def _reduce_channels(image: np.ndarray, reduce: np.ufunc) -> np.ndarray:
    return cv2.merge([reduce(reduce(image[..., 0], image[..., 1]), image[..., 2])] * 3)


def reduce_contrast(image: np.ndarray, rng: Generator, factor: float) -> np.ndarray:
    return factor * image + (1 - factor) * np.array(cv2.mean(image)[:3], np.float32)


def apply_elastic_transform(
    image: np.ndarray, rng: Generator, strength: float, sigma: float, jitter: float
) -> np.ndarray:
    height, width = image.shape[:2]
    corners = max(min(height, width) // 3, 1) * np.array([[1, 1], [1, -1], [-1, -1]])
    source_points = np.add(corners, (width // 2, height // 2), dtype=np.float32)
    target_points = source_points + rng.uniform(-jitter, jitter, (3, 2)).astype(np.float32)
    affine = cv2.getAffineTransform(source_points, target_points)
    image = cv2.warpAffine(image, affine, (width, height), borderMode=cv2.BORDER_REFLECT_101)

    noise = 2 * rng.random((height, width, 2), np.float32) - 1
    displacement = strength * filter_gaussian(noise, sigma, truncation=3, border=cv2.BORDER_REFLECT)
    rows, columns = np.indices((height, width), np.float32, sparse=True)
    columns, rows = columns + displacement[..., 0], rows + displacement[..., 1]
    return cv2.remap(image, columns, rows, cv2.INTER_LINEAR, borderMode=cv2.BORDER_REFLECT)


def pixelate_image(image: np.ndarray, rng: Generator, factor: float) -> np.ndarray:
    pil_image, box = Image.fromarray(image.astype(np.uint8)), Image.Resampling.BOX
    width, height = (max(int(size * factor), 1) for size in pil_image.size)
    return np.asarray(pil_image.resize((width, height), box).resize(pil_image.size, box))


def apply_jpeg_compression(image: np.ndarray, rng: Generator, quality: int) -> np.ndarray:
    return np.asarray(Image.open(io.BytesIO(encode_image(image, "JPEG", quality=quality))))


def encode_image(image: np.ndarray, file_format: str, **options: Any) -> bytes:
    """Returns the file content of `image` in a Pillow `file_format`, saved with `options`."""
    file = io.BytesIO()
    Image.fromarray(image.astype(np.uint8, copy=False)).save(file, file_format, **options)
    return file.getvalue()
