"""ResNet, ResNeXt and their wide variants, with torchvision's structure and layer names.

Reference: He et al., "Deep Residual Learning for Image Recognition", CVPR 2016.
"""

import functools
from collections.abc import Callable

import flax.linen as nn
import jax

from tecajax.assets import ASSETS
from tecajax.kernels.resampling import max_pool
from tecajax.networks.layers import Conv, build_batch_norm, torch_uniform
from tecajax.networks.publisher_config import ConfigRules, ConfigSchema
from tecajax.networks.registry import NetworkFamily, register_family
from tecajax.networks.state_dict import (
    CIFAR_GEOMETRY,
    IMAGENET_GEOMETRY,
    IMAGENET_NORMALIZATION,
    ConvertedNetwork,
    Renames,
    StateDict,
    TorchNaming,
)

HeConv = functools.partial(
    Conv, kernel_init=nn.initializers.variance_scaling(2, "fan_out", "normal")
)


class Block(nn.Module):
    """A basic or a bottleneck residual block."""

    width: int
    stride: int
    bottleneck: bool
    inner_width: int
    groups: int

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        width, inner, stride = self.width, self.inner_width, self.stride
        convs = (
            [(inner, 1, 1), (inner, 3, stride), (4 * width, 1, 1)]
            if self.bottleneck
            else [(width, 3, stride), (width, 3, 1)]
        )
        y = x
        for index, conv in enumerate(convs, 1):
            y = HeConv(*conv, groups=self.groups if index == 2 else 1, name=f"conv{index}")(y)
            y = build_batch_norm(f"bn{index}")(y)
            if index < len(convs):
                y = nn.relu(y)
        if stride > 1 or x.shape[-1] != y.shape[-1]:
            x = HeConv(y.shape[-1], 1, stride, name="shortcut_conv")(x)
            x = build_batch_norm("shortcut_bn")(x)
        return nn.relu(x + y)


class Stage(nn.Module):
    """A sequence of `depth` blocks, of which only the first has `stride`."""

    depth: int
    stride: int
    block: Callable[..., nn.Module]

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        for index in range(self.depth):
            x = self.block(stride=1 if index else self.stride, name=f"block{index}")(x)
        return x


class ResNet(nn.Module):
    """Maps normalised NHWC images of any size to logits. Stages are named `layer1`, `layer2`, ...

    Attributes:
      depths: The number of blocks in each stage.
      bottleneck: Whether blocks have three convolutions rather than two.
      num_classes: The number of logits.
      width: The number of channels in the first stage. Each later stage doubles it.
      stem_stride: The stem's downsampling factor. 4 is ImageNet's 7×7 convolution and
        max-pool; 1 and 2 are a 3×3 convolution, for small images.
      inner_width: The channel count inside the first stage's bottlenecks. Default: `width`.
      groups: The group count of a bottleneck's 3×3 convolution. A ResNeXt has more than one.
      skipped_stages: If positive, the input is the output of that many stages instead of images.
    """

    depths: tuple[int, ...]
    bottleneck: bool = False
    num_classes: int = 1000
    width: int = 64
    stem_stride: int = 4
    inner_width: int | None = None
    groups: int = 1
    skipped_stages: int = 0

    @property
    def top_modules(self) -> tuple[str, ...]:
        return (f"layer{len(self.depths)}",)

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        if not self.skipped_stages:
            size, stride = (7, 2) if self.stem_stride == 4 else (3, self.stem_stride)
            x = build_batch_norm("bn1")(HeConv(self.width, size, stride, name="conv1")(x))
            # Pooling before the ReLU gives the same values and gradients for a quarter of the work.
            x = nn.relu(max_pool(x, 3, 1) if self.stem_stride == 4 else x)
        for index, depth in list(enumerate(self.depths))[self.skipped_stages :]:
            block = functools.partial(
                Block,
                width=self.width * 2**index,
                bottleneck=self.bottleneck,
                inner_width=(self.inner_width or self.width) * 2**index,
                groups=self.groups,
            )
            x = Stage(depth, 2 if index else 1, block, name=f"layer{index + 1}")(x)
        return nn.Dense(self.num_classes, kernel_init=torch_uniform, name="fc")(x.mean((1, 2)))


RESNETS = {
    "resnet18": ResNet((2, 2, 2, 2)),
    "resnet34": ResNet((3, 4, 6, 3)),
    "resnet50": ResNet((3, 4, 6, 3), bottleneck=True),
    "resnet101": ResNet((3, 4, 23, 3), bottleneck=True),
    "resnet152": ResNet((3, 8, 36, 3), bottleneck=True),
    "resnext50": ResNet((3, 4, 6, 3), bottleneck=True, inner_width=128, groups=32),
    "wide_resnet50": ResNet((3, 4, 6, 3), bottleneck=True, inner_width=128),
}

