"""Methods against direct implementations of their formulas."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.special import softmax

import tecajax
from tecajax import methods, trainable
from tecajax.core import transforms
from tecajax.methods import views
from tecajax.methods.deyo import shuffle_tiles
from tecajax.models.normalization import Normalization
from tecajax.networks.classifiers.resnet import ResNet
from tecajax.networks.classifiers.vit import ViT
from tests import toy

IMAGES = toy.STREAM[0] / np.float32(255)


@pytest.mark.parametrize("count", [16, 3, 1])
def test_lame_matches_formula(count):
    model = toy.build_classifier()
    outputs = model.apply(IMAGES[:count])
    features, probs = np.float64(outputs.features), softmax(np.float64(outputs.output), 1)
    features /= np.linalg.norm(features, axis=1, keepdims=True)
    distances = np.linalg.norm(features[:, None] - features, axis=2)
    sigma = np.sort(distances)[:, min(count, 5) - 1].mean() or 1
    expected = probs
    for _ in range(100):
        expected = softmax(
            np.log(probs + 1e-10) + np.exp(-(distances**2) / (2 * sigma**2)) @ expected, 1
        )
    _, info = tecajax.adapt_step(tecajax.init(methods.lame(), model), IMAGES, np.arange(16) < count)
    # A float32 energy converges before a float64 one does.
    toy.assert_close(np.exp(info.logits[:count]), expected, atol=1e-3)


def test_deyo_matches_formula():
    model, learning_rate = toy.build_classifier(), 0.1
    state = tecajax.init(methods.deyo(optimizer=optax.sgd(learning_rate)), model)
    after, info = tecajax.adapt_step(state, IMAGES)

    def compute_logits(params, images):
        return model.with_params(params["classifier"]).apply(images, Normalization("batch")).output

    probs = softmax(np.float64(info.logits), 1)
    entropies = -(probs * np.log(probs)).sum(1)
    confident = np.flatnonzero(entropies < 0.5 * np.log(10))
    shuffled = shuffle_tiles(jax.random.fold_in(jax.random.key(0), 0), IMAGES, 4)[confident]
    shuffled_probs = softmax(np.float64(jax.jit(compute_logits)(state.params, shuffled)), 1)
    drops = (
        probs[confident].max(1)
        - shuffled_probs[np.arange(len(confident)), probs[confident].argmax(1)]
    )
    selected = confident[drops > 0.2]
    weights = np.exp(0.4 * np.log(10) - entropies[selected]) + np.exp(drops[drops > 0.2])
    assert 0 < len(selected) < len(confident) < 16
    np.testing.assert_array_equal(np.flatnonzero(info.selected), selected)

    def compute_loss(params):
        return (weights * tecajax.losses.entropy(compute_logits(params, IMAGES))[selected]).mean()

    gradient = jax.jit(jax.grad(compute_loss))(state.params)
    toy.assert_close(after.params, optax.tree.add_scale(state.params, -learning_rate, gradient))
    strict = state.replace(method=state.method.replace(drop_threshold=jnp.asarray(1.0)))
    assert not tecajax.adapt_step(strict, IMAGES)[1].updated


def test_tiles_are_permuted_independently_per_image():
    tiles = np.arange(16.0).reshape(4, 4).repeat(2, 0).repeat(3, 1)
    shuffled = np.asarray(shuffle_tiles(jax.random.key(0), np.stack([tiles] * 2)[..., None], 4))
    corners = shuffled[:, ::2, ::3, 0]
    np.testing.assert_array_equal(corners.repeat(2, 1).repeat(3, 2), shuffled[..., 0])
    assert all(sorted(image.ravel()) == list(range(16)) for image in corners)
    assert (corners[0] != corners[1]).any()
    assert shuffle_tiles(jax.random.key(0), np.ones((1, 9, 14, 3)), 4).shape == (1, 9, 14, 3)


def test_rdumb_equals_eta_with_periodic_reset():
    options = {"optimizer": optax.adam(0.02), "redundancy_margin": 0.6}
    eta = tecajax.init(methods.eta(**options), toy.build_classifier())
    # Step 3 selects nothing, and still counts towards reset_every.
    _, infos = toy.run_stream(
        tecajax.init(methods.rdumb(reset_every=4, **options), toy.build_classifier()),
        toy.STREAM[:7],
    )
    expected = [toy.run_stream(eta, part)[1].logits for part in (toy.STREAM[:4], toy.STREAM[4:7])]
    toy.assert_close(infos.logits, np.concatenate(expected))
    assert np.flatnonzero(infos.restarted).tolist() == [3] and not infos.updated[3]


@given(noise=st.sampled_from([1e-6, 0.005, 0.2]), seed=st.integers(0, 99))
def test_cmf_kalman_filter_matches_formula(noise, seed):
    source, *updates = np.random.default_rng(seed).normal(size=(9, 3)).astype(np.float32)
    transform = transforms.interpolate_filtered_params(source, 0.99, 0.99, noise)
    params, state, theta, hidden, variance = source, transform.init(source), source, source, 0
    for update in updates:
        step, state = transform.update(update, state, params)
        params, theta = params + step, theta + update
        hidden, variance = 0.99 * hidden + 0.01 * source, 0.99**2 * variance + noise
        gain = max((1 - noise) / (variance + 1 - noise), 0.89)
        gain = 1 if gain >= 0.9999 else gain
        variance, hidden = gain * variance, gain * hidden + (1 - gain) * theta
        theta = 0.99 * theta + 0.01 * hidden
    toy.assert_close(params, theta)


def test_cmf_with_negligible_noise_matches_roid():
    assert tecajax.init(methods.cmf(), toy.build_classifier()).method.noise == pytest.approx(
        0.005 * 48 / 38_400
    )
    options = toy.CASES["roid"]["options"] | {"augment": toy.AUGMENTATIONS[None]}
    cmf = methods.cmf(optimizer=optax.sgd(0.0344, 0.9, True), **options)
    _, infos = toy.run_stream(tecajax.init(cmf, toy.build_classifier()), toy.STREAM[:4])
    toy.assert_close(infos.logits[-1], toy.EXPECTED["roid"]["logits"]["3"])


def test_roid_view_mirrors_edges(monkeypatch):
    translation = views.ViewParameters(
        jnp.array([1.0, 1, 1, 0, 1]), jnp.arange(5), 0.0, jnp.array([2.0, -3]), 1.0, 0.5, False
    )
    monkeypatch.setattr(views, "sample_view_parameters", lambda *_: translation)
    padded = np.pad(IMAGES, [(0, 0), (2, 0), (0, 3), (0, 0)], "reflect")
    toy.assert_close(views.make_sharp_view(jax.random.key(0), IMAGES), padded[:, :16, 3:])


@pytest.mark.parametrize(
    ("module", "expected"),
    [
        (ResNet((1, 1, 1), width=4), ["bn1", "layer1", "layer2", "layer3"]),
        (ResNet((1, 1, 1, 1), width=4), ["bn1", "layer1", "layer2", "layer3"]),
        (ViT(4, 1, 4, depth=5, image_size=16), ["block0", "block1"]),
    ],
)
def test_sar_selector_excludes_last_layers_of_built_in_networks(module, expected):
    variables = jax.eval_shape(module.init, jax.random.key(0), IMAGES)
    model = tecajax.from_flax(
        module, jax.tree.map(lambda x: np.ones(x.shape), variables), input_size=16
    )
    assert (
        sorted(trainable.select_parameters({"a": model}, methods.sar().trainable)["a"]) == expected
    )


@pytest.mark.parametrize("factory", [methods.sar, methods.deyo])
def test_resnext29_parameter_count_matches_reference(factory):
    module = ResNet((3, 3, 3), True, 100, stem_stride=1, inner_width=128, groups=4)
    shapes = jax.eval_shape(module.init, jax.random.key(0), IMAGES)
    variables = jax.tree.map(lambda leaf: np.zeros(leaf.shape, np.float32), shapes)
    models = {"classifier": tecajax.from_flax(module, variables, input_size=16)}
    assert optax.tree.size(trainable.select_parameters(models, factory().trainable)) == 25_216
    assert (
        optax.tree.size(trainable.select_parameters(models, trainable.lower_normalization_layers))
        == 10_880
    )
