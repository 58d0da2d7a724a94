"""Estimates, without labels, whether the adapted or the source model is more accurate.

Batch statistics remove a corruption, but also the features that a batch's images share, so a
batch of one class is predicted as many. A reference model that adapts only its first layers removes
most of a corruption and preserves the classes. Its class distribution bounds each model's
accuracy: predictions of a class in excess of the reference's share count as errors.
"""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax
from flax import traverse_util

from tecajax.core.pipeline import Pipeline
from tecajax.losses import compute_class_fractions
from tecajax.models.model import Model, Params
from tecajax.models.normalization import Statistics

# Trust rises from 0 to 1 as the ratio of the adapted score to the source's spans this range.
_NO_TRUST_RATIO, _FULL_TRUST_RATIO = 0.8, 1.0
_SKEW_PENALTY = 2
_COLLAPSE_MARGIN = 0.3
_EPSILON = 1e-12


class ClassHistogram(NamedTuple):
    """A model's recent predictions: each class's share, unweighted and weighted by confidence."""

    shares: jax.Array
    confident_shares: jax.Array

    @classmethod
    def create_empty(cls, class_count: int) -> ClassHistogram:
        return cls(jnp.zeros(class_count, jnp.float32), jnp.zeros(class_count, jnp.float32))

    def add_batch(self, logits: jax.Array, mask: jax.Array, weight: jax.Array) -> ClassHistogram:
        confidence = jnp.nan_to_num(jax.nn.softmax(logits).max(-1))
        batch = ClassHistogram(
            compute_class_fractions(logits, mask), compute_class_fractions(logits, mask, confidence)
        )
        return ClassHistogram(*optax.incremental_update(batch, self, weight))

    @property
    def concentration(self) -> jax.Array:
        """The probability that two of the predictions have the same class."""
        return jnp.square(self.shares).sum()

    def estimate_accuracy(self, reference: ClassHistogram) -> jax.Array:
        return jnp.minimum(self.confident_shares, reference.shares).sum()


class Evidence(NamedTuple):
    source: ClassHistogram
    reference: ClassHistogram
    adapted: ClassHistogram

    def compute_trust(self, is_far: jax.Array) -> jax.Array:
        """Returns the weight of the adapted model's prediction, in [0, 1]."""
        source, reference, adapted = self
        # Under a large shift, a source model more concentrated than the reference is collapsing,
        # and the reference shares part of that bias. Under a small shift, it may be correct.
        spread = reference.concentration / jnp.maximum(source.concentration, _EPSILON)
        spread = jnp.where(is_far, jnp.minimum(spread, 1), 1)
        source_score = jnp.maximum(source.estimate_accuracy(reference) * spread, _EPSILON)
        ratio = adapted.estimate_accuracy(reference) / source_score
        # If both predict few classes, the statistics become biased, so require a higher ratio.
        pair_weight = jnp.maximum(source.shares.sum() * reference.shares.sum(), _EPSILON)
        agreement = source.shares @ reference.shares / pair_weight
        skew = jnp.maximum(agreement - 1 / len(source.shares), 0)
        ratio -= _SKEW_PENALTY * skew * spread**4
        return ((ratio - _NO_TRUST_RATIO) / (_FULL_TRUST_RATIO - _NO_TRUST_RATIO)).clip(0, 1)

    def has_collapsed(self) -> jax.Array:
        """Whether a class's adapted share exceeds both its other shares by `_COLLAPSE_MARGIN`."""
        others = jnp.maximum(self.source.shares, self.reference.shares)
        return (self.adapted.shares - others).max() > _COLLAPSE_MARGIN


def build_reference_model(pipeline: Pipeline) -> Pipeline:
    """Returns the source classifier, with stream statistics in the first third of its layers."""
    layers = pipeline.classifier.network.batch_norms
    adapted_count = round(len(layers) / 3)
    statistics: Statistics = "pooled" if adapted_count else "stored"
    return pipeline.extract_classifier(statistics, frozen_norm_paths=layers[adapted_count:])


def is_far_from_source(classifier: Model, statistics: Params) -> jax.Array:
    """Whether the RMS log ratio of the first layer's deviations to the stored exceeds ln 2."""
    path = f"{classifier.network.batch_norms[0]}/var"
    current, stored = (
        traverse_util.flatten_dict(tree, sep="/")[path] + 1e-5
        for tree in (statistics, classifier.batch_stats)
    )
    return jnp.square(jnp.log(current / stored) / 2).mean() > math.log(2) ** 2
