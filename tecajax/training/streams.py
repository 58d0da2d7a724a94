"""URIE's second stage, which trains it on the batch statistics of a stream with one shift.

BN Adapt gives an enhancer's BatchNorm layers those statistics, which differ from a mixed batch's.
So half of each batch shares one augmentation and uses its own statistics. The other half is mixed
and uses the stored statistics, as under Input Adapt and `fbns`. The stored statistics are frozen.
"""

import functools

import jax
import numpy as np

from tecajax.data.image_set import ImageSet
from tecajax.models.model import Model, Params
from tecajax.models.normalization import Normalization, Statistics
from tecajax.models.pixels import to_pixels
from tecajax.training.loop import Objective, Row, TrainingConfig
from tecajax.training.pairs import TrainingPairSampler
from tecajax.training.restoration import LossWeights, compute_restoration_distance


def build_stream_objective(
    images: ImageSet,
    sampler: TrainingPairSampler,
    partner: Model,
    weights: LossWeights,
    config: TrainingConfig,
) -> Objective:
    """Returns the objective of the second stage.

    Args:
      images: The clean images.
      sampler: Generates the training pairs.
      partner: The frozen classifier of the restoration loss.
      weights: The weights of the loss terms.
      config: The settings of this stage, with a `batch_size` of at least 4.
    """

    def prepare_row(rng: np.random.Generator, name: str, row: int, step: int) -> Row:
        image = images.read(name).image
        if row < config.batch_size // 2:
            return sampler(rng, image, row)
        return sampler(rng, image, step, shared_rng=np.random.default_rng((config.seed, 2, step)))

    return Objective(prepare_row, functools.partial(_compute_loss, weights), partner)


def _compute_loss(
    weights: LossWeights, enhancer: Model, partner: Model, clean: jax.Array, augmented: jax.Array
) -> tuple[jax.Array, Params]:
    def compute_half_loss(rows: slice, statistics: Statistics) -> jax.Array:
        enhanced = enhancer.apply(augmented[rows], Normalization(statistics)).output
        target = to_pixels(clean[rows])
        return compute_restoration_distance(weights, partner, target, enhanced, statistics)

    mixed_loss = compute_half_loss(slice(len(clean) // 2), "stored")
    shared_loss = compute_half_loss(slice(len(clean) // 2, None), "batch")
    return mixed_loss + shared_loss, enhancer.batch_stats
