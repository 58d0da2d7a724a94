"""Summarises a run of the default method, so that `export` does not depend on its last batch.

A segment is a part of the stream with one distribution shift. It holds running averages of the
adapted model, in which batches of few classes have little weight, and of the trust in that model.
"""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from tecajax.core.running_statistics import AVERAGING_WINDOW

MAX_BATCH_COUNT = AVERAGING_WINDOW // 4  # Caps a batch's image count, so that it cannot dominate.
_MIN_REPLACEMENT_COUNT = AVERAGING_WINDOW // 2  # Consecutive other-shift images that end a segment.
_MAX_SEGMENT_DISTANCE = math.log(2)
_TRANSITION_DISTANCE = 0.1  # Moments this far from their lagged copy halve a batch's weight.
_OUTLIER_DISTANCE = 0.7  # A small batch this far from the moving statistics has half its weight.
_DIVERSITY_EXPONENT = _WARMUP_EXPONENT = 8
_MIN_WEIGHT, _MIN_TOTAL = 1e-20, 1e-35


class Snapshot(NamedTuple):
    """The adapted model after one batch, or a weighted average of such snapshots.

    Attributes:
      values: A pytree of float32 arrays to export.
      input_moments: The means and the variances at the first BatchNorm layer, of shape
        (2, channels). Without such statistics, channels is 0.
      weight: The weight of each of its images in an average.
    """

    values: Any
    input_moments: jax.Array
    weight: jax.Array


class BatchSummary(NamedTuple):
    """Describes the batch that produced a snapshot.

    Attributes:
      image_count: The number of images that the snapshot represents.
      is_trusted: Whether the adapted model had over half of the weight in the prediction.
      update_rate: The batch's weight in the moving statistics, in [0, 1].
      warmup_fraction: The weight of all batches so far in the moving statistics, in [0, 1].
    """

    image_count: jax.Array
    is_trusted: jax.Array
    update_rate: jax.Array
    warmup_fraction: jax.Array


class Segment(NamedTuple):
    """Running averages over about `AVERAGING_WINDOW` images of one shift.

    Attributes:
      average: The weighted average of the snapshots.
      total_weight: The sum of the weights in `average`.
      trusted_fraction: The fraction of the images on which the adapted model was trusted.
      vote_count: The weighted image count of `trusted_fraction`, at most `AVERAGING_WINDOW`.
      image_count: The number of images in the segment, at most `AVERAGING_WINDOW`.
    """

    average: Snapshot
    total_weight: jax.Array
    trusted_fraction: jax.Array
    vote_count: jax.Array
    image_count: jax.Array

    @property
    def is_trusted(self) -> jax.Array:
        return (self.trusted_fraction > 0.5) & (self.total_weight > 0)


class History(NamedTuple):
    """The summary of a run.

    Attributes:
      current: The segment to export.
      candidate: The latest consecutive batches whose shift differs from that of `current`.
      lagged_moments: A moving average of `Snapshot.input_moments`. It differs from them while
        batches smaller than the method's window move the statistics from one shift to another.
      previous_moments: The latest `Snapshot.input_moments`.
    """

    current: Segment
    candidate: Segment
    lagged_moments: jax.Array
    previous_moments: jax.Array


def init_history(template: Snapshot) -> History:
    """Returns an empty history for `template`, a snapshot of the source model."""
    zero = jnp.float32(0)
    segment = Segment(optax.tree.zeros_like(template), zero, zero, zero, zero)
    return History(segment, segment, template.input_moments, template.input_moments)


def compute_weight(class_shares: jax.Array) -> jax.Array:
    """Returns a power of the probability that two recent images differ in class.

    `class_shares` sum to less than 1 while the statistics warm up, which lowers the weight too.
    """
    diversity = jnp.square(class_shares.sum()) - jnp.square(class_shares).sum()
    return jnp.maximum(diversity**_DIVERSITY_EXPONENT, _MIN_WEIGHT)


