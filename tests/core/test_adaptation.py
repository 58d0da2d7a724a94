import functools
import itertools

import chex
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import struct
from hypothesis import given
from hypothesis import strategies as st
from jax.sharding import PartitionSpec as P

import tecajax
from tecajax import methods
from tecajax.kernels import fusion
from tecajax.methods.views import make_random_view
from tecajax.runtime import sharding
from tests import toy

CASES = [
    "source",
    "teca_bn_adapt",
    "tent_adam",
    "teca_tent_no_fbns",
    "teca_eata",
    "teca_t3a",
    "cotta",
    "rotta",
    "default",
]
IMAGES, MASKS = toy.pad_stream()


def init_state(name, learning_rate=None):
    """Initialises a golden case. "cotta" and "rotta" use their default random augmentations."""
    if name == "cotta":
        return toy.init_case(
            "cotta_plain_flip", learning_rate, augment=make_random_view, restore_prob=0.05
        )
    if name == "default":
        method = methods.default(optimizer=optax.sgd(0.05), window=16)
        return tecajax.init(method, toy.build_classifier(), enhancer=toy.build_enhancer())
    if name == "rotta":
        return toy.init_case("rotta_flip", learning_rate, augment=make_random_view)
    return toy.init_case(name, learning_rate)


@functools.cache
def run_directly(name, learning_rate=None):
    return toy.run_stream(init_state(name, learning_rate), IMAGES, MASKS)


def scan_stream(state):
    return jax.lax.scan(lambda s, batch: tecajax.adapt_step(s, *batch), state, (IMAGES, MASKS))


scan_states = jax.jit(jax.vmap(scan_stream))


def assert_same_results(result, expected):
    toy.assert_close((result[0].params, result[0].memory), (expected[0].params, expected[0].memory))
    toy.assert_close(result[1], expected[1])


@pytest.mark.parametrize(
    "name", ["teca_bn_adapt", "teca_t3a", "default"]
)  # The vmap test scans the other cases.
def test_scan_matches_direct_steps(name):
    assert_same_results(scan_stream(init_state(name)), run_directly(name))


@pytest.mark.parametrize(
    ("name", "init_mode"),
    [
        *itertools.product(
            ["tent_adam", "teca_eata"], ["init inside", "init first", "stacked states"]
        ),
        ("cotta", "init inside"),
        ("rotta", "stacked states"),
    ],
)
def test_vmap_over_learning_rates_matches_separate_runs(name, init_mode):
    rates = [0.0, 0.01, 0.03]
    toy.estimate_fisher(True)  # Estimated outside `vmap`.
    init_at_rate = functools.partial(init_state, name)
    if init_mode == "init inside":
        results = jax.vmap(lambda rate: scan_stream(init_at_rate(rate)))(jnp.array(rates))
    elif init_mode == "init first":
        results = scan_states(jax.vmap(init_at_rate)(jnp.array(rates)))
    else:
        results = scan_states(jax.tree.map(lambda *x: np.stack(x), *map(init_at_rate, rates)))
    results = jax.device_get(results)
    for index, rate in enumerate(rates):
        assert_same_results(
            jax.tree.map(lambda x, i=index: x[i], results), run_directly(name, rate)
        )
    assert not np.allclose(results[1].logits[0], results[1].logits[2], atol=1e-2)


@pytest.mark.parametrize("name", CASES)
def test_pmap_on_four_devices_matches_one_device(name):
    """In the last batch, two of the devices hold only padding."""
    step = functools.partial(tecajax.adapt_step, axis_name="devices")
    step = jax.pmap(step, "devices", devices=jax.devices("cpu"))
    replicated = jax.tree.map(lambda x: np.stack([x] * 4), init_state(name))
    state, infos = toy.run_stream(
        replicated, IMAGES.reshape(8, 4, 4, 16, 16, 3), MASKS.reshape(8, 4, 4), step
    )
    infos = jax.tree.map(
        lambda x: x[:, 3] if x.ndim == 2 else x.reshape(8, 16, *x.shape[3:]), infos
    )
    for device in range(4):
        replica = jax.tree.map(lambda x, d=device: x[d], jax.device_get(state))
        assert_same_results((replica, infos), run_directly(name))


@functools.cache
def build_shard_map_step(shift=False):
    mesh = jax.sharding.Mesh(jax.devices("cpu"), ("data",))
    info = tecajax.Info(*[P("data")] * 4, *[P()] * 8, P("data") if shift else None)
    step = functools.partial(tecajax.adapt_step, axis_name="data")
    specs = {"in_specs": (P(), P("data"), P("data")), "out_specs": (P(), info)}
    return jax.jit(jax.shard_map(step, mesh=mesh, **specs))


