"""ETA and EATA: entropy minimisation on selected images."""

import math
from collections.abc import Sequence
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import traverse_util
from jax.typing import ArrayLike

from tecajax.core.batch import Batch, Outcome
from tecajax.core.pipeline import Pipeline
from tecajax.core.transforms import add_fisher_penalty
from tecajax.errors import InputError
from tecajax.losses import entropy, masked_mean
from tecajax.method import Method
from tecajax.methods.presets import IMAGENET, build_base_fields
from tecajax.methods.registry import register_method
from tecajax.models.model import Params
from tecajax.trainable import Selector, normalization_layers

_PUBLISHED_REDUNDANCY_MARGINS = {10: 0.4, 100: 0.1, 1000: 0.05}


class Eta(Method):
    entropy_margin: Any
    redundancy_margin: Any

    def resolve(self, params: Params, num_classes: int) -> Self:
        return self.with_defaults(
            entropy_margin=0.4 * math.log(num_classes),
            redundancy_margin=compute_redundancy_margin(num_classes),
        )

    def init_memory(self, pipeline: Pipeline) -> jax.Array:
        """Returns the running mean of the selected probabilities, which starts as zeros."""
        return jnp.zeros(pipeline.num_classes, jnp.float32)

    def loss(self, params: Params, memory: jax.Array, batch: Batch) -> tuple[jax.Array, Outcome]:
        outputs = batch.forward(params)
        entropies = entropy(outputs.logits)
        probs = jax.lax.stop_gradient(jax.nn.softmax(outputs.logits))

        has_mean = memory.any()
        is_novel = optax.cosine_similarity(probs, memory, epsilon=1e-12) < self.redundancy_margin
        selected = batch.mask & (entropies < self.entropy_margin) & (is_novel | ~has_mean)

        mean = masked_mean(probs, selected)
        updated = jnp.where(has_mean, 0.9 * memory + 0.1 * mean, mean)
        weights = jax.lax.stop_gradient(jnp.exp(self.entropy_margin - entropies))
        outcome = Outcome(outputs, selected, jnp.where(selected.any(), updated, memory))
        return masked_mean(weights * entropies, selected), outcome


class Eata(Eta):
    fisher: Params
    fisher_weight: Any

    def resolve(self, params: Params, num_classes: int) -> Self:
        estimates, fisher = traverse_util.flatten_dict(self.fisher), {}
        for path, param in traverse_util.flatten_dict(params).items():
            if path not in estimates or jnp.shape(estimates[path]) != param.shape:
                raise InputError(
                    f"The Fisher estimate does not cover {'/'.join(path)}: call estimate_fisher "
                    "with this classifier, enhancer and trainable=."
                )
            fisher[path] = estimates[path]
        resolved = super().resolve(params, num_classes)
        return resolved.replace(fisher=traverse_util.unflatten_dict(fisher))

    def gradient_terms(self, source: Params) -> Sequence[optax.GradientTransformation]:
        return (add_fisher_penalty(self.fisher, source, self.fisher_weight),)


def compute_redundancy_margin(num_classes: int) -> float:
    """Returns the published margin for 10, 100 or 1,000 classes, or an interpolated one.

    The cosine between a one-hot prediction and a uniform mean is 1/√C. Each published margin is
    at or slightly above it, and their ratio is interpolated, or constant outside that range.

    Example:
      >>> [round(compute_redundancy_margin(count), 3) for count in (2, 10, 65, 1000)]
      [0.894, 0.4, 0.13, 0.05]
    """
    counts, margins = np.array(list(_PUBLISHED_REDUNDANCY_MARGINS.items())).T
    ratio = np.interp(np.log(num_classes), np.log(counts), margins * np.sqrt(counts))
    return float(ratio / np.sqrt(num_classes))


def eta(
    *,
    optimizer: optax.GradientTransformation | None = None,
    trainable: Selector = normalization_layers,
    entropy_margin: ArrayLike | None = None,
    redundancy_margin: ArrayLike | None = None,
) -> Method:
    """Minimises the entropy of the images that are confident and unlike those selected so far.

    The loss is the mean of exp(E₀ − H)·H over the images with entropy H < E₀ whose probabilities
    have a cosine below d with their running mean. If no image is selected, the step is skipped.

    Args:
      optimizer: Any optax optimiser. The default is SGD at 2.5e-4 with Nesterov momentum 0.9.
      trainable: A predicate that selects the parameters to update; see `tecajax.trainable`.
        The default selects the scales and biases of the normalisation layers.
      entropy_margin: The entropy threshold E₀ in nats, at least 0. The default is 0.4·ln C for
        C classes.
      redundancy_margin: The cosine threshold d, in [0, 1]. The default is the published 0.4, 0.1
        or 0.05 for 10, 100 or 1,000 classes, and is interpolated for other class counts.

    Example:
      >>> method = eta(redundancy_margin=0.3)

    Reference:
      Niu et al., "Efficient Test-Time Model Adaptation without Forgetting", ICML 2022.
    """
    fields = build_base_fields("eta", optimizer, trainable, "batch")
    return Eta(entropy_margin, redundancy_margin, **fields)


def eata(
    fisher: Params | None = None,
    *,
    fisher_weight: ArrayLike = IMAGENET.options["fisher_weight"],
    optimizer: optax.GradientTransformation | None = None,
    trainable: Selector = normalization_layers,
    entropy_margin: ArrayLike | None = None,
    redundancy_margin: ArrayLike | None = None,
) -> Method:
    """Extends `eta` with a penalty that keeps important parameters near their source values.

    The penalty is β Σ F (θ − θ₀)², where F is the diagonal of the Fisher information.

    Args:
      fisher: The estimate F from `tecajax.estimate_fisher`. It is required, and must cover every
        trainable parameter.
      fisher_weight: The weight β of the penalty, at least 0.
      optimizer: Any optax optimiser. The default is SGD at 2.5e-4 with Nesterov momentum 0.9.
      trainable: A predicate that selects the parameters to update; see `tecajax.trainable`.
        The default selects the scales and biases of the normalisation layers.
      entropy_margin: The entropy threshold E₀ in nats, at least 0. The default is 0.4·ln C for
        C classes.
      redundancy_margin: The cosine threshold d, in [0, 1]. The default is the published 0.4, 0.1
        or 0.05 for 10, 100 or 1,000 classes, and is interpolated for other class counts.

    Example:
      >>> method = eata(tecajax.estimate_fisher(classifier, clean_batches))  # doctest: +SKIP

    Reference:
      Niu et al., "Efficient Test-Time Model Adaptation without Forgetting", ICML 2022.
    """
    if fisher is None:
        raise InputError(
            "EATA needs source images: pass fisher=estimate_fisher(classifier, clean_batches), "
            "or use eta(), which needs none."
        )
    fields = build_base_fields("eata", optimizer, trainable, "batch")
    return Eata(entropy_margin, redundancy_margin, fisher, fisher_weight, **fields)


register_method("eta", eta, title="ETA")
register_method("eata", eata, title="EATA")
