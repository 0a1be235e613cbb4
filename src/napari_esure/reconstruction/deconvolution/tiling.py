"""Cut a large image into overlapping tiles for deconvolution, and blend their solutions together.

Each tile has the full depth of the volume. It is solved with a halo: a margin that is then thrown away. Out-of-focus
light reaches too far for any halo to make two tiles agree exactly, so they also fade into one another.
"""

import math

import numpy as np

from napari_esure.data.array_types import Array
from napari_esure.data.boxes import clip_box, cut_tiles, pad_box, relative_box
from napari_esure.data.stack import Box
from napari_esure.reconstruction.deconvolution.convolution import Convolution

# The size of a tile.
#
# Solving one tile may take about this many bytes of memory.
TILE_BYTES = 1.6e9
BYTES_PER_VOXEL = 64  # for the solver's copies of the image
BYTES_PER_COEFFICIENT = 20  # for the blur's cosine transforms
MIN_TILE_SIDE = 160  # pixels; a smaller tile would be nearly all overlap
MAX_TILE_SIDE = 640  # pixels; a larger tile takes longer for each of its pixels

# The overlap. A halo is twice the radius of the PSF's core. More hides the seams better, and takes longer.
#
# The core is the central square that holds this fraction of the PSF's flux in focus.
CORE_FRACTION = 0.9
MIN_HALO = 32  # pixels
MAX_HALO = 96  # pixels
FADE_WIDTH = 32  # pixels, over which one tile passes into the next


def choose_side_and_halo(psf: Array, depth: int) -> tuple[int, int]:
    """Return the longest side of a tile and the width of its halo, in pixels, for a volume of `depth` planes."""
    halo = int(np.clip(2 * _core_radius(psf), MIN_HALO, MAX_HALO))
    coefficients = Convolution.count_coefficients_per_pixel(psf, depth)
    bytes_per_pixel = BYTES_PER_VOXEL * depth + BYTES_PER_COEFFICIENT * coefficients
    side = int(np.clip(math.sqrt(TILE_BYTES / bytes_per_pixel), MIN_TILE_SIDE, MAX_TILE_SIDE))
    return max(side, min_tile_side(halo)), halo


def min_tile_side(halo: int) -> int:
    """Return the shortest side of a tile: a halo and a fade at each end, and the width of one more halo between."""
    return 3 * halo + 2 * FADE_WIDTH


def _core_radius(psf: Array) -> int:
    """Return the half side of the smallest central square that holds `CORE_FRACTION` of the flux in focus."""
    peak = np.unravel_index(psf.argmax(), psf.shape)
    focus = psf[peak[:-2]].astype(float)
    height, width = focus.shape
    y, x = np.indices(focus.shape)
    radii = np.maximum(np.abs(y - height // 2), np.abs(x - width // 2))
    enclosed_flux = np.bincount(radii.ravel(), weights=focus.ravel()).cumsum()
    return int(np.argmax(enclosed_flux >= CORE_FRACTION * focus.sum()))


class Tiling:
    """The tiles of one plane or volume, all of one size.

    Parameters
    ----------
    shape : tuple of int
        The height and width of the image.
    side, halo : int
        The longest side of a tile and the width of its halo, in pixels.

    Attributes
    ----------
    boxes : list of Box
        The rows and columns that are solved for each tile, with its halo.
    """

    def __init__(self, shape: tuple[int, int], side: int, halo: int) -> None:
        self._shape = shape
        height, width = shape
        self._tiles = cut_tiles((slice(0, height), slice(0, width)), side, halo + FADE_WIDTH // 2)
        self.boxes = [tile.read for tile in self._tiles]
        # Strips that wait to be blended with a later tile, by the axis of the fade and the corner of that tile.
        self._strips: dict[tuple[int, tuple[int, ...]], Array] = {}

    def blend(self, number: int, image: Array) -> tuple[Box, Array]:
        """Take the solution of a tile, as (..., y, x), and return the box that is now finished and its pixels.

        Tiles must come in the order of `boxes`. Each fades in from those to its left and above it. Its own right and
        bottom strips are held back for the tiles that follow.
        """
        kept = clip_box(pad_box(self._tiles[number].kept, (FADE_WIDTH // 2, FADE_WIDTH // 2)), self._shape)
        image = image[..., *relative_box(kept, self.boxes[number])].copy()
        corner = tuple(part.start for part in kept)
        fade_out = np.linspace(1, 0, FADE_WIDTH + 2)[1:-1]
        for axis in (1, 0):  # along x, and then along y
            lines = image.swapaxes(axis - 2, -1)  # a view, with this axis last
            if corner[axis] > 0:
                earlier = self._strips.pop((axis, corner))
                lines[..., :FADE_WIDTH] += (earlier - lines[..., :FADE_WIDTH]) * fade_out
            if kept[axis].stop < self._shape[axis]:
                next_corner = list(corner)
                next_corner[axis] = kept[axis].stop - FADE_WIDTH
                self._strips[axis, tuple(next_corner)] = lines[..., -FADE_WIDTH:].copy()
                image = lines[..., :-FADE_WIDTH].swapaxes(axis - 2, -1)
        top, left = corner
        height, width = image.shape[-2:]
        return (slice(top, top + height), slice(left, left + width)), image
