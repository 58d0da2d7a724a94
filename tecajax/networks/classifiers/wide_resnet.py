"""The Wide ResNet for small images, which normalises before each convolution.

Reference: Zagoruyko and Komodakis, "Wide Residual Networks", BMVC 2016.
"""

import functools
from typing import Any

import flax.linen as nn
import jax

from tecajax.networks.classifiers.resnet import RESNET_SCHEMA, Stage
from tecajax.networks.layers import Conv, build_batch_norm, torch_uniform
from tecajax.networks.registry import NetworkFamily, register_family
from tecajax.networks.state_dict import (
    CIFAR_GEOMETRY,
    ConvertedNetwork,
    StateDict,
    TorchNaming,
)


class Block(nn.Module):
    """A pre-activation residual block."""

    width: int
    stride: int

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        y = nn.relu(build_batch_norm("bn1")(x))
        if x.shape[-1] != self.width:
            x = Conv(self.width, 1, self.stride, name="shortcut_conv")(y)
        y = nn.relu(build_batch_norm("bn2")(Conv(self.width, 3, self.stride, name="conv1")(y)))
        return x + Conv(self.width, 3, name="conv2")(y)


class WideResNet(nn.Module):
    """Maps NHWC images to logits. The defaults are WRN-28-10.

    Attributes:
      depth: The number of blocks in each of the stages `layer1`, `layer2` and `layer3`.
      width: The number of channels in the first stage. Each later stage doubles it.
      num_classes: The number of logits.
    """

    depth: int = 4
    width: int = 160
    num_classes: int = 10

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        x = Conv(16, 3, name="conv1")(x)
        for index, stride in enumerate((1, 2, 2)):
            block = functools.partial(Block, width=self.width * 2**index)
            x = Stage(self.depth, stride, block, name=f"layer{index + 1}")(x)
        features = nn.relu(build_batch_norm("bn1")(x)).mean((1, 2))
        return nn.Dense(self.num_classes, kernel_init=torch_uniform, name="fc")(features)


_RENAMES = ((r"^block(\d)\.layer\.(\d+)", r"layer\1.block\2"), (r"convShortcut$", "shortcut_conv"))
# RobustBench's WRN-28-10 checkpoints have the same tensor names, and differ in normalisation.
_WRN_28_10_NORMALIZATIONS: dict[str, dict[str, Any]] = {
    "standard": {"mean": None, "std": None},
    "hendrycks2019using": {"mean": 0.5, "std": 0.5},
}


def _convert_state_dict(state_dict: StateDict) -> ConvertedNetwork:
    """Accepts RobustBench's names. The model's name selects the normalisation of a WRN-28-10."""
    weights, path = state_dict.to_flax(_RENAMES), state_dict.path
    width = weights.get_shape("layer1/block0/conv1/kernel", 4)[3]
    class_count = weights.get_shape("fc/kernel", 2)[1]
    module = WideResNet(weights.count_modules(r"layer\d/block"), width, class_count)
    settings = CIFAR_GEOMETRY | state_dict.read_config(RESNET_SCHEMA, class_count)
    if module != WideResNet(num_classes=class_count):
        return ConvertedNetwork(module, weights.tensors, settings, sources=weights.sources)
    model_name = path.name.partition(".")[0]
    if model_name in ("model", "pytorch_model"):
        model_name = path.absolute().parent.name
    settings = _WRN_28_10_NORMALIZATIONS.get(model_name.lower(), {}) | settings
    hint = ", or restore RobustBench's filename (Standard.pt, Hendrycks2019Using.pt)"
    return ConvertedNetwork(module, weights.tensors, settings, hint, weights.sources)


_ROBUSTBENCH_NAMING = TorchNaming(
    ((r"^layer(\d)\.block", r"block\1.layer."), ("shortcut_conv", "convShortcut"))
)
register_family(
    NetworkFamily(
        WideResNet,
        key_pattern=r"block\d\.layer\.",
        convert=_convert_state_dict,
        torch_naming=_ROBUSTBENCH_NAMING,
    )
)
