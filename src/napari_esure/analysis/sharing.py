"""What two planes have in common: their scene, their noise, or neither."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from napari_esure.data.array_types import Array
from napari_esure.noise.estimation import blocks
from napari_esure.noise.estimation.blocks import Bands
from napari_esure.noise.model import NoiseModel

# Empirical choices. Blocks enough to compare, and few enough to be quick; how many of like brightness are judged
# together; and the share with least texture that counts as flat.
MIN_BLOCKS, MAX_BLOCKS, BLOCKS_A_GROUP, FLAT_SHARE = 16, 8000, 200, 0.6
# σ² over the first is added to each variance, so that dark blocks do not get all the weight. The noise of the blocks'
# means is taken off this many times, so that chance does not pass for a change of scene.
FLOOR_DIVISOR, NOISE_ALLOWANCE = 4, 1.5


@dataclass(frozen=True)
class PlaneComparison:
    """The variance of the finest detail in each and in their difference, where the scene is flat."""

    first: float
    second: float
    difference: float
    scene_change: float  # 0 for the same scene, 1 for unrelated ones

    @property
    def noise_correlation(self) -> float:
        return (self.first + self.second - self.difference) / (2 * np.sqrt(self.first * self.second) + 1e-300)


def compare_planes(
    first: Sequence[Array], second: Sequence[Array], model: NoiseModel | None = None
) -> PlaneComparison | None:
    """None if the windows hold too few blocks to tell."""
    a, b = blocks.cut_overlapping([first, second], blocks.SIDE, MAX_BLOCKS)
    if len(a) < MIN_BLOCKS:
        return None
    bands = Bands.for_noise(model)
    (fine_a, coarser_a), (fine_b, coarser_b), (fine_apart, _) = (
        bands.energies(blocks.squared_dct(x)) for x in (a, b, a - b)
    )
    mean_a, mean_b = a.mean((1, 2)), b.mean((1, 2))
    # Texture is judged against blocks of like brightness, whose noise is alike.
    order, flat = np.argsort(mean_a + mean_b), np.zeros(len(a), bool)
    for group in np.array_split(order, max(len(a) // BLOCKS_A_GROUP, 1)):
        coarser = (coarser_a + coarser_b)[group]
        flat[group] = coarser <= np.quantile(coarser, FLAT_SHARE)
    weight = flat / (1 if model is None else model.variance(mean_a) + model.sigma**2 / FLOOR_DIVISOR + 1e-300)
    variances = [float(np.average(fine, weights=weight)) for fine in (fine_a, fine_b, fine_apart)]
    noise = fine_apart.mean() * bands.power[0] / blocks.SIDE**2
    change = max(np.var(mean_a - mean_b) - NOISE_ALLOWANCE * noise, 0) / (np.var(mean_a) + np.var(mean_b) + 1e-300)
    return PlaneComparison(*variances, float(change))  # type: ignore[call-arg]
