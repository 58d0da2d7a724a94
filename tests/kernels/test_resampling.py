import flax.linen as nn
import jax
import numpy as np
from hypothesis import example, given, settings
from hypothesis import strategies as st

from tecajax.kernels.resampling import max_pool, pool_max, upsample_bilinear
from tecajax.kernels.windows import Windows
from tests.kernels.reference import assert_same_function

image_sizes = st.integers(2, 11)


@settings(max_examples=15)
@given(image_sizes, image_sizes, st.sampled_from([(3, 1), (2, 0)]), st.sampled_from([1, 3, 1000]))
def test_max_pool_matches_flax_including_ties(height, width, window, levels):
    x = -np.random.default_rng(0).integers(levels, size=(2, height, width, 3)).astype(np.float32)
    size, padding = window
    assert_same_function(
        lambda x: max_pool(x, size, padding),
        lambda x: nn.max_pool(x, (size, size), (2, 2), [(padding, padding)] * 2),
        x,
    )


@settings(max_examples=5)
@given(*[st.tuples(st.integers(2, 4), st.integers(2, 3))] * 2)
@example((3, 2), (1, 4))
@example((7, 6), (1, 2))
def test_pool_max_matches_flax_for_any_windows(size, strides):
    x = -np.random.default_rng(0).integers(5, size=(2, 8, 9, 3)).astype(np.float32)
    windows = Windows(size, strides, ((1, 0), (0, 1)))
    assert_same_function(lambda x: pool_max(x, windows), lambda x: nn.max_pool(x, *windows), x)


@settings(max_examples=8)
@given(st.integers(1, 7), st.integers(1, 7))
def test_upsample_aligns_the_corners(height, width):
    x = np.random.default_rng(0).standard_normal((1, height, width, 1), np.float32)
    coordinates = np.meshgrid(
        *(np.linspace(0, n - 1, 2 * n) for n in (height, width)), indexing="ij"
    )

    def interpolate_bilinearly(x):
        return jax.scipy.ndimage.map_coordinates(x[0, ..., 0], coordinates, 1)[None, ..., None]

    assert_same_function(upsample_bilinear, interpolate_bilinearly, x)
