import flax.linen as nn
import jax
import numpy as np
import optax
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

import tecajax
from tecajax import methods
from tecajax.runtime.collectives import Devices
from tests import toy

IMAGES = toy.STREAM[0]


class Identity(nn.Module):
    def __call__(self, x):
        return x


@given(arrays(np.float32, (2, 6, 4), elements=st.integers(-6, 6)))
def test_switch_keeps_the_more_confident_row(pair):
    switched = np.asarray(tecajax.switch_logits(*pair))
    confidence = np.asarray(jax.nn.softmax(pair).max(-1))
    np.testing.assert_array_equal(jax.nn.softmax(switched).max(-1), confidence.max(0))
    tied_or_better = confidence[0] >= confidence[1]
    np.testing.assert_array_equal(switched[tied_or_better], pair[0][tied_or_better])


def test_identity_enhancer_reproduces_the_base_method():
    identity = tecajax.from_flax(Identity(), {}, mean=(0.4, 0.5, 0.6), std=0.3)
    method = methods.tent(optimizer=optax.sgd(0.1))
    with_teca = toy.run_stream(
        tecajax.init(method, toy.build_classifier(), enhancer=identity), toy.STREAM[:3]
    )
    without_teca = toy.run_stream(tecajax.init(method, toy.build_classifier()), toy.STREAM[:3])
    assert not with_teca[1].use_enhanced.any()
    toy.assert_close(with_teca[1], without_teca[1], atol=1e-5)


def test_input_adapt_classifies_the_enhanced_image():
    models = {"classifier": toy.build_classifier(), "enhancer": toy.build_enhancer()}
    state = tecajax.init(methods.source(), **models, logit_switching=False)
    _, info = tecajax.adapt_step(state, IMAGES)
    enhanced = toy.Enhancer().apply(toy.TENSORS["enhancer"], IMAGES / np.float32(255))
    toy.assert_close(
        info.logits, toy.Classifier().apply(toy.TENSORS["classifier"], enhanced, False)
    )
    assert info.use_enhanced.all() and not info.updated


@pytest.mark.parametrize(
    ("method", "options", "trained", "statistics"),
    [
        (methods.bn_adapt, {}, [], ("batch", "batch")),
        (methods.bn_adapt, {"update": "classifier"}, [], ("batch", "stored")),
        (methods.bn_adapt, {"update": "enhancer"}, [], ("stored", "batch")),
        (methods.tent, {}, ["classifier", "enhancer"], ("batch", "stored")),
        (
            methods.tent,
            {"update": "classifier", "fbns": False},
            ["classifier"],
            ("batch", "stored"),
        ),
        (methods.tent, {"update": "enhancer"}, ["enhancer"], ("stored", "stored")),
    ],
)
def test_options_select_adapted_parameters_and_statistics(method, options, trained, statistics):
    state = tecajax.init(method(), toy.build_classifier(), enhancer=toy.build_enhancer(), **options)
    assert sorted(state.params) == trained
    assert (state.frozen.classifier_statistics, state.frozen.enhancer_statistics) == statistics


def test_features_and_taps_follow_the_switch():
    pipeline = toy.init_case("teca_tent").frozen
    pixels, mask, taps = IMAGES / np.float32(255), np.ones(16, bool), ("BatchNorm_1",)
    outputs, _ = jax.device_get(jax.jit(lambda: pipeline({}, pixels, mask, Devices(), taps))())
    assert 0 < outputs.use_enhanced.sum() < 16
    head = toy.TENSORS["classifier"]["params"]["Dense_0"]
    toy.assert_close(outputs.features @ head["kernel"] + head["bias"], outputs.logits)
    toy.assert_close(nn.relu(outputs.taps["BatchNorm_1"]).mean((1, 2)), outputs.features)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"classifier": toy.build_enhancer()}, "one row of logits"),
        ({"classifier": toy.Classifier()}, "not a Model"),
        ({"enhancer": toy.build_classifier()}, "must return images"),
        ({"update": "enhancer"}, "needs an enhancer"),
        ({"logit_switching": False}, "needs an enhancer"),
        ({"update": "clasifier"}, "Did you mean 'classifier'"),
    ],
)
def test_init_rejects_invalid_roles_and_options(arguments, message):
    with pytest.raises(tecajax.InputError, match=message):
        tecajax.init(methods.tent(), **{"classifier": toy.build_classifier(), **arguments})


def test_enhancer_that_changes_the_shape_is_rejected():
    even_size_enhancer = nn.Sequential(
        [nn.Conv(3, (3, 3), strides=2), lambda x: x.repeat(2, 1).repeat(2, 2)]
    )
    state = tecajax.init(
        methods.tent(), toy.build_classifier(), enhancer=toy.wrap_module(even_size_enhancer)
    )
    with pytest.raises(tecajax.InputError, match=r"turns shape \(15, 15, 3\) into \(16, 16, 3\)"):
        tecajax.adapt_step(state, IMAGES[:, 1:, 1:])
