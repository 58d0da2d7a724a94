"""A module with one logit z is a binary classifier with logits [0, z]."""

import flax.linen as nn
import jax
import numpy as np
import pytest
from flax import nnx

import tecajax
from tecajax import methods
from tecajax.models.model import hash_arrays
from tecajax.networks.classifiers.resnet import ResNet
from tecajax.storage.states import get_state_arrays, replace_state_arrays
from tests import toy

IMAGES = toy.STREAM[0] / np.float32(255)
MODULE = ResNet((1,), num_classes=1, width=4)


@pytest.fixture(scope="module")
def variables():
    return toy.draw_variables(MODULE, IMAGES)


@pytest.fixture(scope="module")
def model(variables):
    return tecajax.from_flax(MODULE, variables)


def test_probabilities_are_the_sigmoid_and_the_weights_are_unchanged(model, variables):
    logits = jax.jit(MODULE.apply)(variables, IMAGES)
    assert model.network.num_classes == 2
    toy.assert_close(model(IMAGES), np.concatenate([np.zeros_like(logits), logits], 1))
    assert model.compute_fingerprint() == hash_arrays(jax.tree.leaves(variables))[:16]


def test_nnx_module_and_function_have_two_classes():
    module = nnx.Sequential(lambda x: x.mean((1, 2)), nnx.Linear(3, 1, rngs=nnx.Rngs(0)))
    for model in (tecajax.from_nnx(module), tecajax.from_function(lambda _, x: module(x), {})):
        toy.assert_close(nn.softmax(model(IMAGES))[:, 1:], nn.sigmoid(module(IMAGES)))


def test_tent_receives_a_gradient(model):
    initial_state = tecajax.init(methods.tent(), model)
    state, info = tecajax.adapt_step(initial_state, IMAGES)
    assert info.entropy > 0
    assert hash_arrays(jax.tree.leaves(state.params)) != hash_arrays(
        jax.tree.leaves(initial_state.params)
    )


def test_t3a_starts_with_the_decision_boundary_of_the_head(variables):
    head = {"kernel": np.float32([[3], [0], [-4], [0]]), "bias": np.float32([0])}
    model = tecajax.from_flax(MODULE, variables).with_params({"fc": head})
    exported = tecajax.export(tecajax.init(methods.t3a(), model))
    # The prototypes are the unit vectors -w/|w| and w/|w|.
    toy.assert_close(exported.params["fc"]["kernel"], 2 * head["kernel"] / 5)


@pytest.mark.parametrize("has_enhancer", [False, True])
def test_t3a_export_save_load_round_trip(model, has_enhancer, tmp_path):
    enhancer = toy.build_enhancer() if has_enhancer else None
    state, info = tecajax.adapt_step(tecajax.init(methods.t3a(), model, enhancer=enhancer), IMAGES)
    exported = tecajax.export(state)
    tecajax.save_model(path := tmp_path / "model.safetensors", exported)
    loaded = tecajax.load_classifier(path, like=exported if has_enhancer else None)
    assert loaded.network.num_classes == 2
    toy.assert_close(nn.softmax(loaded(IMAGES)), nn.softmax(info.logits))


def test_memory_stored_for_one_class_starts_from_its_initial_value(model):
    state = tecajax.init(methods.roid(), model)
    arrays = get_state_arrays(state)
    stored = {k: v[:1] if k.startswith("['memory']") and v.ndim else v for k, v in arrays.items()}
    toy.assert_close(replace_state_arrays(state, stored).memory, state.memory, atol=0)
