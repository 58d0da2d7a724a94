"""RealNVP, the normalising flow that TTTFlow fits to a classifier's inner feature.

Reference: Dinh et al., "Density Estimation using Real NVP", ICLR 2017.
"""

import math

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np

from tecajax.assets import ASSETS
from tecajax.kernels.conv_algorithms import NHWC
from tecajax.kernels.convolution import conv_general_dilated
from tecajax.networks.layers import torch_uniform
from tecajax.networks.registry import NetworkFamily, register_family


class NormalizedConv(nn.Module):
    """A convolution with weight normalisation: each filter is a direction times a length."""

    features: int
    size: int

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        shape = (self.size, self.size, x.shape[-1], self.features)
        direction = self.param("kernel", torch_uniform, shape)
        norm = jnp.sqrt(jnp.square(direction).sum((0, 1, 2)))
        kernel = direction * (self.param("length", lambda _: norm) / norm)
        padding = [(self.size // 2,) * 2] * 2
        y = conv_general_dilated(x, kernel, (1, 1), padding, None, None, NHWC, 1)
        return y + self.param("bias", nn.initializers.zeros, (self.features,))


class Coupling(nn.Module):
    """An affine coupling layer with a checkerboard mask, conditioned by a small ResNet."""

    width: int
    parity: int

    @nn.compact
    def __call__(self, x: jax.Array, inverse: bool = False) -> tuple[jax.Array, jax.Array]:
        def apply_layer(name: str, h: jax.Array, features: int, size: int) -> jax.Array:
            use_running_average = not self.is_initializing()
            h = nn.relu(nn.BatchNorm(use_running_average, epsilon=1e-5, name=f"{name}_bn")(h))
            return NormalizedConv(features, size, name=name)(h)

        mask = (np.indices(x.shape[1:3]).sum(0) % 2 == self.parity)[..., None]
        h = NormalizedConv(self.width, 3, name="stem")(x * mask)
        for block in range(2):
            branch = h
            for index, size in enumerate((1, 3, 1)):
                branch = apply_layer(f"block{block}_{index}", branch, self.width, size)
            h += branch
        scale, shift = jnp.split(apply_layer("head", h, 2 * x.shape[-1], 1), 2, axis=-1)
        gain, offset = (self.param(name, nn.initializers.zeros, ()) for name in ("gain", "offset"))
        log_scale, shift = (gain * jnp.tanh(scale) + offset) * ~mask, shift * ~mask
        if inverse:
            return (x - shift) * jnp.exp(-log_scale), -log_scale
        return x * jnp.exp(log_scale) + shift, log_scale


class ActNorm(nn.Module):
    """A scale and a shift per channel, initialised to standardise the batch given to `init`."""

    @nn.compact
    def __call__(self, x: jax.Array, inverse: bool = False) -> tuple[jax.Array, jax.Array]:
        log_scale = self.param("log_scale", lambda _: -0.5 * jnp.log(x.var((0, 1, 2)) + 1e-6))
        shift = self.param("shift", lambda _: -x.mean((0, 1, 2)) * jnp.exp(log_scale))
        if inverse:
            return (x - shift) * jnp.exp(-log_scale), -log_scale
        return x * jnp.exp(log_scale) + shift, log_scale


class RealNVP(nn.Module):
    """Maps an NHWC feature to each element's term of its negative log-likelihood.

    Attributes:
      width: The number of channels in each coupling's ResNet, at least 1.
      couplings: The number of couplings, at least 1. An `ActNorm` separates consecutive ones.
    """

    width: int
    couplings: int = 3

    def __call__(self, x: jax.Array) -> jax.Array:
        z, log_determinant = self.transform(x)
        return 0.5 * (jnp.square(z) + math.log(2 * math.pi)) - log_determinant

    @nn.compact
    def transform(self, x: jax.Array, inverse: bool = False) -> tuple[jax.Array, jax.Array]:
        """Returns the latent (with `inverse`, the feature) and the elementwise log-determinant."""
        layers: list[Coupling | ActNorm] = []
        for index in range(self.couplings):
            layers += [ActNorm(name=f"actnorm{index}")] if index else []
            layers += [Coupling(self.width, index % 2, name=f"coupling{index}")]
        log_determinant = jnp.zeros_like(x)
        for layer in reversed(layers) if inverse else layers:
            x, log_scale = layer(x, inverse)
            log_determinant += log_scale
        return x, log_determinant


_SHORT_NAMES = {"demo": ASSETS / "demo-flow.safetensors"}
register_family(NetworkFamily(RealNVP, "flow", short_names=_SHORT_NAMES))
