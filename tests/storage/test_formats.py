"""Stored keys are independent of Python names, and every checkpoint reports errors alike."""

import dataclasses
import pkgutil
import shutil
from typing import Any, NamedTuple

import chex
import jax
import numpy as np
import pytest
from flax import struct

import tecajax
from tecajax.networks import registry
from tecajax.networks.classifiers.wide_resnet import WideResNet
from tecajax.storage import formats
from tecajax.storage.checkpoints import flatten_arrays, open_checkpoints, save_checkpoint
from tecajax.storage.files import write_json
from tecajax.storage.model_files import assemble_model
from tecajax.storage.progress_files import load_progress
from tecajax.storage.training_checkpoints import restore_training_checkpoint
from tests import toy
from tests.networks.published import draw_tensors


class OldMemory(NamedTuple):
    count: Any


class NewMemory(NamedTuple):
    count_total: Any


class OldMethod(tecajax.Method):
    size: int = struct.field(pytree_node=False, default=1)

    def init_memory(self, pipeline):
        return OldMemory(np.int32(0))


class NewMethod(tecajax.Method):
    window_size: int = struct.field(pytree_node=False, default=1)

    def init_memory(self, pipeline):
        return NewMemory(np.int32(0))


def test_every_table_entry_names_an_existing_class_or_field():
    assert all(isinstance(pkgutil.resolve_name(name), type) for name in formats.CLASS_KEYS)
    for name in formats.FIELD_KEYS:
        class_name, _, field_name = name.rpartition(".")
        assert field_name in pkgutil.resolve_name(class_name).__annotations__


def test_field_key_applies_to_one_field_of_one_class(monkeypatch):
    tree = [OldMemory({"count": 1}), NewMemory((OldMemory(2), None))]
    default_names = [jax.tree_util.keystr(path) for path, _ in jax.tree.leaves_with_path(tree)]
    assert list(flatten_arrays(tree)) == default_names
    monkeypatch.setitem(formats.FIELD_KEYS, f"{__name__}.OldMemory.count", "n")
    assert flatten_arrays(tree) == {"[0].n['count']": 1, "[1].count_total[0].n": 2}


def test_state_restores_after_method_option_and_memory_are_renamed(tmp_path, monkeypatch):
    classifier = toy.build_classifier()
    state = tecajax.init(OldMethod(), classifier)
    tecajax.save(tmp_path, state.replace(memory=OldMemory(np.int32(7))))
    monkeypatch.setitem(formats.CLASS_KEYS, f"{__name__}.NewMethod", "OldMethod")
    monkeypatch.setitem(formats.FIELD_KEYS, f"{__name__}.NewMethod.window_size", "size")
    monkeypatch.setitem(formats.FIELD_KEYS, f"{__name__}.NewMemory.count_total", "count")
    assert tecajax.restore(tmp_path, tecajax.init(NewMethod(), classifier)).memory.count_total == 7
    with pytest.raises(tecajax.InputError, match="has the size 1, not 2"):
        tecajax.restore(tmp_path, tecajax.init(NewMethod(window_size=2), classifier))


def test_model_file_loads_after_architecture_is_renamed(monkeypatch):
    class RenamedNetwork(WideResNet):
        pass

    module, metadata = WideResNet(1, 2), toy.build_classifier().metadata
    model = assemble_model(module, draw_tensors(module), None, None, metadata)
    tecajax.save_model("model.safetensors", model)
    family = dataclasses.replace(registry._FAMILIES["WideResNet"], module_type=RenamedNetwork)
    monkeypatch.setitem(registry._FAMILIES, "WideResNet", family)
    class_name = f"{__name__}.{RenamedNetwork.__qualname__}"
    monkeypatch.setitem(formats.CLASS_KEYS, class_name, "WideResNet")
    loaded = tecajax.load_classifier("model.safetensors")
    assert loaded.network.module == RenamedNetwork(1, 2)
    chex.assert_trees_all_equal(loaded.variables, model.variables)


def load_training_checkpoint(directory):
    with open_checkpoints(directory, writing=False) as checkpoints:
        return restore_training_checkpoint(checkpoints, {"x": np.ones(1)})


def load_state(directory):
    write_json(directory / "tecajax-state.json", {"version": formats.STATE_VERSION})
    return tecajax.restore(directory, toy.init_case("source"))


@pytest.mark.parametrize("load", [load_training_checkpoint, load_state])
def test_newer_or_damaged_checkpoint_directory_is_refused(load, tmp_path):
    with open_checkpoints(tmp_path) as checkpoints:
        save_checkpoint(checkpoints, 99, {"x": np.ones(1)})
    with pytest.raises(formats.NewerVersionError):
        load(tmp_path)
    shutil.rmtree(tmp_path / "0" / "state")
    (tmp_path / "0" / "_CHECKPOINT_METADATA").write_text("{}")
    with pytest.raises(tecajax.InputError, match="is damaged"):
        load(tmp_path)


def test_newer_or_damaged_progress_file_is_refused(tmp_path):
    path = tmp_path / "progress-0.safetensors"
    save_checkpoint(path, 99, {"x": np.ones(1)})
    with pytest.raises(formats.NewerVersionError):
        load_progress(path)
    path.write_bytes(path.read_bytes()[:-1])
    with pytest.raises(tecajax.InputError, match=r"is damaged.*delete it"):
        load_progress(path)