def step_with_auto_sharding(state, images, mask):
    batch = sharding.read_sharded_batch(lambda image: [image], list(images[mask]), len(mask))
    return tecajax.adapt_step(sharding.replicate_tree(state), *batch)


@pytest.mark.parametrize("name", ["teca_eata", "cotta", "rotta"])
def test_shard_map_matches_one_device(name):
    assert_same_results(
        toy.run_stream(init_state(name), IMAGES, MASKS, build_shard_map_step()), run_directly(name)
    )


@pytest.mark.parametrize("name", CASES)
def test_auto_sharding_matches_one_device(name, use_all_devices):
    use_all_devices()
    assert_same_results(
        toy.run_stream(init_state(name), IMAGES, MASKS, step_with_auto_sharding), run_directly(name)
    )


@pytest.mark.parametrize("name", ["sar", "deyo", "roid", "cmf", "rdumb", "lame"])
def test_padded_shard_map_matches_one_unpadded_device(name):
    factory = getattr(methods, name)
    method = factory() if name == "lame" else factory(optimizer=optax.sgd(0.05))
    run = functools.partial(toy.run_stream, tecajax.init(method, toy.build_classifier()))
    state, infos = run(IMAGES[[7, 7]], MASKS[[7, 7]], build_shard_map_step())
    expected_state, expected = run([toy.STREAM[7]] * 2)
    toy.assert_close((state, infos.logits[:, :5]), (expected_state, expected.logits))


def test_chunked_wide_layers_on_four_devices_match_one_device(use_all_devices, monkeypatch):
    """The golden networks are too narrow for Winograd's algorithm, and too small for chunks."""
    use_all_devices()
    monkeypatch.setattr(fusion, "MAX_TEMPORARY_SIZE", 40_000)
    layers = [nn.Conv(32, (3, 3)), nn.Conv(32, (3, 3)), nn.BatchNorm(True), nn.tanh]
    classifier = toy.wrap_module(nn.Sequential([*layers, lambda x: x.mean((1, 2)), nn.Dense(4)]))
    method = methods.tent(optimizer=optax.sgd(0.1), trainable=tecajax.trainable.everything)
    run = functools.partial(
        toy.run_stream, tecajax.init(method, classifier), IMAGES[-2:], MASKS[-2:]
    )
    for step in (build_shard_map_step(), step_with_auto_sharding):
        assert_same_results(run(step), run())


@pytest.mark.parametrize("name", CASES)
def test_padding_does_not_affect_state_or_logits(name):
    before, _ = toy.run_stream(init_state(name), toy.STREAM[:7])
    state, info = tecajax.adapt_step(before, toy.STREAM[7])
    padded_state, padded_infos = run_directly(name)
    toy.assert_close(padded_state, state, atol=1e-5)
    toy.assert_close(padded_infos.logits[-1, :5], info.logits, atol=1e-5)


def test_padded_batches_and_new_states_reuse_one_compilation(compilations):
    """Other hyperparameters, and equal copies of modules and optimisers, share one program."""
    first, second = toy.init_case("teca_eata"), toy.init_case("teca_eata", learning_rate=0.02)
    padded_batches = [tecajax.pad_batch(toy.STREAM[0][:row_count], 11) for row_count in (3, 10)]
    compilations.clear()
    first, _ = tecajax.adapt_step(first, toy.STREAM[0][:11])
    assert len(compilations) == 1
    for state, batch in zip((first, second), padded_batches, strict=True):
        tecajax.adapt_step(state, *batch)
    assert len(compilations) == 1


@given(
    mask=st.lists(st.booleans(), min_size=16, max_size=16),
    fill_value=st.sampled_from([np.nan, np.inf, -np.inf, 0.0, 1.0]),
)
def test_masked_and_non_finite_rows_do_not_affect_results(mask, fill_value):
    state, mask = run_directly("teca_tent_no_fbns")[0], np.array(mask)
    images = toy.STREAM[0] / np.float32(255)
    expected = tecajax.adapt_step(state, images, mask)
    filled = np.where(mask[:, None, None, None], images, np.float32(fill_value))
    chex.assert_trees_all_equal(tecajax.adapt_step(state, filled, mask), expected)
    if not np.isfinite(fill_value):
        chex.assert_trees_all_equal(tecajax.adapt_step(state, filled), expected)
    np.testing.assert_array_equal(expected[1].valid, mask)


