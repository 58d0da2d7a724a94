"""A network family needs one definition and one registration."""

import json

import flax.linen as nn
import numpy as np
import pytest
from safetensors.numpy import save_file

import tecajax
from tecajax.networks import registry
from tecajax.networks.publisher_config import ConfigRules, ConfigSchema
from tecajax.networks.registry import NetworkFamily, register_family
from tecajax.networks.state_dict import IMAGENET_NORMALIZATION, ConvertedNetwork
from tests import toy

SCHEMA = ConfigSchema("probe", "linear probe", r"probe_\d+", ConfigRules({"global_pool": ["avg"]}))
WEIGHT, BIAS = np.arange(12, dtype=np.float32).reshape(4, 3), np.float32([1, 0, -1, 2])


class LinearProbe(nn.Module):
    num_classes: int = 10
    stem_stride: int = 1

    @nn.compact
    def __call__(self, x):
        return nn.Dense(self.num_classes, name="fc")(x.mean((1, 2)))


def convert_state_dict(state_dict):
    weights = state_dict.to_flax([(r"^layer1\.probe$", "fc")])
    module = LinearProbe(weights.get_shape("fc/kernel", 2)[1])
    config = state_dict.read_config(SCHEMA, module.num_classes)
    return ConvertedNetwork(module, weights.tensors, IMAGENET_NORMALIZATION | config)


@pytest.fixture
def checkpoint(tmp_path, monkeypatch):
    """Registers the family for one test, and returns a PyTorch-named checkpoint of it."""
    path = tmp_path / "model.safetensors"
    save_file({"module.layer1.probe.weight": WEIGHT, "module.layer1.probe.bias": BIAS}, path)
    monkeypatch.setattr(registry, "_FAMILIES", dict(registry._FAMILIES))
    register_family(
        NetworkFamily(
            LinearProbe,
            key_pattern=r"layer1\.probe\.",  # ResNet's pattern matches these keys too.
            convert=convert_state_dict,
            short_names={"probe": path},
            trainable_architectures={"probe": LinearProbe()},
        )
    )
    return path


def test_registered_family_is_detected_saved_and_loaded(checkpoint, tmp_path):
    config = {"architecture": "probe_4", "mean": 0.5, "std": 0.25, "input_size": 16}
    (tmp_path / "config.json").write_text(json.dumps(config))
    expected = ((toy.STREAM[0] / 255 - 0.5) / 0.25).mean((1, 2)) @ WEIGHT.T + BIAS
    tecajax.save_model("saved/model.safetensors", tecajax.load_classifier(checkpoint))
    for name in (checkpoint, "probe", "saved"):
        model = tecajax.load_classifier(name)
        assert model.network.module == LinearProbe(4) and model.metadata.input_size == 16
        toy.assert_close(model(toy.STREAM[0]), expected)
    assert registry.get_trainable_architectures()["probe"] == LinearProbe()


def test_registered_schema_refuses_unsupported_config(checkpoint, tmp_path):
    (tmp_path / "config.json").write_text('{"model_args": {"global_pool": "max"}}')
    with pytest.raises(tecajax.InputError, match="global_pool='max'"):
        tecajax.load_classifier(checkpoint)


def test_model_file_of_unregistered_family_is_refused(checkpoint):
    tecajax.save_model("saved/model.safetensors", tecajax.load_classifier(checkpoint))
    del registry._FAMILIES["LinearProbe"]
    with pytest.raises(tecajax.InputError, match="unknown architecture 'LinearProbe'"):
        tecajax.load_classifier("saved")


@pytest.mark.parametrize(
    ("family", "name"),
    [
        (NetworkFamily(LinearProbe), "LinearProbe"),
        (NetworkFamily(nn.Dense, short_names={"resnet50": "owner/repository"}), "resnet50"),
        (NetworkFamily(nn.Dense, trainable_architectures={"resnet8": LinearProbe()}), "resnet8"),
    ],
)
def test_duplicate_name_is_refused(family, name, checkpoint):
    with pytest.raises(tecajax.InputError, match=f"'{name}' is already registered"):
        register_family(family)
