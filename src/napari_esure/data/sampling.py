"""Where to read, so that a bounded sample stands for a channel of any size."""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import TypeAlias

import numpy as np

from napari_esure.data.channel import Channel, Index, moved
from napari_esure.data.stack import Box

Part: TypeAlias = tuple[list[Index], Box]  # a box in a run of planes


def boxes(shape: tuple[int, int], side: int) -> list[Box]:
    """Cut a plane into boxes of nearly equal size, none longer than `side`."""
    cuts = [np.linspace(0, length, math.ceil(length / side) + 1).astype(int).tolist() for length in shape]
    rows, columns = ([slice(*ends) for ends in itertools.pairwise(cut)] for cut in cuts)
    return list(itertools.product(rows, columns))


def sides(box: Box) -> tuple[int, int]:
    return box[0].stop - box[0].start, box[1].stop - box[1].start


def widened(box: Box, margins: Sequence[int]) -> Box:
    rows, columns = (slice(part.start - more, part.stop + more) for part, more in zip(box, margins, strict=True))
    return rows, columns


def overlap(first: Box, second: Box) -> Box:
    rows, columns = (slice(max(a.start, b.start), min(a.stop, b.stop)) for a, b in zip(first, second, strict=True))
    return rows, columns


def inside(box: Box, shape: tuple[int, int]) -> Box:
    """The part of a box that lies in the plane, or else the nearest pixel."""
    rows, columns = (
        slice(min(max(part.start, 0), side - 1), min(max(part.stop, 1), side))
        for part, side in zip(box, shape, strict=True)
    )
    return rows, columns


def within(box: Box, outer: Box) -> Box:
    """The same box, counted from the corner of another."""
    rows, columns = (slice(a.start - b.start, a.stop - b.start) for a, b in zip(box, outer, strict=True))
    return rows, columns


def scattered(channel: Channel, side: int, axis: int | None = None, run: int = 1) -> Iterator[Part]:
    """Every part of the channel once, in a shuffled but fixed order.

    A part is a box in a run of consecutive planes along `axis`.
    """
    cells = list(channel.grid)
    if axis is not None:
        cells[axis] = math.ceil(channel.grid[axis] / run)
    windows = boxes(channel.plane_shape, side)
    for number in np.random.default_rng(0).permutation(math.prod(cells) * len(windows)):
        *index, window = map(int, np.unravel_index(number, [*cells, len(windows)]))
        if axis is None:
            yield [tuple(index)], windows[window]
        else:
            start, stop = (channel.grid[axis] * cell // cells[axis] for cell in (index[axis], index[axis] + 1))
            yield [moved(tuple(index), axis, place) for place in range(start, stop)], windows[window]
