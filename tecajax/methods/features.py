"""A classifier's head and its input, for methods that use the features."""

import jax
import jax.numpy as jnp

from tecajax.core.pipeline import Outputs
from tecajax.errors import InputError
from tecajax.models.model import Model


def get_head_features(outputs: Outputs, method: str) -> jax.Array:
    """Returns the head's input in float32. `method` is the title for the error message."""
    if outputs.features is None or outputs.features.ndim != 2:
        raise InputError(f"{method} needs a head that takes one feature per image: give head=.")
    return outputs.features.astype(jnp.float32)


def get_linear_head(classifier: Model, method: str) -> tuple[jax.Array, jax.Array]:
    """Returns the head's kernel and bias in float32. `method` is the title for the error."""
    head = classifier.get_head_params()
    if classifier.network.has_custom_head:
        raise InputError(
            f"{method} needs a plain dense head, but that of {classifier.metadata.name} normalises "
            "its kernel or has its own dot_general: choose another method."
        )
    return head["kernel"].astype(jnp.float32), jnp.asarray(head.get("bias", 0), jnp.float32)


def normalize_rows(rows: jax.Array) -> jax.Array:
    """Scales each row to unit L2 norm."""
    return rows / jnp.maximum(jnp.linalg.norm(rows, axis=-1, keepdims=True), 1e-12)
