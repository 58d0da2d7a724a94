"""PyTorch's operators in JAX. Each function has the arguments of its ATen schema."""

from tecajax.models.pytorch.operators import (
    creation,
    elementwise,
    indexing,
    layers,
    pooling,
    reductions,
    shapes,
)

__all__ = ["creation", "elementwise", "indexing", "layers", "pooling", "reductions", "shapes"]
