"""Offsets that are the same in every plane: of each pixel, from dark frames, or of rows and columns, from the data."""

from dataclasses import dataclass

import numpy as np
from scipy import fft, ndimage

from napari_esure.data.correction import Correction
from napari_esure.data.stack import Array, Box
from napari_esure.noise.estimation.mad import NORMAL_MAD
from napari_esure.noise.model import number

# All of these are empirical choices. The side that a plane needs, for its lines to average; the steps between lines, in
# their own σ, that are cut as the specimen's edges; and the frequencies over which power is smoothed.
SMALLEST_SIDE, EDGE_CLIP, SMOOTHED = 48, 4, 15
# Offsets count if their variance is this many times what the halves of the lines disagree by, and their σ is within
# this range of the noise's. Larger ones are layers of the specimen.
LEAST_RATIO, SIZES = 3, (0.03, 3)
MOST_UNEVEN = 3.5  # the ratio of their power in the two finest quarters of the spectrum, which chance rarely passes


@dataclass(frozen=True, eq=False, kw_only=True)
class Offsets(Correction):
    offsets: Array  # they broadcast to a plane, and have a mean of zero
    kind: str

    def apply(self, image: Array, box: Box) -> Array:
        return np.asarray(
            image - self.offsets[*(p if n > 1 else slice(None) for p, n in zip(box, self.offsets.shape, strict=True))]
        )

    def __str__(self) -> str:
        return f"fixed {self.kind} offsets of σ = {number(self.offsets.std())}, which are removed"


def find_line_offsets(mean: Array, sigma: float) -> list[Offsets]:
    """In the mean of many planes, whose noise had this σ."""
    found = []
    for kind, image in (("column", mean), ("row", mean.T)):
        if min(mean.shape) >= SMALLEST_SIDE and (profile := _column_offsets(image, sigma)):
            offsets = profile[0][None] if kind == "column" else profile[0][:, None]
            found.append(Offsets(offsets=offsets, kind=kind, error=profile[1]))
    return found


def _column_offsets(image: Array, sigma: float) -> tuple[Array, float] | None:
    """Those that differ at random from column to column, by Wiener's filter; and the variance of what it leaves."""
    halves = np.array_split(np.ma.masked_invalid(np.diff(image, axis=1)), 2)
    steps = np.array([np.ma.median(half, axis=0).filled(0) for half in halves])
    limit = EDGE_CLIP * np.median(np.abs(steps)) / NORMAL_MAD
    top, bottom = fft.dct(np.pad(steps.clip(-limit, limit).cumsum(1), ((0, 0), (1, 0))), norm="ortho")
    shared, apart = (top + bottom) / 2, (top - bottom) / 2
    # Offsets fill the spectrum evenly, unlike a grating or a carrier.
    (lower, upper), chance = ([np.mean(part**2) for part in np.array_split(each, 4)[2:]] for each in (shared, apart))
    variance = (lower + upper - sum(chance)) / 2
    is_even = max(lower, upper) < MOST_UNEVEN * min(lower, upper)
    if not (is_even and LEAST_RATIO * np.mean(chance) < variance < (SIZES[1] * sigma) ** 2):
        return None
    total, scene = (ndimage.uniform_filter1d(each**2, SMOOTHED, mode="mirror") for each in (shared, apart))
    kept = variance / np.max([variance + scene, total / 2, shared**2 / EDGE_CLIP**2], 0)
    kept[0] = 0
    offsets = fft.idct(kept * shared, norm="ortho")
    return (offsets, float(variance * np.mean(1 - kept))) if offsets.std() > SIZES[0] * sigma else None
