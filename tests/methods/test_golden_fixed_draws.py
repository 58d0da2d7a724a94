"""DeYO, RDumb, CMF, LAME, TTTFlow, TTT and TTT++, against traces of their authors' code.

Both implementations receive the same constant values in place of their random draws.
"""

import importlib

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import traverse_util
from safetensors.numpy import load_file

import tecajax
from tecajax import methods
from tecajax.core.auxiliary import build_auxiliary_model, find_feature_spec
from tecajax.models.model import ModelMetadata
from tecajax.networks.auxiliary.projector import Projector
from tecajax.networks.auxiliary.realnvp import RealNVP
from tecajax.training.heads import compute_queue_moments
from tests import toy

TRACES = traverse_util.unflatten_dict(load_file(toy.GOLDEN / "fixed_draws.safetensors"), sep="/")
INPUTS = TRACES["inputs"]


class RotationHead(nn.Module):
    num_classes: int = 4

    @nn.compact
    def __call__(self, x):
        x = nn.BatchNorm(use_running_average=True)(toy.Conv(4, strides=2)(nn.relu(x)))
        return nn.Dense(self.num_classes)(nn.relu(x).mean((1, 2)))


def build_auxiliary(module, variables, layer="BatchNorm_0"):
    spec = find_feature_spec(toy.build_classifier(), layer, (16, 16, 3))
    return build_auxiliary_model(module, variables, ModelMetadata("toy", feature_spec=spec))


def assert_matches_trace(name, method, images, masks):
    state, infos = toy.run_stream(tecajax.init(method, toy.build_classifier()), images, masks)
    expected = TRACES[name]
    toy.assert_close(infos.logits[masks], expected["logits"])
    final = {role: model["params"] for role, model in expected.get("final", {}).items()}
    toy.assert_close(state.params, final)
    if "selected" in expected:
        np.testing.assert_array_equal(infos.selected.sum(1), expected["selected"])


@pytest.mark.parametrize(("name", "grid"), [("deyo", 4), ("deyo_resized", 3)])
def test_deyo_matches_official_code(name, grid, monkeypatch):
    monkeypatch.setattr(jax.random, "permutation", lambda *_: INPUTS["tile_order"][str(grid)])
    method = methods.deyo(optimizer=optax.sgd(0.02, 0.9), grid=grid)
    assert_matches_trace(name, method, *toy.pad_stream())


def test_rdumb_matches_official_code():
    method = methods.rdumb(optimizer=optax.sgd(0.02, 0.9), redundancy_margin=0.6, reset_every=5)
    assert_matches_trace("rdumb", method, *toy.pad_stream())


def test_cmf_matches_official_code():
    method = methods.cmf(
        optimizer=optax.sgd(0.02, 0.9, nesterov=True),
        source_momentum=0.8,
        persistence=0.95,
        noise=0.04,  # The filter's weight of the prior reaches its floor during the stream.
        batch_size=16,
        augment=toy.AUGMENTATIONS["flip"],
    )
    assert_matches_trace("cmf", method, *toy.pad_stream())


def test_lame_matches_official_code():
    assert_matches_trace("lame", methods.lame(), *toy.pad_stream())


@pytest.mark.parametrize(
    ("name", "option"), [("tttflow", "carry_momentum"), ("tttflow_online", "online")]
)
def test_tttflow_matches_official_code(name, option):
    clean = {"clean": {"mean": 0.0, "deviation": 1.0}}  # Only the shift score reads these.
    flow = build_auxiliary(RealNVP(4), INPUTS["flow"] | clean)
    method = methods.tttflow(flow, optimizer=optax.sgd(1e-3, 0.9), steps=3, **{option: True})
    images, masks = toy.pad_stream()
    assert_matches_trace(name, method, images[5:], masks[5:])


@pytest.mark.parametrize(
    ("name", "options"), [("ttt", {}), ("ttt_episodic", {"online": False, "steps": 3})]
)
def test_ttt_matches_official_code(name, options, monkeypatch):
    monkeypatch.setattr(jax.random, "randint", lambda *_: jnp.asarray(INPUTS["copies"]))
    head = build_auxiliary(RotationHead(), INPUTS["rotation_head"])
    method = methods.ttt(head, optimizer=optax.sgd(0.3), copies=6, **options)
    assert_matches_trace(name, method, np.stack(toy.STREAM[:2])[:, :3], np.ones((2, 3), bool))


def test_ttt_plus_plus_matches_official_code(monkeypatch):
    def make_view_pairs(key, pixels):
        return jax.lax.collapse(jnp.stack([pixels[:, :, ::-1], 0.8 * pixels[:, ::-1]], 1), 0, 2)

    head = build_auxiliary(Projector(5), INPUTS["projector"], layer=None)
    features = toy.build_classifier().apply(np.concatenate(toy.SOURCE) / np.float32(255)).features
    spaces = {"features": features, "projections": head.apply(features).output}
    clean = {name: compute_queue_moments(rows, 12) for name, rows in spaces.items()}
    head = head.replace(variables=head.variables | {"clean": clean})

    module = importlib.import_module("tecajax.methods.ttt_plus_plus")
    monkeypatch.setattr(module, "make_view_pairs", make_view_pairs)
    monkeypatch.setattr(jax.random, "uniform", lambda *_: jnp.asarray(INPUTS["ranks"]))
    optimizer = optax.sgd(1e-3, 0.9)
    method = methods.ttt_plus_plus(head, optimizer=optimizer, epochs=6, minibatch=4, queue=12)
    images = np.stack(toy.STREAM[:2])[:, :14]  # Each epoch drops a remainder of two.
    assert_matches_trace("ttt_plus_plus", method, images, np.ones((2, 14), bool))
