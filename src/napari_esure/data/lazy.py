"""Join, transpose and slice arrays without reading them, so that an image may be larger than memory.

The results are built on `LazyArray`, which reads from its sources only when, and only where, it is sliced. A *key* is
such a slicing, with an integer or a slice for every axis. A `Stack` is an array with a letter for each axis.
"""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from napari_esure.data.array_types import Array, Key
from napari_esure.data.axes import order_ending_in
from napari_esure.data.extras import Extras
from napari_esure.data.lazy_array import LazyArray
from napari_esure.data.stack import Stack


def stack_lazily(
    leading_shape: tuple[int, ...], shape: tuple[int, ...], dtype: Any, read: Callable[[int, Key], Any]
) -> LazyArray:
    """Join arrays of one shape along new leading axes, as `numpy.stack` does, without reading them.

    Parameters
    ----------
    leading_shape : tuple of int
        The lengths of the new axes. The arrays are numbered along them in row-major order.
    shape, dtype
        The shape and the type of each array.
    read : callable
        ``read(number, key)`` returns a part of the array with that number.
    """

    def read_joined(key: Key) -> Array:
        inner_key = key[len(leading_shape) :]
        selections = [range(size)[part] for size, part in zip(leading_shape, key, strict=False)]
        # An integer in the key selects one array, and the output lacks that axis. A slice selects a range of them.
        source_ranges = [each if isinstance(each, range) else [each] for each in selections]
        output_lengths = [len(each) for each in selections if isinstance(each, range)]

        output_shape = np.broadcast_to(False, leading_shape + shape)[key].shape  # found without taking any memory
        output = np.empty(output_shape, dtype)
        for target, source in zip(np.ndindex(*output_lengths), itertools.product(*source_ranges), strict=True):
            number = int(np.ravel_multi_index(source, leading_shape)) if leading_shape else 0
            output[target] = read(number, inner_key)
        return output

    return LazyArray(leading_shape + shape, dtype, read_joined)


def keep_shared_spectral_axis(stacks: Sequence[Stack]) -> Stack:
    """Return the first of some stacks that are to be joined, with its spectral axis only if all have the same."""
    first = stacks[0]
    is_shared = all(stack.spectral_axis == first.spectral_axis for stack in stacks)
    return first if is_shared else first.with_spectral_axis(None)


def transpose_lazily(stack: Stack, order: Sequence[int]) -> Stack:
    """Permute the axes of a stack, as `numpy.transpose` does, without reading it."""
    if list(order) == sorted(order):
        return stack

    def read(key: Key) -> Array:
        source_key = tuple(key[axis] for axis in np.argsort(order))
        # Only the sliced axes are left in what is read. The double argsort gives the rank of each among them.
        sliced_axes = [axis for axis, part in zip(order, key, strict=True) if isinstance(part, slice)]
        return stack.read(source_key).transpose(np.argsort(np.argsort(sliced_axes)))

    data = LazyArray(tuple(stack.shape[axis] for axis in order), stack.dtype, read)
    # Note where each axis was at first, so that a writer can tell axes that were moved from axes that were renamed.
    earlier_order = stack.extras.get("order", ())
    has_earlier_order = len(earlier_order) == len(order)
    original_positions = [earlier_order[axis] if has_earlier_order else axis for axis in order]
    extras: Extras = {**stack.extras, "order": original_positions}
    transposed = replace(stack, data=data, axes="".join(stack.axes[axis] for axis in order), extras=extras)
    spectral_axis = stack.spectral_axis
    if spectral_axis is None:
        return transposed
    return transposed.with_spectral_axis(spectral_axis._replace(position=list(order).index(spectral_axis.position)))


def move_plane_last(stack: Stack) -> Stack:
    """Transpose a stack so that its last axes are Y, X and, if it has RGB samples, S."""
    return transpose_lazily(stack, order_ending_in("YXS", stack.axes))


def enclose_key(
    shape: tuple[int, ...], key: Key, margins: Sequence[int]
) -> tuple[tuple[slice, ...], Callable[[Array], Array]]:
    """Find a contiguous region that holds all that a key selects, for code that can only compute such regions.

    Parameters
    ----------
    shape : tuple of int
        The shape of the whole array.
    key : Key
        An integer or a slice, with any step, for each axis.
    margins : sequence of int
        How far to extend the region on both sides, along each axis. The region is clipped to the array.

    Returns
    -------
    region : tuple of slice
        A slice with a step of 1 for each axis.
    extract : callable
        Given the values of the region, it returns those that the key selects.
    """
    selected = [np.arange(size)[part] for size, part in zip(shape, key, strict=True)]
    region = tuple(
        _enclose_indices(indices, margin, size) for indices, margin, size in zip(selected, margins, shape, strict=True)
    )

    def extract(values: Array) -> Array:
        for axis in reversed(range(len(shape))):  # backwards, because an integer removes its axis
            part = key[axis]
            is_contiguous = isinstance(part, slice) and part.step in (None, 1)
            is_whole_axis = is_contiguous and len(selected[axis]) == values.shape[axis]
            if not is_whole_axis:
                values = values.take(selected[axis] - region[axis].start, axis)
        return values

    return region, extract


def _enclose_indices(indices: Array, margin: int, size: int) -> slice:
    if np.size(indices) == 0:
        return slice(0, 1)  # nothing is selected, but a region is never empty
    return slice(max(int(np.min(indices)) - margin, 0), min(int(np.max(indices)) + 1 + margin, size))
