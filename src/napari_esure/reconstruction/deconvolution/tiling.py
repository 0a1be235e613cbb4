"""Tiles that overlap, and fade into one another. Out-of-focus light reaches too far for any halo to make them agree."""

import math

import numpy as np

from napari_esure.data.array_types import Array
from napari_esure.data.boxes import clip_box, cut_tiles, pad_box, relative_box
from napari_esure.data.stack import Box
from napari_esure.reconstruction.deconvolution.convolution import Convolution

TILE_BYTES = 1.6e9  # that a tile may take
VOXEL_BYTES = 64
COEFFICIENT_BYTES = 20  # for each coefficient of the blur
TILE_SIDES = (160, 640)  # pixels; the time for a pixel grows with the side
FADE = 32  # pixels, over which one tile passes into the next
HALOS = (32, 96)  # pixels; a halo is twice the radius of the PSF's core, within these bounds
CORE_SHARE = 0.9  # of the light in focus, that the core holds


def side_and_halo(psf: Array, planes: int) -> tuple[int, int]:
    """Return the longest side of a tile, and its halo."""
    halo = int(np.clip(2 * _core_radius(psf), *HALOS))
    size = VOXEL_BYTES * planes + COEFFICIENT_BYTES * Convolution.coefficients_a_pixel(psf, planes)
    return max(int(np.clip(math.sqrt(TILE_BYTES / size), *TILE_SIDES)), smallest_side(halo)), halo


def smallest_side(halo: int) -> int:
    """Return the side at which a tile keeps little more than its fades."""
    return 3 * halo + 2 * FADE


def _core_radius(psf: Array) -> int:
    focus = psf[np.unravel_index(psf.argmax(), psf.shape)[:-2]].astype(float)
    radii = np.abs(np.indices(focus.shape).T - np.array(focus.shape) // 2).max(-1).T
    return int(np.argmax(np.bincount(radii.ravel(), focus.ravel()).cumsum() >= CORE_SHARE * focus.sum()))


class Tiling:
    """The tiles of one plane or volume, all of one size. Their images must be added in order."""

    def __init__(self, shape: tuple[int, int], side: int, halo: int) -> None:
        self._shape = shape
        self._tiles = cut_tiles((slice(0, shape[0]), slice(0, shape[1])), side, halo + FADE // 2)
        self.boxes = [tile.read for tile in self._tiles]
        self._edges: dict[tuple[int, int, int], Array] = {}  # by their axis, and the corner of the tile that needs them

    def add(self, number: int, image: Array) -> tuple[Box, Array]:
        """What is finished now, and where."""
        kept = clip_box(pad_box(self._tiles[number].kept, (FADE // 2, FADE // 2)), self._shape)
        image, corner = image[..., *relative_box(kept, self.boxes[number])].copy(), [part.start for part in kept]
        for axis in (1, 0):
            lines = image.swapaxes(axis - 2, -1)
            if corner[axis]:
                earlier = self._edges.pop((axis, corner[0], corner[1]))
                lines[..., :FADE] += (earlier - lines[..., :FADE]) * np.linspace(1, 0, FADE + 2)[1:-1]
            if kept[axis].stop < self._shape[axis]:
                after = [kept[axis].stop - FADE if each == axis else corner[each] for each in (0, 1)]
                self._edges[axis, after[0], after[1]] = lines[..., -FADE:].copy()
                image = lines[..., :-FADE].swapaxes(axis - 2, -1)
        rows, columns = (slice(start, start + length) for start, length in zip(corner, image.shape[-2:], strict=True))
        return (rows, columns), image
