"""A frozen TECA pipeline, packaged as one classifier."""

import jax
import jax.numpy as jnp
from flax import struct

from tecajax.core.pipeline import Pipeline
from tecajax.models.function import Function, Layout
from tecajax.models.model import Model, Params
from tecajax.models.network import Network
from tecajax.runtime.collectives import Devices


class ExportedPipeline(struct.PyTreeNode):
    """The components of an exported TECA classifier. The field names are keys in model files.

    Attributes:
      classifier: The adapted classifier, with its statistics for the original images.
      enhancer: The adapted enhancer.
      extras: Under "enhanced", the classifier's statistics for enhanced images, if they differ.
        Under "prototypes", one row per class, which replaces the head after the switch. Under
        "bias", that head's bias, if it has one.
      logit_switching: If false, only the enhanced images are classified.
    """

    classifier: Model
    enhancer: Model
    extras: Params
    logit_switching: bool = struct.field(pytree_node=False)

    def __call__(self, pixels: jax.Array) -> jax.Array:
        pipeline = Pipeline(self.classifier, self.enhancer, logit_switching=self.logit_switching)
        statistics = {"enhanced": self.extras.get("enhanced", {})}
        mask = jnp.ones(len(pixels), bool)
        outputs, _ = pipeline({}, pixels.astype(jnp.float32), mask, Devices(), (), statistics)
        if "prototypes" in self.extras:
            return outputs.features @ self.extras["prototypes"].T + self.extras.get("bias", 0)
        return outputs.logits

    def to_model(self) -> Model:
        layout = Layout.from_tree(self)
        module = Function(ExportedPipeline.__call__, layout)
        network = Network(module, "classifier", num_classes=self.classifier.network.num_classes)
        variables = jax.tree.map(jnp.asarray, layout.to_variables(self))
        return Model(variables, None, None, network, self.classifier.metadata)

    @staticmethod
    def from_model(model: Model) -> ExportedPipeline | None:
        """Inverts `to_model`, and returns `None` for any other model."""
        module = model.network.module
        if isinstance(module, Function) and module.function is ExportedPipeline.__call__:
            return module.layout.to_tree(model.variables)
        return None
