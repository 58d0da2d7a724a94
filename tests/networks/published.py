"""Builds state dicts with their publishers' names, and compares logits with PyTorch."""

import functools
import math
import re

import numpy as np

from tecajax.storage.model_files import get_variable_shapes
from tests import toy

LEAVES = {"kernel": "weight", "scale": "weight", "mean": "running_mean", "var": "running_var"}
TORCHVISION = [("block", ""), ("shortcut_conv", "downsample.0"), ("shortcut_bn", "downsample.1")]


def count_parameters(module, input_shape=()):
    shapes = get_variable_shapes(module, input_shape)
    return sum(math.prod(shape) for name, shape in shapes.items() if name.startswith("params/"))


@functools.cache
def draw_tensors(module):
    rng = np.random.default_rng(0)
    return {
        name: rng.random(shape, np.float32) for name, shape in get_variable_shapes(module).items()
    }


def convert_to_state_dict(tensors, renames):
    state = {}
    for name, tensor in tensors.items():
        _, *layer, leaf = name.split("/")
        key = ".".join([*layer, LEAVES.get(leaf, leaf)])
        for pattern, replacement in renames:
            key = re.sub(pattern, replacement, key)
        axes = {2: (1, 0), 4: (3, 2, 0, 1)}.get(tensor.ndim, range(tensor.ndim))
        state[key] = tensor.transpose(axes).copy()
    return state


def assert_same_logits(model, reference, sizes=((224, 224), (225, 225), (97, 130))):
    import torch

    for size in sizes:
        pixels = np.random.default_rng(0).random((2, *size, 3), np.float32)
        inputs = torch.tensor(np.asarray(model.normalize_pixels(pixels))).permute(0, 3, 1, 2)
        with torch.no_grad():
            toy.assert_close(model(pixels), reference(inputs).numpy(), atol=1e-3)
