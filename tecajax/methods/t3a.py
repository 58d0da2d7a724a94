"""T3A: classification by prototypes of test features."""

from typing import Annotated, Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import struct

from tecajax.core.batch import Batch, Outcome
from tecajax.core.pipeline import Outputs, Pipeline
from tecajax.losses import entropy
from tecajax.method import ExportState, Method
from tecajax.methods.features import get_head_features, normalize_rows
from tecajax.methods.options import OptionType, check_counts
from tecajax.methods.registry import register_method
from tecajax.models.model import Params

KEEP_ALL = -1
_SupportCount = Annotated[int, OptionType(int, {"all": KEEP_ALL, str(KEEP_ALL): KEEP_ALL})]


class Supports(NamedTuple):
    """Per class and slot, a feature of unit norm and its entropy, which is infinite if unused.

    With `KEEP_ALL`, a single slot holds the sum of the features.
    """

    features: jax.Array
    entropies: jax.Array


class T3a(Method):
    supports: int = struct.field(pytree_node=False)

    def init_memory(self, pipeline: Pipeline) -> Supports:
        """Returns the head's weight vectors as supports, labelled as if they were features."""
        head = pipeline.classifier.get_head_params()
        kernel = head["kernel"].astype(jnp.float32)
        width, class_count = kernel.shape
        slots = 1 if self.supports == KEEP_ALL else self.supports
        features = jnp.zeros((class_count, slots, width), jnp.float32)
        empty = Supports(features, jnp.full((class_count, slots), jnp.inf, jnp.float32))
        logits = kernel.T @ kernel + head.get("bias", 0)
        return self._add_supports(empty, kernel.T, logits, jnp.ones(class_count, bool))

    def loss(self, params: Params, memory: Supports, batch: Batch) -> tuple[jax.Array, Outcome]:
        outputs = batch.forward(params)
        memory, logits = self.classify(memory, outputs, batch.mask)
        outcome = Outcome(outputs._replace(logits=logits), jnp.zeros_like(batch.mask), memory)
        return jnp.zeros(()), outcome

    def get_export_state(
        self, params: Params, optimizer_state: Any, memory: Supports, averages: Params
    ) -> ExportState:
        return ExportState({}, {}, _compute_prototypes(memory))

    def classify(
        self, memory: Supports, outputs: Outputs, mask: jax.Array
    ) -> tuple[Supports, jax.Array]:
        """Adds a batch to the supports, and returns them with the batch's logits."""
        features = get_head_features(outputs, "T3A")
        memory = self._add_supports(memory, features, outputs.logits, mask)
        return memory, features @ _compute_prototypes(memory).T

    def _add_supports(
        self, memory: Supports, features: jax.Array, logits: jax.Array, mask: jax.Array
    ) -> Supports:
        class_count, slots = memory.entropies.shape
        mask &= jnp.isfinite(logits).any(1) & jnp.isfinite(features).all(1)
        features = normalize_rows(jnp.where(mask[:, None], features, 0))
        is_member = mask & (logits.argmax(1) == jnp.arange(class_count)[:, None])
        if self.supports == KEEP_ALL:
            return memory._replace(features=memory.features + (is_member @ features)[:, None])

        # Ties go to the lower index, so an unused slot is never filled from another class.
        candidates = jnp.where(is_member, entropy(logits), jnp.inf)
        negated, indices = jax.lax.top_k(-jnp.concatenate([memory.entropies, candidates], 1), slots)
        old = jnp.take_along_axis(memory.features, indices[..., None], 1, mode="clip")
        new = features[jnp.maximum(indices - slots, 0)]
        return Supports(jnp.where((indices < slots)[..., None], old, new), -negated)


def _compute_prototypes(memory: Supports) -> jax.Array:
    return normalize_rows(memory.features.sum(1))


def t3a(*, supports: _SupportCount = 100) -> Method:
    """Replaces the head by class prototypes, built from the features with the lowest entropy.

    Nothing is trained, and BatchNorm uses its stored statistics. The logits are the dot products of
    a feature with prototypes of unit norm, so their softmax is not a calibrated probability.

    Args:
      supports: The number of features that each class keeps, at least 1, or -1 for all of them.

    Example:
      >>> method = t3a(supports=20)

    Reference:
      Iwasawa and Matsuo, "Test-Time Classifier Adjustment Module for Model-Agnostic Domain
      Generalization", NeurIPS 2021.
    """
    if supports != KEEP_ALL:
        check_counts(supports=supports)
    return T3a(statistics="stored", supports=supports)


register_method("t3a", t3a, title="T3A")
