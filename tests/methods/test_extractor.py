"""TTTFlow, TTT and TTT++, against plain loops written from their definitions."""

import functools

import chex
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import tecajax
from tecajax import methods
from tecajax.core.auxiliary import build_auxiliary_model, find_feature_spec
from tecajax.methods.contrastive import Moments, compute_contrastive_loss, make_view_pairs
from tecajax.methods.ttt import make_rotated_copies
from tecajax.models.model import ModelMetadata
from tecajax.networks.auxiliary.projector import Projector
from tecajax.training.heads import compute_queue_moments
from tests import toy
from tests.core.test_adaptation import IMAGES, MASKS, build_shard_map_step

PIXELS = IMAGES[0] / np.float32(255)
LAYER = "BatchNorm_0"


class Gaussian(nn.Module):
    """A flow with a Gaussian density and no coupling layers."""

    @nn.compact
    def __call__(self, x):
        return 0.5 * jnp.square(x - self.param("center", nn.initializers.ones, x.shape[-1:]))


class RotationHead(nn.Module):
    num_classes: int = 4

    @nn.compact
    def __call__(self, x):
        return nn.Dense(4)(x[:, :4].mean((1, 2)))


def build_auxiliary(module, layer=LAYER, classifier=None, **clean):
    feature_spec = find_feature_spec(classifier or toy.build_classifier(), layer, (16, 16, 3))
    variables = toy.draw_variables(module, np.zeros((1, *feature_spec.shape), np.float32))
    return build_auxiliary_model(
        module, variables | {"clean": clean}, ModelMetadata("mine", feature_spec=feature_spec)
    )


@functools.cache
def get_flow():
    return build_auxiliary(Gaussian(), mean=0.5, deviation=0.25)


@functools.cache
def init_state(name, **options):
    if name == "ttt":
        method = methods.ttt(
            build_auxiliary(RotationHead()), optimizer=optax.sgd(0.05), copies=6, **options
        )
    elif name == "ttt_plus_plus":
        rng = np.random.default_rng(0)
        clean = {
            space: compute_queue_moments(rng.random((24, size), np.float32), 8)
            for space, size in (("features", 16), ("projections", 5))
        }
        settings = {"epochs": 5, "minibatch": 2, "queue": 4, "optimizer": optax.sgd(1e-3)}
        method = methods.ttt_plus_plus(
            build_auxiliary(Projector(5), None, **clean), **settings | options
        )
    else:
        method = methods.tttflow(get_flow(), optimizer=optax.sgd(0.1, 0.9), steps=3, **options)
    enhancer = toy.build_enhancer() if name == "tttflow+teca" else None
    return tecajax.init(method, toy.build_classifier(), enhancer=enhancer)


def extract_features(params, pixels):
    """The toy classifier's first convolution and BatchNorm, in training mode."""
    x = toy.Conv(8).apply({"params": params["Conv_0"]}, pixels)
    mean, variance = x.mean((0, 1, 2)), x.var((0, 1, 2))
    y = (x - mean) / jnp.sqrt(variance + 1e-5) * params[LAYER]["scale"] + params[LAYER]["bias"]
    return y, {"mean": mean, "var": x.var((0, 1, 2), ddof=1)}


def train_and_classify(compute_loss, optimizer, head, inputs, pixels):
    source = toy.TENSORS["classifier"]
    params = ({name: source["params"][name] for name in ("Conv_0", LAYER)}, head)
    state, running = optimizer.init(params), source["batch_stats"][LAYER]
    for step_input in inputs:
        gradients, statistics = jax.jit(jax.grad(compute_loss, has_aux=True))(params, step_input)
        updates, state = optimizer.update(gradients, state, params)
        params = optax.apply_updates(params, updates)
        running = jax.tree.map(lambda old, new: 0.9 * old + 0.1 * new, running, statistics)
    model = toy.build_classifier().with_params(params[0])
    return model.with_batch_stats(source["batch_stats"] | {LAYER: running})(pixels), params


