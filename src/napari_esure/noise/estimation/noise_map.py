"""Finding out whether the noise varies with position, and mapping its standard deviation σ if it does.

The trained noise estimator gives an interval for the variance in each cell, a square of 8 × 8 pixels. The noise model
gives the variance that the cell's brightness explains. The map is the square root of the first over the second,
smoothed across the plane.
"""

import logging
import math
from collections.abc import Iterable, Sequence

import numpy as np
from scipy import ndimage

from napari_esure.data.stack import Box
from napari_esure.noise.estimation.cell_size import CELL_SIDE
from napari_esure.noise.estimation.cells import PLAIN_WIDTH, CellEstimates, Interval
from napari_esure.noise.estimation.variance import VARIANCE_RANGE
from napari_esure.noise.map import NoiseMap
from napari_esure.noise.model import NoiseModel

logger = logging.getLogger(__name__)

# The RMS by which log σ must lie outside the cells' intervals, for a map to be needed. Noise that is the same
# everywhere gives up to 0.025, under any specimen.
MIN_UNEXPLAINED_RMS = 0.035
MAX_MAP_CELLS = 512  # along a side of the map, which bounds the memory; a larger plane gets larger cells
# The Gaussian smoothing of the map, in its cells. It is slight, since the regions that the estimator looks at overlap,
# and so its answer is smooth already.
SMOOTHING_SIGMA = 0.7
# Every cell of the map also counts a ratio of 1, with this fraction of a typical cell's weight. That ratio prevails
# only where nothing was measured.
FALLBACK_WEIGHT = 1e-3


def varies_with_position(cells: CellEstimates, model: NoiseModel) -> bool:
    """Return whether the variance differs between positions by more than brightness and uncertainty explain."""
    if cells.is_clipped.all():
        return False
    ratio = Interval(*(quantile[~cells.is_clipped] for quantile in _log_ratio(cells, model)))
    typical = np.median(ratio.median)
    # This is how far each cell's interval misses the typical ratio, and is 0 if the interval holds it.
    unexplained = np.clip(typical, ratio.low, ratio.high) - typical
    rms = float(np.sqrt(np.mean(unexplained**2)) / 2)  # log σ is half the log variance
    logger.debug("Across the plane, σ lies %.1f%% outside the estimator's intervals.", 100 * rms)
    return rms > MIN_UNEXPLAINED_RMS


def fit_noise_map(
    estimates: Iterable[tuple[CellEstimates, Sequence[Box]]], model: NoiseModel, shape: tuple[int, int]
) -> NoiseMap:
    """Fit a map of σ over the model's σ, as a weighted and smoothed mean of the cells' log ratios.

    Parameters
    ----------
    estimates
        Pairs of an answer of the estimator and a list of boxes. The boxes say where in the plane the windows (parts of
        the image) lie that the estimator was given.
    model
        The noise model, which gives σ by brightness.
    shape
        The height and the width of the plane, in pixels.
    """
    side = CELL_SIDE * math.ceil(max(shape) / (CELL_SIDE * MAX_MAP_CELLS))  # pixels, of a cell of the map
    map_shape = tuple(math.ceil(length / side) for length in shape)
    sums = np.zeros(map_shape)
    weights = np.zeros(map_shape)
    for cells, boxes in estimates:
        corners = np.array([[rows.start, columns.start] for rows, columns in boxes])
        top, left = corners[cells.window].T
        map_rows = (top + cells.row) // side
        map_columns = (left + cells.column) // side
        ratio = _log_ratio(cells, model)
        weight = np.maximum(ratio.high - ratio.low, PLAIN_WIDTH) ** -2  # so that a textured cell counts for little
        np.add.at(sums, (map_rows, map_columns), weight * ratio.median)
        np.add.at(weights, (map_rows, map_columns), weight)
    fallback = FALLBACK_WEIGHT * np.median(weights[weights > 0])
    smooth_sums = ndimage.gaussian_filter(sums, SMOOTHING_SIGMA)
    smooth_weights = ndimage.gaussian_filter(weights, SMOOTHING_SIGMA)
    log_ratio = smooth_sums / (smooth_weights + fallback)
    return NoiseMap.from_sigmas(np.exp(log_ratio / 2)[None], side)


def _log_ratio(cells: CellEstimates, model: NoiseModel) -> Interval:
    """Return the logarithm of each cell's variance over the model's."""
    floor = model.sigma**2 / VARIANCE_RANGE  # so that cells with next to no noise do not decide
    # Across an edge, the variance at the mean brightness is the mean variance only if the variance is linear in the
    # brightness. So the model's variance is averaged over the small squares around each cell.
    expected = model.variance(cells.levels).mean(axis=1) + floor
    return Interval(*(np.log((np.exp(quantile) + floor) / expected) for quantile in cells.log_variance))
