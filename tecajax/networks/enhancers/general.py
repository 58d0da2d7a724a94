"""The enhancer for known corruptions: a learned filter, then the fast enhancer's U-Net."""

from collections.abc import Callable

import flax.linen as nn
import jax
import jax.numpy as jnp

from tecajax.assets import get_shipped_weights
from tecajax.networks.enhancers.band_gains import Conditioning, apply_band_gains, check_rgb
from tecajax.networks.enhancers.learned_filter import (
    FilterPredictor,
    apply_filter,
    summarize_spectrum,
)
from tecajax.networks.registry import NetworkFamily, register_family


class GeneralEnhancer(nn.Module):
    """Maps NHWC pixels to enhanced ones, independently per image. Untrained, it is the identity.

    Its attributes are those of `FastEnhancer`.
    """

    width: int = 32
    patch: int = 4
    bands: int = 5

    @nn.compact
    def __call__(
        self, pixels: jax.Array, crop: Callable[[jax.Array], jax.Array] = lambda x: x
    ) -> jax.Array:
        """The filter needs uncropped images. In training, the U-Net gets only their `crop`."""
        check_rgb(pixels)
        original = pixels.astype(jnp.float32)
        predicted = FilterPredictor(name="filter")(summarize_spectrum(original))
        filtered = crop(apply_filter(original, predicted)).clip(0, 1)
        conditioning = Conditioning(crop(original), predicted.code)
        dtype = pixels.dtype
        return apply_band_gains(filtered, self.width, self.patch, self.bands, dtype, conditioning)


_SHORT_NAMES = get_shipped_weights("general-imagenet")
register_family(NetworkFamily(GeneralEnhancer, "enhancer", short_names=_SHORT_NAMES))
