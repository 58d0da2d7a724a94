import hashlib
import json
import re

import pytest

import tecajax
from tests.storage.pytorch_checkpoints import (
    build_resnet_state,
    build_vit_state,
    write_checkpoint,
    write_shards,
)


def rename_keys(state, *renames):
    for pattern, replacement in renames:
        state = {re.sub(pattern, replacement, key): tensor for key, tensor in state.items()}
    return state


def compute_fingerprint(directory, state):
    return tecajax.load_classifier(write_checkpoint(directory, state)).compute_fingerprint()


@pytest.fixture
def expected_fingerprint(tmp_path):
    return compute_fingerprint(tmp_path / "plain", build_resnet_state())


@pytest.mark.parametrize(
    "rename",
    [
        ("^", "_orig_mod."),
        ("^", "module._orig_mod."),
        ("^", "_orig_mod.model.module."),
        ("^", "timm_model."),
        (r"^layer1\.0\.", "layer1.0._orig_mod."),
        ("^fc", "fc.1"),
        ("^fc", "module.fc.2"),
    ],
)
def test_wrapper_modules_are_removed(rename, expected_fingerprint, tmp_path):
    state = rename_keys(build_resnet_state(), rename)
    assert compute_fingerprint(tmp_path, state) == expected_fingerprint


def test_transformers_5_names_with_dropout_head_load(tmp_path):
    state = rename_keys(
        build_vit_state(),
        (r"encoder\.layer", "layers"),
        (r"attention\.(q|k|v)(uery|ey|alue)", r"\1_proj"),
        (r"attention\.output\.dense", "attention.o_proj"),
        (r"intermediate\.dense", "mlp.fc1"),
        (r"output\.dense", "mlp.fc2"),
        ("^classifier", "classifier.1"),
    )
    assert compute_fingerprint(tmp_path, state) == compute_fingerprint(tmp_path, build_vit_state())


@pytest.mark.parametrize(
    ("head", "extra_key", "message"),
    [
        ("fc.0", "fc.2.bias", "several layers"),
        ("fc", "module.fc.bias", "several tensors for 'fc.bias'"),
        ("fc", "classifier.1.bias", "name the same parameter"),
        ("fc", "mu", "mu has shape"),
    ],
)
def test_ambiguous_tensors_are_refused(head, extra_key, message, tmp_path):
    state = rename_keys(build_resnet_state(), ("^fc", head))
    with pytest.raises(tecajax.InputError, match=message):
        compute_fingerprint(tmp_path, state | {extra_key: state[f"{head}.bias"] + 1})


def test_sharded_checkpoint_loads_and_its_hash_covers_the_shards(expected_fingerprint, tmp_path):
    state = build_resnet_state()
    index_path = write_shards(tmp_path, state)
    model = tecajax.load_classifier(tmp_path)
    assert model.compute_fingerprint() == expected_fingerprint
    assert tecajax.load_classifier(index_path).metadata.sha256 == model.metadata.sha256
    write_shards(tmp_path, state | {"fc.bias": state["fc.bias"] + 1})
    assert tecajax.load_classifier(tmp_path).metadata.sha256 != model.metadata.sha256
    content = (write_checkpoint(tmp_path) / "model.safetensors").read_bytes()
    assert tecajax.load_classifier(tmp_path).metadata.sha256 == hashlib.sha256(content).hexdigest()


@pytest.mark.parametrize(
    ("weight_map", "message"),
    [
        (None, "weight_map is missing"),
        ({"fc.bias": 1}, "weight_map"),
        ({"fc.bias": "../model.safetensors"}, "same directory"),
        ({"fc.bias": "absent.safetensors"}, "Cannot read.*absent.safetensors"),
        ({"fc.bias": "0-model.safetensors"}, "disagree on tensor"),
    ],
)
def test_invalid_shard_index_is_refused(weight_map, message, tmp_path):
    write_shards(tmp_path, build_resnet_state()).write_text(json.dumps({"weight_map": weight_map}))
    with pytest.raises(tecajax.InputError, match=message):
        tecajax.load_classifier(tmp_path)


@pytest.mark.torch
def test_wrapped_and_sharded_pickles_load(expected_fingerprint, tmp_path):
    import torch

    state = {key: torch.tensor(tensor) for key, tensor in build_resnet_state().items()}
    for stored in (
        {"model_state_dict": state, "optimizer_state_dict": {"state": {}}, "model": "resnet18"},
        {"net": state, "epoch": 3},
        {"model": {"state_dict": state}},
    ):
        torch.save(stored, tmp_path / "weights.pt")
        assert (
            tecajax.load_classifier(tmp_path / "weights.pt").compute_fingerprint()
            == expected_fingerprint
        )
    write_shards(tmp_path, state, "pytorch_model.bin", torch.save)
    assert tecajax.load_classifier(tmp_path).compute_fingerprint() == expected_fingerprint

    torch.save({"model": torch.nn.Linear(1, 1)}, tmp_path / "weights.pt")
    with pytest.raises(tecajax.InputError, match="not a plain state dict"):
        tecajax.load_classifier(tmp_path / "weights.pt")
