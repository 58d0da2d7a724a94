"""The optimizers of source training."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import optax
from optax import GradientTransformation

from tecajax.training.loop import TrainingConfig


def make_optimizer(name: str, config: TrainingConfig) -> GradientTransformation:
    """Returns Adam if `name` is "adam", else Muon for convolutions, on `config`'s schedule."""
    if name == "adam":
        return optax.chain(optax.clip_by_global_norm(1.0), optax.adam(config.build_schedule()))
    return muon(config, lambda _, leaf: leaf.ndim == 4)


@functools.cache  # The optimizer is a static argument, so equal runs share a compiled step.
def sgd(config: TrainingConfig, weight_decay: float, nesterov: bool) -> GradientTransformation:
    """Returns SGD on `config`'s schedule, with momentum 0.9 and non-negative `weight_decay`."""
    optimizer = optax.sgd(config.build_schedule(), momentum=0.9, nesterov=nesterov)
    return optax.chain(optax.add_decayed_weights(weight_decay), optimizer)


def muon(
    config: TrainingConfig, is_kernel: Callable[[Any, jax.Array], bool], weight_decay: float = 0.0
) -> GradientTransformation:
    """Returns Muon for some kernels and Adam for all other parameters, with gradient clipping.

    Args:
      config: Determines the learning rate schedule.
      is_kernel: Maps a parameter's path and value to whether Muon updates it.
      weight_decay: The non-negative weight decay of the kernels.
    """

    def get_axes(path: Any, leaf: jax.Array) -> optax.contrib.MuonDimensionNumbers | None:
        if not is_kernel(path, leaf):
            return None
        return optax.contrib.MuonDimensionNumbers(tuple(range(leaf.ndim - 1)), leaf.ndim - 1)

    return optax.chain(
        optax.clip_by_global_norm(1.0),
        optax.contrib.muon(
            config.build_schedule(),
            consistent_rms=0.2,
            weight_decay=weight_decay,
            muon_weight_dimension_numbers=lambda tree: jax.tree.map_with_path(get_axes, tree),
        ),
    )
