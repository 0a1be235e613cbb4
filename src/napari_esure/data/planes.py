"""Lazy stacks that are computed plane by plane, where they are read.

Denoised results, noise maps and masks of outliers are made so. Their code works on a *box* (a rectangle) of one plane
of one channel, addressed by its index in the channel's *grid* of T, Z and Q. A viewer or a writer, though, slices an
array with the stack's own axes. This module translates such a slice into planes, and assembles what is computed.

In the callbacks, `position` is an index into the list `channels`, whereas a channel's `number` is its index along the
stack's axis C. A *sample* is one of a pixel's stored values, along the axis S, and a *component* is one of the real
values that are denoised.
"""

import itertools
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from napari_esure.data.array_types import Array, Key
from napari_esure.data.axes import MAX_SAMPLES
from napari_esure.data.channel import GRID_AXES, Channel, Index, has_alpha, replace_coordinate, separate_channels
from napari_esure.data.encodings import Encoding
from napari_esure.data.lazy import enclose_key
from napari_esure.data.lazy_array import LazyArray
from napari_esure.data.stack import WHOLE_PLANE, Box, Stack


def make_plane_reader(
    channels: Sequence[Channel],
    compute: Callable[[int, Sequence[Index], Box], Iterable[Array]],
    dtype: np.dtype[Any],
    alpha: bool = True,
    fastest_axis: int | None = None,
) -> Callable[[Key], Array]:
    """Return the `read` function for a `LazyArray` of a stack's shape, whose planes are computed on demand.

    Parameters
    ----------
    channels : sequence of Channel
        The channels to compute, all of one stack. Pixels that belong to none of them are 0, unless the stack's alpha is
        copied, in which case they are copied too.
    compute : callable
        ``compute(position, indices, box)`` returns the box for each plane of ``channels[position]`` that `indices`
        lists, in the layout and type that `Channel.as_stored` gives.
    dtype : numpy.dtype
        The type of the array.
    alpha : bool
        Whether the stack's alpha samples, if it has any, are copied.
    fastest_axis : int, optional
        The axis of the grid that should vary fastest among the planes that `compute` is given.
    """
    stack = channels[0].stack
    # Several channels share an index along C if they are separate colours, or cover different planes.
    positions_by_number = defaultdict[int, list[int]](list)
    for position, channel in enumerate(channels):
        positions_by_number[channel.number].append(position)
    # Planes are computed with all their samples, so the margin along S is wide enough to take in that whole axis.
    margins = [MAX_SAMPLES if axis == "S" else 0 for axis in stack.axes]

    def read(key: Key) -> Array:
        region, extract = enclose_key(stack.shape, key, margins)
        values = np.zeros([extent.stop - extent.start for extent in region], dtype)
        if alpha and has_alpha(stack):
            values[...] = stack.read(region)  # all but the alpha is overwritten below
        extents = dict(zip(stack.axes, region, strict=True))
        box = (extents["Y"], extents["X"])
        region_ranges = [
            range(extent.start, extent.stop)
            for axis, extent in zip(stack.axes, region, strict=True)
            if axis in GRID_AXES
        ]
        numbers = range(stack.size("C"))[extents.get("C", slice(None))]
        for number_in_region, number in enumerate(numbers):
            for position in positions_by_number[number]:
                channel = channels[position]
                planes = _list_common_planes(region_ranges, channel.ranges, fastest_axis)
                if not planes:
                    continue
                indices = [_find_index(plane, channel.ranges) for plane in planes]
                channel_in_region = replace(channel, number=number_in_region, part=None)
                for plane, computed in zip(planes, compute(position, indices, box), strict=True):
                    values[channel_in_region.key(_find_index(plane, region_ranges), WHOLE_PLANE)] = computed
        return extract(values)

    return read


def _list_common_planes(first: Sequence[range], second: Sequence[range], fastest_axis: int | None) -> list[Index]:
    """Return the stack's index of each plane that lies in both of two parts of its grid."""
    common = [[position for position in a if position in b] for a, b in zip(first, second, strict=True)]
    planes = itertools.product(*common)
    if fastest_axis is None:
        return sorted(planes)
    return sorted(planes, key=lambda plane: replace_coordinate(plane, fastest_axis, 0))


def _find_index(plane: Index, ranges: Sequence[range]) -> Index:
    """Convert a plane's index in the whole stack to its index in a part of the grid."""
    return tuple(positions.index(position) for positions, position in zip(ranges, plane, strict=True))


def map_planes(stack: Stack, compute: Callable[[Channel, Index, Box], Array]) -> Stack:
    """Return a lazy stack like this one, with other values in double precision.

    ``compute(channel, index, box)`` returns those values as (component, y, x), as `Channel.read` does.
    """
    channels = [replace(channel, needs_double=True) for channel in separate_channels(stack)]

    def compute_stored(position: int, indices: Sequence[Index], box: Box) -> Iterable[Array]:
        channel = channels[position]
        return (channel.as_stored(compute(channel, index, box)) for index in indices)

    dtype = np.result_type(stack.dtype, float)
    return stack.derive(LazyArray(stack.shape, dtype, make_plane_reader(channels, compute_stored, dtype)))


def make_value_map(channels: Sequence[Channel], compute: Callable[[int, Index, Box], Array]) -> Stack:
    """Return a lazy float32 stack with a real value for each pixel, such as its noise level, whatever the encoding.

    ``compute(position, index, box)`` returns the values for ``channels[position]`` as (component, y, x), or as
    (1, y, x) if they hold for all components.
    """

    def compute_stored(position: int, indices: Sequence[Index], box: Box) -> Iterable[Array]:
        channel = replace(channels[position], encoding=Encoding())
        return (channel.as_stored(compute(position, index, box)[: len(channel.samples)]) for index in indices)

    stack = channels[0].stack
    dtype = np.dtype(np.float32)
    read = make_plane_reader(channels, compute_stored, dtype, alpha=False)
    return stack.derive(LazyArray(stack.shape, dtype, read), extras={})


def make_outlier_map(channels: Sequence[Channel]) -> Stack:
    """Return a lazy stack that is 1 where a correction replaces an outlier, such as a hot pixel, and 0 elsewhere."""
    return make_value_map(channels, lambda position, index, box: channels[position].inspect(index, box).replaced[None])
