"""CoTTA: a mean teacher with augmentation averaging and stochastic restoration."""

from collections.abc import Sequence
from typing import Any, Self

import jax
import numpy as np
import optax
from flax import struct
from jax.typing import ArrayLike

from tecajax.core.batch import Batch, Outcome, TrainState, add_data_dependency
from tecajax.core.pipeline import Outputs
from tecajax.core.transforms import get_teacher_params, restore_random_params, track_teacher_average
from tecajax.losses import cross_entropy, masked_mean, symmetric_cross_entropy
from tecajax.method import ExportState, Method
from tecajax.methods.options import check_counts, check_fractions
from tecajax.methods.presets import IMAGENET, build_base_fields
from tecajax.methods.registry import register_method
from tecajax.methods.views import Augment, make_random_view
from tecajax.models.model import Params
from tecajax.trainable import Selector, everything

_PUBLISHED_THRESHOLDS = {10: 0.92, 100: 0.72, 1000: 0.1}
_MAX_PARALLEL_IMAGES = 32  # The views of a smaller batch are vectorised up to this image count.


class Cotta(Method):
    confidence_threshold: Any
    restore_prob: Any
    ema_decay: Any
    views: int = struct.field(pytree_node=False)
    symmetric: bool = struct.field(pytree_node=False)
    augment: Augment = struct.field(pytree_node=False)

    def resolve(self, params: Params, num_classes: int) -> Self:
        counts, thresholds = np.array(list(_PUBLISHED_THRESHOLDS.items())).T
        threshold = np.interp(np.log(num_classes), np.log(counts), thresholds)
        return self.with_defaults(confidence_threshold=float(threshold))

    def step(self, state: TrainState, memory: None, batch: Batch) -> tuple[TrainState, Outcome]:
        target = self._compute_target(get_teacher_params(state.optimizer_state), batch)
        pixels = add_data_dependency(target, batch.pixels)

        def compute_loss(params: Params) -> tuple[jax.Array, Outcome]:
            outputs = batch.forward(params, pixels)
            loss_function = symmetric_cross_entropy if self.symmetric else cross_entropy
            losses = loss_function(target.logits, outputs.logits)
            return masked_mean(losses, batch.mask), Outcome(outputs, batch.mask)

        return batch.minimize(compute_loss, state)[0], Outcome(target, batch.mask)

    def after_update(self, source: Params) -> Sequence[optax.GradientTransformation]:
        return track_teacher_average(self.ema_decay), restore_random_params(
            source, self.restore_prob
        )

    def get_export_state(
        self, params: Params, optimizer_state: Any, memory: None, averages: Params
    ) -> ExportState:
        return ExportState(get_teacher_params(optimizer_state), averages)

    def _compute_target(self, teacher: Params, batch: Batch) -> Outputs:
        unaugmented = batch.forward(teacher)._replace(features=None)

        def predict_view(key: jax.Array) -> Outputs:
            outputs = batch.forward(teacher, self.augment(key, batch.pixels))
            return outputs._replace(features=None, statistics=None)

        def average_views() -> Outputs:
            max_size = max(1, _MAX_PARALLEL_IMAGES // len(batch.local_mask))
            size = max(size for size in range(1, max_size + 1) if self.views % size == 0)
            keys = jax.random.split(batch.key, self.views)
            views = jax.lax.map(predict_view, keys, batch_size=size if size > 1 else None)
            use_enhanced = 2 * views.use_enhanced.sum(0) > self.views
            return unaugmented._replace(logits=views.logits.mean(0), use_enhanced=use_enhanced)

        source_probs = jax.nn.softmax(batch.forward({}).logits)
        is_uncertain = masked_mean(source_probs.max(-1), batch.mask) < self.confidence_threshold
        return jax.lax.cond(is_uncertain, average_views, lambda: unaugmented)


def cotta(
    *,
    optimizer: optax.GradientTransformation | None = None,
    trainable: Selector = everything,
    confidence_threshold: ArrayLike | None = None,
    restore_prob: ArrayLike = IMAGENET.options["restore_prob"],
    ema_decay: ArrayLike = 0.999,
    views: int = 32,
    symmetric: bool = True,
    augment: Augment = make_random_view,
) -> Method:
    """Trains a student on the predictions of its moving average, the teacher, and returns those.

    If the source model's mean top probability on a batch is below τ, the teacher's logits are
    averaged over augmented views. After each step, random scalars of the student are restored to
    their source values.

    Args:
      optimizer: Any optax optimiser. The default is SGD at 0.01 with Nesterov momentum 0.9.
      trainable: A predicate that selects the parameters to update; see `tecajax.trainable`.
        The default selects every parameter.
      confidence_threshold: The threshold τ, in [0, 1]. The default is the published 0.92, 0.72 or
        0.1 for 10, 100 or 1,000 classes, and is interpolated between them.
      restore_prob: The probability that a scalar is restored at each step, in [0, 1].
      ema_decay: The decay rate of the teacher's exponential moving average, in [0, 1].
      views: The number of augmented views to average, at least 1.
      symmetric: Whether the loss is the mean of the cross-entropies in both directions.
      augment: A function `(key, pixels) -> pixels` that augments a whole NHWC batch in [0, 1].

    Example:
      >>> method = cotta(views=2, augment=lambda key, pixels: pixels[:, :, ::-1])

    Reference:
      Wang et al., "Continual Test-Time Domain Adaptation", CVPR 2022.
    """
    check_counts(views=views)
    check_fractions(restore_prob=restore_prob, ema_decay=ema_decay)
    fields = build_base_fields("cotta", optimizer, trainable, "batch")
    return Cotta(confidence_threshold, restore_prob, ema_decay, views, symmetric, augment, **fields)


_PRESET_OVERRIDES: dict[str, Any] = {"imagenet": {"lr": 0.01}, "cifar": {"symmetric": False}}
register_method("cotta", cotta, title="CoTTA", preset_overrides=_PRESET_OVERRIDES)
