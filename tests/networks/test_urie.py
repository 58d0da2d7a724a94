import math

import jax
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import tecajax
from tecajax import methods
from tests import toy

BLOCKS = {
    "down2.maxpool_conv.1.": (32, 64),
    "down3.maxpool_conv.1.": (64, 64),
    "up1.conv.": (128, 32),
    "up2.conv.": (64, 16),
}


def build_golden_state_dict():
    """Returns the closed-form weights of the golden outputs, in the authors' names and layouts."""
    shapes = {"down1.weight": (32, 3, 9, 9), "down1.bias": (32,)}
    shapes |= {"up3.weight": (3, 16, 3, 3), "up3.bias": (3,)}
    for prefix, (inputs, width) in BLOCKS.items():
        shapes[prefix + "selector.fc.0.weight"] = (width, 16 * width)
        for branch in "12":
            shapes[f"{prefix}conv{branch}.weight"] = (width, inputs, 3, 3)
            shapes[f"{prefix}selector.att_conv{branch}.weight"] = (16 * width, width)
            shapes[f"{prefix}selector.att_conv{branch}.bias"] = (16 * width,)
        for leaf in ("weight", "bias", "running_mean", "running_var"):
            shapes[f"{prefix}BN.{leaf}"] = (inputs,)

    tensors = {}
    for rank, (key, shape) in enumerate(sorted(shapes.items())):
        i = np.arange(math.prod(shape), dtype=np.int64).reshape(shape)
        u = (37 * i**2 + 101 * (rank + 1) * i + 211 * rank) % 2003 / 1001 - 1
        if len(shape) > 1:
            value = u * math.sqrt(6 / math.prod(shape[1:]))
            value /= 2 if key in ("down1.weight", "up3.weight") else 1
        else:
            value = 1 + 0.5 * u if key.endswith(("BN.weight", "running_var")) else 0.2 * u
        tensors["module." + key] = value.astype(np.float32)
    return tensors


@jax.jit
def apply_model(model, pixels):
    return model.apply(pixels).output


@pytest.fixture(scope="module")
def urie(tmp_path_factory):
    path = tmp_path_factory.mktemp("urie") / "urie.safetensors"
    save_file(build_golden_state_dict(), path)
    return tecajax.load_enhancer(path)


@pytest.mark.parametrize(("height", "width"), [(32, 32), (35, 43)])
def test_output_matches_official_code(urie, height, width):
    h, w, c = np.indices((height, width, 3))
    x = np.sin(0.37 * h + 0.23 * w + 1.1 * c) + 0.5 * np.cos(0.011 * h * w * (c + 1))
    expected = load_file(toy.GOLDEN / "urie.safetensors")[f"output/{height}x{width}"]
    pixels = x[None] * urie.std + urie.mean
    toy.assert_close(urie.normalize_pixels(apply_model(urie, np.float32(pixels))), expected)


def test_parameter_counts_match_official_code(urie):
    state = tecajax.init(methods.tent(), toy.build_classifier(), enhancer=urie)
    assert sum(leaf.size for leaf in jax.tree.leaves(urie.params)) == 671_859
    assert sum(leaf.size for leaf in jax.tree.leaves(state.params["enhancer"])) == 576
    assert urie.metadata.blind is None


def test_minimum_image_size_is_enforced(urie):
    assert np.isfinite(urie(np.zeros((1, 4, 5, 3), np.uint8))).all()
    with pytest.raises(tecajax.InputError, match="at least 4x4"):
        urie(np.zeros((1, 8, 3, 3), np.uint8))
