"""TECA's forward passes, and the BatchNorm statistics that each one uses."""

from typing import NamedTuple

import jax

from tecajax.models.model import Model
from tecajax.models.normalization import Statistics


class Branch(NamedTuple):
    """One forward pass of a pipeline.

    Attributes:
      name: "classifier" for the classifier on the original images, "enhancer" for the enhancer,
        or "enhanced" for the classifier on the enhancer's output.
      model: The model that the pass runs, with its source weights.
      statistics: The normalisation mode of that model.
    """

    name: str
    model: Model
    statistics: Statistics

    @property
    def role(self) -> str:
        """The key of the model's parameters in `State.params`."""
        return "enhancer" if self.name == "enhancer" else "classifier"

    @property
    def statistics_key(self) -> str:
        """The key of the pass's statistics. In "moving" mode, a model's passes share one set."""
        return self.role if self.statistics == "moving" else self.name

    def choose_statistics(self, batch_weight: jax.Array | None) -> Statistics:
        """Returns the mode of one pass. A moving average is read-only without a `batch_weight`."""
        return "stored" if self.statistics != "batch" and batch_weight is None else self.statistics
