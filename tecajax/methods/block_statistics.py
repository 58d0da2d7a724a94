"""The mean and the covariance of each block's output on clean images, for PEA."""

import functools
from collections.abc import Iterable, Sequence

import jax
import jax.numpy as jnp
import optax
from flax import struct
from jax.typing import ArrayLike

from tecajax.core.fisher import MaskedBatch, pad_batches
from tecajax.core.pipeline import check_roles
from tecajax.errors import InputError
from tecajax.kernels.fusion import prevent_fusion
from tecajax.models.equivalence import has_tracer
from tecajax.models.model import Model
from tecajax.models.pixels import mask_invalid_images
from tecajax.runtime.collectives import Devices


class BlockStatistics(struct.PyTreeNode):
    """The result of `estimate_block_statistics`. Each pixel or token of an image is one sample.

    Attributes:
      means: The mean of each channel, by block path.
      variances: The variance of each channel, by block path.
      covariances: The channels' covariance within batches, by block path.
      has_tokens: Whether the blocks output sequences of tokens, as a transformer's do.
    """

    means: dict[str, jax.Array]
    variances: dict[str, jax.Array]
    covariances: dict[str, jax.Array]
    has_tokens: bool = struct.field(pytree_node=False)


def estimate_block_statistics(
    classifier: Model,
    batches: Iterable[ArrayLike | MaskedBatch],
    *,
    blocks: Sequence[str] | None = None,
) -> BlockStatistics:
    """Estimates the mean and the covariance of each block's output, on stored statistics.

    Args:
      classifier: The source classifier that will be passed to `init`.
      batches: At least one NHWC batch of clean, unlabelled images, as uint8 or as floats in [0, 1].
        The authors' code uses 10,000 images.
      blocks: The paths of two or more modules, whose outputs PEA will align. The default is
        `classifier.find_block_paths()`.

    Returns:
      The statistics, for `methods.pea(block_statistics=...)`.

    Example:
      >>> import tecajax
      >>> images = jax.random.uniform(jax.random.key(0), (8, 32, 32, 3))
      >>> estimate_block_statistics(tecajax.load_classifier("demo"), [images]).has_tokens
      False
    """
    check_roles(classifier, None)
    paths = classifier.find_block_paths() if blocks is None else tuple(dict.fromkeys(blocks))
    if len(paths) < 2:
        raise InputError(
            f"PEA needs two or more blocks of {classifier.metadata.name}, but got {len(paths)}: "
            "pass their paths as blocks= to estimate_block_statistics, or choose another method."
        )
    total = None
    for images, mask in pad_batches(batches):
        # Blocking on the result keeps one batch's activations in memory at a time.
        sums = jax.block_until_ready(_sum_batch(classifier, images, mask, paths))
        total = sums if total is None else _merge_sums(total, sums)
    if total is None or (not has_tracer(total) and total[paths[0]].count == 0):
        raise InputError("PEA's estimate got no source images: give it clean batches.")
    return _normalize_sums(total)


def center_rows(
    x: jax.Array, mask: jax.Array, devices: Devices
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """Treats each pixel or token of the unmasked images on all devices as one row.

    Returns:
      The rows' count, their mean, and this device's float32 rows minus that mean, of shape (rows,
      channels). The rows of masked images are zero.
    """
    x = prevent_fusion(x).astype(jnp.float32).reshape(len(mask), -1, x.shape[-1])
    count = devices.sum(mask.sum(dtype=jnp.float32)) * x.shape[1]
    mean = devices.sum(jnp.where(mask[:, None], x.sum(1), 0).sum(0)) / jnp.maximum(count, 1)
    rows = prevent_fusion(jnp.where(mask[:, None, None], x - mean, 0))
    return count, mean, rows.reshape(-1, len(mean))


class _Sums(struct.PyTreeNode):
    """One block's running sums, which follow the authors' separate code for ResNet and for ViT.

    Attributes:
      count: The number of rows.
      batch_count: The number of batches with any row.
      mean: The mean of the rows.
      squares: Each channel's sum of squared deviations from `mean`.
      products: The sum over batches of their covariance or, with tokens, of their scatter matrix.
      has_tokens: Whether the block outputs a sequence of tokens.
    """

    count: jax.Array
    batch_count: jax.Array
    mean: jax.Array
    squares: jax.Array
    products: jax.Array
    has_tokens: bool = struct.field(pytree_node=False)

    def merge(self, other: _Sums) -> _Sums:
        total, delta = optax.tree.add(self, other), other.mean - self.mean
        weight = other.count / jnp.maximum(total.count, 1)
        # The code for ViT gives the distance between the two means up to twice its exact weight.
        factor = self.count * weight * (2 - weight if self.has_tokens else 1)
        squares = total.squares + factor * jnp.square(delta)
        return total.replace(mean=self.mean + weight * delta, squares=squares)


@functools.partial(jax.jit, static_argnames="paths")
def _sum_batch(
    classifier: Model, images: jax.Array, mask: jax.Array, paths: tuple[str, ...]
) -> dict[str, _Sums]:
    pixels, mask = mask_invalid_images(images, mask)
    sums = {}
    for path, x in classifier.apply(pixels, taps=paths).taps.items():
        count, mean, rows = center_rows(x, mask, Devices())
        scatter, has_tokens = jnp.matmul(rows.T, rows, precision="highest"), x.ndim == 3
        products = scatter if has_tokens else scatter / jnp.maximum(count - 1, 1)
        sums[path] = _Sums(count, jnp.sign(count), mean, scatter.diagonal(), products, has_tokens)
    return sums


@jax.jit
def _merge_sums(first: dict[str, _Sums], second: dict[str, _Sums]) -> dict[str, _Sums]:
    return {path: sums.merge(second[path]) for path, sums in first.items()}


@jax.jit
def _normalize_sums(total: dict[str, _Sums]) -> BlockStatistics:
    means, variances, covariances = {}, {}, {}
    for path, sums in total.items():
        divisor = jnp.maximum(sums.count - sums.has_tokens, 1)
        means[path], variances[path] = sums.mean, sums.squares / divisor
        covariances[path] = sums.products / (divisor if sums.has_tokens else sums.batch_count)
    return BlockStatistics(means, variances, covariances, all(s.has_tokens for s in total.values()))
