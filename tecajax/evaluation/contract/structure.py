"""The checks that need no compilation: the types of a state, and the purity of a trace."""

import dataclasses
import uuid
from typing import Any

import jax
import jax.numpy as jnp

from tecajax.core.adaptation import State, adapt_step, lower_step
from tecajax.core.batch import Batch, TrainState
from tecajax.errors import InputError
from tecajax.runtime.collectives import Devices


def build_contract_error(state: State, check: str, message: str) -> InputError:
    """Returns the error for the method of `state`, which fails `check` as `message` describes."""
    return InputError(f"{type(state.method).__name__} fails the {check} check: {message}")


def check_memory_structure(state: State, images: jax.Array, mask: jax.Array) -> None:
    """Checks that `Outcome.memory` can be saved, and keeps its structure and its shapes."""
    memory = state.method.fit_memory(state.memory, images.shape[1:])
    for path, leaf in jax.tree.leaves_with_path(memory):
        if jax.dtypes.issubdtype(jax.typeof(leaf).dtype, jax.dtypes.prng_key):
            raise build_contract_error(
                state,
                "save and restore",
                f"state.memory{jax.tree_util.keystr(path)} is a random key, which cannot be saved. "
                "Use batch.key, which differs at every step.",
            )

    def compute_next_memory(state: State, memory: Any, pixels: jax.Array, mask: jax.Array) -> Any:
        batch = Batch(state.frozen, pixels, mask, Devices(), jax.random.key(0), None)
        train_state = TrainState(
            state.params, state.optimizer_state, jnp.float32(0), jnp.array(False)
        )
        return state.method.step(train_state, memory, batch)[1].memory

    pixels = jax.ShapeDtypeStruct(images.shape, jnp.float32)
    next_memory = jax.eval_shape(compute_next_memory, state, memory, pixels, mask)
    before, after = (jax.tree.map(_describe_shape, tree) for tree in (memory, next_memory))
    if jax.tree.flatten(before) != jax.tree.flatten(after):
        raise build_contract_error(
            state,
            "memory",
            f"Outcome.memory is {after!s:.120}, but init_memory returns {before!s:.120}. Return "
            "the next memory in every Outcome, with the same structure and shapes.",
        )


def check_stable_types(state: State, images: jax.Array, mask: jax.Array) -> None:
    """Checks that a step keeps the type of every leaf, so that the next step reuses its program."""
    state = state.replace(memory=state.method.fit_memory(state.memory, images.shape[1:]))
    before, (after, _) = jax.eval_shape(lambda s: (s, adapt_step(s, images, mask)), state)
    for (path, old), new in zip(
        jax.tree.leaves_with_path(before), jax.tree.leaves(after), strict=True
    ):
        if (old_type := _describe_type(old)) != (new_type := _describe_type(new)):
            raise build_contract_error(
                state,
                "compilation",
                f"a step changes state{jax.tree_util.keystr(path)} from {old_type} to {new_type}, "
                "so the next step compiles again. Give it an explicit dtype from the start, as in "
                "jnp.zeros((), jnp.float32).",
            )


def check_equal_static_fields(state: State, other: State) -> None:
    """Checks that the states of two calls of one factory share a compilation."""
    structures: list[Any] = [jax.tree.structure(tree) for tree in (state, other)]
    if structures[0] == structures[1]:
        return
    fields = dataclasses.fields(state.method)
    names = [field.name for field in fields if not field.metadata.get("pytree_node", True)]
    names = [name for name in names if getattr(state.method, name) != getattr(other.method, name)]
    is_same_class = type(state.method) is type(other.method)
    subject = f"static field {names[0]}" if names else "structure" if is_same_class else "class"
    raise build_contract_error(
        state,
        "compilation",
        f"its {subject} differs between two calls of the factory, so every run of a grid compiles "
        "again. Define classes and functions at module level, not inside the factory.",
    )


def check_pure_trace(state: State, images: jax.Array, mask: jax.Array) -> None:
    """Checks that tracing the step again, as a resumed process does, gives the same program."""
    classifier = state.frozen.classifier
    programs = []
    for _ in range(2):
        # The name is static and has no effect on the program, so a new one only bypasses the cache.
        metadata = dataclasses.replace(classifier.metadata, name=uuid.uuid4().hex)
        frozen = state.frozen.replace(classifier=classifier.replace(metadata=metadata))
        programs.append(lower_step(state.replace(frozen=frozen), images, mask).as_text())
    if programs[0] != programs[1]:
        raise build_contract_error(
            state,
            "save and restore",
            "two traces of its step differ, so it reads Python state or NumPy's random numbers, "
            "which are constant after compilation and are not saved. Keep state in Outcome.memory, "
            "and draw random numbers from batch.key.",
        )


def _describe_shape(leaf: Any) -> str:
    return str(jnp.shape(leaf))


def _describe_type(leaf: jax.ShapeDtypeStruct) -> str:
    return f"{'weakly typed ' * leaf.weak_type}{leaf.dtype}{list(leaf.shape)}"
