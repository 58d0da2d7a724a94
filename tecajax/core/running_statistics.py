"""Running averages of batch statistics, which make an exported model independent of the batch."""

from typing import NamedTuple

import chex
import jax
import jax.numpy as jnp
import optax
from jax.flatten_util import ravel_pytree

from tecajax.core.pipeline import Pipeline
from tecajax.models.model import Params

AVERAGING_WINDOW = 512  # In images.


class RunningStatistics(NamedTuple):
    """The statistics of every branch as one vector, which a step updates in one operation.

    Attributes:
      values: The flattened averages.
      images: The number of images that they represent, in [0, `AVERAGING_WINDOW`].
    """

    values: jax.Array
    images: jax.Array

    @classmethod
    def init(cls, pipeline: Pipeline) -> RunningStatistics:
        size = optax.tree.size(pipeline.get_source_statistics())
        return cls(jnp.zeros(size, jnp.float32), jnp.int32(0))

    def update(self, statistics: Params, images: jax.Array) -> RunningStatistics:
        """Averages in the `statistics` of a batch of `images` images, unless any is not finite."""
        values = ravel_pytree(statistics)[0].astype(jnp.float32)
        chex.assert_equal_shape([values, self.values])
        images = jnp.where(jnp.isfinite(values).all(), images, 0).astype(jnp.int32)
        total = jnp.minimum(self.images + images, AVERAGING_WINDOW)
        weight = jnp.minimum(images / jnp.maximum(total, 1), 1).astype(jnp.float32)
        updated = self.values + weight * (values - self.values)
        return RunningStatistics(jnp.where(images > 0, updated, self.values), total)

    def unravel_by_branch(self, pipeline: Pipeline) -> Params:
        """Returns the averages by branch, or the source statistics before the first image."""
        source, unravel = ravel_pytree(pipeline.get_source_statistics())
        return unravel(jnp.where(self.images > 0, self.values.astype(source.dtype), source))
