"""The sharding of the commands' arrays: batches are split over all devices, the rest replicated.

`jit` then runs the same step on every device, with statistics and counts over the global batch.
"""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec


def get_devices() -> list[Any]:
    """Returns the devices of all hosts, in the order of their shards."""
    return sorted(jax.devices(), key=lambda device: device.process_index)


def get_local_devices() -> list[Any]:
    return [device for device in get_devices() if device.process_index == jax.process_index()]


def read_sharded_batch[Job](
    read_row: Callable[[Job], Sequence[Any]], jobs: Sequence[Job], row_count: int
) -> list[Any]:
    """Returns a batch with one row per job: an array per value of `read_row`, then the mask.

    Each host reads only its own rows. The batch is zero-padded to `row_count`, rounded up to a
    multiple of the device count.
    """
    devices, local_devices = get_devices(), get_local_devices()
    shard_size = -(-row_count // len(devices))
    start, count = shard_size * devices.index(local_devices[0]), shard_size * len(local_devices)
    local_jobs = jobs[start : start + count]
    # A host whose rows are all padding reads one image, to determine the shapes.
    columns = zip(*([*read_row(job), True] for job in local_jobs or jobs[:1]), strict=True)

    def shard_column(values: Sequence[Any]) -> Any:
        array = np.zeros((count, *np.shape(values[0])), np.asarray(values[0]).dtype)
        array[: len(local_jobs)] = np.stack(values)[: len(local_jobs)]
        if len(devices) == 1:
            return array
        shape = (shard_size * len(devices), *array.shape[1:])
        return jax.make_array_from_process_local_data(_build_sharding("batch"), array, shape)

    return [shard_column(values) for values in columns]


def replicate_tree[Tree](tree: Tree) -> Tree:
    """Replicates `tree` on every device. Every host must pass the same values."""
    if len(get_devices()) == 1:
        return tree
    replicated = _build_sharding()

    def replicate_leaf(leaf: Any) -> jax.Array:
        if jax.process_count() == 1 or not getattr(leaf, "is_fully_addressable", True):
            return jax.device_put(leaf, replicated)
        return jax.make_array_from_process_local_data(replicated, np.asarray(leaf))

    return jax.tree.map(replicate_leaf, tree)


def gather_to_host[Tree](tree: Tree) -> Tree:
    """Returns each sharded array as a complete NumPy array, on every host."""
    if jax.process_count() == 1:
        return jax.device_get(tree)
    return multihost_utils.process_allgather(tree, tiled=True)


def _build_sharding(*axes: str) -> NamedSharding:
    mesh = Mesh(np.array(get_devices()), ("batch",), axis_types=(AxisType.Auto,))
    return NamedSharding(mesh, PartitionSpec(*axes))
