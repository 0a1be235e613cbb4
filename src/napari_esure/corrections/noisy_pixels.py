"""Pixels that are known to be noisier than their neighbours, as on an sCMOS sensor."""

from dataclasses import dataclass

import numpy as np
from scipy import ndimage

from napari_esure.data.correction import Correction
from napari_esure.data.stack import Array, Box
from napari_esure.noise.model import NoiseModel

_NEIGHBOURS = np.array([[1.0, 2, 1], [2, 0, 2], [1, 2, 1]])  # nearer ones count twice


@dataclass(frozen=True, eq=False, kw_only=True)
class NoisyPixels(Correction):
    """Each is drawn to its neighbours until it is as noisy as they are; so hardly at all where it is bright."""

    margin = (1, 1)
    name = "excess noise"

    noise: NoiseModel
    excess: Array  # each pixel's variance beyond the usual

    def apply(self, image: Array, box: Box) -> Array:
        excess = self.excess[box]
        known = np.isfinite(image)
        trust = known / (self.noise.sigma**2 + excess)
        sums, weights = (ndimage.convolve(a * trust, _NEIGHBOURS, mode="constant") for a in (np.nan_to_num(image), 1))
        around = np.where(weights > 0, sums / (weights + 1e-300), image)
        usual = self.noise.spread(around) ** 2
        return np.asarray(around + (image - around) * np.sqrt(usual / (usual + excess + 1e-300)))

    def describe(self) -> str:
        return "pixels with more noise than their neighbours"

    def __str__(self) -> str:
        return f"{self.describe()}, which count for less"