def update_history(
    history: History, snapshot: Snapshot, batch: BatchSummary, source_moments: jax.Array
) -> History:
    """Adds `snapshot` to `history`, unless `batch` is empty or `snapshot` is not finite.

    `source_moments` are the source classifier's stored counterpart of `snapshot.input_moments`.
    """
    current, candidate, lagged_moments, previous_moments = history
    # Statistics that mix two shifts fit neither, so a batch in a transition has little weight.
    lagged_moments += batch.update_rate * (snapshot.input_moments - lagged_moments)
    lag = _measure_distance(snapshot.input_moments, lagged_moments)
    # `lag` takes several images to grow. The size of this batch's change detects the first one.
    change = _measure_distance(snapshot.input_moments, previous_moments)
    rate = batch.update_rate
    outlier_distance = change * (1 - rate) / jnp.maximum(rate, _MIN_WEIGHT)
    penalty = (lag / _TRANSITION_DISTANCE) ** 4 + (outlier_distance / _OUTLIER_DISTANCE) ** 8
    effective_count = batch.image_count / (1 + penalty)

    distance = _measure_distance(snapshot.input_moments, current.average.input_moments)
    is_other_shift = (current.total_weight > 0) & (distance > _MAX_SEGMENT_DISTANCE)
    segment = optax.tree.where(is_other_shift, candidate, current)
    image_count = jnp.minimum(segment.image_count + batch.image_count, AVERAGING_WINDOW)
    segment = _update_average(segment._replace(image_count=image_count), snapshot, effective_count)

    # Few classes cause distrust too. It counts against a trusted segment only if the images are
    # at least as near to the source's statistics as to the segment's.
    is_nearer = distance < _measure_distance(snapshot.input_moments, source_moments)
    abstains = ~batch.is_trusted & ~is_other_shift & current.is_trusted & is_nearer
    vote_count = jnp.where(abstains, 0, effective_count * batch.warmup_fraction**_WARMUP_EXPONENT)
    segment = _update_trust(segment, batch.is_trusted, vote_count)

    replaces_current = (
        ~is_other_shift
        | (segment.image_count > current.image_count)
        | (segment.image_count >= _MIN_REPLACEMENT_COUNT)
    )
    updated = optax.tree.where(
        replaces_current,
        History(segment, optax.tree.zeros_like(segment), lagged_moments, snapshot.input_moments),
        History(current, segment, lagged_moments, snapshot.input_moments),
    )
    is_finite = jnp.stack([jnp.isfinite(leaf).all() for leaf in jax.tree.leaves(snapshot)]).all()
    return optax.tree.where((batch.image_count > 0) & is_finite, updated, history)


def _update_average(segment: Segment, snapshot: Snapshot, image_count: jax.Array) -> Segment:
    weight = image_count * snapshot.weight
    max_total_weight = AVERAGING_WINDOW * jnp.maximum(snapshot.weight, segment.average.weight)
    total_weight = jnp.minimum(segment.total_weight + weight, max_total_weight)
    rate = weight / jnp.maximum(total_weight, _MIN_TOTAL)
    # This form keeps a constant value exact, unlike `optax.incremental_update`.
    average = jax.tree.map(lambda old, new: old + rate * (new - old), segment.average, snapshot)
    return segment._replace(average=average, total_weight=total_weight)


def _update_trust(segment: Segment, is_trusted: jax.Array, vote_count: jax.Array) -> Segment:
    total_count = jnp.minimum(segment.vote_count + vote_count, AVERAGING_WINDOW)
    rate = vote_count / jnp.maximum(total_count, _MIN_TOTAL)
    fraction = segment.trusted_fraction + rate * (is_trusted - segment.trusted_fraction)
    return segment._replace(trusted_fraction=fraction, vote_count=total_count)


def _measure_distance(first: jax.Array, second: jax.Array) -> jax.Array:
    """Returns the RMS over channels of the differences in standardised mean and log deviation."""
    first_variance, second_variance = first[1] + 1e-5, second[1] + 1e-5
    mean_terms = 2 * jnp.square(first[0] - second[0]) / (first_variance + second_variance)
    deviation_terms = jnp.square(jnp.log(first_variance / second_variance) / 2)
    return jnp.sqrt((mean_terms + deviation_terms).sum() / max(first.shape[1], 1))
