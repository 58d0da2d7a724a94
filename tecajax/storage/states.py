"""Saves a `State`, and restores it exactly."""

import dataclasses
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from tecajax.assets import SUPERSEDED_WEIGHTS
from tecajax.core.adaptation import State, reset
from tecajax.errors import InputError
from tecajax.method import Method
from tecajax.models.model import hash_arrays
from tecajax.storage.checkpoints import (
    flatten_arrays,
    load_checkpoint,
    open_checkpoints,
    save_checkpoint,
)
from tecajax.storage.files import read_json, write_json
from tecajax.storage.formats import STATE_VERSION, get_class_key, get_field_key, report_damage
from tecajax.storage.migrations import find_added_names, migrate_state

_MARKER_FILE = "tecajax-state.json"
_MUTABLE_FIELDS = ("params", "optimizer_state", "memory", "step", "key", "averages", "stream")


def save(path: str | os.PathLike[str], state: State) -> None:
    """Writes the parts of a state that adaptation changes to a directory.

    The previous save in that directory stays until this one is complete. The source weights are
    stored only as a hash. With several hosts, call it on one of them.

    Args:
      path: A directory that does not exist, is empty, or holds a saved state to replace.
      state: Any state from `init`, `adapt_step` or `restore`.

    Example:
      >>> import tempfile, tecajax
      >>> state = tecajax.init(tecajax.methods.bn_adapt(), tecajax.load_classifier("demo"))
      >>> with tempfile.TemporaryDirectory() as directory:
      ...     save(directory, state)
      ...     sorted(os.listdir(directory))
      ['0', 'tecajax-state.json']
    """
    directory = Path(path).expanduser()
    marker, marker_version = directory / _MARKER_FILE, 0
    if marker.is_file():
        marker_version = read_json(marker, STATE_VERSION)["version"]
    elif directory.is_file() or any(directory.glob("[!.]*")):
        raise InputError(f"{directory} holds no saved state: give a new or empty directory.")
    if marker_version < STATE_VERSION:
        directory.mkdir(parents=True, exist_ok=True)
        write_json(marker, {"version": STATE_VERSION})
    # Orbax refuses an empty array, such as the statistics of a model without BatchNorm.
    arrays = {name: array for name, array in get_state_arrays(state).items() if array.size}
    leaves = list(arrays.values())
    metadata = {"of": _get_identity(state), "names": list(arrays), "sha256": hash_arrays(leaves)}
    with open_checkpoints(directory) as checkpoints:
        step = checkpoints.latest.step + 1 if checkpoints.latest else 0
        save_checkpoint(checkpoints, STATE_VERSION, leaves, step, **metadata)


def restore(path: str | os.PathLike[str], like: State) -> State:
    """Reads the state that `save` last wrote to a directory.

    Args:
      path: A directory that `save` wrote, in this release or an earlier one.
      like: A state with the same models, method and switches, usually from `init`. It supplies the
        source weights, the optimiser and the method's numeric options, so those options may differ
        from the saved ones.

    Returns:
      The saved state. It runs on any number of devices.

    Example:
      >>> import tempfile, tecajax
      >>> state = tecajax.init(tecajax.methods.bn_adapt(), tecajax.load_classifier("demo"))
      >>> with tempfile.TemporaryDirectory() as directory:
      ...     save(directory, state.replace(step=state.step + 3))
      ...     int(restore(directory, like=state).step)
      3
    """
    directory = Path(path).expanduser()
    if not (directory / _MARKER_FILE).is_file():
        raise InputError(f"There is no saved state in {directory}: check the path.")
    read_json(directory / _MARKER_FILE, STATE_VERSION)
    with report_damage(f"The state in {directory}", "use a copy, or start from a new state"):
        with open_checkpoints(directory, writing=False) as checkpoints:
            leaves, metadata = load_checkpoint(checkpoints, STATE_VERSION)
        if hash_arrays(leaves) != metadata["sha256"]:
            raise ValueError("its checksum is wrong")
        identity, stored = metadata["of"], dict(zip(metadata["names"], leaves, strict=True))
    _check_identity(directory, identity, _get_identity(like))
    expected = get_state_arrays(like)
    defaults = {name: array for name, array in expected.items() if not array.size}
    is_version_1 = metadata["version"] == 1  # After a failed save, the marker's can be higher.
    if is_version_1 and (added_names := find_added_names(like, expected, stored)):
        initial_arrays = get_state_arrays(reset(like))  # `like` may have taken steps.
        defaults |= {name: initial_arrays[name] for name in added_names}
    _check_shapes(directory, defaults | stored, expected)
    state = replace_state_arrays(like, defaults | stored)
    return migrate_state(state, stored) if is_version_1 else state


