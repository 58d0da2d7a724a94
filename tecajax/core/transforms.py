"""Optax transforms of the gradients and updates of test-time adaptation."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.typing import ArrayLike


def spus(subtree: str = "enhancer") -> optax.GradientTransformationExtraArgs:
    """Synchronised parameter updating speed (SPUS): TECA's Equation 2, as an optax transform.

    g ← g · n / n_enhanced for the gradient g of `subtree`, where n is the number of unmasked images
    and n_enhanced the number whose enhanced logits were selected. The factor is 1 if that is 0.

    Args:
      subtree: The top-level key of the gradients to scale. Without that key, nothing changes.

    Returns:
      A stateless transform. Its `update` takes `use_enhanced`, one boolean per image, and
      optionally the batch's `mask`.

    Example:
      >>> gradients = {"classifier": jnp.array(1.0), "enhancer": jnp.array(1.0)}
      >>> use_enhanced = jnp.array([True, False, False, False])
      >>> scaled, _ = spus().update(gradients, spus().init(gradients), use_enhanced=use_enhanced)
      >>> float(scaled["classifier"]), float(scaled["enhancer"])
      (1.0, 4.0)

    Reference:
      Enomoto et al., "Test-time Adaptation Meets Image Enhancement: Improving Accuracy via
      Uncertainty-aware Logit Switching", 2024.
    """

    def update(
        updates: Any, state: Any, params: Any = None, *, use_enhanced: jax.Array, **extra: Any
    ) -> Any:
        if subtree not in updates:
            return updates, state
        mask = jnp.ones_like(use_enhanced) if extra.get("mask") is None else extra["mask"]
        enhanced_count = jnp.sum(use_enhanced & mask)
        factor = jnp.where(enhanced_count > 0, jnp.sum(mask) / jnp.maximum(enhanced_count, 1), 1)
        scaled = jax.tree.map(lambda g: (factor * g).astype(g.dtype), updates[subtree])
        return {**updates, subtree: scaled}, state

    return optax.GradientTransformationExtraArgs(optax.init_empty_state, update)


def add_fisher_penalty(fisher: Any, source: Any, weight: ArrayLike) -> optax.GradientTransformation:
    """Adds the gradient of weight · Σ F (θ − θ₀)², where θ₀ is `source`."""

    def add_penalty(gradient: Any, param: Any, importance: Any, source_param: Any) -> jax.Array:
        return (gradient + 2 * weight * importance * (param - source_param)).astype(gradient.dtype)

    return optax.stateless(lambda *trees: jax.tree.map(add_penalty, *trees, fisher, source))


class TeacherState(NamedTuple):
    params: Any


def track_teacher_average(decay: ArrayLike) -> optax.GradientTransformation:
    """Tracks an exponential moving average of the updated parameters, with `decay` in [0, 1].

    The updates pass through unchanged. `get_teacher_params` reads the average.
    """

    def update(updates: Any, state: TeacherState, params: Any) -> tuple[Any, TeacherState]:
        def update_average(teacher: jax.Array, student: jax.Array) -> jax.Array:
            return (teacher + (1 - decay) * (student - teacher)).astype(teacher.dtype)

        student = optax.apply_updates(params, updates)
        return updates, TeacherState(jax.tree.map(update_average, state.params, student))

    return optax.GradientTransformation(TeacherState, update)


def get_teacher_params(chain_state: optax.OptState) -> Any:
    """Returns the average that `track_teacher_average` stores at any depth of `chain_state`."""
    states = jax.tree.leaves(chain_state, is_leaf=lambda state: isinstance(state, TeacherState))
    return next(state.params for state in states if isinstance(state, TeacherState))


def restore_random_params(
    source: Any, probability: ArrayLike
) -> optax.GradientTransformationExtraArgs:
    """Resets each scalar to its value in `source` with `probability`. `update` takes a `key`."""

    def update(updates: Any, state: Any, params: Any, *, key: jax.Array, **unused: Any) -> Any:
        # One draw for all leaves compiles far faster than one for each.
        sizes = np.array([leaf.size for leaf in jax.tree.leaves(updates)])
        draws = jax.random.bernoulli(key, probability, (sizes.sum(),))
        flat_masks = jnp.split(draws, sizes.cumsum()[:-1])

        def restore_leaf(mask: Any, step: Any, param: Any, source_param: Any) -> jax.Array:
            return jnp.where(mask.reshape(step.shape), source_param - param, step)

        masks = jax.tree.unflatten(jax.tree.structure(updates), flat_masks)
        return jax.tree.map(restore_leaf, masks, updates, params, source), state

    return optax.GradientTransformationExtraArgs(optax.init_empty_state, update)


def interpolate_params(source: Any, momentum: ArrayLike) -> optax.GradientTransformation:
    """Applies θ ← m·θ + (1 − m)·θ₀ after the update, for `momentum` m and `source` θ₀."""
    return optax.stateless(functools.partial(_interpolate_updates, source, momentum))


class FilterState(NamedTuple):
    hidden: Any
    variance: jax.Array


def interpolate_filtered_params(
    source: Any, momentum: ArrayLike, persistence: ArrayLike, noise: ArrayLike
) -> optax.GradientTransformation:
    """Applies `interpolate_params` with a Kalman filter's estimate of the parameters as θ₀.

    Args:
      source: The parameters before adaptation, towards which the estimate decays.
      momentum: The weight of the updated parameters against the estimate, in [0, 1].
      persistence: The weight of the previous estimate against `source` in each step, in [0, 1].
      noise: The process noise variance, in [0, 1]. The observation noise variance is 1 − `noise`.
    """

    def update(updates: Any, state: FilterState, params: Any) -> tuple[Any, FilterState]:
        variance = persistence**2 * state.variance + noise
        prior_weight = jnp.maximum((1 - noise) / (variance + 1 - noise), 0.89)
        prior_weight = jnp.where(prior_weight >= 0.9999, 1, prior_weight)
        prior = optax.incremental_update(state.hidden, source, persistence)
        hidden = optax.incremental_update(prior, optax.apply_updates(params, updates), prior_weight)
        hidden = optax.tree.cast_like(hidden, state.hidden)
        updates = _interpolate_updates(hidden, momentum, updates, params)
        return updates, FilterState(hidden, prior_weight * variance)

    return optax.GradientTransformation(lambda params: FilterState(params, jnp.float32(0)), update)


def _interpolate_updates(anchor: Any, momentum: ArrayLike, updates: Any, params: Any) -> Any:
    def interpolate_leaf(step: jax.Array, param: jax.Array, target: jax.Array) -> jax.Array:
        return (momentum * step + (1 - momentum) * (target - param)).astype(step.dtype)

    return jax.tree.map(interpolate_leaf, updates, params, anchor)


class SkipState(NamedTuple):
    inner: optax.OptState
    steps_taken: jax.Array


def make_skippable(inner: optax.GradientTransformation) -> optax.GradientTransformationExtraArgs:
    """Skips the step of `inner` unless `should_update` is true and the result is finite.

    A zero gradient is not equivalent: momentum would still apply, and Adam would count a step.
    """
    inner = optax.with_extra_args_support(inner)

    def init(params: Any) -> SkipState:
        return SkipState(inner.init(params), jnp.int32(0))

    def update(
        updates: Any, state: SkipState, params: Any = None, *, should_update: Any, **extra: Any
    ) -> tuple[Any, SkipState]:
        is_finite = _is_finite(updates)
        updates, inner_state = inner.update(updates, state.inner, params, **extra)
        is_applied = should_update & is_finite & _is_finite(updates)
        unchanged = (optax.tree.zeros_like(updates), state.inner)
        updates, inner_state = optax.tree.where(is_applied, (updates, inner_state), unchanged)
        return updates, SkipState(inner_state, state.steps_taken + is_applied)

    return optax.GradientTransformationExtraArgs(init, update)


def _is_finite(tree: Any) -> jax.Array:
    return jnp.isfinite(jnp.concatenate([leaf.ravel() for leaf in jax.tree.leaves(tree)])).all()
