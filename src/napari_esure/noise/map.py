"""A map of noise that varies with position, as after flat-fielding, stitching or parallel imaging.

The noise model gives the standard deviation σ by brightness, and the map multiplies it by a factor at each pixel.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from napari_esure.data.array_types import Array
from napari_esure.data.boxes import clip_box
from napari_esure.data.channel import Index
from napari_esure.data.stack import Box

DESCRIBED_QUANTILES = (0.01, 0.99)  # the range of the factors that users are told, which a few outliers do not widen


@dataclass(frozen=True, eq=False)
class NoiseMap:
    """The factor by which σ exceeds the noise model's, across a plane.

    Attributes
    ----------
    factors
        The factors, as (component, y, x), with a mean square of 1. A component is a colour, or the real or imaginary
        part of complex data. A map of one component serves them all.
    cell_side
        The side, in pixels, of a cell, which is the square that one factor stands for.
    may_be_texture
        Whether the variation may be the specimen's texture, in which case the map is not to be used.
    """

    factors: Array
    cell_side: int = 1
    may_be_texture: bool = False

    @classmethod
    def from_sigmas(cls, sigmas: Array, cell_side: int = 1) -> Self:
        """Make a map from standard deviations in any units, which have the shape (component, y, x)."""
        rms = np.sqrt(np.mean(sigmas**2, (1, 2), keepdims=True))
        return cls((sigmas / rms).astype(np.float32), cell_side)

    def crop(self, box: Box) -> Array:
        """Return the factor of each pixel in a box (a slice of rows and one of columns), as (component, y, x).

        The factors are interpolated linearly between the centres of the cells. Where the box reaches beyond the plane,
        the factors at the plane's edge are repeated.
        """
        if self.cell_side == 1 and clip_box(box, self.factors.shape[1:]) == box:
            return self.factors[:, *box]
        rows, columns = box
        along_y = self._interpolate(self.factors, rows, axis=1)
        return self._interpolate(along_y, columns, axis=2)

    def crop_planes(self, indices: Sequence[Index], box: Box) -> Array:
        """Return the factors in a box of some planes as (plane, component, y, x). One plane may stand for all."""
        return self.crop(box)[None]

    def crop_component(self, component: int, box: Box) -> Array:
        """Return the factors of one component in a box, as (y, x). A map of one component gives its own for any."""
        return np.asarray(self.crop(box)[component % len(self.factors)])

    def _interpolate(self, factors: Array, pixels: slice, axis: int) -> Array:
        """Interpolate along one axis, from one value for each cell to one for each of these pixels."""
        last = factors.shape[axis] - 1
        pixel_centres = np.arange(pixels.start, pixels.stop) + 0.5
        positions = (pixel_centres / self.cell_side - 0.5).clip(0, last)
        before = positions.astype(int)
        after = np.minimum(before + 1, last)
        fraction = (positions % 1).astype(np.float32)
        if axis == 1:
            fraction = fraction[:, None]
        return factors.take(before, axis) * (1 - fraction) + factors.take(after, axis) * fraction

    def __str__(self) -> str:
        low, high = np.quantile(self.factors, DESCRIBED_QUANTILES)
        return f"σ that varies with position, from {low:.2f} to {high:.2f} times its mean"
