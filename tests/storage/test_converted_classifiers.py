"""Classifiers that load through timm, torchvision or transformers, and their way back."""

import argparse
import json
import os
from pathlib import Path

import jax
import numpy as np
import pytest
from safetensors.numpy import load_file

import tecajax
from tecajax.models.config import describe_model_config
from tecajax.models.pytorch.state_dict import is_converted
from tecajax.storage.pytorch import checkpoint_loading, conversion_cache
from tecajax.storage.pytorch.weights_export import export_state_dict, save_torch
from tests.networks.published import assert_same_logits
from tests.storage.pytorch_checkpoints import build_resnet_state, write_checkpoint

CONVNEXT_ARGUMENTS = {"depths": [1, 1, 1, 1], "dims": [4, 4, 4, 8]}
CONVNEXT_CONFIG = {"architecture": "convnext_atto", "model_args": CONVNEXT_ARGUMENTS}
SIZES = [(32, 32)]


def create_convnext(**arguments):
    import timm

    return timm.create_model("convnext_atto", **CONVNEXT_ARGUMENTS, **arguments).eval()


def get_arrays(module):
    return {key: tensor.numpy() for key, tensor in module.state_dict().items()}


def scale_variables(model):
    return model.replace(variables=jax.tree.map(lambda x: np.asarray(x) * 2, model.variables))


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"model_type": "swin"}, "needs the package torch: install the `torch` extra"),
        ({"architecture": "resnet50d"}, "plain ResNet.*`torch` extra"),
        ({"model_type": "swin", "auto_map": {"AutoModel": "code.Model"}}, "sets auto_map"),
        ({"model_type": "swin", "trust_remote_code": True}, "sets trust_remote_code"),
        ({"model_type": "clip", "vision_config": {"architecture": "a"}}, "sets architecture"),
        ({"architecture": "hf-hub:owner/repository"}, "a network of timm or torchvision"),
        ({"architecture": "local-dir:directory"}, "a network of timm or torchvision"),
        *(
            ({"architecture": "convnext_atto", "model_args": arguments}, "names no file")
            for arguments in (
                {"checkpoint_path": "weights.pth"},
                {"pretrained": True},
                {"pretrained_cfg_overlay": {"file": "weights"}},
                {"block_args": {"weights": "DEFAULT"}},
                {"backbone": ["hf-hub:owner/repository"]},
            )
        ),
    ],
)
def test_external_code_and_missing_extra_are_named(config, message, tmp_path, block_pytorch):
    with pytest.raises(tecajax.InputError, match=message):
        tecajax.load_classifier(write_checkpoint(tmp_path, config=config))


@pytest.mark.parametrize(
    ("name", "arguments", "message"),
    [
        ("timm:convnext_atto", {}, "write LIBRARY:ARCHITECTURE:FILE"),
        ("timm:convnext_atto:demo", {}, "drop the prefix"),
        ("model.pt2", {}, "mean and std are unknown"),
        ("model.pt2", {"mean": 0, "std": 1}, "`torch` extra"),
        ("demo", {"mean": [0.5, 0.5]}, "one finite number or three"),
        ("demo", {"input_size": 0}, "not an integer in"),
    ],
)
def test_invalid_argument_is_refused(name, arguments, message, block_pytorch):
    Path("model.pt2").touch()
    with pytest.raises(tecajax.InputError, match=message):
        tecajax.load_classifier(name, **arguments)


def test_cache_keeps_the_most_recent_files(cache_directory, monkeypatch):
    model, paths = (
        tecajax.load_classifier("demo"),
        list(map(conversion_cache.get_cache_path, "abc")),
    )
    for path in paths[:2]:
        conversion_cache.write_cached_model(path, model)
        os.utime(path, (0, paths.index(path)))
    assert conversion_cache.read_cached_model(paths[0], model.metadata).metadata == model.metadata
    monkeypatch.setattr(conversion_cache, "MAX_CACHE_BYTES", 2 * paths[0].stat().st_size)
    conversion_cache.write_cached_model(paths[2], model)
    assert set(cache_directory.iterdir()) == {paths[0], paths[2]}
    paths[0].write_bytes(b"damaged")
    assert conversion_cache.read_cached_model(paths[0], model.metadata) is None


