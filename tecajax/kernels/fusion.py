"""Controls which arrays XLA's CPU back end materialises, and bounds the size of temporary ones.

Workaround: `prevent_fusion` depends on an internal of XLA's CPU compiler. It does not inline a call
with the frontend attribute `inlineable="false"`, and does not fuse across the call.
tests/kernels/test_fusion.py checks this in the compiled HLO.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental.xla_metadata import set_xla_metadata

MAX_TEMPORARY_SIZE = 2**25  # In array elements. A layer that needs more runs in chunks.

_identity = jax.jit(lambda x: x)


def is_cpu_backend() -> bool:
    return jax.default_backend() == "cpu"


def prevent_fusion(x: jax.Array) -> jax.Array:
    """Returns `x`, computed once and materialised in this shape, as is its gradient.

    Otherwise XLA recomputes each element for every consumer, or computes it over a flattened shape,
    which does not vectorise.
    """
    return _call_identity(x) if is_cpu_backend() else x


@jax.custom_vjp
def _call_identity(x: jax.Array) -> jax.Array:
    return set_xla_metadata(_identity(x), inlineable="false")


_call_identity.defvjp(lambda x: (_call_identity(x), None), lambda _, g: (_call_identity(g),))


def choose_chunk_size(image_count: int, temporary_size: int) -> int:
    """Returns the images per chunk, given the elements of a temporary array for the whole batch."""
    limit = image_count * MAX_TEMPORARY_SIZE // max(temporary_size, 1)
    return find_largest_divisor(image_count, max(1, limit))


def find_largest_divisor(number: int, limit: int) -> int:
    return max(divisor for divisor in range(1, min(limit, number) + 1) if number % divisor == 0)


def map_chunks(function: Callable[[jax.Array], jax.Array], x: jax.Array, size: int) -> jax.Array:
    """Returns `function(x)`, computed on chunks of `size` images. `size` divides `len(x)`."""
    if size == len(x):
        return function(x)
    chunks = x.reshape(-1, size, *x.shape[1:])
    result = jax.eval_shape(function, chunks[0])

    def store_chunk(index: jax.Array, results: jax.Array) -> jax.Array:
        return jax.lax.dynamic_update_index_in_dim(results, function(chunks[index]), index, 0)

    # XLA would allocate plain zeros, and so the results of `lax.map`, at the program's start.
    initial = jnp.full((len(chunks), *result.shape), x[(0,) * x.ndim], result.dtype)
    return jax.lax.collapse(jax.lax.fori_loop(0, len(chunks), store_chunk, initial), 0, 2)


def sum_chunks(function: Callable[..., jax.Array], arrays: Any, size: int) -> jax.Array:
    """Returns the sum of `function(*chunk)` over chunks of `size` images of `arrays`."""
    if size == len(arrays[0]):
        return function(*arrays)
    chunks = [array.reshape(-1, size, *array.shape[1:]) for array in arrays]
    result = jax.eval_shape(function, *(chunk[0] for chunk in chunks))
    zeros = jnp.zeros_like(arrays[0], result.dtype, result.shape)
    return jax.lax.scan(lambda total, chunk: (total + function(*chunk), None), zeros, chunks)[0]
