"""`export` of the default method is based on the run, not on its last batch."""

import functools

import jax
import numpy as np
import optax
import pytest

import tecajax
from tecajax import methods
from tecajax.core.export import is_unadapted
from tests import toy
from tests.methods.test_default import (
    BRIGHT,
    IMAGES,
    LABELS,
    SORTED,
    init_default_state,
    load_demo_model,
    run_batches,
)

NOISY = (IMAGES + np.random.default_rng(1).normal(0, 45, IMAGES.shape)).clip(0, 255)
NOISY = NOISY.astype(np.uint8)
BLANK = np.zeros((256, 32, 32, 3), np.uint8)
EVALUATION_COUNT = 320


def measure_error(classifier, images):
    """Returns the error in percent on the last images, which are in none of the streams."""
    logits = load_demo_model().replace(variables=classifier.variables)(images[-EVALUATION_COUNT:])
    return 100 * np.mean(logits.argmax(-1) != LABELS[-EVALUATION_COUNT:])


def select_class(images, label, count):
    indices = np.flatnonzero(LABELS[:-EVALUATION_COUNT] == label)
    return images[np.resize(indices, count)]


@functools.cache
def run_first_part(pixel_bytes, batch_size):
    return run_batches(init_default_state(), np.frombuffer(pixel_bytes, np.uint8), batch_size)[0]


def run_parts(first_part, *other_parts, batch_size=32):
    """Returns the state after a stream. Streams with the same `first_part` share its run."""
    state = run_first_part(first_part.tobytes(), batch_size)
    return run_batches(state, np.concatenate(other_parts), batch_size)[0] if other_parts else state


# Each case: the shift to evaluate on, and the parts of the stream.
CASES = {
    "one-class tail": (BRIGHT, BRIGHT[:320], select_class(BRIGHT, 1, 64)),
    "long one-class tail": (BRIGHT, BRIGHT[:320], select_class(BRIGHT, 7, 1024)),
    "untrusted tail": (BRIGHT, BRIGHT[:320], select_class(IMAGES, 7, 64)),
    "trusted tail of another shift": (IMAGES, IMAGES[:320], BRIGHT[320:384]),
    "one-class tail, then blank frames": (NOISY, NOISY[:320], select_class(NOISY, 7, 64), BLANK),
    "one-class head": (BRIGHT, select_class(BRIGHT, 7, 64), BRIGHT[:192]),
    "head of another shift": (BRIGHT, IMAGES[:64], BRIGHT[:256]),
    "long untrusted head": (BRIGHT, IMAGES[SORTED[:640]], BRIGHT[:384]),
    "shift ends": (IMAGES, BRIGHT[:640], IMAGES[:384]),
    "shift changes": (BRIGHT, NOISY[:640], BRIGHT[:384]),
}


@pytest.mark.parametrize("name", CASES)
def test_export_matches_regular_stream(name):
    images, *parts = CASES[name]
    regular_error = measure_error(tecajax.export(run_parts(images[:320])), images)
    assert regular_error < 20
    assert measure_error(tecajax.export(run_parts(*parts)), images) < regular_error + 3


def test_export_ignores_warmup_and_tail_at_batch_size_1():
    state = run_parts(BRIGHT[:288], batch_size=1)
    assert measure_error(tecajax.export(state), BRIGHT) < 15
    state, _ = run_batches(state, select_class(IMAGES, 7, 64), batch_size=1)
    assert measure_error(tecajax.export(state), BRIGHT) < 15


def test_export_ignores_collapse_and_restart():
    state = run_parts(BRIGHT[:320])
    collapsed = state.replace(params=jax.tree.map(lambda leaf: leaf * 0 + 0.01, state.params))
    state, infos = run_batches(collapsed, BRIGHT[320:384])
    assert infos.restarted.any()
    assert measure_error(tecajax.export(state), BRIGHT) < 15


def test_export_keeps_parameters_that_decay_to_source():
    state = run_parts(BRIGHT[:320])
    source = state.frozen.get_source_params(state.params)
    state, _ = run_batches(state, select_class(BRIGHT, 7, 64))
    decayed, _ = run_batches(state.replace(params=source), select_class(BRIGHT, 7, 512))

    def measure_change(exported_state):
        params = tecajax.export(exported_state).params
        return float(optax.tree.norm(optax.tree.sub(params, load_demo_model().params)))

    assert measure_change(decayed) == pytest.approx(measure_change(state), rel=0.2)


UNADAPTED_STREAMS = {
    "blank frames": (BLANK,),
    "never trusted": (IMAGES[SORTED[:320]],),
    "trusted head": (BRIGHT[:64], IMAGES[SORTED[:320]]),
    "trusted tail": (IMAGES[SORTED[:320]], BRIGHT[:64]),
    "shift ends": (BRIGHT[:640], IMAGES[SORTED[:384]]),
    "mild shift ends": (NOISY[:320], IMAGES[SORTED]),
}


@pytest.mark.parametrize("name", UNADAPTED_STREAMS)
def test_untrusted_run_exports_source(name):
    assert is_unadapted(run_parts(*UNADAPTED_STREAMS[name]))


@pytest.mark.parametrize(
    ("name", "before", "after"),
    [
        ("source", True, True),
        ("bn_adapt", True, False),
        ("tent_adam", True, False),
        ("cotta_plain_flip", True, False),
        ("t3a_5", False, False),
        ("teca_bn_adapt", False, False),
    ],
)
def test_is_unadapted_tracks_updates_of_other_methods(name, before, after):
    state, (images, masks) = toy.init_case(name), toy.pad_stream()
    assert is_unadapted(state) is before
    assert is_unadapted(tecajax.adapt_step(state, images[0], masks[0])[0]) is after


def test_history_averages_enhancer_stream_statistics():
    enhancer = tecajax.load_enhancer("fast-cifar")
    state = tecajax.init(methods.default(), load_demo_model(), enhancer=enhancer)
    assert is_unadapted(state)
    state, _ = run_batches(state, BRIGHT[:320])
    after, _ = run_batches(state, select_class(IMAGES, 7, 64))
    assert not is_unadapted(after)
    export_state = after.method.get_export_state(
        after.params, after.optimizer_state, after.memory, {}
    )
    exported_distance, last_distance = (
        optax.tree.norm(optax.tree.sub(stream, state.stream))
        for stream in (export_state.stream, after.stream)
    )
    assert exported_distance < last_distance / 2
