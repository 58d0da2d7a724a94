"""The weather corruptions."""

import math
from collections.abc import Sequence

import cv2
import numpy as np
from numpy.random import Generator

from tecajax.data.corruptions.filters import filter_gaussian, filter_motion, to_uint8, zoom_center

_WATER_COLOR, _MUD_COLOR = np.array([[175, 238, 238], [63, 42, 20]], np.float32)
_EMBOSS_KERNEL = np.array([[-2, -1, 0], [-1, 1, 1], [0, 1, 2]], np.float32)


def add_snow(
    image: np.ndarray,
    rng: Generator,
    mean: float,
    std: float,
    flake_size: float,
    threshold: float,
    radius: int,
    sigma: float,
    image_weight: float,
) -> np.ndarray:
    flakes = zoom_center(mean + std * rng.standard_normal(image.shape[:2], np.float32), flake_size)
    flakes = to_uint8(255 * flakes * (flakes >= threshold)).astype(np.float32)
    flakes = filter_motion(flakes, radius, sigma, rng.uniform(-135, -45))
    glare = 1.5 * cv2.cvtColor(image, cv2.COLOR_RGB2GRAY) + 127.5
    whitened = image_weight * image + (1 - image_weight) * np.maximum(image, _to_rgb(glare))
    return whitened + _to_rgb(flakes + flakes[::-1, ::-1])


def add_frost(
    image: np.ndarray,
    rng: Generator,
    image_weight: float,
    weight: float,
    textures: list[np.ndarray],
) -> np.ndarray:
    texture, (height, width) = textures[int(rng.integers(len(textures)))], image.shape[:2]
    scale = max(height / texture.shape[0], width / texture.shape[1])
    if scale > 1:
        texture = cv2.resize(texture, [math.ceil(size * scale) for size in texture.shape[1::-1]])
    top, left = rng.integers(np.maximum(np.subtract(texture.shape[:2], (height, width)), 1))
    frost = texture[top : top + height, left : left + width]
    return image_weight * image + np.float32(weight) * frost


def add_fog(image: np.ndarray, rng: Generator, strength: float, decay: float) -> np.ndarray:
    max_value = image.max()
    haze = 255 * strength * generate_plasma_fractal(rng, image.shape[:2], decay)
    return (image + _to_rgb(haze)) * (max_value / (max_value + 255 * strength))


def generate_plasma_fractal(rng: Generator, shape: Sequence[int], decay: float) -> np.ndarray:
    """Returns the top-left `shape` of a periodic diamond-square map, scaled to [0, 1]."""
    grid, roughness = np.zeros((1, 1), np.float32), 1.0
    while len(grid) < max(*shape, 2):
        noise = roughness * (2 * rng.random((3, *grid.shape), np.float32) - 1)
        horizontal, vertical = grid + np.roll(grid, -1, 1), grid + np.roll(grid, -1, 0)
        centers = (horizontal + np.roll(horizontal, -1, 0)) / 4 + noise[0]
        refined = np.empty((2 * len(grid),) * 2, np.float32)
        refined[::2, ::2], refined[1::2, 1::2] = grid, centers
        refined[::2, 1::2] = (horizontal + centers + np.roll(centers, 1, 0)) / 4 + noise[1]
        refined[1::2, ::2] = (vertical + centers + np.roll(centers, 1, 1)) / 4 + noise[2]
        grid, roughness = refined, roughness / decay**2
    return (grid[: shape[0], : shape[1]] - grid.min()) / np.ptp(grid)


def add_spatter(
    image: np.ndarray,
    rng: Generator,
    mean: float,
    std: float,
    sigma: float,
    threshold: float,
    intensity: float,
    is_mud: bool,
) -> np.ndarray:
    liquid = filter_gaussian(mean + std * rng.standard_normal(image.shape[:2], np.float32), sigma)
    if is_mud:
        coverage = filter_gaussian((liquid > threshold).astype(np.float32), intensity)
        return image + _to_rgb(coverage * (coverage >= 0.8)) * (_MUD_COLOR - image)

    drops = to_uint8(255 * liquid * (liquid >= threshold))
    depth = cv2.distanceTransform(255 - cv2.Canny(drops, 50, 150), cv2.DIST_L2, 5).clip(0, 20)
    equalized = cv2.equalizeHist(cv2.blur(depth, (3, 3)).astype(np.uint8))
    relief = cv2.filter2D(equalized, -1, _EMBOSS_KERNEL)
    shine = drops * cv2.blur(relief, (3, 3)).astype(np.float32)
    return image + _to_rgb(intensity * shine / max(shine.max(), 1)) * _WATER_COLOR


def _to_rgb(plane: np.ndarray) -> np.ndarray:
    return cv2.merge([plane] * 3)  # Arithmetic on a broadcast is several times slower.
