"""The default method, which falls back to the source model where adaptation raises the error."""

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import optax
from flax import struct, traverse_util
from jax.flatten_util import ravel_pytree
from jax.typing import ArrayLike

from tecajax.core.batch import Batch, Outcome, TrainState
from tecajax.core.pipeline import Pipeline
from tecajax.core.running_statistics import AVERAGING_WINDOW
from tecajax.core.transforms import interpolate_params
from tecajax.method import ExportState, Method
from tecajax.methods.history import (
    MAX_BATCH_COUNT,
    BatchSummary,
    History,
    Snapshot,
    compute_weight,
    init_history,
    update_history,
)
from tecajax.methods.options import check_counts, check_fractions
from tecajax.methods.presets import build_base_fields
from tecajax.methods.reference_model import (
    ClassHistogram,
    Evidence,
    build_reference_model,
    is_far_from_source,
)
from tecajax.methods.registry import register_method
from tecajax.methods.roid import compute_sample_weights, compute_soft_likelihood_ratio
from tecajax.models.model import Params
from tecajax.models.pixels import is_non_blank
from tecajax.trainable import Selector, normalization_layers

_MIN_TRAINING_IMAGES = 16  # Per batch, since the sample weights are relative within a batch.


class Memory(NamedTuple):
    statistics: Params
    reference_statistics: Params
    evidence: Evidence
    mean_probs: jax.Array
    trust: jax.Array
    history: History  # No prediction depends on it.


class Default(Method):
    source_momentum: Any
    window: Any
    parameter_sizes: tuple[int, ...] = struct.field(pytree_node=False, default=())

    def resolve(self, params: Params, num_classes: int) -> Self:
        return self.replace(parameter_sizes=tuple(leaf.size for leaf in jax.tree.leaves(params)))

    def init_memory(self, pipeline: Pipeline) -> Memory:
        class_count = pipeline.num_classes
        statistics = pipeline.get_source_statistics()
        reference_stats = build_reference_model(pipeline).get_source_statistics()
        template = Snapshot(
            _pack_values(jnp.zeros(sum(self.parameter_sizes)), statistics, pipeline),
            _get_input_moments(pipeline, reference_stats),
            jnp.float32(0),
        )
        return Memory(
            statistics,
            reference_stats,
            Evidence(*[ClassHistogram.create_empty(class_count)] * 3),
            jnp.full(class_count, 1 / class_count, jnp.float32),
            jnp.float32(0),
            init_history(template),
        )

    def migrate_memory(
        self, memory: Memory, params: Params, pipeline: Pipeline, step_count: jax.Array
    ) -> Memory:
        # A trusted model represents the whole run; an untrusted one only the last batch.
        batch_count = jnp.where(memory.trust > 0.5, step_count, jnp.minimum(step_count, 1))
        image_count = (batch_count * self.window).clip(0, AVERAGING_WINDOW)
        return _record_snapshot(memory, params, pipeline, image_count, jnp.float32(1))

    def step(self, state: TrainState, memory: Memory, batch: Batch) -> tuple[TrainState, Outcome]:
        # A constant image gets a prediction, but is excluded from every update.
        local_mask = batch.local_mask & is_non_blank(batch.local_pixels)
        batch = dataclasses.replace(batch, local_mask=local_mask)
        mask, count, history = batch.mask, batch.mask.sum(), memory.history
        weight = jnp.minimum(count / self.window, 1).astype(jnp.float32)

        source = dataclasses.replace(batch, pipeline=batch.pipeline.extract_classifier("stored"))
        unadapted = reference_logits = source.forward({}).logits
        reference_stats, is_far = memory.reference_statistics, jnp.array(False)
        if reference_stats:
            reference = dataclasses.replace(batch, pipeline=build_reference_model(batch.pipeline))
            outputs, reference_stats = reference.forward_with_statistics(
                {}, reference_stats, weight
            )
            reference_logits = outputs.logits
            is_far = is_far_from_source(batch.pipeline.classifier, reference_stats["classifier"])

        def compute_loss(params: Params) -> tuple[jax.Array, Outcome]:
            outputs, statistics = batch.forward_with_statistics(params, memory.statistics, weight)
            adapted = jax.lax.stop_gradient(outputs.logits)
            pairs = zip(memory.evidence, (unadapted, reference_logits, adapted), strict=True)
            evidence = Evidence(*(old.add_batch(logits, mask, weight) for old, logits in pairs))
            trust = evidence.compute_trust(is_far) if _updates_statistics(batch.pipeline) else 1.0
            trust = jnp.where(evidence.has_collapsed() | ~jnp.isfinite(adapted).any(), 0, trust)

            selected, weights, mean_probs = compute_sample_weights(adapted, mask, memory.mean_probs)
            selected &= (trust > 0.5) & (count >= _MIN_TRAINING_IMAGES)
            losses = jnp.where(selected, weights * compute_soft_likelihood_ratio(outputs.logits), 0)
            prediction = outputs._replace(
                logits=_blend_logits(adapted, unadapted, trust),
                use_enhanced=outputs.use_enhanced & (trust > 0.5),
            )
            updated = Memory(statistics, reference_stats, evidence, mean_probs, trust, history)
            updated = optax.tree.where(count > 0, updated, memory)
            loss = losses.sum() / jnp.maximum(count, self.window)
            return loss, Outcome(prediction, selected, updated, trust)

        state, outcome = batch.minimize(compute_loss, state)
        # Without an update, the parameters still decay to the source, so that trust can recover.
        decay = jnp.where(outcome.selected.any(), 1, self.source_momentum**weight)
        source_params = batch.pipeline.get_source_params(state.params)
        params = jax.tree.map(
            lambda x, x0: x + ((1 - decay) * (x0 - x)).astype(x.dtype), state.params, source_params
        )
        state = state._replace(params=params)
        image_count = jnp.minimum(count, MAX_BATCH_COUNT)
        updated = _record_snapshot(outcome.memory, params, batch.pipeline, image_count, weight)
        state = batch.reset_train_state(state, updated.evidence.has_collapsed())
        return state, outcome._replace(memory=updated)

    def after_update(self, source: Params) -> Sequence[optax.GradientTransformation]:
        return (interpolate_params(source, self.source_momentum),)

    def get_export_state(
        self, params: Params, optimizer_state: Any, memory: Memory, averages: Params
    ) -> ExportState:
        segment = memory.history.current
        if not segment.is_trusted:
            return ExportState({}, {}, uses_enhancer=False)
        values = segment.average.values
        statistics = _unravel_like(values["statistics"], memory.statistics)
        params = _unravel_like(values["params"], params)
        return ExportState(params, statistics, stream=values["stream"])


