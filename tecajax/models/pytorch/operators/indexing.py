"""Operators that read or replace parts of a tensor."""

import itertools
from collections.abc import Sequence

import jax
import jax.numpy as jnp

from tecajax.models.pytorch.operators.registry import register_operator, use_arrays
from tecajax.models.pytorch.operators.shapes import insert_axis, squeeze_axes
from tecajax.models.pytorch.tensor import Tensor


@register_operator("slice", is_view=True)
def _slice_axis(
    x: Tensor, dim: int = 0, start: int | None = None, end: int | None = None, step: int = 1
) -> Tensor:
    start, end, _ = slice(start, end).indices(x.shape[dim])
    return x.with_array(
        jax.lax.slice_in_dim(x.array, start, max(start, end), step, x.find_axis(dim))
    )


@register_operator("narrow", is_view=True)
def _narrow_axis(x: Tensor, dim: int, start: int, length: int) -> Tensor:
    start %= x.shape[dim]
    return _slice_axis(x, dim, start, start + length)


@register_operator("select", is_view=True)
def _select_index(x: Tensor, dim: int, index: int) -> Tensor:
    return squeeze_axes(_narrow_axis(x, dim, index, 1), dim)


@register_operator("split_with_sizes", is_view=True)
def _split_by_sizes(x: Tensor, split_sizes: Sequence[int], dim: int = 0) -> list[Tensor]:
    return list(map(x.with_array, jax.lax.split(x.array, split_sizes, x.find_axis(dim))))


@register_operator("split", is_view=True)
def _split_by_size(x: Tensor, split_size: int, dim: int = 0) -> list[Tensor]:
    sizes = list(map(len, itertools.batched(range(x.shape[dim]), split_size, strict=False)))
    return _split_by_sizes(x, sizes, dim)


@register_operator("chunk", is_view=True)
def _split_into_chunks(x: Tensor, chunks: int, dim: int = 0) -> list[Tensor]:
    return _split_by_size(x, -(-x.shape[dim] // chunks), dim)


@register_operator("unbind", is_view=True)
def _unbind_axis(x: Tensor, dim: int = 0) -> list[Tensor]:
    return [squeeze_axes(part, dim) for part in _split_by_size(x, 1, dim)]


@register_operator("unfold", is_view=True)
@use_arrays
def _unfold_axis(x: jax.Array, dimension: int, size: int, step: int) -> jax.Array:
    starts = jnp.arange(0, x.shape[dimension] - size + 1, step)
    windows = jnp.take(x, starts[:, None] + jnp.arange(size), dimension)
    return jnp.moveaxis(windows, dimension % x.ndim + 1, -1)


@register_operator("index")
@use_arrays
def _index_axes(x: jax.Array, indices: Sequence[jax.Array | None]) -> jax.Array:
    return x[tuple(slice(None) if index is None else index for index in indices)]


@register_operator("index_select")
def _take_indices(x: Tensor, dim: int, index: Tensor) -> Tensor:
    return x.with_array(jnp.take(x.array, index.array.ravel(), x.find_axis(dim)))


@register_operator("embedding")
@use_arrays
def _look_up_rows(weight: jax.Array, indices: jax.Array, *unused: object) -> jax.Array:
    return weight[indices]


@register_operator("slice_scatter")
def _replace_slice(
    x: Tensor,
    source: Tensor,
    dim: int = 0,
    start: int | None = None,
    end: int | None = None,
    step: int = 1,
) -> Tensor:
    index = (
        *[slice(None)] * x.find_axis(dim),
        slice(*slice(start, end, step).indices(x.shape[dim])),
    )
    return x.with_array(x.array.at[index].set(source.to_array(x.axes).astype(x.array.dtype)))


@register_operator("select_scatter")
def _replace_index(x: Tensor, source: Tensor, dim: int, index: int) -> Tensor:
    index %= x.shape[dim]
    return _replace_slice(x, insert_axis(source, dim), dim, index, index + 1)
