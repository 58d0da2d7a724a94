"""RoTTA's memory bank, which balances the classes and prefers recent, confident images."""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike


class Bank(NamedTuple):
    """One entry per slot. The pixels are stored separately, so that an insertion copies none.

    Attributes:
      is_occupied: Whether the slot is in use.
      label: The class that the teacher predicted.
      uncertainty: The entropy of that prediction, divided by ln C.
      age: The number of images offered since the insertion, including this one.
      image_index: The caller's index of the pixels.
    """

    is_occupied: jax.Array
    label: jax.Array
    uncertainty: jax.Array
    age: jax.Array
    image_index: jax.Array

    @classmethod
    def create_empty(cls, capacity: int) -> Bank:
        zeros, slots = jnp.zeros(capacity, jnp.int32), jnp.arange(capacity, dtype=jnp.int32)
        return cls(zeros.astype(bool), zeros, zeros.astype(jnp.float32), zeros, slots)

    def offer_image(self, probs: jax.Array, image: jax.Array) -> Bank:
        """Inserts the image in a free slot, or evicts a candidate that has a higher score."""
        capacity, class_count = len(self.is_occupied), len(probs)
        label = probs.argmax()
        uncertainty = -(probs * jnp.log(probs + 1e-6)).sum() / math.log(max(class_count, 2))

        counts = (
            jnp.zeros(class_count, jnp.int32).at[self.label].add(self.is_occupied.astype(jnp.int32))
        )
        below_quota = counts[label] * class_count < capacity
        has_free_slot = below_quota & ~self.is_occupied.all()
        in_largest_class = counts[self.label] == counts.max()
        candidates = self.is_occupied & jnp.where(
            below_quota, in_largest_class, self.label == label
        )

        scores = jax.nn.sigmoid(self.age / capacity) + self.uncertainty
        for criterion in (scores, self.label, -self.age):  # Later criteria break ties.
            candidates &= criterion == criterion.max(where=candidates, initial=criterion.min())
        slot = jnp.where(has_free_slot, self.is_occupied.argmin(), candidates.argmax())
        accepted = has_free_slot | (scores[slot] > 0.5 + uncertainty)

        is_replaced = accepted & (jnp.arange(capacity) == slot)
        entry: tuple[ArrayLike, ...] = (True, label, uncertainty, 0, image)
        pairs = zip(entry, self, strict=True)
        bank = Bank(*(jnp.where(is_replaced, new, old).astype(old.dtype) for new, old in pairs))
        return bank._replace(age=bank.age + bank.is_occupied)
