"""TECA's logit switching: each image keeps the more confident of two predictions."""

import chex
import jax
import jax.numpy as jnp


def is_enhanced_more_confident(original: jax.Array, enhanced: jax.Array) -> jax.Array:
    """Returns, per row, whether the `enhanced` logits have the strictly higher top probability."""
    return jax.nn.softmax(enhanced).max(-1) > jax.nn.softmax(original).max(-1)


def switch_logits(original: jax.Array, enhanced: jax.Array) -> jax.Array:
    """Keeps the more confident of each two rows of logits: TECA's Equation 1.

    z = z_enhanced if max softmax(z_enhanced) > max softmax(z_original), and otherwise z_original.
    The gradient reaches only the row that is kept.

    Args:
      original: The logits of the original images, with the classes on the last axis.
      enhanced: The logits of the enhanced images, of the same shape.

    Returns:
      The selected logits, of the same shape.

    Example:
      >>> original = jnp.array([[3.0, 0.0], [1.0, 0.0]])
      >>> enhanced = jnp.array([[0.0, 2.0], [0.0, 2.0]])
      >>> switch_logits(original, enhanced).tolist()
      [[3.0, 0.0], [0.0, 2.0]]

    Reference:
      Enomoto et al., "Test-time Adaptation Meets Image Enhancement: Improving Accuracy via
      Uncertainty-aware Logit Switching", 2024.
    """
    return jnp.where(is_enhanced_more_confident(original, enhanced)[..., None], enhanced, original)


def select_rows[Tree](use_enhanced: jax.Array, enhanced: Tree, original: Tree) -> Tree:
    """Returns the rows of `enhanced` where `use_enhanced` is true, and of `original` elsewhere.

    A leaf may have several consecutive rows per image, such as one per token.
    """
    chex.assert_trees_all_equal_shapes(enhanced, original)

    def select_leaf(if_true: jax.Array, if_false: jax.Array) -> jax.Array:
        condition = jnp.repeat(use_enhanced, len(if_true) // len(use_enhanced))
        return jnp.where(jnp.expand_dims(condition, range(1, if_true.ndim)), if_true, if_false)

    return jax.tree.map(select_leaf, enhanced, original)