_RENAMES: Renames = (
    # From transformers' names to torchvision's, and then to the module's.
    (r"^resnet\.embedder\.embedder\.convolution", "conv1"),
    (r"^resnet\.embedder\.embedder\.normalization", "bn1"),
    *((rf"^resnet\.encoder\.stages\.{i}\.layers", f"layer{i + 1}") for i in range(4)),
    *((rf"\.layer\.{i}\.convolution", f".conv{i + 1}") for i in range(3)),
    *((rf"\.layer\.{i}\.normalization", f".bn{i + 1}") for i in range(3)),
    (r"\.shortcut\.convolution", ".downsample.0"),
    (r"\.shortcut\.normalization", ".downsample.1"),
    (r"^classifier$", "fc"),
    (r"^(layer\d)\.(\d+)", r"\1.block\2"),
    (r"downsample\.0", "shortcut_conv"),
    (r"downsample\.1", "shortcut_bn"),
)
_CIFAR_RESNEXT_RENAMES: Renames = (
    (r"^conv_1_3x3$", "conv1"),
    (r"^bn_1$", "bn1"),
    (r"^stage_", "layer"),
    (r"(conv|bn)_reduce$", r"\g<1>1"),
    (r"(conv)_conv$|(bn)$", r"\1\g<2>2"),
    (r"(conv|bn)_expand$", r"\g<1>3"),
    *_RENAMES,
)
_TIMM_RULES = ConfigRules(
    supported_values={
        "act_layer": ["relu"],
        "avg_down": [False],
        "block_args": [{}],
        "block_reduce_first": [1],
        "down_kernel_size": [1],
        "global_pool": ["avg", "fast"],
        "in_chans": [3],
        "norm_layer": ["batchnorm", "batchnorm2d"],
        "output_stride": [32],
        "replace_stem_pool": [False],
        "stem_type": [""],
    },
    ignored_keys="""
        base_width cardinality channels drop_block_rate drop_path_rate drop_rate layers num_classes
        stem_width zero_init_last
    """,
    # Not timm's: `save_torch` writes it for a 3×3 stem, whose stride no tensor implies.
    read_settings=lambda arguments, _: {"stem_stride": arguments.get_choice("stem_stride", [2])},
)
_TRANSFORMERS_RULES = ConfigRules(
    supported_values={
        "architectures": [["ResNetForImageClassification"], ["ResNetModel"]],
        "downsample_in_bottleneck": [False],
        "downsample_in_first_stage": [False],
        "hidden_act": ["relu"],
    },
    ignored_keys="""
        _out_features _out_indices depths embedding_size hidden_sizes image_size layer_type
        out_features out_indices stage_names
    """,
)
# Other variants can have the same tensors as these, but compute a different function.
_TIMM_PATTERN = r"(tv_|wide_)?resnet\d+(_2)?|(tv_)?resnext\d+_\d+x\d+d"
RESNET_SCHEMA = ConfigSchema(
    "resnet", "ResNet or ResNeXt", _TIMM_PATTERN, _TIMM_RULES, _TRANSFORMERS_RULES
)


def _infer_module(weights: StateDict) -> ResNet:
    kernel_size, _, _, width = weights.get_shape("conv1/kernel", 4)
    _, _, group_width, inner_width = weights.get_shape("layer1/block0/conv2/kernel", 4)
    bottleneck = weights.has_key(".*/bn3/")
    stages = range(1, weights.count_modules("layer", first_index=1) + 1)
    return ResNet(
        depths=tuple(weights.count_modules(f"layer{stage}/block") for stage in stages),
        bottleneck=bottleneck,
        num_classes=weights.get_shape("fc/kernel", 2)[1],
        width=width,
        stem_stride=4 if kernel_size == 7 else 1,
        inner_width=inner_width if bottleneck and inner_width != width else None,
        groups=max(inner_width // group_width, 1) if bottleneck else 1,
    )


def _convert_state_dict(state_dict: StateDict) -> ConvertedNetwork:
    """Accepts the names of torchvision, timm, transformers and RobustBench's CIFAR ResNeXt."""
    is_cifar_resnext = state_dict.has_key(r"stage_\d\.")
    weights = state_dict.to_flax(_CIFAR_RESNEXT_RENAMES if is_cifar_resnext else _RENAMES)
    module = _infer_module(weights)
    defaults = IMAGENET_GEOMETRY | (IMAGENET_NORMALIZATION if module.stem_stride == 4 else {})
    if is_cifar_resnext:
        defaults = CIFAR_GEOMETRY | {"mean": 0.5, "std": 0.5}
    config = state_dict.read_config(RESNET_SCHEMA, module.num_classes)
    if module.stem_stride == 1:
        module = module.clone(stem_stride=config.get("stem_stride", 1))
    return ConvertedNetwork(module, weights.tensors, defaults | config, sources=weights.sources)


_TORCHVISION_NAMING = TorchNaming(
    ((r"\.block", "."), ("shortcut_conv", "downsample.0"), ("shortcut_bn", "downsample.1")),
    lambda module: {"model_args": {"stem_stride": 2}} if module.stem_stride == 2 else {},
)
register_family(
    NetworkFamily(
        ResNet,
        key_pattern=r"(layer\d|stage_\d|resnet)\.",
        convert=_convert_state_dict,
        torch_naming=_TORCHVISION_NAMING,
        short_names={
            "demo": ASSETS / "demo-classifier.safetensors",
            **{f"resnet{depth}": f"timm/resnet{depth}.tv_in1k" for depth in (18, 34, 50, 101, 152)},
            "resnext50": "timm/resnext50_32x4d.tv_in1k",
            "wide_resnet50": "timm/wide_resnet50_2.tv_in1k",
        },
        trainable_architectures={
            "resnet8": ResNet((1, 1, 1), width=16),
            "resnet20": ResNet((3, 3, 3), width=16),
            **RESNETS,
        },
    )
)
