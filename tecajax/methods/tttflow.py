"""TTTFlow, and its control."""

from collections.abc import Sequence
from typing import Any, ClassVar, Self

import jax
import optax
from flax import struct
from jax.typing import ArrayLike

from tecajax.core.auxiliary import compute_flow_loss
from tecajax.core.batch import Batch, Outcome, TrainState
from tecajax.core.pipeline import Pipeline
from tecajax.losses import masked_mean
from tecajax.method import Method
from tecajax.methods.extractor import BN_MOMENTUM, Carry, ExtractorTraining
from tecajax.methods.options import check_counts
from tecajax.methods.presets import build_base_fields
from tecajax.methods.registry import register_method
from tecajax.models.model import Model, Params
from tecajax.trainable import Selector


class TTTFlow(ExtractorTraining, kw_only=True):
    weight_decay: Any
    steps: int = struct.field(pytree_node=False)

    kind: ClassVar[str] = "flow"

    def attach_auxiliary_model(self, pipeline: Pipeline) -> tuple[Self, Pipeline]:
        flow = pipeline.flow or self.auxiliary
        return super().attach_auxiliary_model(pipeline.replace(flow=flow))

    def get_pass_schedule(self) -> tuple[int, float]:
        """Returns the number of training passes, and the weight of each in the statistics."""
        return self.steps, BN_MOMENTUM

    def step(self, state: TrainState, memory: Params, batch: Batch) -> tuple[TrainState, Outcome]:
        count, weight = self.get_pass_schedule()

        def run_step(carry: Carry, _: None) -> tuple[Carry, None]:
            state, statistics = carry

            def compute_loss(params: Params) -> tuple[jax.Array, Outcome]:
                features, outputs, new = self.run_training_pass(batch, params, statistics, weight)
                losses = compute_flow_loss(self.get_auxiliary_model(batch, params), features)
                return masked_mean(losses, batch.mask), Outcome(outputs, batch.mask, new)

            state, outcome = batch.minimize(compute_loss, state)
            return (state, outcome.memory), None

        start = self.begin_batch(state, memory, batch)
        (state, statistics), _ = jax.lax.scan(run_step, start, length=count)
        outputs = self.classify_rows(batch, state.params, statistics, len(batch.mask))
        return state, Outcome(outputs, batch.mask, statistics)

    def gradient_terms(self, source: Params) -> Sequence[optax.GradientTransformation]:
        return (optax.add_decayed_weights(self.weight_decay),)


class TTTFlowControl(TTTFlow, kw_only=True):
    def get_pass_schedule(self) -> tuple[int, float]:
        """Returns one equivalent pass: with constant weights, the batch statistics are constant."""
        return 1, 1 - (1 - BN_MOMENTUM) ** self.steps


def tttflow(
    flow: Model,
    *,
    optimizer: optax.GradientTransformation | None = None,
    trainable: Selector | None = None,
    steps: int = 10,
    weight_decay: ArrayLike = 5e-4,
    online: bool = False,
    carry_momentum: bool = False,
) -> Method:
    """Trains the extractor on a batch's likelihood under a frozen flow, then classifies it.

    Each step also updates the extractor's BatchNorm statistics with a momentum of 0.1.
    `tttflow_control` isolates the effect of that update.

    Args:
      flow: The result of `load_flow`, trained for the same classifier.
      optimizer: Any optax optimiser. The default is SGD at 1e-3 with momentum 0.9.
      trainable: A predicate that selects the parameters to update; see `tecajax.trainable`.
        The default selects every parameter up to the flow's input layer.
      steps: The number of steps per batch, at least 1.
      weight_decay: The multiple of each parameter that is added to its gradient, at least 0.
      online: Whether updates carry over. If false, each batch starts from the source model.
      carry_momentum: Whether those resets preserve the optimiser's state, as in the authors' code.

    Example:
      >>> import tecajax
      >>> method = tttflow(tecajax.load_flow("demo"), steps=3)

    Reference:
      Osowiechi et al., "TTTFlow: Unsupervised Test-Time Training with Normalizing Flow", WACV
      2023.
    """
    check_counts(steps=steps)
    fields = build_base_fields("tttflow", optimizer, trainable, "training")
    return TTTFlow(flow, online, carry_momentum, weight_decay=weight_decay, steps=steps, **fields)


def tttflow_control(flow: Model, *, steps: int = 10, online: bool = False) -> Method:
    """Runs `tttflow` at a learning rate of 0, which updates only the BatchNorm statistics.

    Args:
      flow: The result of `load_flow`, trained for the same classifier.
      steps: The number of updates of the statistics per batch, at least 1.
      online: Whether updates carry over. If false, each batch starts from the source model.

    Example:
      >>> import tecajax
      >>> method = tttflow_control(tecajax.load_flow("demo"))
    """
    base = tttflow(flow, optimizer=optax.sgd(0.0), steps=steps, online=online)
    return TTTFlowControl(**vars(base))


_PRESET_OVERRIDES = {"all": {"optimizer": "momentum", "lr": 1e-3}}
register_method("tttflow", tttflow, title="TTTFlow", preset_overrides=_PRESET_OVERRIDES)
register_method("tttflow_control", tttflow_control, title="TTTFlow control")
