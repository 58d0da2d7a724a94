"""The default classifier and images of `check_method`, which compile in seconds."""

import functools
from typing import Any

import jax
import numpy as np

from tecajax.models.linen import from_flax
from tecajax.models.model import Model
from tecajax.networks.classifiers.resnet import ResNet

_IMAGE_SIZE = 8
_IMAGE_COUNT = 32
_HEAD_SCALE = 8.0  # Gives some predictions a probability above 0.99, and others one below 0.5.


@functools.cache
def build_toy_classifier() -> Model:
    """Returns a ResNet with two blocks, ten classes and random weights."""
    module, rng = ResNet((2,), num_classes=10, width=8, stem_stride=1), np.random.default_rng(0)
    inputs = np.zeros((1, _IMAGE_SIZE, _IMAGE_SIZE, 3), np.float32)

    def draw_leaf(path: Any, leaf: jax.ShapeDtypeStruct) -> np.ndarray:
        if path[-1].key != "kernel":
            return np.full(leaf.shape, path[-1].key in ("scale", "var"), np.float32)
        kernel = rng.normal(size=leaf.shape) / np.sqrt(leaf.size / leaf.shape[-1])
        if leaf.ndim == 2:  # The features are positive, so an uncentred head favours one class.
            kernel = _HEAD_SCALE * (kernel - kernel.mean(0))
        return kernel.astype(np.float32)

    shapes = jax.eval_shape(module.init, jax.random.key(0), inputs)
    variables = jax.tree.map_with_path(draw_leaf, shapes)
    return from_flax(module, variables, mean=0.5, std=0.25, input_size=_IMAGE_SIZE)


def draw_toy_images(size: int) -> np.ndarray:
    """Returns uint8 images of `size` × `size` pixels, each a random colour with noise."""
    rng = np.random.default_rng(0)
    colors = rng.integers(192, size=(_IMAGE_COUNT, 1, 1, 3))
    return (colors + rng.integers(64, size=(_IMAGE_COUNT, size, size, 3))).astype(np.uint8)
