"""Tiles that overlap, and fade into one another. Out-of-focus light reaches too far for any halo to make them agree."""

import itertools
import math
from typing import NamedTuple

import numpy as np

from napari_esure.data.sampling import within
from napari_esure.data.stack import Array, Box
from napari_esure.reconstruction.blur.convolution import Convolution

# A tile may take so many bytes, at about these for each voxel and each coefficient of the blur. Its side is bounded, as
# the time for a pixel grows with it.
TILE_BYTES, VOXEL_BYTES, COEFFICIENT_BYTES, TILE_SIDES = 1.6e9, 64, 20, (160, 640)
# Judgements, in pixels. A halo is twice the radius that holds a share of the light in focus.
FADE, HALOS, CORE_SHARE = 32, (32, 96), 0.9


def side_and_halo(psf: Array, planes: int) -> tuple[int, int]:
    halo = int(np.clip(2 * _core_radius(psf), *HALOS))
    size = VOXEL_BYTES * planes + COEFFICIENT_BYTES * Convolution.coefficients_a_pixel(psf, planes)
    return max(int(np.clip(math.sqrt(TILE_BYTES / size), *TILE_SIDES)), 3 * halo + 2 * FADE), halo


def _core_radius(psf: Array) -> int:
    focus = psf[np.unravel_index(psf.argmax(), psf.shape)[:-2]].astype(float)
    radii = np.abs(np.indices(focus.shape).T - np.array(focus.shape) // 2).max(-1).T
    return int(np.argmax(np.bincount(radii.ravel(), focus.ravel()).cumsum() >= CORE_SHARE * focus.sum()))


class _Cut(NamedTuple):
    solved: slice
    kept: slice  # with the fade into the next


class Tiling:
    """The tiles of one plane or volume, all of one size. Their images must be added in order."""

    def __init__(self, shape: tuple[int, int], side: int, halo: int) -> None:
        self._shape, self._cuts = shape, [*itertools.product(*(_cuts(length, side, halo) for length in shape))]
        self.boxes: list[Box] = [(rows.solved, columns.solved) for rows, columns in self._cuts]
        self._edges: dict[tuple[int, int, int], Array] = {}  # by their axis, and the corner of the tile that needs them

    def add(self, number: int, image: Array) -> tuple[Box, Array]:
        """What is finished now, and where."""
        kept = self._cuts[number][0].kept, self._cuts[number][1].kept
        image, corner = image[..., *within(kept, self.boxes[number])].copy(), [part.start for part in kept]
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


def _cuts(length: int, side: int, halo: int) -> list[_Cut]:
    overlap = 2 * halo + FADE
    count = 1 if length <= side else math.ceil((length - overlap) / (side - overlap))
    size = math.ceil((length + (count - 1) * overlap) / count)
    starts = np.linspace(0, length - size, count).astype(int).tolist()
    fades = [(start + size + after - FADE) // 2 for start, after in itertools.pairwise(starts)]
    kept = map(slice, [0, *fades], [*(fade + FADE for fade in fades), length])
    return [_Cut(slice(start, start + size), part) for start, part in zip(starts, kept, strict=True)]
