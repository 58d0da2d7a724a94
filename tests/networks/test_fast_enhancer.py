import functools

import cv2
import jax
import numpy as np
import pytest
from scipy.fft import dctn, idctn

import tecajax
from tecajax.networks.enhancers import spectrum
from tests import toy

describe, remove_shift = jax.jit(spectrum.describe_spectrum), jax.jit(spectrum.remove_shift)
load_enhancer = functools.cache(tecajax.load_enhancer)


def draw_images(seed, count=32, shape=(48, 40)):
    """Returns random fields with the 1/f spectrum of photos."""
    rows, columns = np.ogrid[: shape[0], : shape[1]]
    amplitudes = 1 / np.hypot(rows / shape[0], columns / shape[1]).clip(0.05)[..., None]
    cosines = np.random.default_rng(seed).normal(size=(count, *shape, 3)) * amplitudes
    return np.float32(0.5 + 0.03 * idctn(cosines, axes=(1, 2), norm="ortho"))


def match_spectrum(images):
    """Removes the shift of `images` from an independent sample of clean images."""
    return remove_shift(images, describe(images).mean(0) - describe(draw_images(1)).mean(0))


@pytest.mark.parametrize(
    ("corrupt", "max_error_ratio"),
    [
        (lambda x: 0.1 * x + 0.9 * x.mean((1, 2), keepdims=True), 0.1),
        (lambda x: x + np.float32([0.2, 0.1, -0.1]), 0.1),
        (lambda x: np.stack([cv2.GaussianBlur(image, (0, 0), 0.7) for image in x]), 0.4),
        (lambda x: x + np.random.default_rng(2).normal(0, 0.2, x.shape).astype(np.float32), 0.5),
    ],
    ids=["contrast", "colour cast", "blur", "noise"],
)
def test_spectrum_matching_reduces_corruption_error(corrupt, max_error_ratio):
    clean = draw_images(0)
    before, after = (np.std(x - clean) for x in (corrupt(clean), match_spectrum(corrupt(clean))))
    assert after < max_error_ratio * before


def test_spectrum_matching_preserves_clean_images():
    assert np.std(match_spectrum(draw_images(0)) - draw_images(0)) < 0.1 * np.std(draw_images(0))


def test_dct_matches_scipy():
    planes = draw_images(0, 2, (7, 10)).transpose(0, 3, 1, 2)
    toy.assert_close(jax.jit(spectrum._apply_dct)(planes), dctn(planes, axes=(2, 3), norm="ortho"))


@pytest.mark.parametrize(("height", "width"), [(1, 1), (300, 129)])
def test_output_shape_equals_input_shape(height, width):
    images = jax.ShapeDtypeStruct((2, height, width, 3), np.float32)
    assert jax.eval_shape(load_enhancer("fast-imagenet").apply, images).output.shape == images.shape


def test_zero_head_gives_identity():
    enhancer, images = load_enhancer("fast-imagenet"), draw_images(0, 1, (35, 22))
    head = jax.tree.map(np.zeros_like, enhancer.params["unet"]["head"])
    np.testing.assert_array_equal(enhancer.with_params({"unet": {"head": head}})(images), images)


@pytest.mark.parametrize(("name", "shape"), [("fast-imagenet", (35, 22)), ("fast-cifar", (1, 3))])
def test_constant_and_single_images_give_finite_output(name, shape):
    enhancer = load_enhancer(name)
    update_statistics = jax.jit(lambda x: enhancer.update_stream_statistics(x).stream)
    random_image = np.random.default_rng(0).random((1, *shape, 3), np.float32)
    for images in (0 * random_image, 0 * random_image + 1, random_image):
        output = enhancer.with_stream(update_statistics(images))(images)
        assert output.shape == images.shape and np.isfinite(output).all()


def test_grayscale_images_are_refused():
    with pytest.raises(tecajax.InputError, match="give RGB"):
        load_enhancer("fast-imagenet")(np.zeros((1, 8, 8, 1), np.uint8))
