"""The blur corruptions."""

import cv2
import numpy as np
from numpy.random import Generator

from tecajax.data.corruptions.filters import filter_gaussian, filter_motion, to_uint8, zoom_center


def apply_defocus_blur(
    image: np.ndarray, rng: Generator, radius: float, sigma: float
) -> np.ndarray:
    grid = np.arange(-max(radius, 8), max(radius, 8) + 1)
    disk = (grid[:, None] ** 2 + grid**2 <= radius**2).astype(np.float32)
    kernel = cv2.GaussianBlur(disk / disk.sum(), (5, 5) if radius > 8 else (3, 3), sigma)
    border_width = int(kernel.any(0).argmax())  # Cropping the zeros speeds up small kernels.
    inner = slice(border_width, len(kernel) - border_width)
    return cv2.filter2D(image, -1, kernel[inner, inner])


def apply_glass_blur(
    image: np.ndarray, rng: Generator, sigma: float, radius: int, pass_count: int
) -> np.ndarray:
    pixels = to_uint8(filter_gaussian(image, sigma)).reshape(-1, 3)
    for _ in range(pass_count):
        offsets = rng.integers(-radius, radius, (2, *image.shape[:2]))
        pixels = pixels.take(compute_glass_source_indices(offsets, radius), axis=0)
    return filter_gaussian(pixels.reshape(image.shape).astype(np.float32), sigma)


def compute_glass_source_indices(offsets: np.ndarray, radius: int) -> np.ndarray:
    """Returns the flat index that each pixel copies in one pass of the reference implementation.

    That loop runs backwards and copies a neighbour's current value, so a visited neighbour
    propagates its own source index. Pointer jumping resolves all such chains at once.
    """
    _, height, width = offsets.shape
    is_interior = np.zeros((height, width), bool)
    is_interior[radius + 1 : height - radius + 1, radius + 1 : width - radius + 1] = True
    indices = np.arange(height * width)
    source = indices + (is_interior * (offsets[0] * width + offsets[1])).ravel()
    chain_ends = np.maximum(source, indices)
    while not np.array_equal(next_ends := chain_ends[chain_ends], chain_ends):
        chain_ends = next_ends
    return source[chain_ends]


def apply_motion_blur(image: np.ndarray, rng: Generator, radius: int, sigma: float) -> np.ndarray:
    return filter_motion(image, radius, sigma, rng.uniform(-45, 45))


def apply_zoom_blur(image: np.ndarray, rng: Generator, step: float, zoom_count: int) -> np.ndarray:
    total = image.copy()
    for factor in np.arange(1, 1 + step * (zoom_count - 0.5), step):
        total += zoom_center(image, factor)
    return total / (zoom_count + 1)


def apply_gaussian_blur(image: np.ndarray, rng: Generator, sigma: float) -> np.ndarray:
    return filter_gaussian(image, sigma)
