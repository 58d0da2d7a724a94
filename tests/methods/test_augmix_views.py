"""MEMO's views against Pillow and torchvision's definition of a random resized crop."""

import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageOps

from tecajax.methods import augmix_views

HEIGHT, WIDTH = 64, 96
apply_operation = jax.jit(augmix_views.apply_operation)


def apply_with_pillow(image, name, strength, sign):
    options = {"resample": Image.Resampling.BILINEAR, "fillcolor": 128}
    shear = sign * 0.03 * strength
    matrices = {
        "shear_x": (1, shear, 0, 0, 1, 0),
        "shear_y": (1, 0, 0, shear, 1, 0),
        "translate_x": (1, 0, sign * int(strength * WIDTH / 30), 0, 1, 0),
        "translate_y": (1, 0, 0, 0, 1, sign * int(strength * HEIGHT / 30)),
    }
    if name in matrices:
        return image.transform(image.size, Image.Transform.AFFINE, matrices[name], **options)
    if name == "rotate":
        return image.rotate(sign * int(3 * strength), **options)
    arguments = {"posterize": [4], "solarize": [256 - int(25.6 * strength)]}
    return getattr(ImageOps, name)(image, *arguments.get(name, []))


@pytest.mark.parametrize("name", augmix_views.OPERATIONS)
@given(st.integers(0, 2**32 - 1))
def test_operation_matches_pillow_within_one_level(name, seed):
    rng = np.random.default_rng(seed)
    image = rng.integers(rng.integers(100, size=3), [256, 200, 101], (HEIGHT, WIDTH, 3), np.uint8)
    strength, sign = rng.uniform(0.1, 1), int(rng.choice([-1, 1]))
    index = augmix_views.OPERATIONS.index(name)
    actual = apply_operation(np.float32(image), index, strength, sign)
    expected = np.asarray(apply_with_pillow(Image.fromarray(image), name, strength, sign))
    errors = abs(np.asarray(actual) - expected)
    # A source position within rounding error of the border may be on either side of it.
    assert (errors > 1).any(-1).sum() <= 1 and errors.mean() < 0.1


def test_resized_crops_cover_published_areas_and_aspect_ratios():
    coordinates = np.float32(np.indices((HEIGHT, WIDTH)).transpose(1, 2, 0))
    keys = jax.random.split(jax.random.key(0), 256)
    crop_image = jax.vmap(augmix_views.crop_and_resize, (0, None))
    crops = np.asarray(jax.jit(crop_image)(keys, coordinates))
    first, last = crops[:, 0, 0], crops[:, -1, -1]
    heights, widths = (last - first + 1).T
    areas, ratios = heights * widths / (HEIGHT * WIDTH), widths / heights
    assert 0.07 < areas.min() < 0.1 and areas.max() > 0.8
    assert 0.72 < ratios.min() < 0.78 and 1.28 < np.quantile(ratios, 0.99) < 1.38
    np.testing.assert_array_equal([first.min(0), last.max(0)], [[0, 0], [HEIGHT - 1, WIDTH - 1]])


def test_views_of_one_image_differ_and_stay_in_range():
    image = np.random.default_rng(0).uniform(0.5, 1, (1, 16, 16, 1)).astype(np.float32)
    views = jax.jit(augmix_views.make_shifted_views)(jax.random.key(0), image.repeat(32, 0))
    views = np.asarray(views)
    assert len(np.unique(views, axis=0)) == 32 and 0 <= views.min() <= views.max() <= 1 + 1e-6
    assert 0.5 < views.mean() < 0.75  # The mixture's weights sum to 1, and the padding is black.
