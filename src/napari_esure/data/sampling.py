"""Draw a random sample from a channel, so that the analysis and the training of a huge image read only a little of it.

A channel is cut into *parts*, each a box (a rectangle) of one plane or of a few consecutive planes. (A channel is the
planes of a stack that share a noise model. They lie in a *grid*, along the axes T, Z and Q.) Callers take as many of
the shuffled parts as they can afford. A *window* is the array that was read from such a box.
"""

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

Part: TypeAlias = tuple[list[Index], Box]  # the indices of a run of planes, and one box in all of them

# Small windows are stacked into arrays of up to this many pixels. On smaller arrays, the overhead of each NumPy call
# outweighs the computation.
STACKED_PIXELS = 2**16


def map_by_box(
    function: Callable[[Array, Box], Iterable[T]], windows: Sequence[Array], boxes: Sequence[Box]
) -> list[T]:
    """Compute a value for each window, processing successive windows from the same box together for speed.

    Parameters
    ----------
    function : callable
        Given windows that are stacked along a new first axis, and their box, it returns a value for each of them.
    windows : sequence of array
        The arrays to compute a value for.
    boxes : sequence of Box
        The box that each window was read from.
    """
    results: list[T] = []
    for box, pairs in itertools.groupby(zip(windows, boxes, strict=True), key=lambda pair: pair[1]):
        same_box = [window for window, _ in pairs]
        count = max(STACKED_PIXELS // same_box[0].size, 1)
        for start in range(0, len(same_box), count):
            results.extend(function(np.stack(same_box[start : start + count]), box))
    return results


def shuffle_parts(channel: Channel, side: int, axis: int | None = None, planes_per_run: int = 1) -> Iterator[Part]:
    """Cut a channel into parts, and yield each of them once, in an order that is random but always the same.

    Parameters
    ----------
    channel : Channel
        The channel to cut. No pixels are read.
    side : int
        The maximum side of a part's box, in pixels.
    axis : int, optional
        The axis of the channel's grid along which a part has consecutive planes. By default a part has one plane.
    planes_per_run : int
        The maximum number of planes in a part, if there is an `axis`.
    """
    run_counts = list(channel.grid)
    if axis is not None:
        run_counts[axis] = math.ceil(channel.grid[axis] / planes_per_run)
    boxes = cut_boxes(channel.plane_shape, side)
    part_counts = [*run_counts, len(boxes)]
    for number in np.random.default_rng(0).permutation(math.prod(part_counts)):
        coordinates = tuple(map(int, np.unravel_index(number, part_counts)))
        run_index = coordinates[:-1]
        box = boxes[coordinates[-1]]
        if axis is None:
            yield [run_index], box
        else:
            # The runs share the planes evenly, so that the last run is not a short one.
            start = channel.grid[axis] * run_index[axis] // run_counts[axis]
            stop = channel.grid[axis] * (run_index[axis] + 1) // run_counts[axis]
            yield [replace_coordinate(run_index, axis, position) for position in range(start, stop)], box