@pytest.mark.torch
def test_training_checkpoint_has_inferred_counts_and_is_cached(monkeypatch):
    import timm
    import torch

    reference = create_convnext(num_classes=5, in_chans=1)
    arguments = argparse.Namespace(
        model="convnext_atto.d2_in1k", model_kwargs=CONVNEXT_ARGUMENTS, img_size=32, std=(0.3,)
    )
    state = {f"module.{key}": x.bfloat16() for key, x in reference.state_dict().items()}
    reference.bfloat16().float()
    torch.save({"arch": "convnext_atto", "args": arguments, "state_dict": state}, "last.pth.tar")
    model = tecajax.load_classifier("last.pth.tar")
    assert [*model.mean.tolist(), *model.std.tolist()] == pytest.approx([0.449, 0.3])
    assert (model.metadata.input_size, model.metadata.interpolation) == (32, "bicubic")

    save_torch("out", model)
    exported = timm.create_model("local-dir:out", pretrained=True).eval()
    pixels = np.random.default_rng(0).random((2, 1, 32, 32), np.float32)
    for module in (reference, exported):
        expected = module(torch.tensor((pixels - 0.449) / 0.3)).detach().numpy()
        np.testing.assert_allclose(model(pixels.transpose(0, 2, 3, 1)), expected, atol=1e-5)
    assert {key: x.dtype.name for key, x in export_state_dict(model).items()} == dict.fromkeys(
        state, "bfloat16"
    )

    monkeypatch.delattr(checkpoint_loading, "read_checkpoint")
    cached = tecajax.load_classifier("last.pth.tar")
    assert cached.metadata == model.metadata
    assert cached.compute_fingerprint() == model.compute_fingerprint()
    Path("config.json").write_text('{"mean": 0.1}')
    with pytest.raises(NameError, match="read_checkpoint"):  # Another config is a cache miss.
        tecajax.load_classifier("last.pth.tar")


@pytest.mark.torch
@pytest.mark.parametrize("architecture", ["resnet18", "MyResNet"])
def test_training_checkpoint_of_built_in_network_keeps_its_defaults(architecture, tmp_path):
    import torch

    state = {key: torch.tensor(tensor) for key, tensor in build_resnet_state().items()}
    torch.save({"arch": architecture, "state_dict": state}, "last.pth.tar")
    expected = tecajax.load_classifier(write_checkpoint(tmp_path / "plain"))
    assert describe_model_config(tecajax.load_classifier("last.pth.tar")) == describe_model_config(
        expected
    )


@pytest.mark.torch
def test_variant_of_built_in_family_goes_through_pytorch(tmp_path):
    import timm

    arguments = {"layers": [1] * 4, "channels": [64, 4, 4, 4], "act_layer": "silu"}
    reference = timm.create_model("resnet18", num_classes=2, **arguments).eval()
    config = {"architecture": "resnet18", "model_args": arguments, "input_size": 32}
    state = {key.replace("fc.", "fc.1."): x for key, x in get_arrays(reference).items()}
    model = tecajax.load_classifier(write_checkpoint(tmp_path, state, config=config))
    assert is_converted(model) and export_state_dict(model).keys() == state.keys()
    assert_same_logits(model, reference, SIZES)


@pytest.mark.torch
def test_torchvision_state_dict_loads_by_name_and_from_its_export(tmp_path):
    import torchvision

    arguments = {"inverted_residual_setting": [[1, 8, 1, 2]], "width_mult": 0.25}
    reference = torchvision.models.mobilenet_v2(num_classes=3, **arguments).eval()
    write_checkpoint(tmp_path / "in", get_arrays(reference), config={"model_args": arguments})
    with pytest.raises(tecajax.InputError, match="torchvision:ARCHITECTURE:in"):
        tecajax.load_classifier("in")
    model = tecajax.load_classifier("torchvision:mobilenet_v2:in", input_size=32)
    assert model.metadata.crop_fraction == 224 / 232
    assert_same_logits(model, reference, SIZES)
    save_torch("out", model)
    assert tecajax.load_classifier("out").compute_fingerprint() == model.compute_fingerprint()


