"""Where to read, so that a bounded sample stands for a channel of any size."""

import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TypeAlias

import numpy as np

from napari_esure.data.array_types import Array
from napari_esure.data.boxes import cut_boxes
from napari_esure.data.channel import Channel, Index, replace_coordinate
from napari_esure.data.stack import Box
from napari_esure.events import T

Part: TypeAlias = tuple[list[Index], Box]  # a box in a run of planes
STACKED_PIXELS = 2**16  # with fewer, the calls to NumPy take longer than its work


def map_by_box(
    function: Callable[[Array, Box], Iterable[T]], windows: Sequence[Array], places: Sequence[Box]
) -> list[T]:
    """Call a function once for each run of small windows in one box, stacked. It returns a value for each of them."""
    results: list[T] = []
    for box, run in itertools.groupby(zip(windows, places, strict=True), lambda pair: pair[1]):
        alike = [window for window, _ in run]
        count = max(STACKED_PIXELS // alike[0].size, 1)
        for start in range(0, len(alike), count):
            results.extend(function(np.stack(alike[start : start + count]), box))
    return results


def shuffle_parts(channel: Channel, side: int, axis: int | None = None, run: int = 1) -> Iterator[Part]:
    """Every part of the channel once, in a shuffled but fixed order.

    A part is a box in a run of consecutive planes along `axis`.
    """
    cells = list(channel.grid)
    if axis is not None:
        cells[axis] = math.ceil(channel.grid[axis] / run)
    windows = cut_boxes(channel.plane_shape, side)
    for number in np.random.default_rng(0).permutation(math.prod(cells) * len(windows)):
        *index, window = map(int, np.unravel_index(number, [*cells, len(windows)]))
        if axis is None:
            yield [tuple(index)], windows[window]
        else:
            start, stop = (channel.grid[axis] * cell // cells[axis] for cell in (index[axis], index[axis] + 1))
            yield [replace_coordinate(tuple(index), axis, place) for place in range(start, stop)], windows[window]
