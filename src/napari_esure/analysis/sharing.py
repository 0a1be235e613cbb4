"""Measure what two planes have in common: their scene, their noise, or neither.

Both are cut into the same small blocks. The finest detail of the flat blocks is mostly noise, so its variance in each
plane and in their difference gives the correlation of the noise. The means of the blocks are mostly scene, so they show
how much that has changed. This decides whether neighbouring planes, second exposures and colours are independent.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from napari_esure.data.array_types import Array
from napari_esure.noise.estimation import blocks
from napari_esure.noise.estimation.blocks import Bands
from napari_esure.noise.model import NoiseModel

# All the values are empirical.
MIN_COMPARED_BLOCKS = 16  # fewer are too few to tell anything
MAX_COMPARED_BLOCKS = 8000  # about this many are used at most, for speed
# Flat blocks are chosen within groups of this many, which are of similar brightness and so have similar noise.
BLOCKS_PER_GROUP = 200
# This fraction of each group, the blocks with the least texture, counts as flat.
FLAT_FRACTION = 0.6
# A block is weighted by 1 / (its variance + σ² / this), so that dark blocks do not get all the weight. Here σ² is the
# noise's variance at the mean brightness.
VARIANCE_FLOOR_DIVISOR = 4
# Noise alone makes the blocks' means differ between two planes. This multiple of that variance is subtracted, so that
# noise does not pass for a change of scene. A larger multiple would overlook more real change.
MEAN_NOISE_ALLOWANCE = 1.5


@dataclass(frozen=True)
class PlaneComparison:
    """How two planes compare.

    Attributes
    ----------
    first, second, difference
        The variance of the finest detail where the scene is flat: in each plane, and in their difference.
    scene_change
        0 for the same scene, and 1 for unrelated ones.
    """

    first: float
    second: float
    difference: float
    scene_change: float

    @property
    def noise_correlation(self) -> float:
        """The correlation coefficient of the two planes' finest detail."""
        return (self.first + self.second - self.difference) / (2 * np.sqrt(self.first * self.second) + 1e-300)


def compare_planes(
    first: Sequence[Array], second: Sequence[Array], model: NoiseModel | None = None
) -> PlaneComparison | None:
    """Compare matching windows of two planes.

    Parameters
    ----------
    first, second : sequence of arrays of (y, x)
        The windows, with NaN at invalid pixels.
    model
        The noise of the first, if it is known. Otherwise it is taken to be white, and the same at any brightness.

    Returns
    -------
    PlaneComparison or None
        None if the windows hold too few blocks to tell.
    """
    a, b = blocks.cut_overlapping([first, second], blocks.DCT_BLOCK_SIDE, MAX_COMPARED_BLOCKS)
    if len(a) < MIN_COMPARED_BLOCKS:
        return None
    # A block's DCT coefficients fall into a fine band, where noise most outweighs a specimen, and a coarser band.
    bands = Bands.for_noise(model)
    fine_a, coarser_a = bands.energies(blocks.squared_dct(a))
    fine_b, coarser_b = bands.energies(blocks.squared_dct(b))
    fine_difference, _ = bands.energies(blocks.squared_dct(a - b))
    mean_a = a.mean((1, 2))
    mean_b = b.mean((1, 2))

    weights = _mark_flat_blocks(brightness=mean_a + mean_b, texture=coarser_a + coarser_b).astype(float)
    if model is not None:
        weights = weights / (model.variance(mean_a) + model.sigma**2 / VARIANCE_FLOOR_DIVISOR + 1e-300)

    # The first coefficient is the block's mean, and `power` is the noise's relative power in each coefficient.
    noise_of_means = fine_difference.mean() * bands.power[0] / blocks.DCT_BLOCK_SIDE**2
    change_of_means = max(np.var(mean_a - mean_b) - MEAN_NOISE_ALLOWANCE * noise_of_means, 0)
    return PlaneComparison(
        first=float(np.average(fine_a, weights=weights)),
        second=float(np.average(fine_b, weights=weights)),
        difference=float(np.average(fine_difference, weights=weights)),
        scene_change=float(change_of_means / (np.var(mean_a) + np.var(mean_b) + 1e-300)),
    )


def _mark_flat_blocks(brightness: Array, texture: Array) -> Array:
    """Return which blocks have little texture, judged against blocks of like brightness, whose noise is alike."""
    is_flat = np.zeros(len(brightness), bool)
    group_count = max(len(brightness) // BLOCKS_PER_GROUP, 1)
    for group in np.array_split(np.argsort(brightness), group_count):
        is_flat[group] = texture[group] <= np.quantile(texture[group], FLAT_FRACTION)
    return is_flat
