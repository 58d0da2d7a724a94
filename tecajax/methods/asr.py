"""ASR: adaptive and selective resets around ETA or ROID."""

from typing import Any, Literal, NamedTuple, Self

import jax
import jax.numpy as jnp
import optax
from flax import struct, traverse_util
from jax.typing import ArrayLike

from tecajax.core.batch import Batch, Outcome, TrainState
from tecajax.core.pipeline import Pipeline
from tecajax.core.transforms import add_fisher_penalty
from tecajax.errors import InputError, check_choice
from tecajax.losses import entropy, masked_mean
from tecajax.method import Method
from tecajax.methods.eata import Eta
from tecajax.methods.options import check_counts, check_fractions
from tecajax.methods.presets import build_base_fields
from tecajax.methods.registry import register_method
from tecajax.methods.roid import Roid, correct_prior
from tecajax.methods.views import Augment, make_sharp_view
from tecajax.models.model import Params
from tecajax.trainable import Selector, normalization_layers

_KNOWLEDGE_WEIGHT = 0.1  # Of the period that a reset ends, in the moving average over periods.


class Knowledge(NamedTuple):
    """The squared gradient of each parameter, and its value."""

    fisher: Params
    params: Params


class Memory(NamedTuple):
    """ASR's state.

    Attributes:
      base: The memory of ETA or ROID.
      anchor: The parameters that ROID decays towards, or `None` under ETA.
      threshold: The moving average T of the entropy E.
      penalty_weight: The weight λ of the penalty on the next batch.
      sums: The sums of `Knowledge` over the batches since the last reset.
      batch_count: The number of those batches.
      knowledge: The moving average of their means over resets, which is zero before the first.
      has_knowledge: Whether there has been a reset.
    """

    base: jax.Array
    anchor: Params | None
    threshold: jax.Array
    penalty_weight: jax.Array
    sums: Knowledge
    batch_count: jax.Array
    knowledge: Knowledge
    has_knowledge: jax.Array


class Asr(Method):
    base: str = struct.field(pytree_node=False)
    threshold_scale: Any
    threshold_rate: Any
    kept_fraction: Any
    reset_gain: Any
    recovery_weight: Any
    entropy_margin: Any
    redundancy_margin: Any
    source_momentum: Any
    batch_size: Any
    augment: Augment = struct.field(pytree_node=False)
    paths: tuple[tuple[str, ...], ...] = struct.field(pytree_node=False, default=())

    def _build_base(self) -> Eta | Roid:
        if self.base == "eta":
            return Eta(self.entropy_margin, self.redundancy_margin)
        return Roid(self.source_momentum, 0.9, 1 / 3, self.batch_size, self.augment)

    def resolve(self, params: Params, num_classes: int) -> Self:
        base = self._build_base().resolve(params, num_classes)
        names = ("entropy_margin", "redundancy_margin") if isinstance(base, Eta) else ()
        margins = {name: getattr(base, name) for name in names}
        return self.replace(paths=tuple(sorted(traverse_util.flatten_dict(params))), **margins)

    def init_memory(self, pipeline: Pipeline) -> Memory:
        source = pipeline.get_source_params(traverse_util.unflatten_dict(dict.fromkeys(self.paths)))
        zeros = Knowledge(*optax.tree.zeros_like((source, source)))
        return Memory(
            base=self._build_base().init_memory(pipeline),
            anchor=source if self.base == "roid" else None,
            threshold=jnp.log(jnp.float32(self.threshold_scale * pipeline.num_classes)),
            penalty_weight=jnp.float32(0),
            sums=zeros,
            batch_count=jnp.int32(0),
            knowledge=zeros,
            has_knowledge=jnp.array(False),
        )

    def step(self, state: TrainState, memory: Memory, batch: Batch) -> tuple[TrainState, Outcome]:
        base, params = self._build_base(), state.params
        compute_loss = base.compute_uncorrected_loss if isinstance(base, Roid) else base.loss
        loss, outcome, gradients = batch.compute_gradients(
            lambda params: compute_loss(params, memory.base, batch), params
        )
        squares = jax.tree.map(lambda g: jnp.nan_to_num(g * g, posinf=0), gradients)
        sums = optax.tree.add(memory.sums, Knowledge(squares, params))
        memory = memory._replace(base=outcome.memory, sums=sums, batch_count=memory.batch_count + 1)

        penalty = add_fisher_penalty(*memory.knowledge, memory.penalty_weight)
        gradients, _ = penalty.update(gradients, optax.EmptyState(), params)
        state = batch.apply_gradients(loss, outcome, gradients, state)
        if memory.anchor is not None:
            weight = batch.mask.any() * (1 - self.source_momentum)
            decayed = optax.incremental_update(memory.anchor, state.params, weight)
            state = state._replace(params=optax.tree.cast_like(decayed, params))

        logits = outcome.outputs.logits
        state, memory = self._reset_on_collapse(state, memory, batch, logits)
        if isinstance(base, Roid):
            logits = correct_prior(logits, batch.mask)
        return state, Outcome(outcome.outputs._replace(logits=logits), outcome.selected, memory)

    def _reset_on_collapse(
        self, state: TrainState, memory: Memory, batch: Batch, logits: jax.Array
    ) -> tuple[TrainState, Memory]:
        """Resets the last parameters if the entropy of the mean logits is below its average."""
        source_classes = batch.forward({}).logits.argmax(-1)
        disagreement = masked_mean(jnp.float32(logits.argmax(-1) != source_classes), batch.mask)
        shortfall = memory.threshold - entropy(masked_mean(logits, batch.mask))
        memory = memory._replace(
            penalty_weight=jnp.float32(self.recovery_weight * disagreement**2),
            threshold=memory.threshold - self.threshold_rate * (1 - disagreement) * shortfall,
        )

        means = optax.tree.scale(1 / memory.batch_count, memory.sums)
        weight = jnp.where(memory.has_knowledge, _KNOWLEDGE_WEIGHT, 1)
        knowledge = optax.incremental_update(means, memory.knowledge, weight)
        restarted = self.init_memory(batch.pipeline)._replace(
            penalty_weight=memory.penalty_weight,
            knowledge=optax.tree.cast_like(knowledge, memory.knowledge),
            has_knowledge=jnp.array(True),
        )
        kept_fraction = self.kept_fraction - self.reset_gain * shortfall
        params = _reset_last_parameters(state.params, batch.pipeline, kept_fraction)
        if restarted.anchor is not None:
            # As in the authors' code, ROID's parameters only decay towards the reset values.
            restarted, params = restarted._replace(anchor=params), state.params
        should_reset = (shortfall > 0) & batch.mask.any()
        reset_state = batch.reset_train_state(state, should_reset)._replace(params=params)
        return optax.tree.where(should_reset, (reset_state, restarted), (state, memory))


