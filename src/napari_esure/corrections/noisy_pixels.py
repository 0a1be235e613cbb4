"""Pixels that are known to be noisier than their neighbours, as on an sCMOS sensor."""

from dataclasses import dataclass

from napari_esure.data.array_types import Array
from napari_esure.data.arrays import TINY, AnyArray, array_namespace, convert_like, pad_planes
from napari_esure.data.correction import Correction
from napari_esure.data.stack import Box
from napari_esure.noise.model import NoiseModel


@dataclass(frozen=True, eq=False, kw_only=True)
class NoisyPixels(Correction):
    """Each is drawn to its neighbours until it is as noisy as they are; so hardly at all where it is bright."""

    margin = (1, 1)
    name = "excess noise"

    noise: NoiseModel
    excess: Array  # each pixel's variance beyond the usual

    def apply(self, image: AnyArray, box: Box) -> AnyArray:
        xp = array_namespace(image)
        excess = convert_like(self.excess[box] / self.noise.sigma**2, image)
        is_known = xp.isfinite(image)
        trust = is_known / (1 + excess)
        sums = _sum_neighbours(xp.where(is_known, image, 0) * trust)
        weights = _sum_neighbours(trust)
        around = xp.where(weights > 0, sums / weights.clip(TINY, None), image)
        usual = (self.noise.std(around) / self.noise.sigma) ** 2
        return around + (image - around) * xp.sqrt(usual / (usual + excess + TINY))

    def describe(self) -> str:
        return "pixels with more noise than their neighbours"

    def __str__(self) -> str:
        return f"{self.describe()}, which count for less"


def _sum_neighbours(images: AnyArray) -> AnyArray:
    """Return the sum of each pixel's eight neighbours, of which the four nearer ones count twice."""
    padded = pad_planes(images, (1, 1), (1, 1))
    above_and_below = padded[..., :-2, :] + padded[..., 2:, :]
    columns = above_and_below + 2 * padded[..., 1:-1, :]
    return columns[..., :-2] + columns[..., 2:] + 2 * above_and_below[..., 1:-1]
