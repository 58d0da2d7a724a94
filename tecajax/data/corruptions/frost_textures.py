"""Textures for the frost corruption: ImageNet-C's photos, or procedural substitutes."""

import functools
from pathlib import Path

import cv2
import numpy as np

from tecajax.data.corruptions.filters import filter_gaussian, to_uint8
from tecajax.data.corruptions.weather import generate_plasma_fractal
from tecajax.data.decoding import decode_image
from tecajax.data.discovery import require_directory
from tecajax.errors import InputError

_FILE_NAMES = ("frost1.png", "frost2.png", "frost3.png", "frost4.jpg", "frost5.jpg")
_SHAPE = (400, 512)


def read_original_textures(directory: Path) -> list[np.ndarray]:
    """Decodes ImageNet-C's five frost photos in `directory`."""
    require_directory(directory, "check --frost-dir")
    if missing := [name for name in _FILE_NAMES if not (directory / name).is_file()]:
        names = ", ".join(_FILE_NAMES)
        raise InputError(f"{directory} lacks {missing[0]}: --frost-dir needs ImageNet-C's {names}.")
    return [decode_image(directory / name) for name in _FILE_NAMES]


@functools.cache
def generate_textures() -> list[np.ndarray]:
    """Returns five deterministic textures of branched ice needles on a blue plasma background."""
    return [_generate_texture(np.random.default_rng(seed)) for seed in range(5)]


def _generate_texture(rng: np.random.Generator) -> np.ndarray:
    ice = np.zeros(_SHAPE, np.uint8)
    for _ in range(rng.integers(120, 260)):  # Points are complex numbers: x + iy.
        root = complex(rng.uniform(0, _SHAPE[1]), rng.uniform(0, _SHAPE[0]))
        stem = rng.uniform(25, 110) * np.exp(2j * np.pi * rng.random())
        positions = rng.random(int(abs(stem) / 2))
        rotations = np.exp(1j * np.pi / 3 * rng.choice((1, -1), len(positions)))
        branches = stem * rotations * (1 - positions) * rng.uniform(0.1, 0.4, len(positions))
        starts = root + stem * np.append(positions, 0)
        ends = np.stack([starts, starts + np.append(branches, stem)], 1)
        lines = np.stack([ends.real, ends.imag], -1).astype(np.int32)
        cv2.polylines(ice, list(lines), False, int(rng.integers(120, 256)), 1, cv2.LINE_AA)

    needles = ice.astype(np.float32) / 255
    grain = filter_gaussian(rng.standard_normal(_SHAPE, np.float32), 0.8)
    coverage = 0.5 * generate_plasma_fractal(rng, _SHAPE, 1.6) + 0.1 * grain
    coverage += 0.35 * filter_gaussian(needles, 0.7) + 0.5 * filter_gaussian(needles, 5)
    background = rng.uniform(0.6, 1.5) * np.array([65, 95, 115])
    return to_uint8(background + coverage[..., None] * (250 - background))
