import functools

import chex
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.flatten_util import ravel_pytree
from jax.sharding import PartitionSpec as P

import tecajax
from tecajax import methods
from tecajax.core import pipeline
from tecajax.core.transforms import get_teacher_params
from tests import toy


def flatten_tree(tree):
    return np.asarray(ravel_pytree(tree)[0])


def test_restore_resets_expected_fraction_and_preserves_teacher_and_momentum():
    fresh = toy.init_case("teca_cotta_flip")
    images, masks = toy.pad_stream()
    state, _ = toy.run_stream(fresh, images[:3], masks)

    def run_step(probability, **changes):
        method = state.method.replace(restore_prob=jnp.asarray(probability))
        return tecajax.adapt_step(state.replace(method=method, **changes), images[3], masks[3])[0]

    def is_restored(after):
        return np.isclose(flatten_tree(after.params), flatten_tree(fresh.params), rtol=0, atol=1e-9)

    baseline, partial = run_step(0.0), run_step(0.25)
    is_updated = ~np.isclose(
        flatten_tree(baseline.params), flatten_tree(fresh.params), rtol=0, atol=1e-6
    )
    assert is_restored(partial)[is_updated].mean() == pytest.approx(0.25, abs=0.04)
    np.testing.assert_array_equal(
        *(flatten_tree(s.params)[~is_restored(partial)] for s in (partial, baseline))
    )
    chex.assert_trees_all_equal(partial.optimizer_state, baseline.optimizer_state)
    toy.assert_close(run_step(1.0).params, fresh.params, atol=1e-7)
    assert not np.array_equal(
        flatten_tree(get_teacher_params(partial.optimizer_state)), flatten_tree(fresh.params)
    )

    next_step = run_step(0.25, step=state.step + 1)
    assert (is_restored(partial) & is_restored(next_step))[is_updated].mean() == pytest.approx(
        0.25**2, abs=0.03
    )


def test_chunked_forward_pass_matches_official_code(monkeypatch):
    monkeypatch.setattr(pipeline, "MAX_UNCHUNKED_BATCH_ELEMENTS", 0)
    mesh, expected = (
        jax.sharding.Mesh(jax.devices("cpu")[:1], "data"),
        toy.EXPECTED["teca_cotta_flip"],
    )

    @jax.jit
    @functools.partial(
        jax.shard_map, mesh=mesh, in_specs=(P(), P("data"), P("data")), out_specs=P()
    )
    def run_step(state, images, mask):
        return tecajax.adapt_step(state, images, mask, axis_name="data")[0], 0

    state, _ = toy.run_stream(toy.init_case("teca_cotta_flip"), *toy.pad_stream(), run_step)
    toy.assert_close(state.params, {role: net["params"] for role, net in expected["final"].items()})


class IdentityEnhancer(nn.Module):
    @nn.compact
    def __call__(self, x):
        return x * self.param("gain", nn.initializers.ones, ())


def test_teca_equals_base_method_when_no_enhanced_image_is_selected():
    without_teca = toy.init_case("cotta_plain_flip")
    options = toy.CASES["cotta_plain_flip"]["options"] | {"augment": toy.AUGMENTATIONS["flip"]}
    method = methods.cotta(optimizer=optax.sgd(0.028, 0.9, nesterov=True), **options)
    with_teca = tecajax.init(
        method, toy.build_classifier(), enhancer=toy.wrap_module(IdentityEnhancer())
    )
    (without_teca, expected), (with_teca, infos) = (
        toy.run_stream(s, toy.STREAM[:4]) for s in (without_teca, with_teca)
    )
    assert infos.updated.all() and not infos.use_enhanced.any()
    toy.assert_close(infos.logits, expected.logits, atol=1e-5)
    toy.assert_close(with_teca.params, without_teca.params | {"enhancer": {"gain": 1.0}}, atol=1e-5)


@pytest.mark.parametrize("row_count", [4, 32])
def test_views_run_only_below_threshold_with_separate_statistics(row_count):
    factors = []

    def apply_gamma(key, pixels):
        factor = jax.random.uniform(key)
        jax.debug.callback(factors.append, factor)
        return pixels**factor

    images = np.concatenate(toy.STREAM[:2])[:row_count] / np.float32(255) + 1e-3
    for threshold in (0.0, 1.0):
        method = methods.cotta(confidence_threshold=threshold, views=6, augment=apply_gamma)
        logits = np.asarray(tecajax.predict(tecajax.init(method, toy.build_classifier()), images))
        jax.effects_barrier()
        assert len(set(map(float, factors))) == 6 * threshold
    baseline = tecajax.init(methods.bn_adapt(), toy.build_classifier())
    view_logits = [tecajax.predict(baseline, images ** np.float32(factor)) for factor in factors]
    toy.assert_close(logits, np.mean(view_logits, 0))


def test_default_threshold_depends_on_class_count():
    thresholds = [
        methods.cotta().resolve({}, n).confidence_threshold for n in (2, 10, 100, 1000, 5000)
    ]
    assert thresholds == pytest.approx([0.92, 0.92, 0.72, 0.1, 0.1])


@pytest.mark.parametrize("options", [{"views": 0}, {"views": 2.5}, {"restore_prob": 1.5}])
def test_out_of_range_option_raises(options):
    with pytest.raises(tecajax.InputError, match=next(iter(options))):
        methods.cotta(**options)
