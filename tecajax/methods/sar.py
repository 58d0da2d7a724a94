"""SAR: sharpness-aware entropy minimisation."""

import math
from typing import Any, Self

import jax
import jax.numpy as jnp
import optax
from jax.typing import ArrayLike

from tecajax.core.batch import Batch, Outcome, TrainState
from tecajax.core.pipeline import Pipeline
from tecajax.losses import entropy, masked_mean
from tecajax.method import Method
from tecajax.methods.presets import build_base_fields
from tecajax.methods.registry import register_method
from tecajax.models.model import Params
from tecajax.trainable import Selector, is_sar_parameter

_UNSET = -1.0


class Sar(Method):
    entropy_margin: Any
    radius: Any
    reset_threshold: Any

    def resolve(self, params: Params, num_classes: int) -> Self:
        return self.with_defaults(entropy_margin=0.4 * math.log(num_classes))

    def init_memory(self, pipeline: Pipeline) -> jax.Array:
        """Returns the running mean of the loss at the perturbed parameters."""
        return jnp.float32(_UNSET)

    def step(self, state: TrainState, memory: Any, batch: Batch) -> tuple[TrainState, Outcome]:
        def compute_loss(params: Params, candidates: jax.Array) -> tuple[jax.Array, Outcome]:
            outputs = batch.forward(params)
            entropies = entropy(outputs.logits)
            selected = candidates & (entropies < self.entropy_margin)
            return masked_mean(entropies, selected), Outcome(outputs, selected)

        _, first, gradient = batch.compute_gradients(
            lambda p: compute_loss(p, batch.mask), state.params
        )
        scale = self.radius / (optax.tree.norm(gradient) + 1e-12)
        state, second = batch.minimize(
            lambda p: compute_loss(optax.tree.add_scale(p, scale, gradient), first.selected),
            state,
            always=True,
        )
        average = jnp.where(memory == _UNSET, state.loss, 0.9 * memory + 0.1 * state.loss)
        memory = jnp.where(second.selected.any(), average, memory)
        should_reset = (memory != _UNSET) & (memory < self.reset_threshold)
        state = batch.reset_train_state(state, should_reset, optimizer=False)
        return state, Outcome(first.outputs, second.selected, memory)


def sar(
    *,
    optimizer: optax.GradientTransformation | None = None,
    trainable: Selector = is_sar_parameter,
    entropy_margin: ArrayLike | None = None,
    radius: ArrayLike = 0.05,
    reset_threshold: ArrayLike = 0.2,
) -> Method:
    """Minimises the worst-case entropy of the confident images within a radius of the parameters.

    The gradient is taken at θ + ρ·g/‖g‖, over the images with entropy below E₀ at both points. The
    step is taken even if no image is selected. If the running mean of the loss falls below a
    threshold, the parameters are reset to the source's. The momentum and that mean are not reset.

    Args:
      optimizer: Any optax optimiser. The default is SGD at 2.5e-4 with plain momentum 0.9.
      trainable: A predicate that selects the parameters to update; see `tecajax.trainable`.
        The default selects those of the lower normalisation layers.
      entropy_margin: The entropy threshold E₀ in nats, at least 0. The default is 0.4·ln C for
        C classes.
      radius: The norm ρ of the perturbation, at least 0.
      reset_threshold: The mean loss below which the parameters are reset, in nats, at least 0.

    Example:
      >>> method = sar(radius=0.1)

    Reference:
      Niu et al., "Towards Stable Test-Time Adaptation in Dynamic Wild World", ICLR 2023.
    """
    fields = build_base_fields("sar", optimizer, trainable, "batch")
    return Sar(entropy_margin, radius, reset_threshold, **fields)


register_method("sar", sar, title="SAR", preset_overrides={"all": {"optimizer": "momentum"}})