def get_state_arrays(state: State) -> dict[str, np.ndarray]:
    """Returns the leaves that `adapt_step` changes, by stored name."""
    return flatten_arrays(_get_mutable_fields(state))


def replace_state_arrays(state: State, arrays: Mapping[str, np.ndarray]) -> State:
    """Returns `state` with the leaves that `arrays` names replaced."""

    def select_array(name: str, leaf: np.ndarray) -> jax.Array:
        array = arrays.get(name, leaf)
        # Version 1 gave a single logit one class, so its per-class memory holds no information.
        has_one_class = state.frozen.classifier.network.has_single_logit and array.shape[:1] == (1,)
        return jnp.asarray(leaf if has_one_class and leaf.shape[:1] == (2,) else array)

    fields = _get_mutable_fields(state)
    leaves = [select_array(name, leaf) for name, leaf in flatten_arrays(fields).items()]
    fields = jax.tree.unflatten(jax.tree.structure(fields), leaves)
    return state.replace(**{name: fields[get_field_key(State, name)] for name in _MUTABLE_FIELDS})


def _get_mutable_fields(state: State) -> dict[str, Any]:
    return {get_field_key(State, name): getattr(state, name) for name in _MUTABLE_FIELDS}


def _get_identity(state: State) -> dict[str, str]:
    """Returns the settings that `like` must share with a saved state, by stored key."""
    method, pipeline = state.method, state.frozen
    baseline_name = "Source" if method.statistics == "stored" else "BN Adapt"
    models = {"classifier": pipeline.classifier, "enhancer": pipeline.enhancer}
    identity = {
        "method": baseline_name if type(method) is Method else get_class_key(type(method)),
        **{
            key: model.compute_fingerprint() if model else "none"
            for key, model in (models | {"auxiliary network": pipeline.auxiliary}).items()
        },
        "logit_switching": pipeline.logit_switching,
        "spus": state.spus,
        "fbns": pipeline.enhancer_statistics == "stored",
        "update": pipeline.update,
    }
    for field in dataclasses.fields(method):
        value = getattr(method, field.name)
        if not field.metadata.get("pytree_node", True) and isinstance(value, int | str):
            identity[get_field_key(type(method), field.name)] = value
    identity |= {f"{key} name": model.metadata.name for key, model in models.items() if model}
    return {key: str(value) for key, value in identity.items()}


def _check_identity(directory: Path, stored: dict[str, str], actual: dict[str, str]) -> None:
    def format_value(identity: dict[str, str], key: str) -> str:
        name = SUPERSEDED_WEIGHTS.get(identity[key]) or identity.get(f"{key} name")
        return f"{name} (weights {identity[key]})" if name else identity[key]

    for key, value in stored.items():
        if not key.endswith(" name") and actual.get(key, value) != value:
            raise InputError(
                f"The state in {directory} has the {key} {format_value(stored, key)}, not "
                f"{format_value(actual, key)}: give init the one that it was saved with."
            )


def _check_shapes(directory: Path, stored: dict[str, Any], expected: dict[str, Any]) -> None:
    for name in stored | expected:
        # A method's memory can grow with the image size, so only its rank must match.
        get_size: Any = np.ndim if name.startswith("['memory']") else np.shape
        is_shared = name in stored and name in expected
        if not is_shared or get_size(stored[name]) != get_size(expected[name]):
            raise InputError(
                f"The state in {directory} differs at {name}: call init with the optimiser and the "
                "trainable= that it was saved with."
            )
