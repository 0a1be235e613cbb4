"""Measure how far the residual of a denoised result (the input less the result) is from the noise model.

Under the right model the residual has the noise's variance, less the noise that the network let through, at every
brightness, position and frequency. A mismatch makes the estimated error unreliable, so `error.py` widens its interval
or withholds it. The residual is measured in small square blocks, the same as those in which noise is estimated.
"""

from typing import NamedTuple

import numpy as np

from napari_esure.data.array_types import Array
from napari_esure.noise.estimation import blocks
from napari_esure.noise.estimation.blocks import COARSER_BAND_SIZE, DCT_BLOCK_SIDE, FINE_BAND_SIZE, Bands
from napari_esure.noise.model import NoiseModel

# Blocks are compared in groups. Finer groups show a more local mismatch, but chance affects them more.
BRIGHTNESS_GROUPS = 8  # of equal size, from the darkest blocks to the brightest
REGION_SIDE = 5  # blocks, of the square regions that are compared for a mismatch by position

MIN_MISMATCH_BLOCKS = 100  # with fewer, no mismatch is measured; a judgement, since small groups differ by chance
# A mismatch up to this fraction of the noise's variance is not counted. Even with the right model, the detail that
# denoising loses gives up to 0.05.
USUAL_MISMATCH = 0.06


class _BlockMeans(NamedTuple):
    """One value for each block.

    Attributes
    ----------
    brightness : ndarray
        The mean of the result.
    region : ndarray
        A number that the blocks of one region share.
    observed_variance : ndarray
        The noise's variance as the residual shows it: its mean square, plus the noise that was let through.
    model_variance : ndarray
        The noise's variance as the model gives it.
    fine_excess, coarse_excess : ndarray
        The power of the residual beyond the model's, in two bands of discrete cosine transform (DCT) coefficients.
        The fine band has those in which noise most outweighs a specimen, and the coarse band has the next best.
    """

    brightness: Array
    region: Array
    observed_variance: Array
    model_variance: Array
    fine_excess: Array
    coarse_excess: Array


class ModelMismatch:
    """The blocks of one channel's residual so far, to be compared with its noise `model`."""

    def __init__(self, model: NoiseModel) -> None:
        self._model = model
        self._windows: list[_BlockMeans] = []
        self._next_region = 0

    def add(self, valid: Array, restored: Array, residual: Array, propagated: Array, variance: Array) -> None:
        """Add a window of some planes. All arrays are (plane, y, x), and only wholly `valid` blocks count.

        `propagated` is the noise that the network let through, and `variance` is the noise model's variance.
        """
        is_whole = blocks.cut_tiled(valid).all((1, 2))

        def block_means(image: Array) -> Array:
            return np.asarray(blocks.cut_tiled(image)[is_whole].mean((1, 2)))

        plane_count, height, width = valid.shape
        plane, row, column = (
            at.ravel()[is_whole] for at in np.indices([plane_count, height // DCT_BLOCK_SIDE, width // DCT_BLOCK_SIDE])
        )
        # Regions need only distinct numbers, not consecutive ones.
        region = self._next_region + (plane * height + row // REGION_SIDE) * width + column // REGION_SIDE
        self._next_region += valid.size  # which is more than any number that this window has used

        model_variance = block_means(variance)
        bands = Bands.for_noise(self._model)
        residual_power = blocks.squared_dct(blocks.cut_tiled(residual)[is_whole])

        def excess_in(band: Array) -> Array:
            band_power = bands.power[band].mean()
            excess = residual_power[:, band].mean(axis=1) - band_power * model_variance
            # A weak band is least certain and matters least, so its excess is relative to the spectrum's mean, 1.
            return np.asarray(excess / max(band_power, 1))

        self._windows.append(
            _BlockMeans(
                brightness=block_means(restored),
                region=region,
                observed_variance=block_means(residual**2) + block_means(propagated),
                model_variance=model_variance,
                fine_excess=excess_in(bands.ranking[:FINE_BAND_SIZE]),
                coarse_excess=excess_in(bands.ranking[FINE_BAND_SIZE : FINE_BAND_SIZE + COARSER_BAND_SIZE]),
            )
        )

    def measure(self) -> dict[str, float]:
        """Return the mismatch by "brightness", "place" and "frequency", or nothing if there are too few blocks.

        Each is a fraction of the noise's variance. The first two are standard deviations between groups of blocks:
        those of like brightness, and those of one region. The keys are words of a message to the user.
        """
        count = sum(len(window.brightness) for window in self._windows)
        if count < MIN_MISMATCH_BLOCKS:
            return {}
        means = _BlockMeans._make(np.concatenate(self._windows, axis=1))
        observed = means.observed_variance
        modelled = means.model_variance
        # The model is scaled to the observed total, so that only the differences between groups count.
        excess = (observed - modelled * observed.sum() / modelled.sum()) / modelled.mean()
        brightness_ranks = np.argsort(np.argsort(means.brightness))
        _, regions = np.unique(means.region, return_inverse=True)
        # The residual has less power than the noise in a band that the network lets through, so only an excess counts.
        band_excesses = [float(band.sum() / modelled.sum()) for band in (means.fine_excess, means.coarse_excess)]
        return {
            "brightness": _std_between_groups(excess, brightness_ranks * BRIGHTNESS_GROUPS // count),
            "place": _std_between_groups(excess, regions),
            "frequency": max(*band_excesses, 0),
        }


def _std_between_groups(values: Array, groups: Array) -> float:
    """Return the standard deviation of the groups' means beyond chance and `USUAL_MISMATCH`, by analysis of variance.

    The `values` have a mean of 0, and `groups` gives the number of each one's group.
    """
    sizes = np.bincount(groups)
    group_means = (np.bincount(groups, weights=values) / sizes)[groups]
    variance_within = np.sum((values - group_means) ** 2) / max(len(values) - len(sizes), 1)
    sampling_variance = variance_within * len(sizes) / len(values)
    return float(np.sqrt(max(np.mean(group_means**2) - sampling_variance - USUAL_MISMATCH**2, 0)))
