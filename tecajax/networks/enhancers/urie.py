"""URIE, the U-Net that TECA uses as its enhancer.

Reference: Son et al., "URIE: Universal Image Enhancement for Visual Recognition in the Wild",
ECCV 2020.
"""

import functools
import itertools
import math

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np

from tecajax.assets import ASSETS, get_shipped_weights
from tecajax.errors import InputError
from tecajax.kernels.resampling import max_pool, upsample_bilinear
from tecajax.models.normalization import instance_norm
from tecajax.networks.layers import Conv, build_batch_norm, torch_uniform
from tecajax.networks.registry import NetworkFamily, register_family
from tecajax.networks.state_dict import (
    IMAGENET_NORMALIZATION,
    ConvertedNetwork,
    Renames,
    StateDict,
)

_GRID_SIZE = 4  # Attention is decided per cell of a 4×4 grid.
_MIN_IMAGE_SIZE = 4  # Two poolings must leave a pixel.
_Dense = functools.partial(nn.Dense, kernel_init=torch_uniform)


class SelectiveEnhancement(nn.Module):
    """Blends a batch-normalised and an instance-normalised branch, per channel and grid cell."""

    features: int

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        a = Conv(self.features, 3, name="conv_bn")(nn.leaky_relu(build_batch_norm("bn")(x), 0.01))
        b = Conv(self.features, 3, name="conv_in")(nn.leaky_relu(instance_norm(x), 0.01))

        cells = _pool_to_grid(a + b).transpose(0, 3, 1, 2)  # The weights are channel-major.
        hidden = nn.relu(
            _Dense(self.features, use_bias=False, name="squeeze")(cells.reshape(len(x), -1))
        )
        score = functools.partial(_Dense, self.features * _GRID_SIZE**2)
        gate = nn.sigmoid(score(name="score_bn")(hidden) - score(name="score_in")(hidden))
        gate = gate.reshape(cells.shape).transpose(0, 2, 3, 1)
        return b + _scale_cells(a - b, gate)


class URIE(nn.Module):
    """Maps normalised NHWC images to enhanced ones. Untrained, it is the identity.

    Attributes:
      width: The number of channels after the first convolution; the paper has 32.
    """

    width: int = 32

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        if min(x.shape[1:3]) < _MIN_IMAGE_SIZE:
            raise InputError(
                f"URIE cannot enhance images of {x.shape[1]}x{x.shape[2]} pixels: "
                f"resize them to at least {_MIN_IMAGE_SIZE}x{_MIN_IMAGE_SIZE}."
            )
        full = Conv(self.width, 9, use_bias=True, name="stem")(x)
        half = SelectiveEnhancement(2 * self.width, name="down1")(max_pool(full, 2, 0))
        quarter = SelectiveEnhancement(2 * self.width, name="down2")(max_pool(half, 2, 0))
        y = SelectiveEnhancement(self.width, name="up1")(_concatenate_skip(half, quarter))
        y = SelectiveEnhancement(self.width // 2, name="up2")(_concatenate_skip(full, y))
        zeros = nn.initializers.zeros
        return x + Conv(x.shape[-1], 3, use_bias=True, kernel_init=zeros, name="residual")(y)


def _concatenate_skip(skip: jax.Array, coarse: jax.Array) -> jax.Array:
    fine = upsample_bilinear(coarse)
    padding = [(0, skip.shape[axis] - fine.shape[axis]) for axis in (1, 2)]
    return jnp.concatenate([skip, jnp.pad(fine, [(0, 0), *padding, (0, 0)])], axis=-1)


def _split_into_cells(x: jax.Array) -> jax.Array | None:
    """Returns `x` as (n, 4, h / 4, 4, w / 4, c) if 4 divides h and w, and otherwise `None`."""
    batch_size, height, width, channels = x.shape
    if height % _GRID_SIZE or width % _GRID_SIZE:
        return None
    cell_height, cell_width = height // _GRID_SIZE, width // _GRID_SIZE
    return x.reshape(batch_size, _GRID_SIZE, cell_height, _GRID_SIZE, cell_width, channels)


def _pool_to_grid(x: jax.Array) -> jax.Array:
    """Applies adaptive average pooling. Cells overlap if the grid does not divide the size."""
    if (cells := _split_into_cells(x)) is not None:
        return cells.mean(2).mean(3)
    for axis in (1, 2):
        size = x.shape[axis]
        cuts = [index * size / _GRID_SIZE for index in range(_GRID_SIZE + 1)]
        bounds = [(math.floor(start), math.ceil(stop)) for start, stop in itertools.pairwise(cuts)]
        bands = [jax.lax.slice_in_dim(x, start, stop, axis=axis) for start, stop in bounds]
        x = jnp.stack([band.mean(axis) for band in bands], axis)
    return x


def _scale_cells(x: jax.Array, cells: jax.Array) -> jax.Array:
    """Multiplies each pixel by its cell's factor. It broadcasts: a gather's gradient is slow."""
    if (split := _split_into_cells(x)) is not None:
        return (split * cells[:, :, None, :, None]).reshape(x.shape)
    for axis in (2, 1):
        size = x.shape[axis]
        counts = np.bincount(np.arange(size) * _GRID_SIZE // size, minlength=_GRID_SIZE)
        bands = zip(jnp.split(cells, _GRID_SIZE, axis), counts, strict=True)
        cells = jnp.concatenate([band.repeat(int(n), axis) for band, n in bands if n], axis)
    return x * cells


_RENAMES: Renames = (
    (r"^down1$", "stem"),
    (r"^up3$", "residual"),
    (r"^down2\.maxpool_conv\.1", "down1"),
    (r"^down3\.maxpool_conv\.1", "down2"),
    (r"^(up\d)\.conv\.", r"\1."),
    (r"\.conv1$", ".conv_bn"),
    (r"\.conv2$", ".conv_in"),
    (r"\.BN$", ".bn"),
    (r"selector\.fc\.0", "squeeze"),
    (r"selector\.att_conv1", "score_bn"),
    (r"selector\.att_conv2", "score_in"),
)


def _convert_state_dict(state_dict: StateDict) -> ConvertedNetwork:
    """Accepts the names of the authors' code."""
    return ConvertedNetwork(URIE(), state_dict.to_flax(_RENAMES).tensors, IMAGENET_NORMALIZATION)


_SHORT_NAMES = get_shipped_weights("urie-imagenet", "urie-imagenet-0.6")
_SHORT_NAMES["demo"] = ASSETS / "demo-enhancer.safetensors"
register_family(
    NetworkFamily(
        URIE,
        "enhancer",
        key_pattern=r"down[123]\.",
        convert=_convert_state_dict,
        short_names=_SHORT_NAMES,
    )
)
