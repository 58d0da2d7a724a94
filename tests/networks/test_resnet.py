import pytest

import tecajax
from tecajax.networks.classifiers.resnet import RESNETS
from tecajax.networks.registry import get_short_names
from tests.networks.published import assert_same_logits, count_parameters

PARAMETER_COUNTS = {
    "resnet18": 11_689_512,
    "resnet34": 21_797_672,
    "resnet50": 25_557_032,
    "resnet101": 44_549_160,
    "resnet152": 60_192_808,
    "resnext50": 25_028_904,
    "wide_resnet50": 68_883_240,
}


@pytest.mark.parametrize("name", RESNETS)
def test_parameter_count_matches_torchvision(name):
    assert count_parameters(RESNETS[name]) == PARAMETER_COUNTS[name]


@pytest.mark.torch
@pytest.mark.published
@pytest.mark.parametrize("name", ["resnet18", "resnet50", "wide_resnet50"])
def test_published_weights_match_timm_logits(name):
    import timm

    repository_id = get_short_names("classifier")[name]
    reference = timm.create_model(repository_id.removeprefix("timm/"), pretrained=True)
    assert_same_logits(tecajax.load_classifier(name), reference.eval())


@pytest.mark.torch
@pytest.mark.parametrize("name", ["resnet34", "resnet101", "resnet152", "resnext50_32x4d"])
def test_random_pth_weights_match_timm_logits(name, tmp_path):
    import timm
    import torch

    torch.manual_seed(0)
    reference = timm.create_model(name, num_classes=7)
    for block in reference.modules():
        if hasattr(block, "zero_init_last"):  # Otherwise no block would add anything.
            torch.nn.init.constant_(getattr(block, "bn3", block.bn2).weight, 0.2)
    torch.save(reference.state_dict(), tmp_path / "weights.pth")
    assert_same_logits(tecajax.load_classifier(tmp_path / "weights.pth"), reference.eval())
