"""RDumb: ETA with periodic resets."""

from typing import Any

import jax.numpy as jnp
import optax
from jax.typing import ArrayLike

from tecajax.core.batch import Batch, Outcome, TrainState
from tecajax.core.pipeline import Pipeline
from tecajax.method import Method
from tecajax.methods.eata import Eta
from tecajax.methods.options import check_counts
from tecajax.methods.presets import build_base_fields
from tecajax.methods.registry import register_method
from tecajax.trainable import Selector, normalization_layers


class Rdumb(Eta):
    reset_every: Any

    def init_memory(self, pipeline: Pipeline) -> Any:
        """Returns ETA's memory, and the number of batches since the last reset."""
        return super().init_memory(pipeline), jnp.int32(0)

    def step(self, state: TrainState, memory: Any, batch: Batch) -> tuple[TrainState, Outcome]:
        state, outcome = super().step(state, memory[0], batch)
        memory = outcome.memory, memory[1] + 1
        should_reset = memory[1] >= self.reset_every
        memory = optax.tree.where(should_reset, self.init_memory(batch.pipeline), memory)
        return batch.reset_train_state(state, should_reset), outcome._replace(memory=memory)


def rdumb(
    *,
    optimizer: optax.GradientTransformation | None = None,
    trainable: Selector = normalization_layers,
    entropy_margin: ArrayLike | None = None,
    redundancy_margin: ArrayLike | None = None,
    reset_every: int = 1000,
) -> Method:
    """Runs `eta`, and periodically resets its parameters, optimiser state and running mean.

    The authors' code uses plain momentum, `optax.sgd(2.5e-4, 0.9)`.

    Args:
      optimizer: Any optax optimiser. The default is SGD at 2.5e-4 with Nesterov momentum 0.9.
      trainable: A predicate that selects the parameters to update; see `tecajax.trainable`.
        The default selects the scales and biases of the normalisation layers.
      entropy_margin: The entropy threshold E₀ in nats, at least 0. The default is 0.4·ln C for
        C classes.
      redundancy_margin: The cosine threshold d, in [0, 1]. The default is the published 0.4, 0.1
        or 0.05 for 10, 100 or 1,000 classes, and is interpolated for other class counts.
      reset_every: The number of batches between resets, at least 1. Batches in which no image is
        selected count too.

    Example:
      >>> method = rdumb(reset_every=500)

    Reference:
      Press et al., "RDumb: A simple approach that questions our progress in continual test-time
      adaptation", NeurIPS 2023.
    """
    check_counts(reset_every=reset_every)
    fields = build_base_fields("rdumb", optimizer, trainable, "batch")
    return Rdumb(entropy_margin, redundancy_margin, reset_every, **fields)


register_method("rdumb", rdumb, title="RDumb")
