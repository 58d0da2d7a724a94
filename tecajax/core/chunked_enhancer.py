"""Bounds the memory of the enhancer's backward pass on a CPU.

The gradient of a kernel needs its layer's input, and for a large batch those inputs exceed a CPU's
memory. Chunks of images are therefore enhanced in sequence, and recomputed for the gradient. The
result is unchanged only on stored statistics, where the images are independent.
"""

from collections.abc import Callable
from typing import Any

import jax

from tecajax.kernels.fusion import find_largest_divisor, is_cpu_backend, map_chunks

_MAX_CHUNK_SIZE = 8  # In images.


def enhance_in_chunks(enhance: Callable[..., Any], pixels: jax.Array, params: Any) -> jax.Array:
    """Returns `enhance(pixels)`, in chunks on a CPU if the adapted `params` include a kernel."""
    if not is_cpu_backend() or all(leaf.ndim <= 1 for leaf in jax.tree.leaves(params)):
        return enhance(pixels)
    chunk_size = find_largest_divisor(len(pixels), _MAX_CHUNK_SIZE)
    return map_chunks(jax.checkpoint(enhance), pixels, chunk_size)
