"""The noise corruptions."""

import numpy as np
from numpy.random import Generator


def add_gaussian_noise(image: np.ndarray, rng: Generator, sigma: float) -> np.ndarray:
    return image + 255 * sigma * rng.standard_normal(image.shape, np.float32)


def add_shot_noise(image: np.ndarray, rng: Generator, photon_count: float) -> np.ndarray:
    return rng.poisson(image * (photon_count / 255)) * (255 / photon_count)


def add_impulse_noise(image: np.ndarray, rng: Generator, fraction: float) -> np.ndarray:
    samples = rng.random(image.shape, np.float32)
    return np.where(samples < fraction, np.float32(255) * (samples < fraction / 2), image)


def add_speckle_noise(image: np.ndarray, rng: Generator, sigma: float) -> np.ndarray:
    return image + image * sigma * rng.standard_normal(image.shape, np.float32)
