"""TTT: test-time training on rotation prediction."""

from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import optax
from flax import struct

from tecajax.core.batch import Batch, Outcome, TrainState
from tecajax.errors import InputError
from tecajax.losses import masked_mean
from tecajax.method import Method
from tecajax.methods.extractor import Carry, ExtractorTraining
from tecajax.methods.options import check_counts
from tecajax.methods.presets import build_base_fields
from tecajax.methods.registry import register_method
from tecajax.models.model import Model, Params
from tecajax.models.normalization import Normalization
from tecajax.trainable import Selector


def stack_rotations(pixels: jax.Array) -> jax.Array:
    """Maps (n, ...) to (4, n, ...), where entry k is rotated by k·90° counter-clockwise."""
    if pixels.shape[1] != pixels.shape[2]:
        raise InputError(f"TTT rotates images, so it needs square ones, not {pixels.shape[1:3]}.")
    return jnp.stack([jnp.rot90(pixels, rotations, (1, 2)) for rotations in range(4)])


def make_rotated_copies(key: jax.Array, image: jax.Array, count: int) -> tuple[jax.Array, ...]:
    """Returns `count` randomly shifted, flipped and rotated copies, and their rotation labels."""
    padding = len(image) // 8
    limits = jnp.array([[2 * padding + 1], [2 * padding + 1], [2], [4]])
    tops, lefts, mirrored, rotations = jax.random.randint(key, (4, count), 0, limits)
    padded = jnp.pad(image, [(padding, padding), (padding, padding), (0, 0)])
    crop_images = jax.vmap(lambda *corner: jax.lax.dynamic_slice(padded, (*corner, 0), image.shape))
    crops = crop_images(tops, lefts)
    crops = jnp.where(mirrored[:, None, None, None], crops[:, :, ::-1], crops)
    return stack_rotations(crops)[rotations, jnp.arange(count)], rotations


class TTT(ExtractorTraining, kw_only=True):
    steps: int = struct.field(pytree_node=False)
    copies: int = struct.field(pytree_node=False)

    kind: ClassVar[str] = "rotation head"
    trains_head: ClassVar[bool] = True

    def step(self, state: TrainState, memory: Params, batch: Batch) -> tuple[TrainState, Outcome]:
        def process_image(carry: Carry, inputs: Any) -> tuple[Carry, Any]:
            image, valid, rank = inputs
            image_key = jax.random.fold_in(batch.key, rank)
            single = batch.with_images(image[None], valid[None], image_key)

            def run_step(carry: Carry, key: jax.Array) -> tuple[Carry, None]:
                copies, rotations = make_rotated_copies(key, image, self.copies)
                copy_batch = batch.with_images(copies, valid.repeat(self.copies), key)
                return self._train_on_copies(carry, copy_batch, rotations), None

            keys = jax.random.split(image_key, self.steps)
            carry, _ = jax.lax.scan(run_step, self.begin_batch(*carry, single), keys)
            return carry, self.classify_rows(single, carry[0].params, carry[1], 1)

        inputs = (batch.pixels, batch.mask, batch.mask.cumsum())
        (state, statistics), outputs = jax.lax.scan(process_image, (state, memory), inputs)
        return state, Outcome(jax.tree.map(lambda x: x[:, 0], outputs), batch.mask, statistics)

    def _train_on_copies(self, carry: Carry, copies: Batch, rotations: jax.Array) -> Carry:
        state, statistics = carry

        def compute_loss(params: Params) -> tuple[jax.Array, Outcome]:
            features, outputs, updated = self.run_training_pass(copies, params, statistics)
            head, count = self.get_auxiliary_model(copies, params), len(rotations)
            logits = head.apply(features[:count], Normalization("batch")).output
            losses = optax.softmax_cross_entropy_with_integer_labels(logits, rotations)
            return masked_mean(losses, copies.mask[:count]), Outcome(outputs, copies.mask, updated)

        trained, outcome = copies.minimize(compute_loss, state)
        return optax.tree.where(copies.mask.any(), trained, state), outcome.memory


def ttt(
    head: Model,
    *,
    optimizer: optax.GradientTransformation | None = None,
    trainable: Selector | None = None,
    steps: int | None = None,
    copies: int = 32,
    online: bool = True,
) -> Method:
    """Trains the shared stages and the head on rotated copies of each image, then classifies it.

    The loss is the cross-entropy of the head's prediction among four rotations.

    Args:
      head: The result of `load_head` for a classifier trained with `--auxiliary=rotation`.
      optimizer: Any optax optimiser. The default is plain SGD at 1e-3.
      trainable: A predicate that selects the parameters to update; see `tecajax.trainable`.
        The default selects the shared stages and the head.
      steps: The number of steps per image, at least 1. The default is 1 if `online`, else 10.
      copies: The number of augmented copies per step, at least 1.
      online: Whether updates carry over. If false, each image starts from the source model.

    Example:
      >>> method = ttt(tecajax.load_head("classifier"), steps=3)  # doctest: +SKIP

    Reference:
      Sun et al., "Test-Time Training with Self-Supervision for Generalization under Distribution
      Shifts", ICML 2020.
    """
    steps = (1 if online else 10) if steps is None else steps
    check_counts(steps=steps, copies=copies)
    fields = build_base_fields("ttt", optimizer, trainable, "training")
    return TTT(head, steps=steps, copies=copies, online=online, **fields)


register_method("ttt", ttt, title="TTT", preset_overrides={"all": {"optimizer": "sgd", "lr": 1e-3}})
