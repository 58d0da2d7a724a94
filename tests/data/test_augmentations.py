import functools

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from scipy import ndimage

from tecajax.data import augmentations

IMAGE = np.random.default_rng(0).integers(256, size=(21, 16, 3), dtype=np.uint8)
apply_augmix13 = functools.partial(augmentations.apply_augmix, extended=True)
seeds = st.integers(0, 10**6)


@pytest.mark.parametrize(
    "augment",
    [
        augmentations.apply_augmix,
        apply_augmix13,
        augmentations.apply_prime,
        augmentations.apply_noise2net,
    ],
)
@given(seed=seeds, is_constant=st.booleans())
def test_augmentations_are_seeded_and_finite(augment, seed, is_constant):
    image = IMAGE * (not is_constant)
    result = augment(np.random.default_rng(seed), image)
    assert (result.shape, result.dtype) == (image.shape, np.float32) and np.isfinite(result).all()
    np.testing.assert_array_equal(augment(np.random.default_rng(seed), image), result)
    if augment is not augmentations.apply_noise2net:
        assert result.min() >= 0 and result.max() <= 1 + 1e-6


@given(seeds)
def test_aligned_augmix_commutes_with_pixel_permutations(seed):
    aligned = functools.partial(augmentations.apply_augmix, aligned=True)
    rolled = aligned(np.random.default_rng(seed), np.roll(IMAGE, 5, 0))
    np.testing.assert_array_equal(
        rolled, np.roll(aligned(np.random.default_rng(seed), IMAGE), 5, 0)
    )


@pytest.mark.parametrize("name", ["color", "contrast", "brightness", "sharpness"])
@given(level=st.floats(0.1, 3), sign=st.sampled_from([1, -1]))
def test_extended_augmix_operation_matches_formula(name, level, sign):
    pixels = np.float64(IMAGE)
    grey = (pixels @ [0.299, 0.587, 0.114])[..., None].round()
    kernel = np.float64([[1, 1, 1], [1, 5, 1], [1, 1, 1]])[..., None] / 13
    smoothed = pixels.copy()
    smoothed[1:-1, 1:-1] = ndimage.correlate(pixels, kernel)[1:-1, 1:-1].round()
    bases = {"color": grey, "contrast": grey.mean().round(), "brightness": 0, "sharpness": smoothed}
    expected = bases[name] + (0.1 + 0.18 * level) * (pixels - bases[name])
    result = augmentations._apply_augmix_operation(Image.fromarray(IMAGE), name, level, sign)
    np.testing.assert_allclose(result, expected, atol=1, rtol=0)  # Pillow truncates to uint8.


def test_noise2net_adds_four_standardised_fields():
    differences = [
        augmentations.apply_noise2net(np.random.default_rng(i), IMAGE) - IMAGE / 255
        for i in range(30)
    ]
    np.testing.assert_allclose(np.mean(differences, (1, 2)), 0, atol=1e-5)
    assert np.std(differences) == pytest.approx(
        2 * 0.57 * 0.226, rel=0.15
    )  # √4 · ε · ImageNet's std


@given(seeds, st.integers(1, 40), st.integers(1, 40))
def test_crops_have_the_requested_size(seed, height, width):
    rng, image = np.random.default_rng(seed), np.full((height, width, 3), 9, np.uint8)
    np.testing.assert_array_equal(
        augmentations.crop_and_flip_image(rng, image, 8, (0.08, 1)), np.full((8, 8, 3), 9)
    )
    assert augmentations.shift_and_flip_image(rng, image).shape == image.shape
