"""The export of built-in networks under their checkpoints' names, without PyTorch."""

import dataclasses
import json
import re
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from safetensors.numpy import load_file

import tecajax
from tecajax.cli.main import main
from tecajax.inference import predict
from tecajax.models.model import ModelMetadata
from tecajax.models.preprocessing import preprocess_image
from tecajax.networks.classifiers.preactivation_resnet import PreactivationResNet
from tecajax.networks.classifiers.resnet import ResNet
from tecajax.networks.classifiers.wide_resnet import WideResNet
from tecajax.storage.model_files import assemble_model
from tecajax.storage.pytorch.weights_export import export_state_dict, save_torch
from tests.files import read_demo_examples, save_image
from tests.networks.published import draw_tensors
from tests.storage.pytorch_checkpoints import (
    VIT,
    build_resnet_state,
    build_vit_state,
    write_checkpoint,
)

pytestmark = pytest.mark.usefixtures("block_pytorch")

IMAGES = np.stack([image for image, _ in read_demo_examples(16)]) // 2 + 100
PREDICT_COMMAND = "predict photos --batch-size=16 --output=out --export"


def build_wrapped_resnet_state():
    state = {
        re.sub("^fc", "fc.1", key): tensor.astype(np.float16 if "conv" in key else np.float32)
        for key, tensor in build_resnet_state().items()
    }
    state = {f"module.{key}": x for key, x in state.items()}
    return state | {"module.bn1.num_batches_tracked": np.array(7), "n_averaged": np.array(3)}


def build_model(module):
    return assemble_model(module, draw_tensors(module), 0.5, 0.25, ModelMetadata(input_size=16))


def negate_variables(model):
    return model.replace(variables=jax.tree.map(np.negative, model.variables))


def write_photos():
    for index, image in enumerate(IMAGES):
        save_image(Path(f"photos/{index}.png"), image)


@pytest.mark.parametrize(
    "build_state",
    [
        build_wrapped_resnet_state,
        build_vit_state,
        lambda: {key: x.astype(jnp.bfloat16) for key, x in build_vit_state("timm").items()},
    ],
)
def test_current_weights_have_the_checkpoint_keys_layouts_and_dtypes(build_state, tmp_path):
    state = build_state()
    model = negate_variables(tecajax.load_classifier(write_checkpoint(tmp_path, state)))
    tecajax.save_model("saved.safetensors", model)
    actual = export_state_dict(tecajax.load_classifier("saved.safetensors"))
    assert actual.keys() == state.keys()
    for key, tensor in state.items():
        expected = tensor if tensor.dtype.kind == "i" else -tensor
        np.testing.assert_array_equal(actual[key], expected, strict=True)


@pytest.mark.parametrize(
    "module", [ResNet((1, 1), True, 2, 4, stem_stride=2), WideResNet(1, 4, 2), VIT]
)
def test_network_without_checkpoint_loads_again(module, tmp_path):
    model = build_model(module)
    model = model.replace(metadata=dataclasses.replace(model.metadata, classes=("a", "b")))
    save_torch(tmp_path, model)
    loaded = tecajax.load_classifier(tmp_path)
    assert loaded.network.module == module and loaded.metadata.names == ("a", "b")
    assert loaded.compute_fingerprint() == model.compute_fingerprint()


@pytest.mark.parametrize(
    "configs",
    [
        {},
        {"config": {"architecture": "resnet18", "mean": 0.4, "std": 0.3, "crop_pct": 0.9}},
        {"config": {"architecture": "resnet18", "pretrained_cfg": {"tag": "a", "crop_pct": 0.9}}},
        {"config": {"model_type": "resnet"}, "preprocessor_config": {"size": 32}},
    ],
)
@pytest.mark.parametrize("overrides", [{}, {"mean": 0.25, "std": [1, 2, 3], "input_size": 45}])
def test_config_files_have_the_preprocessing_of_the_model(configs, overrides, tmp_path):
    model = tecajax.load_classifier(write_checkpoint(tmp_path / "in", **configs), **overrides)
    save_torch("out", model)
    loaded = tecajax.load_classifier("out")
    image = np.random.default_rng(0).integers(256, size=(61, 90, 3), dtype=np.uint8)
    actual, expected = (
        x.normalize_pixels(preprocess_image(image, x.metadata) / 255) for x in (loaded, model)
    )
    np.testing.assert_array_equal(actual, expected)
    if "preprocessor_config" in configs and not overrides:
        assert json.loads(Path("out/preprocessor_config.json").read_text()) == {"size": 32}


