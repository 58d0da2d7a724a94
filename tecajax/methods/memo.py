"""MEMO: marginal entropy minimisation on the augmented views of one image."""

from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import optax
from flax import struct
from jax.typing import ArrayLike

from tecajax.core.batch import Batch, Outcome, TrainState
from tecajax.core.pipeline import Outputs
from tecajax.losses import entropy, masked_mean
from tecajax.method import Method
from tecajax.methods.augmix_views import make_resized_views, make_shifted_views
from tecajax.methods.options import check_counts
from tecajax.methods.presets import build_base_fields
from tecajax.methods.registry import register_method
from tecajax.methods.views import Augment
from tecajax.models.model import Params
from tecajax.trainable import Selector, everything


class Memo(Method):
    prior_strength: Any
    views: int = struct.field(pytree_node=False)
    resized_crop: bool = struct.field(pytree_node=False)
    augment: Augment = struct.field(pytree_node=False)

    learns_first: ClassVar[bool] = True
    export_refusal: ClassVar[str | None] = "MEMO discards its update after each image"

    def step(self, state: TrainState, memory: None, batch: Batch) -> tuple[TrainState, Outcome]:
        def process_image(inputs: tuple[jax.Array, ...]) -> tuple[jax.Array, ...]:
            image, is_valid, rank = inputs
            single = batch.with_images(image[None], is_valid[None], batch.key)
            key = jax.random.fold_in(batch.key, rank)
            pixels = self.augment(key, image[None].repeat(self.views, 0))
            views = batch.with_images(pixels, is_valid.repeat(self.views), key)
            trained, _ = views.minimize(lambda params: self.loss(params, None, views), state)
            outputs = self._forward(trained.params, single)
            step_count = trained.optimizer_state.steps_taken
            return outputs.logits[0], outputs.use_enhanced[0], trained.loss, step_count

        def process_if_valid(inputs: tuple[jax.Array, ...]) -> tuple[jax.Array, ...]:
            logits = jnp.zeros(batch.pipeline.num_classes, jnp.float32)
            skipped = logits, jnp.array(False), state.loss, state.optimizer_state.steps_taken
            return jax.lax.cond(inputs[1], process_image, lambda _: skipped, inputs)

        inputs = batch.pixels, batch.mask, batch.mask.cumsum()
        logits, use_enhanced, losses, step_counts = jax.lax.map(process_if_valid, inputs)
        state = state._replace(
            optimizer_state=state.optimizer_state._replace(steps_taken=step_counts.max()),
            loss=masked_mean(losses, batch.mask),
        )
        return state, Outcome(Outputs(logits, None, {}, use_enhanced), batch.mask)

    def loss(self, params: Params, memory: None, batch: Batch) -> tuple[jax.Array, Outcome]:
        """Returns the entropy of the mean prediction over `batch`, which holds the views."""
        outputs = self._forward(params, batch)
        log_probs = jax.nn.log_softmax(outputs.logits[: self.views])
        return entropy(jax.nn.logsumexp(log_probs, 0)), Outcome(outputs, batch.mask)

    def _forward(self, params: Params, batch: Batch) -> Outputs:
        return batch.forward_with_statistics(params, {}, 1 / (1 + self.prior_strength))[0]


def memo(
    *,
    optimizer: optax.GradientTransformation | None = None,
    trainable: Selector = everything,
    views: int = 64,
    prior_strength: ArrayLike = 16.0,
    resized_crop: bool = True,
    augment: Augment | None = None,
) -> Method:
    """Takes one step on augmented views of each image, classifies the image, and discards the step.

    The loss is the entropy of the views' mean probabilities. No image affects another one, so any
    order and batch size work, at the cost of a forward and a backward pass per view.

    Args:
      optimizer: Any optax optimiser, which restarts for each image. The default is plain SGD at
        2.5e-4. The authors' transformer uses `optax.adamw(1e-5, weight_decay=0.01)`.
      trainable: A predicate that selects the parameters to update; see `tecajax.trainable`.
        The default selects every parameter.
      views: The number of views per image, at least 1.
      prior_strength: The N of BatchNorm's statistics, which are N/(N + 1) stored and 1/(N + 1) of
        the current input's, at least 0.
      resized_crop: Whether the default augmentation starts with a random resized crop, as for
        ImageNet, or else with a random shift, as for CIFAR.
      augment: A function `(key, pixels) -> pixels` that augments each of an NHWC batch of copies
        independently. The default is a crop, a flip and AugMix.

    Example:
      >>> method = memo(views=16)

    Reference:
      Zhang et al., "MEMO: Test Time Robustness via Adaptation and Augmentation", 2021.
    """
    check_counts(views=views)
    augment = augment or (make_resized_views if resized_crop else make_shifted_views)
    fields = build_base_fields("memo", optimizer, trainable, "prior")
    return Memo(prior_strength, views, resized_crop, augment, **fields)


_PRESET_OVERRIDES: dict[str, dict[str, Any]] = {
    "all": {"optimizer": "sgd"},
    "cifar": {"lr": 5e-3, "views": 32, "resized_crop": False},
}
register_method("memo", memo, title="MEMO", preset_overrides=_PRESET_OVERRIDES)
