"""A map of σ, from how the finest detail compares with the model at each place."""

from collections.abc import Iterable
from dataclasses import replace

import numpy as np
from scipy import ndimage

from napari_esure.data.stack import Array, Box
from napari_esure.noise.estimation import blocks
from napari_esure.noise.estimation.blocks import SIDE, VARIANCE_RANGE, Bands
from napari_esure.noise.map import NoiseMap
from napari_esure.noise.model import NoiseModel

# All of these are empirical choices. The most cells along a side; the fewest blocks; and the widths,
# in cells, of the smoothings that are tried.
MOST_CELLS, FEWEST_BLOCKS, WIDTHS = 512, 100, (0.8, 1.2, 1.8, 2.7, 4, 6, 9, 14, 22)
MOST_IN_CELL = 4  # about this many blocks of a plane are kept for a large cell, which bounds the memory
# A block is textured if its coarser energy is this many times the fine energy around it, within the given cells.
TEXTURE_RATIO, TEXTURE_WIDTH = 1.7, 1.2
PRIOR_WEIGHT = 0.03  # of a cell without texture; where there is little else, it draws the map to the model
# A map counts if it predicts unseen cells better by this many standard errors (more where blocks are correlated), and
# the logarithm of σ varies by this much.
SIGNIFICANCE, LEAST_VARIATION = 2, 0.07
# Noise raises all frequencies alike. So the coarser energy must follow the map to at least this power, which the moiré
# of interpolation does not; and where the map is highest it must be about the fine energy, which a texture's exceeds.
LEAST_POWER, LOUDEST_QUANTILE, LEAST_BALANCE = 0.5, 0.8, 0.82
MOST_BALANCE = (0.1, 0.35), (1.16, 1.27)  # by the map's variation, since a little texture cannot explain a strong one
AMBIGUOUS_BALANCE, AMBIGUOUS_VARIATION = 1.5, 0.28  # a map this strong, that may be either, is worth a warning


class Places:
    """Collects the energies of blocks, over those that the model predicts."""

    def __init__(self, model: NoiseModel, shape: tuple[int, int]) -> None:
        self._model, self._cell = model, SIDE * -(-max(shape) // (SIDE * MOST_CELLS))
        self._grid = tuple(-(-side // self._cell) for side in shape)

    def noise_map(self, views: Iterable[tuple[Array, Array, Box]]) -> NoiseMap | None:
        """From windows, what shows their noise, and their places. None if the noise is the same everywhere."""
        cells, fine, coarser, weight = np.concatenate([np.empty((4, 0)), *(self._blocks(*view) for view in views)], 1)
        cells = cells.astype(int)
        if len(cells) < FEWEST_BLOCKS:
            return None

        def summed(values: Array) -> Array:
            return np.bincount(cells, values, np.prod(self._grid)).reshape(self._grid)

        # Blocks are judged by the noise around them, since their own would pick those in which it is high by chance.
        nearby = _smoothed(summed(weight * fine), summed(weight), TEXTURE_WIDTH).flat[cells]
        weight = weight * (coarser < TEXTURE_RATIO * nearby)
        sums, weights = summed(weight * fine), summed(weight)
        if np.count_nonzero(weight) < FEWEST_BLOCKS or not sums.any():
            return None
        misfits = {width: _unseen_misfit(sums, weights, width) for width in WIDTHS if width < max(self._grid) / 3}
        width = min(misfits, key=lambda each: misfits[each].sum(), default=0)
        if not width:
            return None
        mean = sums.sum() / weights.sum()
        gained = (weights * np.log(mean) + sums / mean - misfits[width])[weights > 0]
        variance = _smoothed(sums, weights, width).clip(mean / VARIANCE_RANGE)
        logs = np.log(variance.flat[cells])
        (spread, shared), _ = np.cov(logs, np.log(coarser + 1e-300).clip(logs.min() - 3), aweights=weight)
        loudest = weight * (logs >= np.quantile(logs[weight > 0], LOUDEST_QUANTILE))
        significance = SIGNIFICANCE * (1 + sum(map(abs, self._model.correlation.values())))
        is_real = (
            spread > (2 * LEAST_VARIATION) ** 2 and gained.sum() > significance * gained.std() * len(gained) ** 0.5
        )
        balance = loudest @ coarser / (loudest @ fine + 1e-300)
        if not (is_real and shared > LEAST_POWER * spread and balance > LEAST_BALANCE):
            return None
        most = np.interp(spread**0.5 / 2, *MOST_BALANCE)
        found = replace(NoiseMap.of(np.sqrt(variance)[None], self._cell), may_be_texture=balance > most)
        is_ambiguous = balance < AMBIGUOUS_BALANCE and spread > (2 * AMBIGUOUS_VARIATION) ** 2
        return found if is_ambiguous or not found.may_be_texture else None

    def _blocks(self, window: Array, detail: Array, box: Box) -> Array:
        """Of each: its cell, its fine and coarser energy, and a weight that is low where there are few photons."""
        rows, columns = (side // SIDE for side in window.shape)
        values, details = blocks.tiled(window), blocks.tiled(detail)
        y, x = (
            (part.start + SIDE * np.arange(n) + SIDE // 2) // self._cell
            for part, n in zip(box, (rows, columns), strict=True)
        )
        step = max((self._cell // SIDE) ** 2 // MOST_IN_CELL, 1) | 1  # odd, so that the rows take different columns
        ends = np.isin(values, [np.fmin.reduce(window, None), np.fmax.reduce(window, None)])
        known = np.isfinite((values + details).sum((1, 2))) & (ends.sum((1, 2)) <= 1)  # clipping narrows the noise
        known &= np.arange(len(known)) % step == 0
        brightness, model = values[known].mean((1, 2)), self._model
        expected = model.variance(brightness)
        energies = np.divide(Bands.of(model).energies(blocks.squared_dct(details[known])), expected + 1e-300)
        weight = (expected > model.sigma**2 / VARIANCE_RANGE) / (1 + model.skewness(brightness) ** 2)
        return np.vstack([np.add.outer(y * self._grid[1], x).ravel()[known], energies, weight])[:, weight > 0]


def _smoothed(sums: Array, weights: Array, width: float) -> Array:
    """Where there is little weight, the mean of a wider region takes over."""
    prior = PRIOR_WEIGHT * np.median(weights[weights > 0])
    wider = (
        sums.sum() / weights.sum()
        if width > max(sums.shape) / 4 or width > WIDTHS[-1]
        else _smoothed(sums, weights, 4 * width)
    )
    return np.asarray(
        (ndimage.gaussian_filter(sums, width) + prior * wider) / (ndimage.gaussian_filter(weights, width) + prior)
    )


def _unseen_misfit(sums: Array, weights: Array, width: float) -> Array:
    """The gamma deviance of each cell, as predicted by the cells of the other colour on a chessboard."""
    black = np.indices(sums.shape).sum(0) % 2 == 1
    if not (weights[black].any() and weights[~black].any()):
        return np.full(sums.shape, np.inf)
    predicted = np.where(black, *(_smoothed(sums * seen, weights * seen, width) for seen in (~black, black))) + 1e-300
    return np.asarray(weights * np.log(predicted) + sums / predicted)
