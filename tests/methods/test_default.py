"""The default method, on streams of demo images where the published methods raise the error."""

import functools

import chex
import jax
import numpy as np
import optax
import pytest

import tecajax
from tecajax import methods
from tecajax.data.datasets.fashion_mnist import open_demo
from tecajax.models.normalization import Normalization
from tests import toy

DEMO = open_demo("train")
IMAGES = np.stack([DEMO.read(name).image for name in DEMO.names])
LABELS = np.array([int(DEMO.get_class_name(name)) for name in DEMO.names])
BRIGHT = (100 + 0.6 * IMAGES).astype(np.uint8)
SORTED = np.argsort(LABELS[:960], kind="stable")
MIXED = np.arange(320)


@functools.cache
def load_demo_model():
    return tecajax.load_classifier("demo")


@functools.cache
def init_default_state():
    return tecajax.init(methods.default(), load_demo_model())


def run_batches(state, images, batch_size=32):
    return toy.run_stream(state, images.reshape(-1, batch_size, 32, 32, 3))


def measure_stream_error(state, images, indices, batch_size=32):
    logits = run_batches(state, images[indices], batch_size)[1].logits
    return 100 * np.mean(logits.argmax(-1).ravel() != LABELS[indices])


def measure_source_error(images, indices):
    return measure_stream_error(tecajax.init(methods.source(), load_demo_model()), images, indices)


@pytest.mark.parametrize("batch_size", [1, 32])
@pytest.mark.parametrize(
    "indices", [MIXED, SORTED, np.flatnonzero(LABELS == 7)[:160]], ids=["mixed", "sorted", "one"]
)
def test_error_on_clean_images_is_within_one_point_of_source(indices, batch_size):
    assert (
        measure_stream_error(init_default_state(), IMAGES, indices, batch_size)
        <= measure_source_error(IMAGES, indices) + 1
    )


@pytest.mark.parametrize("label", range(10))
def test_error_on_each_single_class_is_within_one_point_of_source(label):
    indices = np.flatnonzero(label == LABELS)[:96]
    assert (
        measure_stream_error(init_default_state(), IMAGES, indices)
        <= measure_source_error(IMAGES, indices) + 1
    )


@pytest.mark.parametrize("batch_size", [1, 32])
def test_error_under_shift_drops_after_four_windows(batch_size):
    state, indices = run_batches(init_default_state(), BRIGHT[-256:], batch_size)[0], MIXED[:128]
    assert (
        measure_stream_error(state, BRIGHT, indices, batch_size)
        < measure_source_error(BRIGHT, indices) / 3
    )


def test_blank_frames_leave_state_unchanged():
    state, _ = run_batches(init_default_state(), BRIGHT[:96])
    blanks = np.broadcast_to(np.uint8([0, 128, 255]), (32, 32, 32, 3))
    after, info = tecajax.adapt_step(state, blanks)
    chex.assert_trees_all_equal(after.replace(step=state.step), state)
    assert info.valid.all() and np.isfinite(info.logits).all()

    is_valid = np.arange(32) >= 5
    mixed = np.where(is_valid[:, None, None, None], BRIGHT[96:128], blanks)
    toy.assert_close(
        tecajax.adapt_step(state, mixed)[0], tecajax.adapt_step(state, mixed, is_valid)[0]
    )


def test_restart_recovers_from_collapse():
    state, _ = run_batches(init_default_state(), BRIGHT[:128])
    collapsed = state.replace(params=jax.tree.map(lambda x: x * 0 + 0.01, state.params))
    _, infos = run_batches(collapsed, BRIGHT[128:448])
    assert infos.restarted[:2].any() and infos.trust[-1] > 0.9
    assert np.mean(infos.logits[-3:].argmax(-1).ravel() != LABELS[352:448]) < 0.2


def test_export_returns_trusted_model():
    trusted = tecajax.export(run_batches(init_default_state(), BRIGHT[MIXED])[0])
    assert np.mean(trusted(BRIGHT[-320:]).argmax(-1) != LABELS[-320:]) < 0.2
    untrusted = tecajax.export(run_batches(init_default_state(), IMAGES[SORTED[:64]])[0])
    chex.assert_trees_all_equal(untrusted.variables, load_demo_model().variables)


def test_pooled_statistics_equal_those_of_concatenated_batches():
    def compute_statistics(model, images, normalization):
        statistics = model.apply(images / np.float32(255), normalization).batch_stats
        return model.with_batch_stats(statistics), statistics["BatchNorm_0"]

    images = np.concatenate([toy.STREAM[0], toy.STREAM[0][:4] // 3])
    before, _ = compute_statistics(toy.build_classifier(), images[:16], Normalization("batch"))
    pooled = compute_statistics(before, images[16:], Normalization("pooled", batch_weight=4 / 20))[
        1
    ]
    toy.assert_close(
        pooled, compute_statistics(before, images, Normalization("batch"))[1], atol=1e-5
    )


def test_collapse_is_distinguished_from_single_class_stream():
    def detect_collapses(state, images):
        watch, flags = tecajax.CollapseWatch(load_demo_model()), []
        for batch in images.reshape(-1, 32, 32, 32, 3):
            state, info = tecajax.adapt_step(state, batch)
            flags.append(watch(batch, info))
        return flags, info

    flags, info = detect_collapses(
        tecajax.init(methods.tent(optimizer=optax.adam(0.5)), load_demo_model()), IMAGES[:640]
    )
    assert flags[-1] and not flags[0] and info.top_share > 0.6
    for method in (methods.default(), methods.source()):
        flags, info = detect_collapses(
            tecajax.init(method, load_demo_model()), IMAGES[LABELS == 1][:160]
        )
        assert not any(flags) and info.top_share > 0.9
