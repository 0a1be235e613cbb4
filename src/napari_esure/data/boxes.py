"""The geometry of boxes, by which large images are read and processed a piece at a time.

A box is a rectangle of a plane, given as a slice of rows and a slice of columns. Here every slice must have an explicit
start and stop. A tile is a box together with its halo: the pixels around it that a filter or a network needs to see.
"""

import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from napari_esure.data.stack import Box


class Tile(NamedTuple):
    """A box of a plane, with its halo.

    Attributes
    ----------
    kept : Box
        The pixels whose result is taken from this tile. The kept boxes of different tiles do not overlap.
    read : Box
        The same pixels and their halo.
    """

    kept: Box
    read: Box


def cut_tiles(box: Box, side: int, halo: int = 0) -> list[Tile]:
    """Cut a box into tiles with a halo of `halo` pixels, which the caller must keep below half of `side`.

    The `read` boxes of all tiles have the same size, and are no longer than `side` pixels.
    """
    along_y = _cut_axis(box[0], side, halo)
    along_x = _cut_axis(box[1], side, halo)
    return [
        Tile(kept=(kept_rows, kept_columns), read=(read_rows, read_columns))
        for (kept_rows, read_rows), (kept_columns, read_columns) in itertools.product(along_y, along_x)
    ]


def _cut_axis(extent: slice, side: int, halo: int) -> list[tuple[slice, slice]]:
    """Return what each tile keeps and what it reads, along one axis."""
    length = extent.stop - extent.start
    if length <= side:
        return [(extent, extent)]
    count = math.ceil((length - 2 * halo) / (side - 2 * halo))
    edges = np.linspace(extent.start + halo, extent.stop - halo, count + 1).astype(int).tolist()
    read_length = int(np.diff(edges).max()) + 2 * halo
    # Every tile reads the same length, so the last is moved back if it would reach beyond the end.
    read_starts = [min(edge - halo, extent.stop - read_length) for edge in edges[:-1]]
    read = [slice(start, start + read_length) for start in read_starts]

    # The first and the last tile have no neighbour on their outer side, so they keep all pixels up to the edge.
    kept_edges = [extent.start, *edges[1:-1], extent.stop]
    kept = [slice(start, stop) for start, stop in itertools.pairwise(kept_edges)]
    return list(zip(kept, read, strict=True))


def cut_boxes(shape: tuple[int, int], side: int) -> list[Box]:
    """Cut a plane into boxes of nearly equal size, none longer than `side`."""
    whole_plane = (slice(0, shape[0]), slice(0, shape[1]))
    return [tile.kept for tile in cut_tiles(whole_plane, side)]


def box_shape(box: Box) -> tuple[int, int]:
    """Return the height and the width of a box."""
    rows, columns = box
    return rows.stop - rows.start, columns.stop - columns.start


def pad_box(box: Box, margins: Sequence[int]) -> Box:
    """Grow a box on both sides, by one margin along Y and another along X. It may then reach beyond the plane."""
    rows, columns = (
        slice(extent.start - margin, extent.stop + margin) for extent, margin in zip(box, margins, strict=True)
    )
    return rows, columns


def align_box(box: Box, grid: int) -> Box:
    """Return the smallest box that holds `box` and whose edges lie at multiples of `grid` pixels."""
    rows, columns = (slice(extent.start // grid * grid, math.ceil(extent.stop / grid) * grid) for extent in box)
    return rows, columns


def enclose_boxes(first: Box, second: Box) -> Box:
    """Return the smallest box that holds both boxes."""
    rows, columns = (slice(min(a.start, b.start), max(a.stop, b.stop)) for a, b in zip(first, second, strict=True))
    return rows, columns


def intersect_boxes(first: Box, second: Box) -> Box:
    """Return the box that two boxes have in common. If they do not overlap, it has a side of 0 or less."""
    rows, columns = (slice(max(a.start, b.start), min(a.stop, b.stop)) for a, b in zip(first, second, strict=True))
    return rows, columns


def clip_box(box: Box, shape: tuple[int, int]) -> Box:
    """Return the part of a box that lies in a plane of this shape. A box outside it becomes the nearest edge pixels."""
    rows, columns = (
        slice(min(max(extent.start, 0), side - 1), min(max(extent.stop, 1), side))
        for extent, side in zip(box, shape, strict=True)
    )
    return rows, columns


def relative_box(box: Box, outer: Box) -> Box:
    """Return a box in coordinates that start at the corner of `outer`, to index an array that covers `outer`."""
    rows, columns = (slice(a.start - b.start, a.stop - b.start) for a, b in zip(box, outer, strict=True))
    return rows, columns