def _reset_last_parameters(params: Params, pipeline: Pipeline, kept_fraction: jax.Array) -> Params:
    """Keeps the first `kept_fraction` of the arrays in call order, and resets the others."""
    current = traverse_util.flatten_dict(params)
    source = traverse_util.flatten_dict(pipeline.get_source_params(params))
    return traverse_util.unflatten_dict(
        {
            path: jnp.where(index < kept_fraction * len(current), current[path], source[path])
            for index, path in enumerate(pipeline.sort_parameter_paths(current))
        }
    )


def asr(
    *,
    base: Literal["roid", "eta"] = "roid",
    optimizer: optax.GradientTransformation | None = None,
    trainable: Selector = normalization_layers,
    threshold_scale: ArrayLike = 0.5,
    threshold_rate: ArrayLike = 0.15,
    kept_fraction: ArrayLike = 0.5,
    reset_gain: ArrayLike = 20.0,
    recovery_weight: ArrayLike = 5.0,
    entropy_margin: ArrayLike | None = None,
    redundancy_margin: ArrayLike | None = None,
    source_momentum: ArrayLike = 0.99,
    batch_size: int | None = None,
    augment: Augment = make_sharp_view,
) -> Method:
    """Runs `roid` or `eta`, and resets the last layers when the predictions start to collapse.

    A reset happens when E, the entropy of the batch's mean logits, falls below its moving average
    T. Afterwards, a penalty λ Σ F̄ (θ − θ̄)² recovers the parameters θ̄ from before the resets, by
    their mean squared gradients F̄. φ is the fraction of the batch that the source weights classify
    differently. The defaults are the authors' for ResNet-50.

    Args:
      base: The method that learns, "roid" or "eta".
      optimizer: Any optax optimiser. The default is SGD at 2.5e-4 with Nesterov momentum 0.9.
      trainable: A predicate that selects the parameters to update; see `tecajax.trainable`.
        The default selects the scales and biases of the normalisation layers.
      threshold_scale: The α₀ of T's initial value ln(α₀·C) for C classes, in (0, 1].
      threshold_rate: The μ₀ of E's weight μ₀·(1 − φ) in the moving average, in [0, 1].
      kept_fraction: The r₀ of the fraction r₀ − r₁·(T − E) of the parameter arrays, from the first
        layer on, that a reset keeps, in [0, 1].
      reset_gain: The r₁ of that fraction, at least 0.
      recovery_weight: The λ₀ of the penalty's weight λ = λ₀·φ², at least 0.
      entropy_margin: As for `eta`, if that is the base.
      redundancy_margin: As for `eta`, if that is the base.
      source_momentum: As for `roid`, if that is the base.
      batch_size: As for `roid`, if that is the base.
      augment: As for `roid`, if that is the base.

    Example:
      >>> method = asr(base="eta")

    Reference:
      Lim et al., "When and Where to Reset Matters for Long-Term Test-Time Adaptation", ICLR 2026.
    """
    check_choice("base", base, ("roid", "eta"))
    check_fractions(threshold_rate=threshold_rate, kept_fraction=kept_fraction)
    check_fractions(threshold_scale=threshold_scale, source_momentum=source_momentum)
    if isinstance(threshold_scale, int | float) and threshold_scale == 0:
        raise InputError("threshold_scale=0 is not valid: give a number above 0, up to 1.")
    check_counts(batch_size=1 if batch_size is None else batch_size)
    return Asr(
        *(base, threshold_scale, threshold_rate, kept_fraction, reset_gain, recovery_weight),
        *(entropy_margin, redundancy_margin, source_momentum, batch_size, augment),
        **build_base_fields("asr", optimizer, trainable, "batch"),
    )


register_method("asr", asr, title="ASR")
