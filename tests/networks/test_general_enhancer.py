import functools

import cv2
import jax
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import tecajax
from tecajax.data.corruptions import Corruptor
from tecajax.networks.enhancers.learned_filter import (
    COLUMN_KNOTS,
    GRID,
    ROW_KNOTS,
    Filter,
    apply_filter,
)
from tecajax.training.filters import compute_spectra, compute_squared_error
from tests.networks.test_fast_enhancer import draw_images

load_enhancer = functools.cache(lambda: tecajax.load_enhancer("general-imagenet"))


def build_translation_response(down, right):
    """Returns the frequency response that translates an image by (`down`, `right`) pixels."""
    cycles = down * ROW_KNOTS[:, None] + right * COLUMN_KNOTS
    return np.broadcast_to(np.exp(-2j * np.pi * cycles), (1, *GRID)).astype(np.complex64)


def draw_discs(seed, image_size=128):
    """Returns overlapping discs of all sizes, whose edges and spectrum are like a photo's."""
    rng, image = np.random.default_rng(seed), np.full((image_size, image_size, 3), 128, np.uint8)
    for radius in np.sort(2 / rng.uniform(0.002, 1, 1500) ** 0.5)[::-1]:
        color = rng.uniform(50, 200) + rng.normal(0, 12, 3)
        center = rng.integers(image_size, size=2).tolist()
        cv2.circle(image, center, round(radius), color.tolist(), -1, cv2.LINE_AA)
    return image


@settings(max_examples=8)
@given(down=st.integers(-2, 2), right=st.integers(-2, 2))
def test_filter_and_loss_use_same_phase_sign(down, right):
    clean = draw_images(0, 1, (61, 70))
    translated, inverse = (
        np.roll(clean, (down, right), (1, 2)),
        build_translation_response(-down, -right),
    )
    restored = jax.jit(apply_filter)(
        translated, Filter(inverse, np.zeros((1, 3), np.float32), None)
    )
    assert np.std((restored - clean)[:, 4:-4, 4:-4]) < 0.1 * np.std(clean)
    spectra = compute_spectra(clean, translated)
    assert abs(compute_squared_error(inverse, spectra)) < 0.05
    assert abs(compute_squared_error(inverse / 2, spectra) - 0.25) < 0.05


@pytest.mark.parametrize(("height", "width"), [(1, 1), (299, 62)])
def test_output_shape_equals_input_shape(height, width):
    images = jax.ShapeDtypeStruct((2, height, width, 3), np.float32)
    assert jax.eval_shape(load_enhancer().apply, images).output.shape == images.shape


@pytest.mark.parametrize(
    ("corruption", "max_error_ratio"), [("motion_blur", 0.6), ("contrast", 0.6)]
)
def test_enhancer_reduces_error_of_single_image(corruption, max_error_ratio):
    clean = draw_discs(0)[None]
    corrupted = Corruptor()(clean[0], corruption, 4)[None]
    before, after = (np.std(x - clean / 255) for x in (corrupted / 255, load_enhancer()(corrupted)))
    assert after < max_error_ratio * before


@pytest.mark.parametrize("value", [0, 255])
def test_constant_image_gives_finite_output(value):
    assert np.isfinite(load_enhancer()(np.full((1, 128, 128, 3), value, np.uint8))).all()
