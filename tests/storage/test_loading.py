import dataclasses
import json
import re

import chex
import huggingface_hub
import numpy as np
import pytest
from flax import traverse_util
from safetensors.numpy import save_file

import tecajax
from tecajax.models.model import ModelMetadata
from tecajax.networks.classifiers.resnet import ResNet
from tecajax.networks.registry import get_short_names
from tecajax.storage import formats, model_files
from tests import toy
from tests.networks.published import TORCHVISION, convert_to_state_dict, draw_tensors

ENHANCERS = get_short_names("enhancer")
TRANSFORMERS = [
    (r"^conv1", "resnet.embedder.embedder.convolution"),
    (r"^bn1", "resnet.embedder.embedder.normalization"),
    (r"^layer(\d)", lambda m: f"resnet.encoder.stages.{int(m[1]) - 1}.layers"),
    (r"\.conv(\d)", lambda m: f".layer.{int(m[1]) - 1}.convolution"),
    (r"\.bn(\d)", lambda m: f".layer.{int(m[1]) - 1}.normalization"),
    (r"downsample\.0", "shortcut.convolution"),
    (r"downsample\.1", "shortcut.normalization"),
    (r"^fc", "classifier.1"),
]


@pytest.fixture(scope="module")
def tiny_resnet():
    module = ResNet((1, 2), bottleneck=True, num_classes=5, width=4)
    return module, draw_tensors(module)


@pytest.fixture
def offline_cache(tmp_path, monkeypatch):
    """Disables the network, and returns the directory of an empty Hugging Face cache."""

    def raise_connection_error(*arguments, **options):
        raise ConnectionError

    monkeypatch.setattr(huggingface_hub, "get_hf_file_metadata", raise_connection_error)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    return tmp_path


def to_torchvision_state_dict(tensors):
    return convert_to_state_dict(tensors, TORCHVISION) | {
        "bn1.num_batches_tracked": np.zeros(1, np.int64)
    }


@pytest.mark.parametrize("library", ["torchvision", "timm", "transformers"])
def test_published_state_dict_loads(tiny_resnet, tmp_path, library):
    (module, tensors), expected = tiny_resnet, (0.485, 224)
    state = to_torchvision_state_dict(tensors)
    if library == "timm":
        settings = {"input_size": [3, 96, 96], "mean": [0.5] * 3, "std": [0.5] * 3, "crop_pct": 1}
        config = {"architecture": "resnet50", "pretrained_cfg": settings}
        (tmp_path / "config.json").write_text(json.dumps(config))
        expected = (0.5, 96)
    if library == "transformers":
        for pattern, replacement in TRANSFORMERS:
            state = {re.sub(pattern, replacement, key): value for key, value in state.items()}
        settings = {"image_mean": [0.25] * 3, "size": {"shortest_edge": 80}}
        (tmp_path / "preprocessor_config.json").write_text(json.dumps(settings))
        expected = (0.25, 80)
    save_file(state, tmp_path / "model.safetensors")

    model = tecajax.load_classifier(tmp_path)
    assert model.network.module == module
    chex.assert_trees_all_equal(traverse_util.flatten_dict(model.variables, sep="/"), tensors)
    assert (model.mean[0], model.metadata.input_size) == pytest.approx(expected)


def test_mismatched_tensor_is_named_in_error(tiny_resnet, tmp_path, block_pytorch):
    state, path = to_torchvision_state_dict(tiny_resnet[1]), tmp_path / "model.safetensors"
    for changed, message in (
        ({**state, "se.bias": state["fc.bias"]}, "params/se/bias is extra"),
        ({k: v for k, v in state.items() if k != "bn1.running_var"}, "bn1/var is missing"),
        ({**state, "bn1.bias": state["fc.bias"]}, r"bn1/bias has shape \(5,\), not \(4,\)"),
        ({"cls_token": state["fc.bias"]}, "does not hold a ResNet.*name it as timm:ARCHITECTURE:"),
    ):
        save_file(changed, path)
        with pytest.raises(tecajax.InputError, match=message):
            tecajax.load_classifier(path)
    save_file(state, path)
    (tmp_path / "config.json").write_text('{"architecture": "resnetblur50"}')
    with pytest.raises(tecajax.InputError, match=r"architecture='resnetblur50'.*`torch` extra"):
        tecajax.load_classifier(path)
    path.write_bytes(path.read_bytes()[:-10])
    with pytest.raises(tecajax.InputError, match="not a valid safetensors file"):
        tecajax.load_classifier(path)