@pytest.mark.torch
def test_transformers_checkpoint_keeps_its_stored_names(tmp_path):
    import transformers

    # transformers renames this network's attention tensors, and splits those of its SwiGLU.
    config = transformers.Dinov2Config(
        **{"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "mlp_ratio": 1},
        **{"image_size": 32, "patch_size": 16, "use_swiglu_ffn": True, "initializer_range": 0.5},
        id2label=dict(enumerate("abc")),
    )
    reference = transformers.Dinov2ForImageClassification(config).eval()
    reference.save_pretrained("in")
    stored_config = json.loads(Path("in/config.json").read_text())
    kernel = {"attn_implementation": "owner/kernel", "_attn_implementation": "owner/kernel"}
    Path("in/config.json").write_text(json.dumps(stored_config | kernel))
    with pytest.raises(tecajax.InputError, match=r"mean and std are unknown.*preprocessor_config"):
        tecajax.load_classifier("in")
    Path("in/preprocessor_config.json").write_text('{"size": 36, "crop_size": 32}')
    model = tecajax.load_classifier("in")
    assert model.metadata.names == ("a", "b", "c")
    assert_same_logits(model, lambda x: reference(x).logits, SIZES)

    model, stored = scale_variables(model), load_file("in/model.safetensors")
    save_torch("out", model)
    exported = load_file("out/model-torch.safetensors")
    assert exported.keys() == stored.keys() != reference.state_dict().keys()
    key = next(key for key in stored if key.endswith("weights_in.weight"))
    np.testing.assert_array_equal(exported[key], 2 * stored[key])
    reloaded = transformers.AutoModelForImageClassification.from_pretrained(
        "out", attn_implementation="eager"
    )
    assert_same_logits(model, lambda x: reloaded(x).logits, SIZES)

    reference.dinov2.save_pretrained("in")
    with pytest.raises(tecajax.InputError, match="has no classification head"):
        tecajax.load_classifier("in")


@pytest.mark.torch
@pytest.mark.parametrize(
    ("renames", "config", "message"),
    [
        ({"stem.0.bias": "other.bias"}, {}, "stem.0.bias is missing"),
        (
            {"head.fc.weight": "head.fc.0.weight", "head.fc.bias": "head.fc.2.weight"},
            {},
            "from_torch",
        ),
        ({}, {"architecture": "convnext_unknown"}, "has no architecture 'convnext_unknown'"),
        ({}, {"model_args": {"unknown": 1}}, "cannot be built.*unknown"),
        ({}, {"architecture": "torchvision:googlenet"}, "transform_input"),
        ({}, {"label_names": ["a"]}, "one name per output"),
        ({}, {"unknown": 1}, "unsupported keys.*'unknown'"),
    ],
)
def test_mismatch_with_architecture_is_refused(renames, config, message, tmp_path):
    state = {renames.get(key, key): x for key, x in get_arrays(create_convnext()).items()}
    with pytest.raises(tecajax.InputError, match=message):
        tecajax.load_classifier(write_checkpoint(tmp_path, state, config=CONVNEXT_CONFIG | config))


@pytest.mark.torch
def test_exported_program_loads_with_its_config():
    import torch
    from torch import nn

    reference = nn.Sequential(nn.Conv2d(3, 2, 16, 16), nn.Flatten(), nn.Linear(8, 2)).eval()
    shapes = ({0: torch.export.Dim.AUTO},)
    program = torch.export.export(reference, (torch.zeros(2, 3, 32, 32),), dynamic_shapes=shapes)
    torch.export.save(program, "model.pt2")
    Path("config.json").write_text('{"mean": 0.5, "std": 0.25, "label_names": ["a", "b"]}')
    model = tecajax.load_classifier("model.pt2")
    assert (model.metadata.names, model.metadata.input_size) == (("a", "b"), 32)
    assert (
        model.std.tolist() == [0.25]
        and export_state_dict(model).keys() == program.state_dict.keys()
    )
    assert_same_logits(model, reference, SIZES)
    with pytest.raises(tecajax.InputError, match="exported for images of 32 pixels"):
        tecajax.load_classifier("model.pt2", input_size=48)