def _record_snapshot(
    memory: Memory, params: Params, pipeline: Pipeline, image_count: jax.Array, rate: jax.Array
) -> Memory:
    """Adds the adapted model to `memory.history`. A collapsed model has a weight of 0."""
    class_shares = memory.evidence.reference.shares
    snapshot = Snapshot(
        _pack_values(params, memory.statistics, pipeline),
        _get_input_moments(pipeline, memory.reference_statistics),
        jnp.where(memory.evidence.has_collapsed(), 0, compute_weight(class_shares)),
    )
    source_statistics = build_reference_model(pipeline).get_source_statistics()
    source_moments = _get_input_moments(pipeline, source_statistics)
    batch = BatchSummary(
        image_count=jnp.float32(image_count),
        is_trusted=memory.trust > 0.5,
        update_rate=rate,
        warmup_fraction=class_shares.sum(),
    )
    return memory._replace(history=update_history(memory.history, snapshot, batch, source_moments))


def _pack_values(params: Any, statistics: Params, pipeline: Pipeline) -> Params:
    """Flattens `params` and `statistics` into one vector each, which is faster to average."""
    values = {
        "params": ravel_pytree(params)[0],
        "statistics": ravel_pytree(statistics)[0],
        "stream": pipeline.stream,
    }
    return optax.tree.cast(values, jnp.float32)


def _unravel_like(vector: jax.Array, template: Params) -> Params:
    flat_template, unravel = ravel_pytree(template)
    return unravel(jnp.asarray(vector, flat_template.dtype))


def _get_input_moments(pipeline: Pipeline, reference_stats: Params) -> jax.Array:
    """Returns `Snapshot.input_moments` from the reference model, whose parameters are constant."""
    if not reference_stats:
        return jnp.zeros((2, 0), jnp.float32)
    statistics = traverse_util.flatten_dict(reference_stats["classifier"], sep="/")
    layer = pipeline.classifier.network.batch_norms[0]
    moments = [statistics[f"{layer}/{name}"].ravel() for name in ("mean", "var")]
    return jnp.stack(moments).astype(jnp.float32)


def _updates_statistics(pipeline: Pipeline) -> bool:
    """Whether the class distribution affects the normalisation, and so can bias the model."""
    return pipeline.classifier.network.has_batch_norm and pipeline.classifier_statistics != "stored"


def _blend_logits(adapted: jax.Array, unadapted: jax.Array, trust: jax.Array) -> jax.Array:
    """Returns the logits of the mixture, or one model's own if `trust` is 0 or 1."""
    mixed = jnp.logaddexp(
        jax.nn.log_softmax(adapted) + jnp.log(trust),
        jax.nn.log_softmax(unadapted) + jnp.log1p(-trust),
    )
    return jnp.select([trust == 0, trust == 1], [unadapted, adapted], mixed)


def default(
    *,
    optimizer: optax.GradientTransformation | None = None,
    trainable: Selector = normalization_layers,
    source_momentum: ArrayLike = 0.99,
    window: int = 64,
) -> Method:
    """Adapts to a stream of any batch size, order or class distribution.

    The adapted model normalises with the statistics of the recent images, and minimises ROID's
    weighted loss without the augmented view. The prediction is t·p + (1 − t)·p₀, for the adapted
    and the source probabilities. A reference model estimates the accuracy of both to set t, or
    `Info.trust`. If the adapted model collapses onto one class, it is reset to the source.

    Args:
      optimizer: Any optax optimiser. The default is SGD at 2.5e-4 with Nesterov momentum 0.9.
      trainable: A predicate that selects the parameters to update; see `tecajax.trainable`.
        The default selects the scales and biases of the normalisation layers.
      source_momentum: The factor m of θ ← m·θ + (1 − m)·θ₀ after each step, in [0, 1].
      window: The number of recent images from which the statistics and t are estimated, at least
        1. A larger batch is used whole.

    Example:
      >>> method = default(window=128)
    """
    check_counts(window=window)
    check_fractions(source_momentum=source_momentum)
    fields = build_base_fields("default", optimizer, trainable, "pooled")
    return Default(source_momentum, window, **fields)


register_method("default", default, title="Default")
