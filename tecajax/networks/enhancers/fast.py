"""The enhancer for unknown corruptions: spectrum matching, then a U-Net that predicts a filter."""

import flax.linen as nn
import jax
import jax.numpy as jnp

from tecajax.assets import get_shipped_weights
from tecajax.networks.enhancers.band_gains import apply_band_gains, check_rgb
from tecajax.networks.enhancers.spectrum import SpectrumMatching
from tecajax.networks.registry import NetworkFamily, register_family


class FastEnhancer(nn.Module):
    """Maps NHWC pixels to enhanced ones. Untrained, and before any stream, it is the identity.

    Attributes:
      width: The number of channels at the U-Net's finest level.
      patch: The height and width, in pixels, of the patch behind each position of the U-Net.
      bands: The number of octave bands.
    """

    width: int = 32
    patch: int = 4
    bands: int = 5

    @nn.compact
    def __call__(self, pixels: jax.Array) -> jax.Array:
        check_rgb(pixels)
        matched = SpectrumMatching(name="spectrum")(pixels.astype(jnp.float32)).clip(0, 1)
        return apply_band_gains(matched, self.width, self.patch, self.bands, pixels.dtype)


_SHORT_NAMES = get_shipped_weights("fast-imagenet", "fast-cifar", "general-imagenet-0.5")
register_family(NetworkFamily(FastEnhancer, "enhancer", short_names=_SHORT_NAMES))
