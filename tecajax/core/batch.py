"""`Batch`: the forward passes and optimizer steps that a method runs on one batch."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from tecajax.core.pipeline import Outputs, Pipeline
from tecajax.models.model import Params
from tecajax.models.normalization import Normalization
from tecajax.runtime.collectives import Devices

_CHAIN_KEY_INDEX = 2**31 - 1  # Separates the chain's random key from the method's.


class TrainState(NamedTuple):
    """The values that an optimiser step changes.

    Attributes:
      params: The adapted parameters, with the structure of `State.params`.
      optimizer_state: The state of the optax chain.
      loss: The last scalar loss that was evaluated on the current batch.
      restarted: Whether the parameters were reset to the source values on the current batch.
    """

    params: Params
    optimizer_state: Any
    loss: jax.Array
    restarted: jax.Array


class Outcome(NamedTuple):
    """The result of a method on one batch.

    Attributes:
      outputs: The prediction, as `Batch.forward` returns it, with one row of logits per image.
      selected: One boolean per image, true if the loss includes it. If none is true, the optimiser
        step is skipped.
      memory: The method's state for the next batch, with the structure of `Method.init_memory`.
      trust: The scalar weight of the adapted model in the prediction, in [0, 1]. The source model
        has the remaining weight.
    """

    outputs: Outputs
    selected: jax.Array
    memory: Any = None
    trust: Any = 1.0


Loss = Callable[[Params], tuple[jax.Array, Outcome]]


@dataclasses.dataclass(frozen=True)
class Batch:
    """One batch of images, with the operations that a method applies to it.

    `mask`, `pixels` and all outputs cover the global batch, even when it is sharded over devices.

    Attributes:
      pipeline: The source models.
      local_pixels: This device's NHWC images, as floats in [0, 1].
      local_mask: One boolean per local image, false for padding and invalid images.
      devices: The devices that share the batch.
      key: A random key that differs between steps and is equal on every device.
      chain: The optax chain, or `None` if this step does not update the parameters.
    """

    pipeline: Pipeline
    local_pixels: jax.Array
    local_mask: jax.Array
    devices: Devices
    key: jax.Array
    chain: optax.GradientTransformationExtraArgs | None

    @property
    def mask(self) -> jax.Array:
        """One boolean per image. A loss must exclude the images where it is false."""
        return self.devices.gather(self.local_mask)

    @property
    def pixels(self) -> jax.Array:
        """The NHWC images, as floats in [0, 1]. Masked images are zero."""
        return self.devices.gather(self.local_pixels)

    def with_images(self, pixels: jax.Array, mask: jax.Array, key: jax.Array) -> Batch:
        """Returns a batch of other images, padded to a multiple of the device count.

        Args:
          pixels: Any number of NHWC images, as floats in [0, 1].
          mask: One boolean per image, false to exclude it.
          key: The random key of the new batch.
        """
        local_pixels, local_mask = self.devices.get_local_rows((pixels, mask))
        return dataclasses.replace(self, local_pixels=local_pixels, local_mask=local_mask, key=key)

    def forward(
        self, params: Params, pixels: jax.Array | None = None, taps: tuple[str, ...] = ()
    ) -> Outputs:
        """Runs the models on the batch, through TECA's switch if there is an enhancer.

        Args:
          params: The adapted parameters, with the structure of `State.params` or a subtree of it.
          pixels: A transformed copy of `Batch.pixels` to use instead, such as an augmented view.
          taps: The paths of the classifier's inner modules whose outputs to return.

        Returns:
          The `logits`, `features`, `taps` and `use_enhanced` of every image.
        """
        outputs, statistics = self.forward_with_statistics(params, {}, None, pixels, taps)
        return outputs._replace(statistics=statistics)

    def forward_with_statistics(
        self,
        params: Params,
        statistics: Params,
        batch_weight: jax.Array | None = None,
        pixels: jax.Array | None = None,
        taps: tuple[str, ...] = (),
    ) -> tuple[Outputs, Params]:
        """Runs `forward` on BatchNorm statistics that the method maintains.

        Args:
          params: The adapted parameters, as for `forward`.
          statistics: The statistics, with the structure of `Pipeline.get_source_statistics()`.
          batch_weight: The weight, in [0, 1], with which the batch first updates `statistics`.
            `None` leaves them unchanged.
          pixels: A transformed copy of `Batch.pixels` to use instead.
          taps: The paths of the classifier's inner modules whose outputs to return.

        Returns:
          The outputs, and the statistics that BatchNorm used.
        """
        mask, devices = self.local_mask, self.devices
        pixels = self.local_pixels if pixels is None else devices.get_local_rows(pixels)
        return self.pipeline(params, pixels, mask, devices, taps, statistics, batch_weight)

    def map_classifier_passes[Memory](
        self,
        classify: Callable[[Batch, Memory], tuple[jax.Array, Memory]],
        memories: dict[str, Memory],
    ) -> tuple[Outputs, dict[str, Memory]]:
        """Runs the source models with a stateful function instead of each classifier pass.

        Args:
          classify: Maps a batch whose pipeline is the classifier alone, and the memory of one pass,
            to the logits of `local_pixels` and the next memory.
          memories: The memory of each pass, by the names of `Pipeline.list_classifier_passes()`.

        Returns:
          The outputs after TECA's switch, without features, and the next memories.
        """
        pipeline, enhancer, updated = self.pipeline, self.pipeline.enhancer, {}

        def run_pass(name: str, pixels: jax.Array) -> Outputs:
            classifier = pipeline.extract_classifier(pipeline.classifier_statistics)
            batch = dataclasses.replace(self, pipeline=classifier, local_pixels=pixels)
            logits, updated[name] = classify(batch, memories[name])
            return Outputs(logits, None, {}, self.local_mask)

        normalization = Normalization(pipeline.enhancer_statistics, self.local_mask, self.devices)
        enhanced_pixels = (
            enhancer.apply(self.local_pixels, normalization).output if enhancer else None
        )
        outputs = pipeline.switch_passes(run_pass, self.local_pixels, enhanced_pixels)
        return self.devices.gather(outputs), updated

    def compute_gradients(self, loss: Loss, params: Params) -> tuple[jax.Array, Outcome, Params]:
        """Returns the value, the outcome and the device-averaged gradient of `loss(params)`."""
        (value, outcome), gradients = jax.value_and_grad(loss, has_aux=True)(params)
        return value, outcome, self.devices.mean(gradients)

    def minimize(
        self, loss: Loss, train_state: TrainState, *, always: bool = False
    ) -> tuple[TrainState, Outcome]:
        """Takes one step of the optax chain on `loss`.

        SPUS scales the enhancer's gradient by the `use_enhanced` of the outcome's outputs.

        Args:
          loss: Maps parameters to a scalar loss and an `Outcome`.
          train_state: The parameters and the optimiser state before the step.
          always: Whether to take the step even if the outcome selects no image.

        Returns:
          The updated state, and the outcome at the parameters before the update.
        """
        if self.chain is None:
            value, outcome = loss(train_state.params)
            return train_state._replace(loss=value), outcome
        value, outcome, gradients = self.compute_gradients(loss, train_state.params)
        return self.apply_gradients(value, outcome, gradients, train_state, always=always), outcome

    def apply_gradients(
        self,
        value: jax.Array,
        outcome: Outcome,
        gradients: Params,
        train_state: TrainState,
        *,
        always: bool = False,
    ) -> TrainState:
        """Takes `minimize`'s step on the results of `compute_gradients`."""
        if self.chain is None:
            return train_state._replace(loss=value)
        updates, optimizer_state = self.chain.update(
            gradients,
            train_state.optimizer_state,
            train_state.params,
            should_update=(self.mask if always else outcome.selected).any(),
            use_enhanced=outcome.outputs.use_enhanced,
            mask=self.mask,
            value=value,
            key=jax.random.fold_in(self.key, _CHAIN_KEY_INDEX),
        )
        params: Any = optax.apply_updates(train_state.params, updates)
        return TrainState(params, optimizer_state, value, train_state.restarted)

    def reset_train_state(
        self, train_state: TrainState, when: jax.Array, *, optimizer: bool = True
    ) -> TrainState:
        """Returns `train_state`, conditionally reset to the source parameters.

        Args:
          train_state: The current parameters and optimiser state.
          when: A scalar boolean, true to reset. A batch with no valid image never resets.
          optimizer: Whether a reset also reinitialises the optimiser state.
        """
        if self.chain is None:
            return train_state
        source = self.pipeline.get_source_params(train_state.params)
        state = train_state.optimizer_state
        if optimizer:
            initial_state: Any = self.chain.init(source)
            state = state._replace(inner=initial_state.inner)
        restarted = TrainState(source, state, train_state.loss, jnp.array(True))
        return optax.tree.where(when & self.mask.any(), restarted, train_state)


def add_data_dependency(target: Outputs, pixels: jax.Array) -> jax.Array:
    """Returns `pixels`, made to depend on `target`, so that two passes never overlap in memory.

    The dependency is a product with zero, which XLA cannot simplify for floats.
    """
    return pixels + 0 * jnp.nan_to_num(target.logits).max()