def test_result_that_weights_do_not_determine_is_refused(tmp_path):
    demo = tecajax.load_classifier("demo")
    state = tecajax.init(tecajax.methods.source(), demo, enhancer=tecajax.load_enhancer("demo"))
    half = tecajax.load_classifier(write_checkpoint(tmp_path, build_wrapped_resnet_state()))
    for source, message in (
        (state, "With an enhancer"),
        (tecajax.export(state), "With an enhancer"),
        (state.frozen.enhancer, "Only a state or a classifier"),
        (demo.with_classes([1, 2]), "restricted to 2 of its classes"),
        (build_model(PreactivationResNet((1,), width=8)), "no counterpart in PyTorch"),
        (half.with_params({"conv1": {"kernel": np.full((7, 7, 3, 4), 1e6)}}), "range.*float16"),
        (half.with_params({"fc": {"bias": np.zeros(3)}}), r"fc.1.bias has shape \(3,\)"),
    ):
        with pytest.raises(tecajax.InputError, match=message):
            export_state_dict(source)


def test_state_saved_without_origin_is_restored(tmp_path):
    model = tecajax.load_classifier(write_checkpoint(tmp_path))
    released = model.replace(metadata=dataclasses.replace(model.metadata, origin=None))
    saved, like = (tecajax.init(tecajax.methods.source(), x) for x in (released, model))
    tecajax.save("state", saved.replace(step=saved.step + 3))
    restored = tecajax.restore("state", like)
    assert restored.step == 3 and export_state_dict(restored).keys() == build_resnet_state().keys()


def test_source_checkpoint_is_not_shadowed_or_overwritten(tmp_path):
    model = tecajax.load_classifier(write_checkpoint(tmp_path))
    with pytest.raises(tecajax.InputError, match="would be loaded instead"):
        save_torch(tmp_path, model)
    assert [path.name for path in tmp_path.iterdir()] == ["model.safetensors"]


@pytest.mark.parametrize(
    "origin",
    [
        "{",
        '{"tensors": null, "files": {"../outside.json": {}}}',
        '{"tensors": {"fc.bias": {"dtype": "float32"}}, "files": {}}',
    ],
)
def test_damaged_origin_is_refused(origin, tmp_path):
    model = tecajax.load_classifier("demo").replace(metadata=ModelMetadata(origin=origin))
    with pytest.raises(tecajax.InputError, match="checkpoint record of model is damaged"):
        save_torch("out", model)
    assert not list(tmp_path.iterdir())


def test_predict_exports_the_same_weights_in_both_formats(capsys):
    write_photos()
    command = f"{PREDICT_COMMAND} --model=demo --method=bn_adapt".split()
    main([*command, "--export-format=torch"])
    main(command)
    actual, expected = map(tecajax.load_classifier, ("out/model-torch.safetensors", "out"))
    assert actual.compute_fingerprint() == expected.compute_fingerprint()
    assert actual.compute_fingerprint() != tecajax.load_classifier("demo").compute_fingerprint()
    assert actual.metadata.names[0] == "T-shirt/top"
    assert load_file("out/model-torch.safetensors")["bn1.num_batches_tracked"].dtype == np.int64
    assert "local-dir" not in capsys.readouterr().out
    Path("out/model-torch.safetensors").unlink()  # Its config.json is not taken for the user's.
    main([*command, "--export-format=torch"])
    assert "local-dir: would read out/model.safetensors" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--export-format=torch --teca", "With an enhancer"),
        ("--export-format=onnx --method=input_adapt", "With an enhancer"),
        ("--export-format=onnx", "install the `onnx` extra"),
        ("--method=memo --output=other", "no exported model reproduces"),
        ("--export-format=toch", "Did you mean 'torch'"),
        ("--export-format=torch --no-export", "add --export"),
        ("--export-format=torch", "config.json exists and would be overwritten"),
    ],
)
def test_predict_refuses_an_export_before_the_run(flags, message, get_error_line, monkeypatch):
    write_photos()
    Path("out").mkdir()
    Path("out/config.json").write_text("{}")
    monkeypatch.delattr(predict, "evaluate_stream")
    assert message in get_error_line(f"{PREDICT_COMMAND} --model=demo {flags}")
    assert [path.name for path in Path("out").iterdir()] == ["config.json"]
