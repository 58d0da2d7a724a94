"""RobustBench's WRN-28-10 and ResNeXt-29."""

import chex
import numpy as np
import pytest
from flax import traverse_util
from safetensors.numpy import save_file

import tecajax
from tecajax.networks.classifiers.resnet import ResNet
from tecajax.networks.classifiers.wide_resnet import WideResNet
from tecajax.storage.model_files import get_variable_shapes
from tests.networks.published import (
    TORCHVISION,
    convert_to_state_dict,
    count_parameters,
    draw_tensors,
)

WIDE = [(r"layer(\d)\.block", r"module.block\1.layer."), ("shortcut_conv", "convShortcut")]
RESNEXT = [
    *TORCHVISION,
    ("^conv1", "conv_1_3x3"),
    ("^bn1", "bn_1"),
    ("^layer", "stage_"),
    (r"\.(conv|bn)1", r".\1_reduce"),
    (r"\.conv2", ".conv_conv"),
    (r"\.bn2", ".bn"),
    (r"\.(conv|bn)3", r".\1_expand"),
    ("^fc", "classifier"),
]


def build_resnext(depth, width, class_count):
    return ResNet((depth,) * 3, True, class_count, width, 1, inner_width=2 * width, groups=4)


@pytest.mark.parametrize(
    ("module", "count"), [(WideResNet(), 36_479_194), (build_resnext(3, 64, 100), 6_900_132)]
)
def test_parameter_count_matches_robustbench(module, count):
    assert count_parameters(module) == count


@pytest.mark.parametrize(
    ("module", "renames", "stored_mean", "mean"),
    [(WideResNet(2, 8, 7), WIDE, 0.25, 0.25), (build_resnext(2, 4, 7), RESNEXT, None, 0.5)],
)
def test_robustbench_state_dict_loads(module, renames, stored_mean, mean, tmp_path):
    tensors = draw_tensors(module)
    state = convert_to_state_dict(tensors, renames)
    if stored_mean:
        state |= {key: np.full((1, 3, 1, 1), stored_mean, np.float32) for key in ("mu", "sigma")}
    save_file(state, tmp_path / "model.safetensors")
    model = tecajax.load_classifier(tmp_path)
    assert model.network.module == module and model.metadata.input_size == 32
    chex.assert_trees_all_equal(traverse_util.flatten_dict(model.variables, sep="/"), tensors)
    assert model.mean[0] == model.std[0] == mean


def test_wrn_28_10_normalization_comes_from_its_name_or_config(tmp_path):
    shapes = get_variable_shapes(WideResNet())
    tensors = {name: np.zeros(shape, np.float16) for name, shape in shapes.items()}
    path = tmp_path / "Standard.safetensors"
    save_file(convert_to_state_dict(tensors, WIDE), path)
    assert tecajax.load_classifier(path).mean is None

    (directory := tmp_path / "Hendrycks2019Using").mkdir()
    path = path.rename(directory / "model.safetensors")
    model = tecajax.load_classifier(directory)
    assert model.normalize_pixels(np.array([0.0, 0.5, 1.0])).tolist() == [-1, 0, 1]

    path = path.rename(tmp_path / "renamed.safetensors")
    with pytest.raises(tecajax.InputError, match=r"unknown.*config\.json.*Standard\.pt"):
        tecajax.load_classifier(path)
    (tmp_path / "config.json").write_text('{"mean": 0.25, "std": 0.5}')
    model = tecajax.load_classifier(path)
    assert (model.mean.tolist(), model.metadata.input_size) == ([0.25], 32)


def test_other_wide_resnets_have_no_default_normalization(tmp_path):
    path = tmp_path / "Standard.safetensors"
    save_file(convert_to_state_dict(draw_tensors(WideResNet(1, 8)), WIDE), path)
    with pytest.raises(tecajax.InputError, match="mean and std are unknown"):
        tecajax.load_classifier(path)