@pytest.mark.parametrize("name", CASES)
def test_fully_masked_batch_leaves_state_unchanged(name):
    state = run_directly(name)[0]
    after, info = tecajax.adapt_step(state, toy.STREAM[0], np.zeros(16, bool))
    chex.assert_trees_all_equal(after, state)
    chex.assert_tree_all_finite(info)


def test_non_finite_update_is_skipped():
    state = toy.init_case("tent_momentum", learning_rate=np.inf)
    after, info = tecajax.adapt_step(state, toy.STREAM[0])
    assert not info.updated
    chex.assert_trees_all_equal(after.replace(step=state.step, averages=state.averages), state)


@pytest.mark.parametrize("name", CASES)
def test_reset_equals_init(name):
    chex.assert_trees_all_equal(tecajax.reset(run_directly(name)[0]), init_state(name), strict=True)


def test_step_is_pure_and_does_not_copy_frozen_arrays():
    state = toy.init_case("teca_eata")
    first, second = (tecajax.adapt_step(state, toy.STREAM[0]) for _ in range(2))
    chex.assert_trees_all_equal(first, second)
    pairs = zip(*(jax.tree.leaves((s.frozen, s.method)) for s in (state, first[0])), strict=True)
    assert all(old is new for old, new in pairs)


@pytest.mark.parametrize("name", ["teca_eata", "teca_t3a", "cotta", "rotta"])
def test_predict_matches_adapt_step_logits(name):
    state = run_directly(name)[0]
    _, info = tecajax.adapt_step(state, toy.STREAM[0])
    toy.assert_close(tecajax.predict(state, toy.STREAM[0]), info.logits, atol=1e-5)


def test_info_metrics_match_their_definitions():
    _, info = tecajax.adapt_step(toy.init_case("teca_eata"), IMAGES[7], MASKS[7])
    probs = np.asarray(jax.nn.softmax(info.logits[:5]), np.float64)
    assert info.entropy == pytest.approx(-(probs * np.log(probs)).sum(1).mean(), abs=1e-5)
    assert info.confidence == pytest.approx(probs.max(1).mean(), abs=1e-5)
    assert info.diversity == pytest.approx(-probs.mean(0) @ np.log(probs.mean(0)), abs=1e-5)


@pytest.mark.parametrize("row_count", [1, 4])
def test_constant_images_give_finite_logits(row_count):
    models = tecajax.load_classifier("demo"), tecajax.load_enhancer("demo")
    state = tecajax.init(methods.tent(), models[0], enhancer=models[1], fbns=False)
    batches = [np.full((row_count, 32, 32, 3), value, np.uint8) for value in (0, 128, 255)]
    chex.assert_tree_all_finite(toy.run_stream(state, batches))


def test_trainable_selects_the_updated_parameters():
    method = methods.tent(optimizer=optax.sgd(0.1), trainable=lambda p: p.layer == "Dense")
    state = tecajax.init(method, toy.build_classifier(), enhancer=toy.build_enhancer())
    after, _ = tecajax.adapt_step(state, toy.STREAM[0])
    assert jax.tree.map(np.array_equal, state.params, after.params) == {
        "classifier": {"Dense_0": {"bias": False, "kernel": False}}
    }


def test_init_rejects_method_with_nothing_to_adapt():
    linear = toy.wrap_module(nn.Sequential([lambda x: x.mean((1, 2)), nn.Dense(3)]))
    with pytest.raises(tecajax.InputError, match="no parameter to adapt"):
        tecajax.init(methods.tent(), linear)
    with pytest.raises(tecajax.InputError, match="no BatchNorm"):
        tecajax.init(methods.bn_adapt(), linear)
    with pytest.raises(tecajax.InputError, match="call a factory"):
        tecajax.init(methods.tent, linear)


class MisshapenMethod(tecajax.Method):
    field: str = struct.field(pytree_node=False)

    def loss(self, params, memory, batch):
        outputs, loss, selected = batch.forward(params), jnp.zeros(()), batch.mask
        if self.field == "logits":
            outputs = outputs._replace(logits=outputs.logits[:, :1])
        elif self.field == "selected":
            selected = selected[:, None]
        else:
            loss = loss[None]
        return loss, tecajax.Outcome(outputs, selected)


@pytest.mark.parametrize("field", ["loss", "logits", "selected"])
def test_misshapen_method_result_fails_at_trace_time(field):
    state = tecajax.init(MisshapenMethod(field=field), toy.build_classifier())
    with pytest.raises(AssertionError, match=f"{field} of MisshapenMethod"):
        tecajax.adapt_step(state, IMAGES[0])
