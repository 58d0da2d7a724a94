"""Tent: entropy minimisation."""

from typing import Any

import jax
import optax

from tecajax.core.batch import Batch, Outcome
from tecajax.losses import entropy, masked_mean
from tecajax.method import Method
from tecajax.methods.presets import build_base_fields
from tecajax.methods.registry import register_method
from tecajax.models.model import Params
from tecajax.trainable import Selector, normalization_layers


class Tent(Method):
    def loss(self, params: Params, memory: Any, batch: Batch) -> tuple[jax.Array, Outcome]:
        outputs = batch.forward(params)
        return masked_mean(entropy(outputs.logits), batch.mask), Outcome(outputs, batch.mask)


def tent(
    *,
    optimizer: optax.GradientTransformation | None = None,
    trainable: Selector = normalization_layers,
) -> Method:
    """Minimises the mean entropy of the predictions, with one step per batch on batch statistics.

    The loss is the mean over images of H = −Σ p·ln p, where p is the softmax of the logits.

    Args:
      optimizer: Any optax optimiser. The default is SGD at 2.5e-4 with Nesterov momentum 0.9.
      trainable: A predicate that selects the parameters to update; see `tecajax.trainable`.
        The default selects the scales and biases of the normalisation layers.

    Example:
      >>> method = tent(optimizer=optax.adam(1e-3))

    Reference:
      Wang et al., "Tent: Fully Test-Time Adaptation by Entropy Minimization", ICLR 2021.
    """
    return Tent(**build_base_fields("tent", optimizer, trainable, "batch"))


register_method("tent", tent, title="Tent")