def test_tttflow_trains_extractor_and_predicts_with_running_statistics():
    center = get_flow().params["center"]

    def compute_loss(params, pixels):
        features, statistics = extract_features(params[0], pixels)
        return 0.5 * jnp.square(features - center).mean(), statistics

    optimizer = optax.chain(optax.add_decayed_weights(5e-4), optax.sgd(0.1, 0.9))
    logits, params = train_and_classify(compute_loss, optimizer, {}, [PIXELS] * 3, PIXELS)
    earlier, _ = tecajax.adapt_step(
        init_state("tttflow"), IMAGES[3]
    )  # It must not affect the next batch.
    state, info = tecajax.adapt_step(earlier, IMAGES[0])
    toy.assert_close((info.logits, state.params), (logits, {"classifier": params[0]}))
    toy.assert_close(tecajax.predict(earlier, IMAGES[0]), logits)
    toy.assert_close(tecajax.export(state)(IMAGES[0]), logits)


@pytest.mark.parametrize("option", ["online", "carry_momentum"])
def test_tttflow_option_carries_state_across_batches(option):
    _, infos = toy.run_stream(init_state("tttflow", **{option: True}), IMAGES[[0, 0]])
    toy.assert_close(
        infos.logits[0], tecajax.adapt_step(init_state("tttflow"), IMAGES[0])[1].logits
    )
    assert np.abs(infos.logits[1] - infos.logits[0]).max() > 0.01


def test_control_equals_tttflow_at_zero_learning_rate():
    zero_rate = methods.tttflow(get_flow(), optimizer=optax.sgd(0.0, 0.9), steps=3)
    logits = [
        tecajax.adapt_step(tecajax.init(method, toy.build_classifier()), IMAGES[0])[1].logits
        for method in (zero_rate, methods.tttflow_control(get_flow(), steps=3))
    ]
    toy.assert_close(*logits)
    assert np.abs(logits[0] - toy.build_classifier()(IMAGES[0])).max() > 0.01


def test_ttt_trains_on_rotated_copies_of_one_image():
    def compute_loss(params, key):
        copies, rotations = make_rotated_copies(key, PIXELS[0], 6)
        features, statistics = extract_features(params[0], copies)
        logits = RotationHead().apply({"params": params[1]}, features)
        return optax.softmax_cross_entropy_with_integer_labels(logits, rotations).mean(), statistics

    keys = jax.random.split(jax.random.fold_in(jax.random.fold_in(jax.random.key(0), 0), 1), 2)
    head = build_auxiliary(RotationHead()).params
    logits, params = train_and_classify(compute_loss, optax.sgd(0.05), head, keys, PIXELS[:1])
    state, info = tecajax.adapt_step(init_state("ttt", steps=2), PIXELS[:1])
    toy.assert_close(info.logits, logits)
    toy.assert_close(state.params, {"classifier": params[0], "auxiliary": params[1]})


def test_copy_rotation_matches_label():
    image = np.zeros((16, 16, 1), np.float32)
    image[2:5] = 1  # A band near the top.
    copies, rotations = jax.jit(make_rotated_copies, static_argnums=2)(jax.random.key(0), image, 32)
    assert set(rotations.tolist()) == {0, 1, 2, 3}
    for copy, rotation in zip(np.asarray(copies), rotations.tolist(), strict=True):
        upright = np.rot90(copy, -rotation)
        assert upright[:7].any() and not upright[7:].any()


def test_contrastive_loss_and_moment_distances_match_formulas():
    rows = np.random.default_rng(0).normal(size=(8, 3)).astype(np.float32)
    valid_rows, mask = rows[:6], np.arange(8) < 6
    units = valid_rows / np.linalg.norm(valid_rows, axis=1, keepdims=True)
    scores = np.exp(units @ units.T / 0.5)
    probs = [scores[i, i ^ 1] / (scores[i].sum() - scores[i, i]) for i in range(6)]
    expected = -0.5 / 0.07 * np.log(probs).mean()
    assert jax.jit(compute_contrastive_loss)(rows, mask) == pytest.approx(expected, rel=1e-5)

    distances = jax.jit(
        lambda: Moments.from_rows(rows, mask).compute_distances(Moments(np.ones(3), np.eye(3)))
    )()
    means, covariances = (valid_rows.mean(0) - 1) ** 2, (np.cov(valid_rows.T) - np.eye(3)) ** 2
    toy.assert_close(distances, np.float32([means.sum() / 3, covariances.sum() / 36]))


