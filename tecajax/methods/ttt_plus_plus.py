"""TTT++: epochs of contrastive learning and feature alignment over a whole test set."""

from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import struct
from jax.typing import ArrayLike

from tecajax.core.batch import Batch, Outcome, TrainState
from tecajax.method import Method
from tecajax.methods.contrastive import Moments, compute_contrastive_loss, make_view_pairs
from tecajax.methods.extractor import BN_MOMENTUM, ExtractorTraining
from tecajax.methods.options import check_counts
from tecajax.methods.presets import build_base_fields
from tecajax.methods.registry import register_method
from tecajax.models.model import Model, Params
from tecajax.trainable import Selector

_FIRST_LEARNING_EPOCH, _FIRST_ALIGNING_EPOCH = 2, 3  # Counted from 0.
_MOMENT_WEIGHTS = np.float32([0.5, 1])  # For the mean and the covariance.
# The authors' code runs the aligned minibatch once per space, which updates BatchNorm twice.
_ALIGNMENT_BN_WEIGHT = 1 - (1 - BN_MOMENTUM) ** 2


class _Queue(NamedTuple):
    """The latest minibatches' features and projections, their mask, and the rows pushed so far."""

    spaces: dict[str, jax.Array]
    mask: jax.Array
    filled: jax.Array

    def push_rows(self, spaces: dict[str, jax.Array], mask: jax.Array) -> _Queue:
        """Returns the queue with these rows, without their gradient, in place of the oldest."""
        rows = jax.lax.stop_gradient(spaces), mask
        pushed = jax.tree.map(
            lambda new, old: jnp.concatenate([new, old])[: len(old)], rows, self[:2]
        )
        return _Queue(pushed[0], pushed[1], self.filled + len(mask))


Carry = tuple[TrainState, Params, _Queue]


