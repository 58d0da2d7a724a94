"""LAME: Laplacian-regularised correction of a batch's predictions."""

import jax
import jax.numpy as jnp
from flax import struct

from tecajax.core.batch import Batch, Outcome
from tecajax.losses import masked_mean
from tecajax.method import Method
from tecajax.methods.features import get_head_features, normalize_rows
from tecajax.methods.options import check_counts
from tecajax.methods.registry import register_method
from tecajax.models.model import Params

_MAX_ITERATIONS = 100
_Carry = tuple[jax.Array, jax.Array, jax.Array, jax.Array]  # Count, ln Y, energy, has converged.


class Lame(Method):
    neighbors: int = struct.field(pytree_node=False)

    def loss(self, params: Params, memory: None, batch: Batch) -> tuple[jax.Array, Outcome]:
        outputs, mask = batch.forward(params), batch.mask
        mask &= jnp.isfinite(outputs.logits).any(1)
        features = jnp.where(mask[:, None], get_head_features(outputs, "LAME"), 0)
        affinity = self._compute_affinity(normalize_rows(features), mask)
        logits = _solve_assignments(outputs.logits, affinity, mask)
        return jnp.zeros(()), Outcome(outputs._replace(logits=logits), jnp.zeros_like(mask))

    def _compute_affinity(self, features: jax.Array, mask: jax.Array) -> jax.Array:
        squared_norms = jnp.square(features).sum(1)
        squares = jnp.maximum(squared_norms[:, None] + squared_norms - 2 * features @ features.T, 0)
        squares = jnp.where(mask, jnp.where(jnp.eye(len(mask), dtype=bool), 0, squares), jnp.inf)
        rank = jnp.clip(mask.sum(), 1, self.neighbors) - 1
        sigma = masked_mean(jnp.sqrt(jnp.sort(squares)[:, rank]), mask)
        return jnp.exp(-squares / jnp.maximum(2 * sigma**2, 1e-12))


def _solve_assignments(logits: jax.Array, affinity: jax.Array, mask: jax.Array) -> jax.Array:
    """Returns ln Y, where each row of Y is close to its prediction and to its neighbours' rows."""
    prior = jnp.log(jax.nn.softmax(logits) + 1e-10)

    def run_iteration(carry: _Carry) -> _Carry:
        count, log_y, last_energy, _ = carry
        scores = prior + affinity @ jnp.where(mask[:, None], jnp.exp(log_y), 0)
        log_y = jax.nn.log_softmax(scores)
        energy = masked_mean((jnp.exp(log_y) * (log_y - scores)).sum(1), mask)
        has_converged = (count >= 2) & (abs(energy - last_energy) <= 1e-8 * abs(last_energy))
        return count + 1, log_y, energy, has_converged

    initial = (jnp.int32(0), jax.nn.log_softmax(logits), jnp.float32(jnp.inf), jnp.array(False))
    return jax.lax.while_loop(lambda c: (c[0] < _MAX_ITERATIONS) & ~c[3], run_iteration, initial)[1]


def lame(*, neighbors: int = 5) -> Method:
    """Smooths the predictions of a batch over images with similar features.

    It iterates Y ← softmax(ln P + W·Y), where P holds the probabilities and W is a Gaussian kernel
    of the normalised features, and returns ln Y. No parameter or statistic is updated. It lowers
    the error on batches of few classes, and raises it on batches of many.

    Args:
      neighbors: The k, at least 1, for which the kernel's bandwidth is the mean distance to the
        k-th nearest feature. An image's own feature counts as the first.

    Example:
      >>> method = lame(neighbors=3)

    Reference:
      Boudiaf et al., "Parameter-free Online Test-time Adaptation", CVPR 2022.
    """
    check_counts(neighbors=neighbors)
    return Lame(statistics="stored", neighbors=neighbors)


register_method("lame", lame, title="LAME")