def test_paired_views_share_source_image_and_differ():
    levels = np.float32([0.1, 0.6])[:, None, None, None] + 0.05 * PIXELS[:2]
    views = np.asarray(jax.jit(make_view_pairs)(jax.random.key(0), levels))
    assert (views.mean((1, 2, 3)) > 0.3).tolist() == [False, False, True, True]
    assert not np.allclose(views[0], views[1], atol=1e-3)


def test_ttt_plus_plus_trains_from_third_epoch_and_aligns_from_fourth():
    def train_kernel(epochs, **options):
        state = init_state("ttt_plus_plus", epochs=epochs, **options)
        after, _ = tecajax.adapt_step(state, toy.STREAM[7])
        assert after.optimizer_state.steps_taken == 2 * (epochs - 2)  # Five images, two at a time.
        assert "Dense_0" not in after.params["classifier"]
        return after.params["classifier"]["Conv_0"]["kernel"]

    unaligned = {"feature_weight": 0.0, "projection_weight": 0.0}
    np.testing.assert_array_equal(train_kernel(3), train_kernel(3, **unaligned))
    assert not np.allclose(train_kernel(5), train_kernel(5, **unaligned), atol=1e-6)


@pytest.mark.parametrize("name", ["tttflow+teca", "ttt", "ttt_plus_plus"])
def test_result_is_invariant_to_padding_and_sharding(name):
    state, info = build_shard_map_step(shift="flow" in name)(init_state(name), IMAGES[7], MASKS[7])
    expected_state, expected = tecajax.adapt_step(init_state(name), toy.STREAM[7])
    assert info.updated and set(state.params) >= ({"enhancer"} if "teca" in name else set())
    toy.assert_close((state, info.logits[:5]), (expected_state, expected.logits))
    masked_state, _ = tecajax.adapt_step(expected_state, toy.STREAM[7], np.zeros(5, bool))
    chex.assert_trees_all_equal(masked_state, expected_state)


def test_shift_score_is_reported_for_method_without_flow_loss():
    state = tecajax.init(methods.bn_adapt(), toy.build_classifier(), flow=get_flow())
    _, info = tecajax.adapt_step(state, IMAGES[7], MASKS[7])
    features = toy.build_classifier().apply(IMAGES[7] / np.float32(255), taps=(LAYER,)).taps[LAYER]
    losses = 0.5 * np.square(features - get_flow().params["center"]).mean((1, 2, 3))
    toy.assert_close(info.shift, (losses - 0.5) / 0.25 * MASKS[7])


def test_mismatched_auxiliary_model_raises_with_names():
    with pytest.raises(tecajax.InputError, match=r"mine .* BatchNorm_0 of Classifier .* of demo"):
        tecajax.init(methods.tttflow(get_flow()), tecajax.load_classifier("demo"))
    with pytest.raises(tecajax.InputError, match="mine is not a rotation head"):
        tecajax.init(methods.ttt(get_flow()), toy.build_classifier())


def test_flow_accepts_flat_feature_of_nnx_model():
    rngs = nnx.Rngs(0)
    layers = lambda x: x.mean((1, 2)), nnx.Linear(3, 6, rngs=rngs), nnx.Linear(6, 4, rngs=rngs)
    classifier = tecajax.from_nnx(nnx.Sequential(*layers))
    method = methods.tttflow(
        build_auxiliary(Gaussian(), "layers/1", classifier, mean=0.0, deviation=1.0)
    )
    state, info = tecajax.adapt_step(tecajax.init(method, classifier), IMAGES[0])
    assert info.updated and list(state.params["classifier"]["layers"]) == ["1"]
