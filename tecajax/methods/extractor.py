"""The base of TTTFlow, TTT and TTT++, which train the feature extractor before they predict."""

import dataclasses
from typing import Any, ClassVar, Self

import jax
import jax.numpy as jnp
import optax
from flax import struct

from tecajax.core.auxiliary import check_auxiliary, extract_feature, get_feature_spec
from tecajax.core.batch import Batch, TrainState
from tecajax.core.pipeline import Outputs, Pipeline
from tecajax.method import ExportState, Method
from tecajax.models.model import Model, Params
from tecajax.trainable import Parameter

BN_MOMENTUM = 0.1
Carry = tuple[TrainState, Params]  # The second item is the extractor's running statistics.


@dataclasses.dataclass(frozen=True)
class _UpstreamSelector:
    """Selects the parameters before the tapped feature, including those of an enhancer."""

    extractor: tuple[str, ...]
    with_head: bool

    def __call__(self, parameter: Parameter) -> bool:
        if parameter.model == "classifier":
            return parameter.path.rpartition("/")[0] in self.extractor
        return parameter.model == "enhancer" or self.with_head


class ExtractorTraining(Method):
    """A method whose memory is the extractor's running statistics, which training passes update.

    Attributes:
      auxiliary: The flow or head, until `init` moves it to the pipeline.
      online: If false, each batch starts from the source model.
      carry_momentum: Whether such a reset preserves the optimiser's state.
    """

    auxiliary: Any
    online: bool = struct.field(pytree_node=False)
    carry_momentum: bool = struct.field(pytree_node=False, default=False)

    kind: ClassVar[str]
    trains_head: ClassVar[bool] = False
    learns_first: ClassVar[bool] = True

    def attach_auxiliary_model(self, pipeline: Pipeline) -> tuple[Self, Pipeline]:
        check_auxiliary(self.auxiliary, self.kind, pipeline.classifier)
        extractor, layers = get_feature_spec(self.auxiliary).extractor, pipeline.classifier.network
        frozen_paths = tuple(path for path in layers.batch_norms if path not in extractor)
        trainable = self.trainable or _UpstreamSelector(extractor, self.trains_head)
        method = self.replace(auxiliary=None, trainable=trainable, statistics="training")
        pipeline = pipeline.replace(auxiliary=self.auxiliary, frozen_norm_paths=frozen_paths)
        return method, pipeline

    def init_memory(self, pipeline: Pipeline) -> Params:
        return pipeline.get_source_statistics()

    def begin_batch(self, state: TrainState, statistics: Params, batch: Batch) -> Carry:
        """Returns `state` and `statistics`, reset to the source's unless `online` is set."""
        if self.online:
            return state, statistics
        restarted = batch.reset_train_state(
            state, jnp.array(True), optimizer=not self.carry_momentum
        )
        source = optax.tree.where(batch.mask.any(), self.init_memory(batch.pipeline), statistics)
        return restarted._replace(restarted=state.restarted), source

    def get_export_state(
        self, params: Params, optimizer_state: Any, memory: Params, averages: Params
    ) -> ExportState:
        return ExportState(params, memory)

    def get_auxiliary_model(self, batch: Batch, params: Params) -> Model:
        assert batch.pipeline.auxiliary is not None
        return batch.pipeline.auxiliary.with_params(params.get("auxiliary", {}))

    def run_training_pass(
        self, batch: Batch, params: Params, statistics: Params, weight: float = BN_MOMENTUM
    ) -> tuple[jax.Array, Outputs, Params]:
        """Returns the auxiliary model's input, the outputs, and the updated `statistics`."""
        spec, rate = get_feature_spec(self.get_auxiliary_model(batch, params)), jnp.float32(weight)
        outputs, updated = batch.forward_with_statistics(params, statistics, rate, taps=spec.taps)
        statistics = optax.tree.where(batch.mask.any(), updated, statistics)
        return extract_feature(spec, outputs), outputs, statistics

    def classify_rows(
        self, batch: Batch, params: Params, statistics: Params, count: int
    ) -> Outputs:
        """Returns the predictions for the first `count` rows, with the running `statistics`."""
        outputs, _ = batch.forward_with_statistics(params, statistics)
        return Outputs(outputs.logits[:count], None, {}, outputs.use_enhanced[:count])