class TTTPlusPlus(ExtractorTraining, kw_only=True):
    feature_weight: Any
    projection_weight: Any
    epochs: int = struct.field(pytree_node=False)
    minibatch: int = struct.field(pytree_node=False)
    queue: int = struct.field(pytree_node=False)

    kind: ClassVar[str] = "contrastive head"

    def step(self, state: TrainState, memory: Params, batch: Batch) -> tuple[TrainState, Outcome]:
        pixels, mask = batch.pixels, batch.mask
        size = min(self.minibatch, len(mask))
        starts = size * jnp.arange(len(mask) // size)

        def run_epoch(carry: Carry, epoch: jax.Array) -> tuple[Carry, None]:
            order_key, view_key = jax.random.split(jax.random.fold_in(batch.key, epoch))
            ranks = jax.random.uniform(order_key, (len(mask), 2))[mask.cumsum() - 1].T
            orders = jnp.where(mask, ranks, 2).argsort()

            def run_minibatch(carry: Carry, start: jax.Array) -> tuple[Carry, None]:
                key = jax.random.fold_in(view_key, start)
                view_rows, aligned_rows = jax.lax.dynamic_slice_in_dim(orders, start, size, axis=1)
                is_used = (start == 0) | (start + size <= mask.sum())  # Drops the remainder.
                view_pairs = make_view_pairs(key, pixels[view_rows])
                views = batch.with_images(view_pairs, mask[view_rows].repeat(2), key)
                originals = batch.with_images(pixels[aligned_rows], mask[aligned_rows], key)
                trained = self._train_step(carry, views, originals, size, epoch)
                return optax.tree.where(is_used, trained, carry), None

            return jax.lax.scan(run_minibatch, carry, starts)[0], None

        source = self.get_auxiliary_model(batch, {}).variables["clean"]
        slots = max(self.queue // self.minibatch - 1, 0) * size
        spaces = {name: jnp.zeros((slots, len(source[name]["mean"]))) for name in source}
        empty = _Queue(spaces, jnp.zeros(slots, bool), jnp.int32(0))
        start = (*self.begin_batch(state, memory, batch), empty)
        (state, statistics, _), _ = jax.lax.scan(run_epoch, start, jnp.arange(self.epochs))

        def predict_chunk(indices: jax.Array) -> Any:
            chunk = batch.with_images(pixels[indices], mask[indices], batch.key)
            return self.classify_rows(chunk, state.params, statistics, size)

        chunks = jnp.arange(len(mask) + -len(mask) % size).reshape(-1, size) % len(mask)
        outputs = jax.lax.map(predict_chunk, chunks)
        outputs = jax.tree.map(lambda x: jax.lax.collapse(x, 0, 2)[: len(mask)], outputs)
        return state, Outcome(outputs, mask, statistics)

    def _train_step(
        self, carry: Carry, views: Batch, originals: Batch, size: int, epoch: jax.Array
    ) -> Carry:
        state, statistics, queue = carry
        is_aligning, mask = epoch >= _FIRST_ALIGNING_EPOCH, originals.mask[:size]

        def compute_loss(params: Params) -> tuple[jax.Array, Outcome]:
            head = self.get_auxiliary_model(views, params)
            features, outputs, updated = self.run_training_pass(views, params, statistics)
            projections = head.apply(features[: 2 * size]).output
            contrast = compute_contrastive_loss(projections, views.mask[: 2 * size])
            features, _, aligned_statistics = self.run_training_pass(
                originals, params, updated, _ALIGNMENT_BN_WEIGHT
            )
            features = features[:size]
            spaces = {"features": features, "projections": head.apply(features).output}
            alignment = self._compute_alignment_loss(head.variables["clean"], spaces, mask, queue)
            updated = optax.tree.where(is_aligning, aligned_statistics, updated)
            selected = views.mask & (epoch >= _FIRST_LEARNING_EPOCH)
            return contrast + is_aligning * alignment, Outcome(outputs, selected, (updated, spaces))

        state, outcome = views.minimize(compute_loss, state)
        statistics, spaces = outcome.memory
        return (
            state,
            statistics,
            optax.tree.where(is_aligning, queue.push_rows(spaces, mask), queue),
        )

    def _compute_alignment_loss(
        self, source: Params, spaces: dict[str, jax.Array], mask: jax.Array, queue: _Queue
    ) -> jax.Array:
        """Returns the distance to the `source` moments. The queue counts only once it is full.

        As in the authors' code, the queue is read after the push, so `spaces` counts twice.
        """
        is_full = queue.filled >= len(queue.mask)
        queue = queue.push_rows(spaces, mask)
        full_mask = jnp.concatenate([mask, queue.mask & is_full])
        weights = {"features": self.feature_weight, "projections": self.projection_weight}
        total = jnp.float32(0)
        for name, clean in source.items():
            rows = jnp.concatenate([spaces[name], queue.spaces[name]])
            moments = Moments.from_rows(rows, full_mask)
            distances = moments.compute_distances(Moments(clean["mean"], clean["covariance"]))
            total += weights[name] * (_MOMENT_WEIGHTS * distances / clean["distances"]).sum()
        return total


def ttt_plus_plus(
    head: Model,
    *,
    optimizer: optax.GradientTransformation | None = None,
    trainable: Selector | None = None,
    epochs: int = 10,
    minibatch: int = 256,
    queue: int = 1536,
    feature_weight: ArrayLike = 0.05,
    projection_weight: ArrayLike = 0.2,
) -> Method:
    """Trains the source encoder on each batch, taken as a whole test set, then classifies it.

    The first two epochs update only the BatchNorm statistics. The third adds the contrastive loss.
    Later ones add the distances of the features' mean and covariance from the training set's.
    The defaults are the published CIFAR-10 settings; `PRESETS["cifar100"]` holds CIFAR-100's.

    Args:
      head: The result of `load_head` for a classifier trained with `--auxiliary=contrastive`.
      optimizer: Any optax optimiser. The default is SGD at 0.01 with momentum 0.9.
      trainable: A predicate that selects the parameters to update; see `tecajax.trainable`.
        The default selects all but the last layer.
      epochs: The number of epochs, at least 1.
      minibatch: The number of images per step, at least 1.
      queue: The number of recent images from which the moments are estimated, at least 1.
      feature_weight: The weight of the alignment of the encoder's features, at least 0.
      projection_weight: The weight of the alignment of the head's outputs, at least 0.

    Example:
      >>> method = ttt_plus_plus(tecajax.load_head("classifier"))  # doctest: +SKIP

    Reference:
      Liu et al., "TTT++: When Does Self-Supervised Test-Time Training Fail or Thrive?", NeurIPS
      2021.
    """
    check_counts(epochs=epochs, minibatch=minibatch, queue=queue)
    fields = build_base_fields("ttt_plus_plus", optimizer, trainable, "training")
    fields |= {"feature_weight": feature_weight, "projection_weight": projection_weight}
    fields |= {"epochs": epochs, "minibatch": minibatch, "queue": queue}
    return TTTPlusPlus(head, online=False, **fields)


register_method(
    "ttt_plus_plus",
    ttt_plus_plus,
    title="TTT++",
    preset_overrides={
        "all": {"optimizer": "momentum", "lr": 0.01},
        "cifar100": {"lr": 1e-4, "feature_weight": 5.0, "projection_weight": 20.0, "queue": 2048},
    },
    takes_whole_test_set=True,
)
