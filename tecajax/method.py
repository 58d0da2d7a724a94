"""`Method`, the base class of adaptation methods, and the types in its interface."""

from collections.abc import Sequence
from typing import Any, ClassVar, NamedTuple, Self

import jax
import jax.numpy as jnp
import optax
from flax import struct

from tecajax.core.batch import Batch, Outcome, TrainState
from tecajax.core.pipeline import Pipeline
from tecajax.models.model import Params
from tecajax.models.normalization import Statistics
from tecajax.trainable import Selector


class ExportState(NamedTuple):
    """The values that an exported model needs to reproduce the method's current predictions.

    Attributes:
      params: The parameters that override the source weights.
      statistics: The BatchNorm statistics by branch. An absent branch uses its stored ones.
      prototypes: One row per class, which replaces the head, or `None` to keep the head.
      uses_enhancer: False if the prediction currently ignores the enhancer.
      stream: The enhancer's stream statistics, if they differ from `State.stream`.
      feature_mean: A vector to subtract from the head's input after TECA's switch, or `None`.
    """

    params: Params
    statistics: Params
    prototypes: jax.Array | None = None
    uses_enhancer: bool = True
    stream: Params | None = None
    feature_mean: jax.Array | None = None


class Method(struct.PyTreeNode, kw_only=True):
    """An adaptation method: a loss and an optax chain over a subtree of the parameters.

    The base class only predicts. A subclass overrides `loss` or `step`, and declares its numeric
    options as fields, which makes them leaves of the `State`. The chain consists of
    `gradient_terms`, SPUS, the optimiser and `after_update`, in that order.

    Attributes:
      optimizer: Any optax optimiser, or `None` if no parameter adapts.
      trainable: The selector of the parameters to adapt, such as one from `tecajax.trainable`.
      statistics: The source of BatchNorm's statistics: "stored" for the source model's, "batch" for
        the current batch's, "moving" or "pooled" for an average that the method maintains, or
        "prior" for a blend of the first two.
      learns_first: A class variable, true if a batch is predicted after the update on it.
      export_refusal: A class variable: the reason why `export` raises an error, or `None`.

    Example:
      >>> import tecajax
      >>> class MinimumEntropy(Method):
      ...     def loss(self, params, memory, batch):
      ...         outputs = batch.forward(params)
      ...         losses = tecajax.losses.entropy(outputs.logits)
      ...         outcome = Outcome(outputs, selected=batch.mask)
      ...         return tecajax.losses.masked_mean(losses, batch.mask), outcome
      >>> selector = tecajax.trainable.normalization_layers
      >>> method = MinimumEntropy(optimizer=optax.sgd(0.01), trainable=selector, statistics="batch")
    """

    optimizer: Any = None
    trainable: Selector | None = struct.field(pytree_node=False, default=None)
    statistics: Statistics = struct.field(pytree_node=False, default="stored")

    learns_first: ClassVar[bool] = False
    export_refusal: ClassVar[str | None] = None

    def attach_auxiliary_model(self, pipeline: Pipeline) -> tuple[Self, Pipeline]:
        """Returns the method and `pipeline` with the method's own flow or head attached.

        `init` calls it before it selects the parameters. It may also complete the options that
        depend on the classifier's structure.
        """
        return self, pipeline

    def resolve(self, params: Params, num_classes: int) -> Self:
        """Returns the method with its model-dependent options completed and validated.

        Args:
          params: The parameters that `trainable` selected.
          num_classes: The classifier's number of classes, at least 2.
        """
        return self

    def with_defaults(self, **defaults: Any) -> Self:
        """Returns a copy in which each named option that is `None` has the given value."""
        return self.replace(**{k: v for k, v in defaults.items() if getattr(self, k) is None})

    def init_memory(self, pipeline: Pipeline) -> Any:
        """Returns the method's state before the first batch, as any pytree of arrays.

        Args:
          pipeline: The source models.
        """
        return None

    def fit_memory(self, memory: Any, image_shape: tuple[int, ...]) -> Any:
        """Returns `memory`, resized for an image shape that `init` does not know.

        Args:
          memory: The method's current state.
          image_shape: The (height, width, channels) of the next batch.
        """
        return memory

    def migrate_memory(
        self, memory: Any, params: Params, pipeline: Pipeline, step_count: jax.Array
    ) -> Any:
        """Returns `memory` with the fields that format version 1 lacks derived from the others."""
        return memory

    def step(
        self, train_state: TrainState, memory: Any, batch: Batch
    ) -> tuple[TrainState, Outcome]:
        """Predicts one batch and updates the parameters. By default it minimises `loss`.

        Override it if the prediction comes from a different forward pass than the loss.

        Args:
          train_state: The parameters and the optimiser state before the batch.
          memory: The method's state, from `init_memory` or the previous `Outcome`.
          batch: The current batch.

        Returns:
          The updated state and the outcome, as `Batch.minimize` returns them.
        """
        return batch.minimize(lambda params: self.loss(params, memory, batch), train_state)

    def loss(self, params: Params, memory: Any, batch: Batch) -> tuple[jax.Array, Outcome]:
        """Computes the objective that the default `step` minimises.

        Args:
          params: The parameters to differentiate with respect to, for `batch.forward`.
          memory: The method's state, from `init_memory` or the previous `Outcome`.
          batch: The current batch.

        Returns:
          A scalar loss that excludes the masked images, and the `Outcome`.
        """
        return jnp.zeros(()), Outcome(batch.forward(params), jnp.zeros_like(batch.mask))

    def gradient_terms(self, source: Params) -> Sequence[optax.GradientTransformation]:
        """Returns the optax transforms to apply to the raw gradient, such as a penalty.

        Args:
          source: The values of the adapted parameters before adaptation.
        """
        return ()

    def after_update(self, source: Params) -> Sequence[optax.GradientTransformation]:
        """Returns the optax transforms to apply to the optimiser's update.

        Args:
          source: The values of the adapted parameters before adaptation.
        """
        return ()

    def get_export_state(
        self, params: Params, optimizer_state: Any, memory: Any, averages: Params
    ) -> ExportState:
        """Returns the values that `export` freezes. `averages` are the mean batch statistics."""
        return ExportState(params, averages)