def test_model_file_round_trips_and_newer_version_is_refused(tmp_path, monkeypatch):
    model, path = tecajax.load_classifier("demo"), tmp_path / "saved.safetensors"
    model_files.save_model(path, model)
    loaded = tecajax.load_classifier(path)
    metadata = dataclasses.replace(loaded.metadata, name="demo", sha256=model.metadata.sha256)
    chex.assert_trees_all_equal(loaded.replace(metadata=metadata), model)
    monkeypatch.setattr(formats, "MODEL_FILE_VERSION", 0)
    with pytest.raises(tecajax.InputError, match="newer tecajax"):
        tecajax.load_classifier(path)


@pytest.mark.parametrize("name", ENHANCERS)
def test_shipped_enhancer_is_small_trained_and_has_blind_flag(name):
    enhancer = tecajax.load_enhancer(name)
    assert ENHANCERS[name].stat().st_size < 3e6
    assert enhancer.metadata.blind is (not name.startswith("general-imagenet"))
    # Metadata is static under `jit`. Without it, equal architectures share a compiled program.
    enhancer = enhancer.replace(metadata=ModelMetadata())
    assert np.abs(enhancer(toy.STREAM[0]) - toy.STREAM[0] / 255).mean() > 1e-3


@pytest.mark.parametrize(
    ("load", "name", "fingerprint"),
    [
        (tecajax.load_classifier, "demo", "bc0872d581a4862d"),
        (tecajax.load_flow, "demo", "dd614932669b9ffa"),
        (tecajax.load_enhancer, "demo", "1d0893f0a0889d87"),
        (tecajax.load_enhancer, "fast-imagenet", "5985acfbaefc575a"),
        (tecajax.load_enhancer, "general-imagenet", "259d855fc1b75242"),
        (tecajax.load_enhancer, "general-imagenet-0.5", "9c48c806a94939fe"),
        (tecajax.load_enhancer, "urie-imagenet", "fddd04cdc0f92ff0"),
        (tecajax.load_enhancer, "urie-imagenet-0.6", "a2402a21d53d8452"),
        (tecajax.load_enhancer, "fast-cifar", "a62d712e6d55d011"),
    ],
)
def test_released_weights_stay_loadable(load, name, fingerprint):
    # A saved state holds only this fingerprint, and cannot be restored without the same weights.
    assert load(name).compute_fingerprint() == fingerprint


@pytest.mark.parametrize(
    ("load", "name", "message"),
    [
        (tecajax.load_classifier, "resnet-50", "Did you mean 'resnet50'"),
        (tecajax.load_enhancer, "urie_imagenet", "Did you mean 'urie-imagenet'"),
        (tecajax.load_classifier, "missing/weights.safetensors", "no weights file"),
        (tecajax.load_classifier, "resnet50", "Cannot download timm/resnet50.tv_in1k.*network"),
    ],
)
def test_unresolvable_name_is_refused(load, name, message, offline_cache):
    with pytest.raises(tecajax.InputError, match=message):
        load(name)


def test_cached_weights_load_with_no_network(tiny_resnet, offline_cache):
    repository = offline_cache / "models--timm--resnet50.tv_in1k"
    (snapshot := repository / "snapshots" / ("0" * 40)).mkdir(parents=True)
    (repository / "refs").mkdir()
    (repository / "refs" / "main").write_text(snapshot.name)
    (snapshot / "config.json").write_text("{}")
    save_file(to_torchvision_state_dict(tiny_resnet[1]), snapshot / "model.safetensors")
    assert tecajax.load_classifier("resnet50").network.module == tiny_resnet[0]
