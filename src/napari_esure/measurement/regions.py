"""The regions that are measured, whatever form the user gave them in.

A region has a label, which is a whole number other than 0. A *sheet* is an image of labels, with 0 for the background.
A label image is one sheet. Regions that overlap need several, and each then lies wholly on one of them.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Protocol, Self

import numpy as np

from napari_esure.data.array_types import Array, Key
from napari_esure.data.boxes import clip_box, cut_boxes, pad_box, relative_box
from napari_esure.data.stack import Box
from napari_esure.noise.autocorrelation import LONGEST_LAG

TILE_SIDE = 1024  # pixels; the largest box that is measured at once, which takes about 100 MB
# The footprints of labels that serve many planes are kept, up to this many pixels of their boxes, or about 300 MB.
MAX_CACHED_PIXELS = 2**23


class Regions(Protocol):
    """The regions in every plane of a stack."""

    @property
    def name(self) -> str:
        """What messages call the regions."""

    @property
    def varying_axes(self) -> tuple[int, ...]:
        """The positions of the stack's axes, other than Y and X, along which the regions change."""

    def read_sheets(self, plane: Key, box: Box) -> Iterator[Array]:
        """Yield a box of each sheet, as (y, x), for the plane that the key `plane` slices from the stack."""


@dataclass(frozen=True, eq=False)
class Footprint:
    """The pixels that the regions of one sheet cover in one tile of a plane.

    Attributes
    ----------
    box : Box
        The rectangle around those pixels, with a halo as wide as the noise is ever correlated.
    sheet : array of (y, x)
        The labels in that box.
    pixels : array of int
        The position of each pixel in the flattened box. Those of the halo are left out, as they are another tile's.
    labels : array of int
        The distinct labels of the pixels, in rising order.
    members : array of int
        For each pixel, the position of its label in `labels`.
    """

    box: Box
    sheet: Array
    pixels: Array
    labels: Array
    members: Array

    @classmethod
    def from_sheet(cls, sheet: Array, sheet_box: Box, tile: Box) -> Self | None:
        """Find the footprint in a tile, from a sheet that covers it and its halo. Return None if it has no region."""
        in_tile = relative_box(tile, sheet_box)
        is_covered = np.zeros(sheet.shape, bool)
        is_covered[in_tile] = sheet[in_tile] != 0
        rows = np.flatnonzero(is_covered.any(axis=1)).tolist()
        columns = np.flatnonzero(is_covered.any(axis=0)).tolist()
        if not rows:
            return None
        crop = _add_halo((slice(rows[0], rows[-1] + 1), slice(columns[0], columns[-1] + 1)), sheet.shape)
        cropped = np.array(sheet[crop])
        pixels = np.flatnonzero(is_covered[crop])
        labels, members = np.unique(cropped.ravel()[pixels], return_inverse=True)
        return cls(move_box(crop, (sheet_box[0].start, sheet_box[1].start)), cropped, pixels, labels, members)


class Footprints:
    """The footprints of some regions in each plane of a stack, found once for all planes that share them."""

    def __init__(self, regions: Regions, plane_shape: tuple[int, int]) -> None:
        self._regions = regions
        self._plane_shape = plane_shape
        self._tiles = cut_boxes(plane_shape, TILE_SIDE)
        self._cache: dict[tuple[object, ...], list[Footprint]] = {}
        self._cached_pixels = 0

    def in_plane(self, plane: Key) -> Iterator[Footprint]:
        """Yield the footprints of the plane that the key `plane` slices from the stack."""
        place = [plane[axis] for axis in self._regions.varying_axes]
        for number, tile in enumerate(self._tiles):
            name = (*place, number)
            yield from self._cache[name] if name in self._cache else self._find(name, plane, tile)

    def forget(self) -> None:
        """Drop the footprints that are kept, once their planes are done."""
        self._cache.clear()
        self._cached_pixels = 0

    def _find(self, name: tuple[object, ...], plane: Key, tile: Box) -> list[Footprint]:
        box = _add_halo(tile, self._plane_shape)
        candidates = (Footprint.from_sheet(sheet, box, tile) for sheet in self._regions.read_sheets(plane, box))
        footprints = [footprint for footprint in candidates if footprint is not None]
        # Planes come round in the same order each time. So a cache that dropped its oldest entry would never be hit.
        if self._cached_pixels < MAX_CACHED_PIXELS:
            self._cache[name] = footprints
            self._cached_pixels += sum(footprint.sheet.size for footprint in footprints)
        return footprints


def move_box(box: Box, offset: tuple[int, int]) -> Box:
    """Return a box that is moved by whole pixels along Y and X."""
    rows, columns = (slice(extent.start + step, extent.stop + step) for extent, step in zip(box, offset, strict=True))
    return rows, columns


def _add_halo(box: Box, shape: tuple[int, int]) -> Box:
    return clip_box(pad_box(box, (LONGEST_LAG, LONGEST_LAG)), shape)
