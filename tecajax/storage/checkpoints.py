"""The checkpoint implementation behind saved states, training checkpoints and progress files.

A checkpoint is a set of arrays with versioned JSON metadata. Its container is either a directory
from `open_checkpoints` or the path of a single safetensors file.
"""

import contextlib
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jax.tree_util import GetAttrKey

from tecajax.networks.state_dict import Tensors
from tecajax.storage.formats import CHECKPOINT_DEFAULTS, METADATA_KEY, check_version, get_field_key
from tecajax.storage.model_files import read_tensors, write_tensors


@contextlib.contextmanager
def open_checkpoints(directory: Path, *, writing: bool = True) -> Iterator[Any]:
    """Opens an Orbax directory, which deletes a checkpoint only once the next one is complete.

    Hosts do not synchronise, so each needs its own `directory`. `writing` deletes partial saves.
    """
    from orbax.checkpoint import v1 as ocp  # Slow to import, and every command imports this module.

    context, host = ocp.Context(), jax.process_index()
    context.multiprocessing.primary_host = host
    context.multiprocessing.active_processes = {host}
    context.multiprocessing.barrier_sync_key_prefix = f"host{host}"
    directory.mkdir(exist_ok=True)
    with (
        context,
        ocp.training.Checkpointer(
            directory.resolve(),
            preservation_policy=ocp.training.preservation_policies.LatestN(1),
            cleanup_tmp_directories=writing,
        ) as checkpoints,
    ):
        yield checkpoints


def save_checkpoint(
    container: Any, version: int, arrays: Any, step: int = 0, **metadata: Any
) -> None:
    """Writes `arrays` atomically: by name to a file, or as any pytree to `step` of a directory."""
    metadata = {"version": version, **metadata}
    if isinstance(container, Path):
        write_tensors(container, arrays, metadata)
    else:
        container.save(step, jax.device_get(arrays), custom_metadata=metadata)


def load_checkpoint(container: Any, max_version: int, like: Any = None) -> tuple[Any, Any]:
    """Returns the latest arrays and their metadata. Call it inside `report_damage`.

    The arrays of a directory take the structure of the pytree `like`, if it is given.
    """
    if isinstance(container, Path):
        arrays, header = read_tensors(container)
        metadata = json.loads(header[METADATA_KEY])
        check_version(container, metadata["version"], max_version)
        return arrays, metadata
    metadata = CHECKPOINT_DEFAULTS | container.metadata().custom_metadata
    check_version(container.directory, metadata["version"], max_version)
    return container.load(None, jax.device_get(like)), metadata


def flatten_arrays(tree: Any) -> Tensors:
    """Returns NumPy copies of the leaves of `tree` in their order, by stored name.

    Example:
      >>> flatten_arrays({"memory": [1, None]})
      {"['memory'][0]": array(1)}
    """
    return {name: np.array(leaf, order="C") for name, leaf in _iterate_named_leaves(tree)}


def _iterate_named_leaves(node: Any, prefix: str = "") -> Iterator[tuple[str, Any]]:
    # One level at a time, since the stored key of a field depends on the class of its parent.
    for path, child in jax.tree.leaves_with_path(node, is_leaf=lambda x: x is not node):
        match path:
            case ():
                yield prefix, child
            case (GetAttrKey(name=name),):
                key = get_field_key(type(node), name)
                yield from _iterate_named_leaves(child, f"{prefix}.{key}")
            case _:
                yield from _iterate_named_leaves(child, prefix + jax.tree_util.keystr(path))
