"""Converts between PyTorch tensors and NumPy arrays, including those of dtype bfloat16."""

from typing import Any

import jax.numpy as jnp
import numpy as np


def to_numpy(tensor: Any) -> np.ndarray:
    """Returns the values of a PyTorch tensor, with its dtype."""
    import torch

    if tensor.dtype == torch.bfloat16:
        return tensor.detach().view(torch.int16).numpy().view(jnp.bfloat16)
    return tensor.detach().numpy()


def to_torch(array: np.ndarray) -> Any:
    """Returns a PyTorch copy of `array`, as float32 if it holds floating-point values."""
    import torch

    is_float = jnp.issubdtype(array.dtype, jnp.floating)
    return torch.from_numpy(np.array(array, np.float32 if is_float else None, order="C"))
