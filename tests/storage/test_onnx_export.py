import json
from pathlib import Path

import numpy as np
import pytest

import tecajax
from tecajax.models.model import ModelMetadata
from tecajax.networks.classifiers.preactivation_resnet import PreactivationResNet
from tecajax.networks.classifiers.resnet import ResNet
from tecajax.networks.classifiers.wide_resnet import WideResNet
from tecajax.networks.registry import get_families
from tecajax.storage.model_files import assemble_model, get_variable_shapes
from tecajax.storage.pytorch import onnx_export
from tecajax.storage.pytorch.built_in_modules import FORWARD_PASSES, build_torch_module
from tests.networks.published import assert_same_logits
from tests.storage.pytorch_checkpoints import VIT
from tests.test_docs import run_examples


def build_model(module, size=16):
    rng = np.random.default_rng(0)
    tensors = {
        name: rng.uniform(0.5, 1, shape)
        if name.endswith(("var", "scale"))
        else rng.normal(0, 0.2, shape)
        for name, shape in get_variable_shapes(module).items()
    }
    return assemble_model(module, tensors, 0.5, 0.25, ModelMetadata(input_size=size))


def test_every_built_in_classifier_has_a_pytorch_forward_pass():
    classifiers = {family.module_type for family in get_families() if family.kind == "classifier"}
    assert classifiers == FORWARD_PASSES.keys()


def test_network_without_pytorch_form_is_refused():
    model = tecajax.from_function(lambda weights, x: x.mean((1, 2)) @ weights, np.eye(3))
    with pytest.raises(tecajax.InputError, match="neither built in nor from PyTorch"):
        onnx_export.save_onnx("model.onnx", model)


@pytest.mark.torch
@pytest.mark.parametrize(
    ("module", "size"),
    [
        (ResNet((1, 2), num_classes=3, width=4), 17),
        (ResNet((1, 1), True, 3, width=4, stem_stride=2, inner_width=8, groups=2), 17),
        (WideResNet(1, 4, 3), 9),
        (PreactivationResNet((1, 1), width=8), 9),
        (VIT.clone(heads=2), 16),
    ],
)
def test_pytorch_forward_pass_matches_built_in_network(module, size):
    model = build_model(module, size)
    assert_same_logits(model, build_torch_module(model), [(size, size)])


@pytest.mark.torch
def test_file_is_written_only_if_it_reproduces_the_logits(monkeypatch):
    onnxruntime = pytest.importorskip("onnxruntime")
    model = build_model(VIT.clone(num_classes=1))
    onnx_export.save_onnx("out/model.onnx", model)
    session = onnxruntime.InferenceSession("out/model.onnx")
    assert json.loads(session.get_modelmeta().custom_metadata_map["std"]) == [0.25]
    (logits,) = session.run(None, {"images": np.full((1, 3, 16, 16), 2, np.float32)})
    np.testing.assert_allclose(logits, model(np.ones((1, 16, 16, 3)))[:, 1:], atol=1e-4)

    content = Path("out/model.onnx").read_bytes()
    monkeypatch.setattr(onnx_export, "_write_program", lambda path, *_: path.write_bytes(content))
    changed = model.with_params({"head": {"bias": model.params["head"]["bias"] + 0.1}})
    with pytest.raises(tecajax.InputError, match="does not reproduce the logits"):
        onnx_export.save_onnx("out/changed.onnx", changed)
    assert list(Path("out").iterdir()) == [Path("out/model.onnx")]


@pytest.mark.torch
def test_fine_tuned_checkpoint_goes_in_adapts_and_comes_out():
    pytest.importorskip("onnxruntime")
    variables = run_examples("docs/how-to/pytorch.md")
    expected = variables["expected"]
    assert np.abs(expected - variables["classifier"](variables["images"])).max() > 0.1
    for name in ("torch_logits", "onnx_logits"):
        np.testing.assert_allclose(variables[name], expected, atol=1e-3, rtol=0)
