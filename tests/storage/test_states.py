import dataclasses
import shutil
from pathlib import Path

import chex
import flax.linen as nn
import jax
import numpy as np
import optax
import pytest

import tecajax
from tecajax import methods
from tecajax.evaluation.run_config import RunConfig
from tecajax.methods.presets import IMAGENET
from tecajax.methods.registry import METHODS
from tecajax.networks.auxiliary.projector import Projector
from tecajax.runtime import sharding
from tests import toy
from tests.methods.test_extractor import RotationHead, build_auxiliary, get_flow


@pytest.fixture(scope="module")
def adapted_state():
    return toy.run_stream(toy.init_case("tent_adam"), toy.STREAM[:2])[0]


@pytest.mark.parametrize("name", METHODS)
def test_save_restore_round_trips_every_leaf(name, tmp_path):
    head = build_auxiliary(RotationHead()) if name == "ttt" else build_auxiliary(Projector(5), None)
    config = RunConfig(name, True, {}, {}, {"flow": get_flow(), "head": head})
    statistics = toy.estimate_block_statistics() if name == "pea" else toy.estimate_fisher(True)
    method = config.make_method(config.resolve_options(IMAGENET, None, 16), statistics)
    assert_round_trip(
        tecajax.init(method, toy.build_classifier(), enhancer=toy.build_enhancer()), tmp_path
    )


@pytest.mark.parametrize("name", ["default", "tent", "cotta", "rotta", "t3a"])
def test_save_restore_round_trip_without_batch_norm(name, tmp_path):
    module = nn.Sequential([nn.LayerNorm(), lambda x: x.mean((1, 2)), nn.Dense(4)])
    model = tecajax.from_flax(module, module.init(jax.random.key(0), toy.STREAM[0] / 255))
    assert_round_trip(tecajax.init(getattr(methods, name)(), model), tmp_path)


def assert_round_trip(initial_state, tmp_path):
    changed = jax.tree.map(lambda x: (jax.device_get(x) == 0).astype(x.dtype), initial_state)
    changed = changed.replace(method=initial_state.method, frozen=initial_state.frozen)
    tecajax.save(tmp_path / "state", changed)
    chex.assert_trees_all_equal(tecajax.restore(tmp_path / "state", initial_state), changed)


def test_restore_is_exact_with_relative_path_and_other_devices(
    adapted_state, tmp_path, monkeypatch, use_all_devices
):
    monkeypatch.chdir(tmp_path)
    use_all_devices()
    tecajax.save("a/b", toy.init_case("tent_adam"))
    tecajax.save("a/b", sharding.replicate_tree(adapted_state))
    Path("a").rename("moved")
    restored = tecajax.restore("moved/b", toy.init_case("tent_adam"))
    chex.assert_trees_all_equal(
        *(tecajax.adapt_step(s, toy.STREAM[2]) for s in (restored, adapted_state))
    )


def test_mismatched_model_or_method_is_named_in_error(adapted_state, tmp_path):
    tecajax.save(tmp_path, adapted_state)
    tent, model = methods.tent(optimizer=optax.adam(1e-3)), toy.build_classifier()
    for like, message in (
        (tecajax.init(methods.eta(), model), "method Tent, not Eta"),
        (tecajax.init(methods.bn_adapt(), model), "not BN Adapt"),
        (tecajax.init(tent, tecajax.load_classifier("demo")), "classifier Classifier .* not demo"),
        (tecajax.init(tent, jax.tree.map(lambda x: 2 * x, model)), "classifier Classifier"),
        (tecajax.init(tent, model, enhancer=toy.build_enhancer()), "enhancer none, not Enhancer"),
        (tecajax.init(methods.tent(), model), "optimiser"),
    ):
        with pytest.raises(tecajax.InputError, match=message):
            tecajax.restore(tmp_path, like)


def test_superseded_weights_are_named_and_restore_state(tmp_path):
    def init_state(enhancer):
        return tecajax.init(methods.tent(), toy.build_classifier(), enhancer=enhancer)

    superseded = tecajax.load_enhancer("general-imagenet-0.5")
    as_released = superseded.replace(
        metadata=dataclasses.replace(superseded.metadata, name="general-imagenet")
    )
    tecajax.save(tmp_path, init_state(as_released).replace(step=np.int32(7)))
    with pytest.raises(tecajax.InputError, match=r"has the enhancer general-imagenet-0\.5"):
        tecajax.restore(tmp_path, init_state(tecajax.load_enhancer("general-imagenet")))
    assert tecajax.restore(tmp_path, init_state(superseded)).step == 7


def test_truncated_file_is_refused_or_has_no_effect(adapted_state, tmp_path):
    tecajax.save(tmp_path / "intact", adapted_state)
    error_count = 0
    for index, path in enumerate(p for p in (tmp_path / "intact").rglob("*") if p.is_file()):
        copy = shutil.copytree(tmp_path / "intact", tmp_path / str(index))
        (copy / path.relative_to(tmp_path / "intact")).write_bytes(path.read_bytes()[:20])
        try:
            chex.assert_trees_all_equal(
                tecajax.restore(copy, tecajax.reset(adapted_state)), adapted_state
            )
        except tecajax.InputError as error:
            assert "damaged" in str(error)
            error_count += 1
    assert error_count >= 3


def test_failed_save_keeps_previous_checkpoint(adapted_state, tmp_path):
    resource = pytest.importorskip("resource")
    tecajax.save(tmp_path, adapted_state)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (600, limits[1]))  # Writes fail, as on a full disk.
    try:
        with pytest.raises(Exception, match="too large"):
            tecajax.save(tmp_path, tecajax.reset(adapted_state))
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    chex.assert_trees_all_equal(tecajax.restore(tmp_path, adapted_state), adapted_state)
    tecajax.save(tmp_path, tecajax.reset(adapted_state))
    assert tecajax.restore(tmp_path, adapted_state).step == 0


def test_unrelated_directory_is_neither_written_nor_read(adapted_state, tmp_path):
    (tmp_path / "0").mkdir()
    with pytest.raises(tecajax.InputError, match="holds no saved state"):
        tecajax.save(tmp_path, adapted_state)
    with pytest.raises(tecajax.InputError, match="no saved state"):
        tecajax.restore(tmp_path / "missing", adapted_state)
    assert [path.name for path in tmp_path.iterdir()] == ["0"]
