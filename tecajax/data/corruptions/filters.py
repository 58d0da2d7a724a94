"""Filters that several corruptions share. Images are float32 with values in [0, 255]."""

import math

import cv2
import numpy as np


def to_uint8(image: np.ndarray) -> np.ndarray:
    """Clips and truncates like the reference implementation, with a float32 rounding margin."""
    return (image + np.float32(1e-3)).clip(0, 255).astype(np.uint8)


def filter_gaussian(
    image: np.ndarray, sigma: float, truncation: float = 4, border: int = cv2.BORDER_REPLICATE
) -> np.ndarray:
    """Applies a Gaussian filter whose radius is `truncation` times `sigma`, in pixels."""
    radius = int(truncation * sigma + 0.5)
    if radius == 0:
        return image
    taps = cv2.getGaussianKernel(2 * radius + 1, sigma, cv2.CV_32F)
    return cv2.sepFilter2D(image, -1, taps, taps, borderType=border)


def zoom_center(image: np.ndarray, factor: float) -> np.ndarray:
    """Enlarges the centre bilinearly by `factor`, with aligned corners, at the same image size."""

    def compute_scale_and_offset(size: int) -> tuple[float, float]:
        crop_size = math.ceil(size / factor)
        zoomed_size = round(crop_size * factor)
        scale = (crop_size - 1) / max(zoomed_size - 1, 1)
        return scale, (size - crop_size) // 2 + scale * ((zoomed_size - size) // 2)

    (y_scale, top), (x_scale, left) = map(compute_scale_and_offset, image.shape[:2])
    return cv2.warpAffine(
        image,
        np.array([[x_scale, 0, left], [0, y_scale, top]]),
        image.shape[1::-1],
        flags=cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP,
        borderMode=cv2.BORDER_REPLICATE,
    )


def filter_motion(image: np.ndarray, radius: int, sigma: float, degrees: float) -> np.ndarray:
    """Applies ImageMagick's one-sided motion blur, including its rounding to 8 bits."""
    steps, angle = np.arange(2 * radius + 1), math.radians(degrees)
    weights = np.exp(-(steps**2) / (2 * sigma**2))
    weights /= weights.sum()
    rows, columns = (np.ceil(steps * f(angle) - 0.5).astype(int) for f in (math.sin, math.cos))
    padding, (height, width) = 2 * radius, image.shape[:2]
    padded = cv2.copyMakeBorder(image, padding, padding, padding, padding, cv2.BORDER_REPLICATE)
    total = np.zeros_like(image)
    for top, left, weight in zip(rows + padding, columns + padding, weights, strict=True):
        cv2.scaleAdd(padded[top : top + height, left : left + width], weight, total, total)
    return total.round()
