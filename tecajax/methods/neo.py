"""NEO: re-centring of the features."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import struct
from jax.typing import ArrayLike

from tecajax.core.batch import Batch, Outcome
from tecajax.core.pipeline import Pipeline
from tecajax.losses import masked_mean
from tecajax.method import ExportState, Method
from tecajax.methods.features import get_head_features, get_linear_head
from tecajax.methods.options import check_fractions
from tecajax.methods.registry import register_method
from tecajax.models.model import Params


class FeatureMean(NamedTuple):
    """The mean of the head's input, and the number of images so far."""

    mean: jax.Array
    image_count: jax.Array


class Neo(Method):
    mean_momentum: Any
    continual: bool = struct.field(pytree_node=False)

    def init_memory(self, pipeline: Pipeline) -> FeatureMean:
        kernel, _ = get_linear_head(pipeline.classifier, "NEO")
        return FeatureMean(jnp.zeros(len(kernel), jnp.float32), jnp.int32(0))

    def loss(self, params: Params, memory: FeatureMean, batch: Batch) -> tuple[jax.Array, Outcome]:
        outputs = batch.forward(params)
        features = get_head_features(outputs, "NEO")
        mask = batch.mask & jnp.isfinite(features).all(1)
        count = memory.image_count + mask.sum(dtype=jnp.int32)
        weight = mask.sum() / jnp.maximum(count, 1)
        if self.continual:
            weight = mask.any() * (1 - self.mean_momentum)
        mean = memory.mean + weight * (masked_mean(features, mask) - memory.mean)

        kernel, bias = get_linear_head(batch.pipeline.classifier, "NEO")
        outputs = outputs._replace(logits=(features - mean) @ kernel + bias)
        return jnp.zeros(()), Outcome(outputs, jnp.zeros_like(mask), FeatureMean(mean, count))

    def get_export_state(
        self, params: Params, optimizer_state: Any, memory: FeatureMean, averages: Params
    ) -> ExportState:
        return ExportState({}, {}, feature_mean=memory.mean)


def neo(*, continual: bool = False, mean_momentum: ArrayLike = 0.9) -> Method:
    """Subtracts the stream's mean feature from the input of the head. Nothing is trained.

    The logits are head(h − μ), where μ is the mean of the features h so far, including the current
    batch's. BatchNorm uses its stored statistics. μ also removes what the images share by class, so
    the stream must contain many classes, and the first few single images are predicted poorly.

    Args:
      continual: Whether μ is a moving average that starts at zero, for a shift that changes.
      mean_momentum: The decay rate per batch of that moving average, in [0, 1].

    Example:
      >>> method = neo(continual=True)

    Reference:
      Murphy et al., "NEO: No-Optimization Test-Time Adaptation through Latent Re-Centering", 2025.
    """
    check_fractions(mean_momentum=mean_momentum)
    return Neo(mean_momentum, continual, statistics="stored")


register_method("neo", neo, title="NEO")
