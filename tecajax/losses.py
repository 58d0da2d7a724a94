"""Entropies and masked reductions, for losses and for the metrics in `Info`."""

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike


def entropy(logits: jax.Array) -> jax.Array:
    """Returns the entropy of each row's softmax p, in nats: −Σ p ln p.

    Args:
      logits: An array with the classes on the last axis. Logits of −∞ contribute zero.

    Returns:
      One value per row, in [0, ln classes].

    Example:
      >>> round(float(entropy(jnp.zeros(2))), 4)
      0.6931
    """
    return cross_entropy(logits, logits)


def cross_entropy(target: jax.Array, logits: jax.Array) -> jax.Array:
    """Returns the cross-entropy of each row, in nats: −Σ q ln p.

    Args:
      target: The logits whose softmax is q, with the classes on the last axis.
      logits: The logits whose softmax is p, of the same shape. ln p is clamped to at least −10⁴.

    Returns:
      One non-negative value per row. The gradient reaches both arguments.
    """
    log_q, log_p = (jnp.maximum(jax.nn.log_softmax(z), -1e4) for z in (target, logits))
    return -(jnp.exp(log_q) * log_p).sum(-1)


def symmetric_cross_entropy(first: jax.Array, second: jax.Array) -> jax.Array:
    """Returns the mean of `cross_entropy` in both directions, for each row.

    Args:
      first: Logits with the classes on the last axis.
      second: Logits of the same shape.

    Returns:
      One non-negative value per row, in nats.
    """
    return (cross_entropy(first, second) + cross_entropy(second, first)) / 2


def compute_class_fractions(
    logits: jax.Array, mask: jax.Array, weights: ArrayLike = 1.0
) -> jax.Array:
    """Returns, for each class, the weighted fraction of the unmasked rows that predict it.

    Args:
      logits: An array of shape (rows, classes).
      mask: One boolean per row, false to exclude it.
      weights: The non-negative weight of each row, or one weight for all rows.

    Returns:
      One value per class. With unit weights and any unmasked row, the values sum to 1.
    """
    votes = jax.nn.one_hot(logits.argmax(-1), logits.shape[-1], dtype=jnp.float32)
    return masked_mean(votes * jnp.asarray(weights)[..., None], mask)


def masked_mean(rows: jax.Array, mask: jax.Array) -> jax.Array:
    """Returns the mean over the first axis, of the rows where `mask` is true.

    Args:
      rows: An array of any rank. Excluded rows may contain NaN.
      mask: One boolean per row, false to exclude it.

    Returns:
      An array of shape `rows.shape[1:]`, which is zero if every row is excluded.

    Example:
      >>> float(masked_mean(jnp.array([1.0, 3.0, 8.0]), jnp.array([True, True, False])))
      2.0
    """
    masked_rows = jnp.where(jnp.expand_dims(mask, range(1, rows.ndim)), rows, 0)
    return masked_rows.sum(0) / jnp.maximum(mask.sum(), 1)
