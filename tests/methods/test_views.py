import colorsys
import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from safetensors.numpy import load_file

import tecajax
from tecajax.methods import views
from tests import toy

VECTORS = load_file(toy.GOLDEN / "augment.safetensors")
apply_view = jax.jit(views.apply_view)


def make_parameters(order=tuple(views.COLOR_RANGES), **overrides):
    values = dict.fromkeys([*views.COLOR_RANGES, "scale"], 1) | {"sigma": 0.001, "flip": False}
    values |= dict.fromkeys(["hue", "angle", "shift_x", "shift_y"], 0) | overrides
    return views.ViewParameters(
        colors=np.float32([values[name] for name in views.COLOR_RANGES]),
        order=np.int32([list(views.COLOR_RANGES).index(name) for name in order]),
        shift=np.float32([values["shift_y"], values["shift_x"]]),
        flip=np.bool(values["flip"]),
        **{name: np.float32(values[name]) for name in ("angle", "scale", "sigma")},
    )


@pytest.mark.parametrize("index", range(3))
def test_view_matches_official_code(index):
    parameters = make_parameters(**json.loads((toy.GOLDEN / "augment.json").read_text())[index])
    view = apply_view(parameters, VECTORS["image"][None] / np.float32(255))
    toy.assert_close(view[0], VECTORS[f"output/{index}"].reshape(32, 32, 3))


@given(color=st.tuples(*[st.integers(0, 4)] * 3), turns=st.floats(-0.06, 0.06))
def test_hue_matches_hsv_including_ties_and_greys(color, turns):
    rgb = np.float32(color) / 4
    hue, *rest = colorsys.rgb_to_hsv(*rgb.tolist())
    view = apply_view(make_parameters(hue=turns), np.broadcast_to(rgb, (1, 2, 2, 3)))
    toy.assert_close(view[0, 0, 0], np.array(colorsys.hsv_to_rgb((hue + turns) % 1, *rest)), 1e-5)


def test_shift_of_non_square_grey_image_repeats_edge():
    image = np.random.default_rng(0).random((2, 5, 9, 1), np.float32)
    expected = np.pad(image, ((0, 0), (1, 0), (0, 2), (0, 0)), "edge")[:, :5, 2:][:, :, ::-1]
    toy.assert_close(
        apply_view(make_parameters(shift_y=1, shift_x=-2, flip=True), image), expected, 1e-5
    )


def test_sampled_parameters_cover_published_ranges():
    keys = jax.random.split(jax.random.key(0), 4000)
    samples = jax.jit(jax.vmap(lambda key: views.sample_view_parameters(key, 224, 32)))(keys)
    values = np.column_stack(
        [samples.colors, samples.angle, samples.shift, samples.scale, samples.sigma]
    )
    ranges = [(0.6, 1.4), (0.7, 1.3), (0.5, 1.5), (-0.06, 0.06), (0.7, 1.3), (-15, 15)]
    low, high = np.transpose([*ranges, (-28, 28), (-4, 4), (0.9, 1.1), (0.001, 0.5)])
    np.testing.assert_allclose((values.min(0) - low) / (high - low), 0, atol=0.005)
    np.testing.assert_allclose((values.max(0) - low) / (high - low), 1, atol=0.005)
    assert len(np.unique(samples.order, axis=0)) == 120 and 0.47 < samples.flip.mean() < 0.53


def test_images_of_a_batch_differ_only_in_noise():
    pair = np.stack([VECTORS["image"]] * 2) / np.float32(510) + 0.25
    first, second = jax.jit(views.make_random_view)(jax.random.key(0), pair)
    assert np.std(first - second) == pytest.approx(0.005 * np.sqrt(2), rel=0.1)
    with pytest.raises(tecajax.InputError, match="your own augment="):
        views.make_random_view(jax.random.key(0), jnp.zeros((1, 8, 8, 4)))
