"""DeYO: entropy minimisation on images whose prediction depends on object shape."""

import math
from typing import Any, Self

import jax
import jax.numpy as jnp
import optax
from flax import struct
from jax.typing import ArrayLike

from tecajax.core.batch import Batch, Outcome
from tecajax.errors import InputError
from tecajax.losses import entropy, masked_mean
from tecajax.method import Method
from tecajax.methods.options import check_counts
from tecajax.methods.presets import build_base_fields
from tecajax.methods.registry import register_method
from tecajax.models.model import Params
from tecajax.trainable import Selector, is_sar_parameter


class Deyo(Method):
    entropy_margin: Any
    weight_margin: Any
    drop_threshold: Any
    grid: int = struct.field(pytree_node=False)

    def resolve(self, params: Params, num_classes: int) -> Self:
        max_entropy = math.log(num_classes)
        return self.with_defaults(entropy_margin=0.5 * max_entropy, weight_margin=0.4 * max_entropy)

    def loss(self, params: Params, memory: None, batch: Batch) -> tuple[jax.Array, Outcome]:
        outputs = batch.forward(params)
        entropies = entropy(outputs.logits)
        confident = batch.mask & (entropies < self.entropy_margin)

        shuffled_pixels = shuffle_tiles(batch.key, batch.pixels, self.grid)
        shuffled_batch = batch.with_images(shuffled_pixels, confident, batch.key)
        shuffled_logits = shuffled_batch.forward(jax.lax.stop_gradient(params)).logits
        change = jax.nn.softmax(outputs.logits) - jax.nn.softmax(shuffled_logits)
        drops = jnp.take_along_axis(change, outputs.logits.argmax(-1)[:, None], 1)[:, 0]

        selected = confident & (drops > self.drop_threshold)
        weights = jnp.exp(self.weight_margin - entropies) + jnp.exp(drops)
        weights = jax.lax.stop_gradient(jnp.where(selected, weights, 0))
        return masked_mean(weights * entropies, selected), Outcome(outputs, selected)


def shuffle_tiles(key: jax.Array, pixels: jax.Array, grid: int) -> jax.Array:
    """Permutes each image's tiles. If `grid` does not divide its size, it is resized and back."""
    count, height, width, channels = pixels.shape
    tile_height, tile_width = height // grid, width // grid
    if not tile_height or not tile_width:
        raise InputError(f"Images of {height}x{width} pixels are too small for grid={grid}.")
    shape = (count, grid * tile_height, grid * tile_width, channels)
    resized = jax.image.resize(pixels, shape, "bilinear")
    tiles = resized.reshape(count, grid, tile_height, grid, tile_width * channels).swapaxes(2, 3)

    def shuffle_image(row: jax.Array, image_tiles: jax.Array) -> jax.Array:
        order = jax.random.permutation(jax.random.fold_in(key, row), grid**2)
        return image_tiles.reshape(grid**2, -1)[order].reshape(image_tiles.shape)

    shuffled = jax.vmap(shuffle_image)(jnp.arange(count), tiles).swapaxes(2, 3).reshape(shape)
    return jax.image.resize(shuffled, pixels.shape, "bilinear")


def deyo(
    *,
    optimizer: optax.GradientTransformation | None = None,
    trainable: Selector = is_sar_parameter,
    entropy_margin: ArrayLike | None = None,
    weight_margin: ArrayLike | None = None,
    drop_threshold: ArrayLike = 0.2,
    grid: int = 4,
) -> Method:
    """Minimises the entropy of the confident images whose prediction depends on object shape.

    Δ is the decrease in the predicted class's probability when an image's tiles are shuffled. The
    loss is the mean of (exp(E₁ − H) + exp Δ)·H over the images with entropy H < E₀ and Δ above a
    threshold. If no image is selected, the step is skipped.

    Args:
      optimizer: Any optax optimiser. The default is SGD at 2.5e-4 with Nesterov momentum 0.9.
        The authors' code uses plain momentum, `optax.sgd(2.5e-4, 0.9)`.
      trainable: A predicate that selects the parameters to update; see `tecajax.trainable`.
        The default selects those of the lower normalisation layers.
      entropy_margin: The entropy threshold E₀ in nats, at least 0. The default is 0.5·ln C for
        C classes.
      weight_margin: The offset E₁ in nats, at least 0. The default is 0.4·ln C.
      drop_threshold: The value that Δ must exceed, in [0, 1].
      grid: The number of tiles along each axis, from 1 to the image size.

    Example:
      >>> method = deyo(drop_threshold=0.3)

    Reference:
      Lee et al., "Entropy is not Enough for Test-Time Adaptation: From the Perspective of
      Disentangled Factors", ICLR 2024.
    """
    check_counts(grid=grid)
    fields = build_base_fields("deyo", optimizer, trainable, "batch")
    return Deyo(entropy_margin, weight_margin, drop_threshold, grid, **fields)


register_method("deyo", deyo, title="DeYO")
