"""An enhancer's stream statistics under masks, sharding, saving and export."""

import functools

import chex
import flax.linen as nn
import jax
import numpy as np
import optax
import pytest
from hypothesis import given
from hypothesis import strategies as st

import tecajax
from tecajax import methods
from tecajax.models.normalization import STREAM_WINDOW
from tecajax.networks.enhancers import spectrum
from tests import toy
from tests.core.test_adaptation import IMAGES, MASKS, build_shard_map_step, step_with_auto_sharding


class Enhancer(nn.Module):
    @nn.compact
    def __call__(self, x):
        x = spectrum.SpectrumMatching(name="spectrum")(x)
        return x + 0.1 * nn.LayerNorm()(x)


@functools.cache
def build_enhancer():
    """Returns an enhancer whose clean reference images are sharper than the stream's."""
    sharp = np.random.default_rng(0).random((8, 16, 16, 3), np.float32)
    variables = jax.jit(Enhancer().init)(jax.random.key(0), sharp)
    clean = {"spectrum": {"description": jax.jit(spectrum.describe_spectrum)(sharp).mean(0)}}
    return tecajax.from_flax(Enhancer(), variables | {"clean": clean})


def init_state(has_optimizer=False, **options):
    method = methods.tent(optimizer=optax.sgd(0.05)) if has_optimizer else methods.source()
    return tecajax.init(method, toy.build_classifier(), enhancer=build_enhancer(), **options)


def get_stream_mean(state):
    (values,) = jax.tree.leaves(state.stream)
    return values


@given(
    mask=st.lists(st.booleans(), min_size=16, max_size=16),
    fill_value=st.sampled_from(["masked", np.nan, 0.0, 0.7]),
)
def test_stream_mean_averages_only_valid_non_blank_images(mask, fill_value):
    mask, pixels = np.array(mask), IMAGES[1] / np.float32(255)
    before, _ = tecajax.adapt_step(init_state(), IMAGES[0] / np.float32(255))
    if fill_value == "masked":
        after, _ = tecajax.adapt_step(before, pixels, mask)
    else:
        filled = np.where(mask[:, None, None, None], pixels, np.float32(fill_value))
        after, _ = tecajax.adapt_step(before, filled)
    rows = (
        jax.jit(spectrum.describe_spectrum)(pixels)
        - build_enhancer().variables["clean"]["spectrum"]["description"]
    )
    change = np.asarray(rows - get_stream_mean(before))[mask].sum(0) / STREAM_WINDOW
    toy.assert_close(get_stream_mean(after), get_stream_mean(before) + change)


def test_large_batch_replaces_stream_mean():
    large_batch = np.concatenate(IMAGES[:5]) / np.float32(255)
    update_stream = jax.jit(tecajax.Model.update_stream_statistics)
    fresh, used = (
        update_stream(build_enhancer(), large_batch),
        update_stream(update_stream(build_enhancer(), 0.2 * large_batch), large_batch),
    )
    toy.assert_close(used.stream, fresh.stream)


def test_stream_mean_is_independent_of_device_count(use_all_devices):
    use_all_devices()
    run = functools.partial(toy.run_stream, init_state(has_optimizer=True), IMAGES[-2:], MASKS[-2:])
    expected, infos = run()
    assert not np.allclose(
        *(jax.tree.leaves(s.params["enhancer"])[0] for s in (expected, init_state(True)))
    )
    for step in (build_shard_map_step(), step_with_auto_sharding):
        state, other = run(step)
        toy.assert_close((state, other.logits), (expected, infos.logits))


def test_stream_mean_is_saved_exported_and_reset(tmp_path):
    state, infos = toy.run_stream(init_state(), IMAGES[:3] / np.float32(255))
    tecajax.save(tmp_path / "state", state)
    chex.assert_trees_all_equal(tecajax.restore(tmp_path / "state", init_state()), state)
    chex.assert_trees_all_equal(tecajax.reset(state), init_state())

    tecajax.save_model(path := tmp_path / "model.safetensors", tecajax.export(state))
    exported = tecajax.load_classifier(path, like=tecajax.export(init_state()))
    assert infos.use_enhanced[-1].any()
    toy.assert_close(exported(IMAGES[2]), infos.logits[-1])
    assert np.abs(tecajax.enhance(state, IMAGES[2]) - build_enhancer()(IMAGES[2])).max() > 0.05


@pytest.mark.parametrize(("update", "has_stream"), [("classifier", False), ("enhancer", True)])
def test_frozen_enhancer_has_no_stream_statistics(update, has_stream):
    assert (init_state(update=update).stream is not None) == has_stream
