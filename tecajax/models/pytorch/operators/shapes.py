"""Operators that reshape, reorder, repeat, join or pad tensors."""

from collections.abc import Sequence

import jax.numpy as jnp

from tecajax.models.pytorch.operators.registry import register_operator, use_arrays
from tecajax.models.pytorch.tensor import Tensor, align_tensors

_PADDING_MODES = {"reflect": "reflect", "replicate": "edge", "circular": "wrap"}

register_operator("view reshape _unsafe_view", is_view=True)(Tensor.reshape)
register_operator("permute", is_view=True)(Tensor.permute)
register_operator("view_as reshape_as", is_view=True)(lambda x, other: x.reshape(other.shape))
register_operator("expand_as", is_view=True)(lambda x, other: _expand_axes(x, other.shape))
register_operator("sym_size")(lambda x, dim: x.shape[dim])
register_operator("repeat")(use_arrays(jnp.tile))


@register_operator("flatten", is_view=True)
def _flatten_axes(x: Tensor, start_dim: int = 0, end_dim: int = -1) -> Tensor:
    return x.reshape((*x.shape[:start_dim], -1, *x.shape[end_dim % max(x.ndim, 1) + 1 :]))


@register_operator("unflatten", is_view=True)
def _unflatten_axis(x: Tensor, dim: int, sizes: Sequence[int]) -> Tensor:
    return x.reshape((*x.shape[:dim], *sizes, *x.shape[dim % x.ndim + 1 :]))


@register_operator("squeeze", is_view=True)
def squeeze_axes(x: Tensor, dim: int | Sequence[int] | None = None) -> Tensor:
    axes = range(x.ndim) if dim is None else [dim] if isinstance(dim, int) else dim
    removed = {axis % x.ndim for axis in axes if x.shape[axis] == 1}
    return x.reshape([size for axis, size in enumerate(x.shape) if axis not in removed])


@register_operator("unsqueeze", is_view=True)
def insert_axis(x: Tensor, dim: int) -> Tensor:
    dim %= x.ndim + 1
    return x.reshape((*x.shape[:dim], 1, *x.shape[dim:]))


@register_operator("transpose swapaxes t mT", is_view=True)
def _swap_axes(x: Tensor, dim0: int = -2, dim1: int = -1) -> Tensor:
    order = list(range(x.ndim))
    order[dim0], order[dim1] = order[dim1], order[dim0]
    return x.permute(order)


@register_operator("expand", is_view=True)
def _expand_axes(x: Tensor, size: Sequence[int], implicit: bool = False) -> Tensor:
    x = x.add_leading_axes(len(size))
    shape = [x.shape[axis] if size[axis] == -1 else size[axis] for axis in x.axes]
    return x.with_array(jnp.broadcast_to(x.array, shape))


@register_operator("meshgrid", is_view=True)
def _create_grid(tensors: Sequence[Tensor], indexing: str = "ij") -> list[Tensor]:
    grids = jnp.meshgrid(*(x.array for x in tensors), indexing=indexing)
    return list(map(Tensor.from_array, grids))


@register_operator("cat concat")
def _concatenate_tensors(tensors: Sequence[Tensor], dim: int = 0) -> Tensor:
    arrays, axes = align_tensors([x for x in tensors if x.array.size] or tensors)
    return Tensor(jnp.concatenate(arrays, axes.index(dim % len(axes))), axes)


@register_operator("stack")
def _stack_tensors(tensors: Sequence[Tensor], dim: int = 0) -> Tensor:
    return _concatenate_tensors([insert_axis(x, dim) for x in tensors], dim)


@register_operator("roll")
def _roll_axes(x: Tensor, shifts: Sequence[int], dims: Sequence[int] = ()) -> Tensor:
    if not dims:
        return Tensor.from_array(jnp.roll(x.to_array(), shifts[0]))
    return x.with_array(jnp.roll(x.array, shifts, list(map(x.find_axis, dims))))


@register_operator("flip")
def _flip_axes(x: Tensor, dims: Sequence[int]) -> Tensor:
    return x.with_array(jnp.flip(x.array, list(map(x.find_axis, dims))))


@register_operator("pad")
def _pad_axes(
    x: Tensor, pad: Sequence[int], mode: str = "constant", value: float | None = None
) -> Tensor:
    """`pad` has two entries for each of the last axes, the last axis first. Negative ones crop."""
    pairs = [(0, 0)] * x.ndim + list(zip(pad[::2], pad[1::2], strict=True))[::-1]
    edges = [pairs[axis - x.ndim] for axis in x.axes]
    crop = tuple(slice(max(-before, 0), min(after, 0) or None) for before, after in edges)
    widths = [(max(before, 0), max(after, 0)) for before, after in edges]
    if mode == "constant":
        return x.with_array(jnp.pad(x.array[crop], widths, constant_values=value or 0))
    return x.with_array(jnp.pad(x.array[crop], widths, _PADDING_MODES[mode]))


register_operator("constant_pad_nd")(lambda x, pad, value=0: _pad_axes(x, pad, "constant", value))
