"""A map of σ, from how the estimator's cells compare with the noise model at each place."""

import logging
from collections.abc import Iterable, Sequence

import numpy as np
from scipy import ndimage

from napari_esure.data.stack import Box
from napari_esure.noise.estimation.blocks import VARIANCE_RANGE
from napari_esure.noise.estimation.cells import CELL, PLAIN_WIDTH, CellEstimates, Interval
from napari_esure.noise.map import NoiseMap
from napari_esure.noise.model import NoiseModel

logger = logging.getLogger(__name__)

# The RMS by which log σ must lie outside the cells' intervals. Even noise leaves up to 0.025, under any specimen.
MIN_UNEXPLAINED = 0.035
MAX_MAP_CELLS = 512  # along a side, which bounds the memory; a larger plane gets larger cells
SMOOTHING = 0.7  # cells; the estimator's blocks overlap, so its answer is smooth already
FALLBACK_WEIGHT = 1e-3  # of a typical cell; where nothing was measured, the model's own σ stands


def varies_with_position(reading: CellEstimates, model: NoiseModel) -> bool:
    """Return whether the variance differs from place to place by more than brightness and doubt explain."""
    if reading.is_clipped.all():
        return False
    ratio = Interval(*(quantile[~reading.is_clipped] for quantile in _log_ratio(reading, model)))
    typical = np.median(ratio.median)
    unexplained = np.clip(typical, ratio.low, ratio.high) - typical
    rms = float(np.sqrt(np.mean(unexplained**2)) / 2)
    logger.debug("From place to place, σ lies %.1f%% outside the estimator's intervals.", 100 * rms)
    return rms > MIN_UNEXPLAINED


def fit_noise_map(
    readings: Iterable[tuple[CellEstimates, Sequence[Box]]], model: NoiseModel, shape: tuple[int, int]
) -> NoiseMap:
    """Return the map of a plane of this shape. Each reading comes with the place of each of its windows."""
    side = CELL * -(-max(shape) // (CELL * MAX_MAP_CELLS))
    grid = tuple(-(-length // side) for length in shape)
    sums = np.zeros(grid)
    weights = np.zeros(grid)
    for reading, boxes in readings:
        top, left = np.array([[rows.start, columns.start] for rows, columns in boxes])[reading.window].T
        place = (top + reading.row) // side, (left + reading.column) // side
        ratio = _log_ratio(reading, model)
        weight = np.maximum(ratio.high - ratio.low, PLAIN_WIDTH) ** -2  # so that a textured cell counts for little
        np.add.at(sums, place, weight * ratio.median)
        np.add.at(weights, place, weight)
    fallback = FALLBACK_WEIGHT * np.median(weights[weights > 0])
    log_ratio = ndimage.gaussian_filter(sums, SMOOTHING) / (ndimage.gaussian_filter(weights, SMOOTHING) + fallback)
    return NoiseMap.of(np.exp(log_ratio / 2)[None], side)


def _log_ratio(reading: CellEstimates, model: NoiseModel) -> Interval:
    """Return the logarithm of each cell's variance over the model's."""
    floor = model.sigma**2 / VARIANCE_RANGE  # so that cells with next to no noise do not decide
    # Across an edge, the variance at the mean brightness is the mean variance only if the family is linear.
    expected = model.variance(reading.levels).mean(axis=1) + floor
    return Interval(*(np.log((np.exp(quantile) + floor) / expected) for quantile in reading.log_variance))
