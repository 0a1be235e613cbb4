"""The geometry of boxes. A box is a rectangle of a plane, given as a slice of rows and a slice of columns."""

import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from napari_esure.data.stack import Box


class Tile(NamedTuple):
    """A part of a plane that is `kept`, and the part around it that is `read`."""

    kept: Box
    read: Box


def cut_tiles(box: Box, side: int, halo: int = 0) -> list[Tile]:
    """Cut a box into tiles that overlap by their halos. What they read is of one size, and no longer than `side`."""
    rows, columns = (_cut(part, side, halo) for part in box)
    return [Tile((y, x), (read_y, read_x)) for (y, read_y), (x, read_x) in itertools.product(rows, columns)]


def _cut(part: slice, side: int, halo: int) -> list[tuple[slice, slice]]:
    """Return what each tile keeps and reads along one axis. Those at the ends need no outer halo, and keep more."""
    if part.stop - part.start <= side:
        return [(part, part)]
    count = math.ceil((part.stop - part.start - 2 * halo) / (side - 2 * halo))
    ends = np.linspace(part.start + halo, part.stop - halo, count + 1).astype(int).tolist()
    length = int(np.diff(ends).max()) + 2 * halo
    starts = [min(end - halo, part.stop - length) for end in ends[:-1]]
    kept = map(slice, [part.start, *ends[1:-1]], [*ends[1:-1], part.stop])
    return [(own, slice(start, start + length)) for own, start in zip(kept, starts, strict=True)]


def cut_boxes(shape: tuple[int, int], side: int) -> list[Box]:
    """Cut a plane into boxes of nearly equal size, none longer than `side`."""
    return [tile.kept for tile in cut_tiles((slice(0, shape[0]), slice(0, shape[1])), side)]


def box_shape(box: Box) -> tuple[int, int]:
    return box[0].stop - box[0].start, box[1].stop - box[1].start


def pad_box(box: Box, margins: Sequence[int]) -> Box:
    rows, columns = (slice(part.start - more, part.stop + more) for part, more in zip(box, margins, strict=True))
    return rows, columns


def align_box(box: Box, grid: int) -> Box:
    """Return the smallest box around another whose edges are multiples of `grid`."""
    rows, columns = (slice(part.start // grid * grid, math.ceil(part.stop / grid) * grid) for part in box)
    return rows, columns


def enclose_boxes(first: Box, second: Box) -> Box:
    """Return the smallest box that holds both."""
    rows, columns = (slice(min(a.start, b.start), max(a.stop, b.stop)) for a, b in zip(first, second, strict=True))
    return rows, columns


def intersect_boxes(first: Box, second: Box) -> Box:
    rows, columns = (slice(max(a.start, b.start), min(a.stop, b.stop)) for a, b in zip(first, second, strict=True))
    return rows, columns


def clip_box(box: Box, shape: tuple[int, int]) -> Box:
    """The part of a box that lies in the plane, or else the nearest pixel."""
    rows, columns = (
        slice(min(max(part.start, 0), side - 1), min(max(part.stop, 1), side))
        for part, side in zip(box, shape, strict=True)
    )
    return rows, columns


def relative_box(box: Box, outer: Box) -> Box:
    """The same box, counted from the corner of another."""
    rows, columns = (slice(a.start - b.start, a.stop - b.start) for a, b in zip(box, outer, strict=True))
    return rows, columns
