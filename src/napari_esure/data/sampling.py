"""Where to read, so that a bounded sample stands for a channel of any size."""

import itertools
import math
from collections.abc import Iterator

import numpy as np

from napari_esure.data.channel import Channel, Index, moved
from napari_esure.data.stack import Box


def boxes(shape: tuple[int, int], side: int) -> list[Box]:
    """Cut a plane into boxes of nearly equal size, none longer than `side`."""
    cuts = [np.linspace(0, length, math.ceil(length / side) + 1).astype(int).tolist() for length in shape]
    rows, columns = ([slice(*ends) for ends in itertools.pairwise(cut)] for cut in cuts)
    return list(itertools.product(rows, columns))


def scattered(channel: Channel, side: int, axis: int | None = None, run: int = 1) -> Iterator[tuple[list[Index], Box]]:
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
