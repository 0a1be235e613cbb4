"""An array of a stack's shape that is computed plane by plane, where it is read."""

import itertools
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from napari_esure.data.array_types import Array, Key
from napari_esure.data.channel import Channel, Index, replace_coordinate, separate_channels
from napari_esure.data.encodings import Encoding
from napari_esure.data.lazy import enclose_key
from napari_esure.data.lazy_array import LazyArray
from napari_esure.data.stack import WHOLE, Box, Stack


def make_plane_reader(
    channels: Sequence[Channel],
    compute: Callable[[int, Sequence[Index], Box], Iterable[Array]],
    dtype: np.dtype[Any],
    alpha: bool = True,
    along: int | None = None,
) -> Callable[[Key], Array]:
    """Return a function that reads any part of a stack whose planes are computed. Any `alpha` is copied.

    `compute` is given a place in `channels`, some planes and a box, and returns each plane as it is stored. The planes
    follow one another `along` an axis of the grid.
    """
    stack, by_number = channels[0].stack, defaultdict[int, list[int]](list)
    for number, channel in enumerate(channels):
        by_number[channel.number].append(number)

    def read(key: Key) -> Array:
        spans, cut = enclose_key(stack.shape, key, [4 * (axis == "S") for axis in stack.axes])  # with every sample
        block = np.zeros([span.stop - span.start for span in spans], dtype)
        if alpha and stack.size("S") in (2, 4):
            block[...] = stack.read(tuple(spans))  # for its alpha
        span = dict(zip(stack.axes, spans, strict=True))
        grid = [range(s.start, s.stop) for axis, s in zip(stack.axes, spans, strict=True) if axis in "TZQ"]
        for place, channel_number in enumerate(range(stack.size("C"))[span.get("C", slice(None))]):
            for number in by_number[channel_number]:
                channel = channels[number]
                local = replace(channel, number=place, part=None)
                common = ([at for at in a if at in b] for a, b in zip(grid, channel.ranges, strict=True))
                planes = sorted(
                    itertools.product(*common), key=lambda at: at if along is None else replace_coordinate(at, along, 0)
                )
                if not planes:
                    continue
                indices = [tuple(map(range.index, channel.ranges, plane)) for plane in planes]
                for plane, computed in zip(planes, compute(number, indices, (span["Y"], span["X"])), strict=True):
                    block[local.key(tuple(map(range.index, grid, plane)), WHOLE)] = computed
        return cut(block)

    return read


def map_planes(stack: Stack, compute: Callable[[Channel, Index, Box], Array]) -> Stack:
    """Return the stack with other values, in double precision. `compute` returns them as `Channel.read` does."""
    channels = [replace(channel, needs_double=True) for channel in separate_channels(stack)]

    def stored(number: int, indices: Sequence[Index], box: Box) -> Iterable[Array]:
        return (channels[number].as_stored(compute(channels[number], index, box)) for index in indices)

    dtype = np.result_type(stack.dtype, float)
    return stack.derived(LazyArray(stack.shape, dtype, make_plane_reader(channels, stored, dtype)))


def figures_of(channels: Sequence[Channel], compute: Callable[[int, Index, Box], Array]) -> Stack:
    """A real figure for each pixel, whatever the encoding. `compute` returns (component, y, x), or one for all."""

    def stored(number: int, indices: Sequence[Index], box: Box) -> Iterable[Array]:
        channel = replace(channels[number], encoding=Encoding())
        return (channel.as_stored(compute(number, index, box)[: len(channel.samples)]) for index in indices)

    stack, dtype = channels[0].stack, np.dtype(np.float32)
    return stack.derived(
        LazyArray(stack.shape, dtype, make_plane_reader(channels, stored, dtype, alpha=False)), extras={}
    )


def outliers_of(channels: Sequence[Channel]) -> Stack:
    return figures_of(channels, lambda number, index, box: channels[number].inspect(index, box).filled[None])
