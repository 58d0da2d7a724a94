"""The settings of each benchmark. ImageNet's and CIFAR's are the published ones."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import optax

from tecajax.methods.options import OPTIMIZERS
from tecajax.methods.registry import get_method_spec
from tecajax.trainable import Selector


@dataclasses.dataclass(frozen=True)
class Preset:
    """A batch size, and option values for the methods that have those options.

    Attributes:
      batch_size: The number of images in a batch.
      options: The values by name, including "optimizer", a key of `OPTIMIZERS`, and its "lr".
      scopes: The keys of `MethodSpec.preset_overrides` that apply, in increasing precedence.
    """

    batch_size: int
    options: Mapping[str, Any]
    scopes: tuple[str, ...]

    def get_options(self, method: str) -> dict[str, Any]:
        """Returns `options`, with the overrides of the registered method named `method`."""
        options, overrides = dict(self.options), get_method_spec(method).preset_overrides
        for scope in ("all", *self.scopes):
            options |= overrides.get(scope, {})
        return options

    def make_optimizer(self, method: str) -> optax.GradientTransformation:
        """Returns the optimiser of the registered method named `method`."""
        options = self.get_options(method)
        return OPTIMIZERS[options["optimizer"]](options["lr"])


_IMAGENET = {"optimizer": "nesterov", "lr": 2.5e-4, "fisher_weight": 2000.0, "restore_prob": 0.001}
_CIFAR = {"optimizer": "adam", "lr": 1e-3, "fisher_weight": 1.0, "restore_prob": 0.01}
# On held-out Fashion-MNIST images, EATA is no more accurate than BN Adapt at CIFAR's margin of 0.4,
# and CoTTA is less accurate at CIFAR's threshold of 0.92.
_DEMO = _CIFAR | {"redundancy_margin": 0.3, "confidence_threshold": 0.75}

IMAGENET = Preset(64, _IMAGENET, ("imagenet",))
PRESETS = {
    "imagenet": IMAGENET,
    "cifar": Preset(200, _CIFAR, ("cifar",)),
    "cifar100": Preset(200, _CIFAR, ("cifar", "cifar100")),
    "demo": Preset(200, _DEMO, ("cifar", "demo")),
}
"""The presets by name."""


def build_base_fields(
    method: str, optimizer: Any, trainable: Selector | None, statistics: str
) -> dict[str, Any]:
    """Returns the fields of `Method` for a factory. `optimizer` defaults to that of `IMAGENET`."""
    optimizer = optimizer or IMAGENET.make_optimizer(method)
    return {"optimizer": optimizer, "trainable": trainable, "statistics": statistics}
