"""`python -m benchmarks.architectures [NAME ...]`: compares converted networks with PyTorch.

A name is one of timm's, or "torchvision:" or "transformers:" and one of theirs. Weights are random.
"""

import sys
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
import timm
import torch
import torchvision
import transformers

import tecajax
from tecajax.models.pytorch.tracing import LogitsModule

TOLERANCE = 1e-4  # Relative to PyTorch's largest logit.
_IMAGE_COUNT = 3
_DEFAULT_NAMES = """
    resnet18d resnet50_gn resnest14d regnety_002 densenet121 vgg11_bn repvgg_a0 nf_regnet_b0
    mobilenetv3_small_100 tf_efficientnet_lite0 efficientnet_b0 ghostnet_050 convnext_atto
    convnextv2_atto edgenext_xx_small mobilevit_xxs poolformer_s12 mixer_s32_224 pvt_v2_b0
    deit_tiny_distilled_patch16_224 levit_128s xcit_nano_12_p16_224 torchvision:shufflenet_v2_x0_5
    torchvision:squeezenet1_1 torchvision:swin_t transformers:segformer transformers:mobilenet_v2
"""


def build_module(name: str) -> tuple[Any, int]:
    """Returns the network and an input size that it accepts."""
    library, _, architecture = name.rpartition(":")
    if library == "torchvision":
        return torchvision.models.get_model(architecture), 224
    if library == "transformers":
        config = transformers.AutoConfig.for_model(architecture, num_labels=10)
        return transformers.AutoModelForImageClassification.from_config(config), 224
    module: Any = timm.create_model(architecture)
    config = module.pretrained_cfg
    is_size_constrained = config.get("fixed_input_size") or config.get("min_input_size")
    return module, config["input_size"][1] if is_size_constrained else 128


@torch.no_grad()
def randomize_weights(module: Any, images: torch.Tensor) -> None:
    """Gives every branch an effect: default weights include zero scales, biases and heads."""
    for parameter in module.parameters():
        if parameter.squeeze().ndim <= 1 or not parameter.any():
            parameter += 0.05 * torch.randn_like(parameter)
    module.eval()
    for layer in module.modules():
        if isinstance(layer, torch.nn.modules.batchnorm._BatchNorm):
            layer.train().momentum = 0.9
    module(images)
    module.eval()


def compute_conversion_error(module: Any, size: int) -> float:
    """Returns the largest difference between the logits, relative to PyTorch's largest logit."""
    images = torch.rand(_IMAGE_COUNT, 3, size, size)
    randomize_weights(module, images)
    with torch.no_grad():
        expected = LogitsModule(module)(images).numpy()
    with jax.default_matmul_precision("highest"):
        actual = tecajax.from_torch(module, input_size=size)(images.permute(0, 2, 3, 1).numpy())
    return float(np.abs(actual - expected).max() / np.abs(expected).max())


def main(names: Sequence[str]) -> None:
    match_count = 0
    for name in names:
        torch.manual_seed(0)
        try:
            error = compute_conversion_error(*build_module(name))
        except tecajax.InputError as refusal:
            print(f"{name}: {refusal}", flush=True)
        else:
            match_count += error <= TOLERANCE
            print(f"{name}: {error:.0e}", flush=True)
        jax.clear_caches()
    print(f"{match_count} of {len(names)} match within {TOLERANCE:g}.")
    sys.exit(match_count < len(names))


if __name__ == "__main__":
    main(sys.argv[1:] or _DEFAULT_NAMES.split())
