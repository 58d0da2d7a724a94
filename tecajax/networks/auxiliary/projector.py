"""The contrastive head of TTT++."""

import flax.linen as nn
import jax

from tecajax.networks.layers import torch_uniform
from tecajax.networks.registry import NetworkFamily, register_family


class Projector(nn.Module):
    """Maps a classifier's pooled features to an unnormalised embedding of width `num_classes`."""

    num_classes: int = 128

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        hidden = nn.relu(nn.Dense(x.shape[-1], kernel_init=torch_uniform, name="hidden")(x))
        return nn.Dense(self.num_classes, kernel_init=torch_uniform, name="output")(hidden)


register_family(NetworkFamily(Projector, "contrastive head"))
