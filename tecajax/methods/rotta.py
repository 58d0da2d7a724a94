"""RoTTA: a mean teacher that trains on a class-balanced memory bank."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from flax import struct
from jax.typing import ArrayLike

from tecajax.core.batch import Batch, Outcome, TrainState, add_data_dependency
from tecajax.core.pipeline import Pipeline
from tecajax.core.transforms import get_teacher_params, track_teacher_average
from tecajax.losses import cross_entropy, masked_mean
from tecajax.method import ExportState, Method
from tecajax.methods.bank import Bank
from tecajax.methods.options import check_counts, check_fractions
from tecajax.methods.presets import build_base_fields
from tecajax.methods.registry import register_method
from tecajax.methods.views import Augment, make_random_view
from tecajax.models.model import Params
from tecajax.trainable import Selector, normalization_layers


class Statistics(NamedTuple):
    teacher: Params
    student: Params


class Memory(NamedTuple):
    """RoTTA's state.

    Attributes:
      bank: The metadata of the stored images.
      pixels: A flat row per slot of the bank. `init` gets no image, so a row has the model's input
        size, and a smaller image fills a prefix of it.
      image_shape: The shape of the stored images.
      pending_count: The number of images since the last update.
      statistics: The moving BatchNorm statistics.
    """

    bank: Bank
    pixels: jax.Array
    image_shape: jax.Array
    pending_count: jax.Array
    statistics: Statistics


class Rotta(Method):
    bn_momentum: Any
    ema_decay: Any
    capacity: int = struct.field(pytree_node=False)
    update_every: int = struct.field(pytree_node=False)
    augment: Augment = struct.field(pytree_node=False)

    def init_memory(self, pipeline: Pipeline) -> Memory:
        row_size = 3 * pipeline.classifier.metadata.image_size**2
        pixels = jnp.zeros((self.capacity, row_size), jnp.float32)
        source = pipeline.get_source_statistics()
        bank, shape = Bank.create_empty(self.capacity), jnp.zeros(3, jnp.int32)
        return Memory(bank, pixels, shape, jnp.int32(0), Statistics(source, source))

    def fit_memory(self, memory: Memory, image_shape: tuple[int, ...]) -> Memory:
        padding = math.prod(image_shape) - memory.pixels.shape[1]
        if padding <= 0:
            return memory
        return memory._replace(pixels=jnp.pad(memory.pixels, ((0, 0), (0, padding))))

    def step(self, state: TrainState, memory: Memory, batch: Batch) -> tuple[TrainState, Outcome]:
        teacher = get_teacher_params(state.optimizer_state)
        outputs, _ = batch.forward_with_statistics(teacher, memory.statistics.teacher)
        probs, row_count, count = jax.nn.softmax(outputs.logits), len(batch.mask), batch.mask.sum()
        row_order = jnp.argsort(~batch.mask, stable=True)

        # Indices cover the stored images, then the batch's. A new shape empties the bank.
        shape = batch.pixels.shape[1:]
        size, image_shape = math.prod(shape), jnp.array(shape, jnp.int32)
        pool = jnp.concatenate([memory.pixels[:, :size].reshape(-1, *shape), batch.pixels])
        is_same_shape = (memory.image_shape == image_shape).all()
        bank = memory.bank._replace(is_occupied=memory.bank.is_occupied & is_same_shape)

        def offer_period(end: jax.Array, bank: Bank) -> Bank:
            """Offers the valid rows with ranks in [end − update_every, end) to `bank`."""

            def offer_row(index: jax.Array, bank: Bank) -> Bank:
                return bank.offer_image(probs[row_order[index]], self.capacity + row_order[index])

            start = jnp.maximum(end - self.update_every, 0)
            return jax.lax.fori_loop(start, jnp.minimum(end, count), offer_row, bank)

        def run_period(carry: Any, inputs: tuple[jax.Array, jax.Array]) -> tuple[Any, None]:
            (bank, *operands), (end, key) = carry, inputs
            bank = offer_period(end, bank)

            def train_on_bank(state: TrainState, statistics: Statistics) -> Any:
                replay = batch.with_images(pool[bank.image_index], bank.is_occupied, key)
                return self._train_student(state, statistics, replay, bank.age)

            operands = jax.lax.cond(end <= count, train_on_bank, lambda *x: x, *operands)
            return (bank, *operands), None

        period_count = math.ceil(row_count / self.update_every)  # An upper bound.
        ends = self.update_every * jnp.arange(1, period_count + 2) - memory.pending_count
        inputs = (ends[:-1], jax.random.split(batch.key, period_count))
        carry = (bank, state, memory.statistics)
        (bank, state, statistics), _ = jax.lax.scan(run_period, carry, inputs)
        bank = offer_period(ends[-1], bank)

        memory = Memory(
            bank._replace(image_index=memory.bank.image_index),
            memory.pixels.at[:, :size].set(pool[bank.image_index].reshape(-1, size)),
            image_shape,
            (memory.pending_count + count).astype(jnp.int32) % self.update_every,
            statistics,
        )
        selected = jnp.isin(self.capacity + jnp.arange(row_count), bank.image_index)
        return state, Outcome(outputs, selected, memory)

    def after_update(self, source: Params) -> Sequence[optax.GradientTransformation]:
        return (track_teacher_average(self.ema_decay),)

    def get_export_state(
        self, params: Params, optimizer_state: Any, memory: Memory, averages: Params
    ) -> ExportState:
        statistics = memory.statistics.teacher
        shared = {"enhanced": statistics["classifier"]} if "classifier" in statistics else {}
        return ExportState(get_teacher_params(optimizer_state), statistics | shared)

    def _train_student(
        self, state: TrainState, statistics: Statistics, replay: Batch, ages: jax.Array
    ) -> tuple[TrainState, Statistics]:
        teacher, momentum = get_teacher_params(state.optimizer_state), self.bn_momentum
        target, teacher_statistics = replay.forward_with_statistics(
            teacher, statistics.teacher, momentum
        )
        view = add_data_dependency(target, self.augment(replay.key, replay.pixels))
        timeliness = jnp.pad(jax.nn.sigmoid(-ages / self.capacity), (0, len(view) - len(ages)))

        def compute_loss(params: Params) -> tuple[jax.Array, Outcome]:
            outputs, updated = replay.forward_with_statistics(
                params, statistics.student, momentum, view
            )
            losses = timeliness * cross_entropy(target.logits, outputs.logits)
            return masked_mean(losses, replay.mask), Outcome(outputs, replay.mask, updated)

        state, outcome = replay.minimize(compute_loss, state)
        return state, Statistics(teacher_statistics, outcome.memory)


def rotta(
    *,
    optimizer: optax.GradientTransformation | None = None,
    trainable: Selector = normalization_layers,
    capacity: int = 64,
    update_every: int = 64,
    bn_momentum: ArrayLike = 0.05,
    ema_decay: ArrayLike = 0.999,
    augment: Augment = make_random_view,
) -> Method:
    """Trains on a class-balanced bank of recent images, for streams with correlated labels.

    A teacher predicts with moving BatchNorm statistics, which are updated on the bank only. A
    student minimises its cross-entropy to the teacher on an augmented view of the bank, with less
    weight on older images. The teacher is the student's exponential moving average.

    Args:
      optimizer: Any optax optimiser. The default is SGD at 0.01 with Nesterov momentum 0.9.
        That is the setting of the TECA paper.
      trainable: A predicate that selects the parameters to update; see `tecajax.trainable`.
        The default selects the scales and biases of the normalisation layers.
      capacity: The number of images in the bank, at least 1.
      update_every: The number of images between updates, at least 1, for any batch size.
      bn_momentum: The bank's weight in the statistics at each update, in [0, 1].
      ema_decay: The decay rate of the teacher's exponential moving average, in [0, 1].
      augment: A function `(key, pixels) -> pixels` that augments a whole NHWC batch in [0, 1].

    Example:
      >>> method = rotta(capacity=32, update_every=32)

    Reference:
      Yuan et al., "Robust Test-Time Adaptation in Dynamic Scenarios", CVPR 2023.
    """
    check_counts(capacity=capacity, update_every=update_every)
    check_fractions(bn_momentum=bn_momentum, ema_decay=ema_decay)
    fields = build_base_fields("rotta", optimizer, trainable, "moving")
    return Rotta(bn_momentum, ema_decay, capacity, update_every, augment, **fields)


register_method("rotta", rotta, title="RoTTA", preset_overrides={"imagenet": {"lr": 0.01}})
