"""An array with a permutation of its axes, so that NCHW code runs on channels-last data.

A transposition only changes the permutation. Data moves when an operator needs another order.
"""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax

CHANNELS_LAST = (0, 2, 3, 1)


@dataclasses.dataclass(frozen=True)
class Tensor:
    """A PyTorch tensor, whose axis `axes[i]` is axis i of `array`."""

    array: jax.Array
    axes: tuple[int, ...]

    @classmethod
    def from_array(cls, array: jax.Array, axes: Sequence[int] | None = None) -> Tensor:
        """`axes=None` means that `array` has PyTorch's order."""
        return cls(array, tuple(range(array.ndim) if axes is None else axes))

    @property
    def ndim(self) -> int:
        return len(self.axes)

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.array.shape[self.find_axis(axis)] for axis in range(self.ndim))

    def find_axis(self, axis: int) -> int:
        """Returns the axis of `array` that holds PyTorch's `axis`, which may be negative."""
        return self.axes.index(axis % self.ndim)

    def to_array(self, axes: Sequence[int] | None = None) -> jax.Array:
        """Returns the data with PyTorch's axes in the order `axes`, by default their own."""
        order = tuple(map(self.find_axis, range(self.ndim) if axes is None else axes))
        return self.array if order == tuple(range(self.ndim)) else self.array.transpose(order)

    def with_array(self, array: jax.Array) -> Tensor:
        return Tensor(array, self.axes)

    def map_in_order(self, axes: Sequence[int], function: Callable[[jax.Array], Any]) -> Tensor:
        """Applies `function`, which preserves the meaning of each axis, in the order `axes`."""
        return Tensor(function(self.to_array(axes)), tuple(axes))

    def move_last(self, axis: int) -> tuple[int, ...]:
        """Returns the order that has `axis` last, and the other axes as they are stored."""
        axis %= self.ndim
        return (*(other for other in self.axes if other != axis), axis)

    def permute(self, order: Sequence[int]) -> Tensor:
        new_axes = {old % self.ndim: new for new, old in enumerate(order)}
        return Tensor(self.array, tuple(new_axes[axis] for axis in self.axes))

    def add_leading_axes(self, ndim: int) -> Tensor:
        """Returns the tensor with `ndim` axes, as broadcasting extends it."""
        return self.reshape((1,) * (ndim - self.ndim) + self.shape)

    def reshape(self, shape: Sequence[int]) -> Tensor:
        """Splits and merges axes where they are stored. One size may be −1."""
        known_size = math.prod(size for size in shape if size != -1)
        shape = tuple(self.array.size // max(known_size, 1) if n == -1 else n for n in shape)
        if shape == self.shape:
            return self
        if math.prod(shape) != self.array.size or not self.array.size:
            return Tensor.from_array(self.to_array().reshape(shape))
        groups = sorted(_group_axes(self.shape, shape), key=lambda pair: self.find_axis(pair[0][0]))
        old_axes = [axis for axis, size in enumerate(self.shape) if size == 1]
        new_axes = [axis for axis, size in enumerate(shape) if size == 1]
        for old_group, new_group in groups:
            old_axes += old_group
            new_axes += new_group
        array = self.to_array(old_axes).reshape([shape[axis] for axis in new_axes])
        return Tensor(array, tuple(new_axes))


def _group_axes(old: Sequence[int], new: Sequence[int]) -> list[tuple[list[int], list[int]]]:
    """Pairs the shortest runs of axes that have equal element counts. It skips axes of size 1."""
    old_axes, new_axes = ([i for i, size in enumerate(shape) if size != 1] for shape in (old, new))
    groups = []
    while old_axes:
        old_group, new_group = [old_axes.pop(0)], [new_axes.pop(0)]
        while excess := math.prod(old[i] for i in old_group) - math.prod(new[i] for i in new_group):
            group, remaining = (new_group, new_axes) if excess > 0 else (old_group, old_axes)
            group.append(remaining.pop(0))
        groups.append((old_group, new_group))
    return groups


def align_tensors(values: Sequence[Any]) -> tuple[list[Any], tuple[int, ...]]:
    """Returns `values` with each tensor as an array in the order of the largest, and that order."""
    ndim = max(value.ndim for value in values if isinstance(value, Tensor))
    values = [x.add_leading_axes(ndim) if isinstance(x, Tensor) else x for x in values]
    axes = max((x for x in values if isinstance(x, Tensor)), key=lambda x: x.array.size).axes
    return [x.to_array(axes) if isinstance(x, Tensor) else x for x in values], axes
