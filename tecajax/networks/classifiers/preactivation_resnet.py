"""The pre-activation ResNet with GroupNorm that TTT uses, as it adapts to one image at a time.

Reference: Sun et al., "Test-Time Training with Self-Supervision for Generalization under
Distribution Shifts", ICML 2020.
"""

import functools

import flax.linen as nn
import jax
import jax.numpy as jnp

from tecajax.networks.classifiers.resnet import HeConv, Stage
from tecajax.networks.layers import torch_uniform
from tecajax.networks.registry import NetworkFamily, register_family

GROUP_COUNT = 8


def _apply_norm_relu(x: jax.Array, name: str) -> jax.Array:
    return nn.relu(nn.GroupNorm(GROUP_COUNT, epsilon=1e-5, name=name)(x))


class _Block(nn.Module):
    width: int
    stride: int

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        y = HeConv(self.width, 3, self.stride, name="conv1")(_apply_norm_relu(x, "norm1"))
        y = HeConv(self.width, 3, name="conv2")(_apply_norm_relu(y, "norm2"))
        if self.stride > 1:
            x = nn.avg_pool(x, (2, 2), (2, 2), "SAME")
        return y + jnp.pad(x, [(0, 0)] * 3 + [(0, self.width - x.shape[-1])])


class PreactivationResNet(nn.Module):
    """Maps normalised NHWC images to logits. The attributes are those of `ResNet`."""

    depths: tuple[int, ...] = (4, 4, 4)
    num_classes: int = 10
    width: int = 16
    stem_stride: int = 1
    skipped_stages: int = 0

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        if not self.skipped_stages:
            x = HeConv(self.width, 3, self.stem_stride, name="conv1")(x)
        for index in range(self.skipped_stages, len(self.depths)):
            block = functools.partial(_Block, width=self.width * 2**index)
            x = Stage(self.depths[index], 2 if index else 1, block, name=f"layer{index + 1}")(x)
        features = _apply_norm_relu(x, "norm").mean((1, 2))
        return nn.Dense(self.num_classes, kernel_init=torch_uniform, name="fc")(features)


_TRAINABLE = {"resnet8_gn": PreactivationResNet((1, 1, 1)), "resnet26_gn": PreactivationResNet()}
register_family(NetworkFamily(PreactivationResNet, trainable_architectures=_TRAINABLE))
