"""Collective operations on a batch that is sharded over a named axis. No other module has any."""

import dataclasses
from collections.abc import Hashable
from typing import Any

import jax
import jax.numpy as jnp


@dataclasses.dataclass(frozen=True)
class Devices:
    """The devices that share one batch. With no `axis_name`, every operation is the identity."""

    axis_name: Hashable | None = None

    def sum(self, tree: Any) -> Any:
        return tree if self.axis_name is None else jax.lax.psum(tree, self.axis_name)

    def mean(self, tree: Any) -> Any:
        return tree if self.axis_name is None else jax.lax.pmean(tree, self.axis_name)

    def gather(self, tree: Any) -> Any:
        """Returns the rows of all devices, in device order, on every device."""
        if self.axis_name is None:
            return tree
        count, index = jax.lax.axis_size(self.axis_name), jax.lax.axis_index(self.axis_name)

        # A sum, unlike `all_gather`, is known to `shard_map` as replicated. One `mean` of the
        # gradient is then right under both `shard_map` and `pmap`.
        def gather_leaf(rows: jax.Array) -> jax.Array:
            slots = jnp.zeros((count, *rows.shape), rows.dtype).at[index].set(rows)
            return self.sum(slots).reshape(-1, *rows.shape[1:]).astype(rows.dtype)

        return jax.tree.map(gather_leaf, tree)

    def get_local_rows(self, tree: Any) -> Any:
        """Returns this device's shard of gathered rows, zero-padded to equal shard sizes."""
        if self.axis_name is None:
            return tree
        count, index = jax.lax.axis_size(self.axis_name), jax.lax.axis_index(self.axis_name)

        def slice_leaf(rows: jax.Array) -> jax.Array:
            padded = jnp.pad(rows, [(0, -len(rows) % count), *[(0, 0)] * (rows.ndim - 1)])
            return padded.reshape(count, -1, *rows.shape[1:])[index]

        return jax.tree.map(slice_leaf, tree)
