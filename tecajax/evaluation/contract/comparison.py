"""Compares the results of two ways to take one step from the same state."""

import collections
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from tecajax.core.adaptation import Info, State

StepResult = tuple[State, Info]

_TOLERANCE = 1e-3  # Relative to an array's largest magnitude.
_ABSOLUTE_TOLERANCE = 1e-5
# Adam scales a gradient that is only rounding error to a full step, so the parameters are compared
# as one vector, relative to the norm of their update.
_UPDATE_TOLERANCE = 0.05
_ROUNDING_ERROR = 2e-7  # Relative to the norm of the values.


def find_difference(before: State, actual: StepResult, expected: StepResult) -> str | None:
    """Describes the first value of `actual` that differs from `expected`, or returns None.

    Args:
      before: The state from which both steps started.
      actual: The first result. Only its valid rows are compared.
      expected: The second result, with the same number of valid rows.
    """
    before, actual, expected = jax.device_get((before, actual, expected))
    leaves = jax.tree.leaves_with_path(_select_values(*actual))
    for (path, value), reference in zip(
        leaves, jax.tree.leaves(_select_values(*expected)), strict=True
    ):
        value, reference = np.float64(value), np.float64(reference)
        scale = np.abs(reference[np.isfinite(reference)]).max(initial=0)
        tolerance = _TOLERANCE * scale + _ABSOLUTE_TOLERANCE
        name = f"{path[0].key}{jax.tree_util.keystr(path[1:])}"
        if np.shape(value) != np.shape(reference):
            return f"the shape of {name} differs"
        if not np.allclose(value, reference, rtol=0, atol=tolerance, equal_nan=True):
            return f"{name} differs by {np.abs(value - reference).max():.2g}"
    for name in ("params", "optimizer_state"):
        start, value, reference = (
            _flatten_floats(getattr(s, name)) for s in (before, actual[0], expected[0])
        )
        update_norm, error = np.linalg.norm(reference - start), np.linalg.norm(value - reference)
        if error > _UPDATE_TOLERANCE * update_norm + _ROUNDING_ERROR * np.linalg.norm(reference):
            return f"state.{name} differs by {error:.2g} after an update of norm {update_norm:.2g}"
    return None


def _select_values(state: State, info: Info) -> collections.OrderedDict[str, Any]:
    """Returns the values in the order in which a fault reaches them. JAX would sort a `dict`."""
    return collections.OrderedDict(
        {
            "info.logits": info.logits[info.valid],
            "info.selected": info.selected[info.valid],
            "state.memory": state.memory,
            "info.loss": info.loss,
        }
    )


def _flatten_floats(tree: Any) -> np.ndarray:
    leaves = [leaf for leaf in jax.tree.leaves(tree) if jnp.issubdtype(leaf.dtype, jnp.floating)]
    return np.concatenate([np.zeros(0), *(np.float64(leaf).ravel() for leaf in leaves)])
