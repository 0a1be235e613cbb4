"""Correct the pixels that are known to be noisier than their neighbours, as on an sCMOS sensor.

Dark frames or a map of the noise say which they are. The network expects noise that changes smoothly over the plane,
so the excess of each such pixel is taken out before the network sees it.

Images may be NumPy arrays or tensors. `xp` is their library, and `convert_like` brings an array to their library and
device. A box is the rectangle of the plane that an image covers.
"""

from dataclasses import dataclass

from napari_esure.data.array_types import Array
from napari_esure.data.arrays import MIN_DENOMINATOR, AnyArray, array_namespace, convert_like, pad_planes
from napari_esure.data.correction import Correction
from napari_esure.data.stack import Box
from napari_esure.noise.model import NoiseModel


@dataclass(frozen=True, eq=False, kw_only=True)
class NoisyPixels(Correction):
    """A correction that draws each noisy pixel to the mean of its neighbours, until it is only as noisy as they are.

    A pixel's deviation from that mean is multiplied by ``sqrt(usual / (usual + excess))``, where both are variances.
    Where the image is bright, shot noise makes the usual variance large, and the pixel hardly changes.

    Attributes
    ----------
    noise
        The noise of an ordinary pixel.
    excess : array of (y, x)
        Each pixel's variance beyond the usual, in squared data units.
    """

    margin = (1, 1)  # the rows and columns around a pixel that its correction depends on
    name = "excess noise"

    noise: NoiseModel
    excess: Array

    def apply(self, image: AnyArray, box: Box) -> AnyArray:
        xp = array_namespace(image)
        # The excess and the usual variance are both in units of the variance at the mean brightness.
        excess = convert_like(self.excess[box] / self.noise.sigma**2, image)
        is_valid = xp.isfinite(image)
        # A neighbour that is noisy itself counts for less in the local mean.
        reliability = is_valid / (1 + excess)
        sums = _sum_neighbours(xp.where(is_valid, image, 0) * reliability)
        weights = _sum_neighbours(reliability)
        local_mean = xp.where(weights > 0, sums / weights.clip(MIN_DENOMINATOR, None), image)
        usual = (self.noise.std(local_mean) / self.noise.sigma) ** 2
        return local_mean + (image - local_mean) * xp.sqrt(usual / (usual + excess + MIN_DENOMINATOR))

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
