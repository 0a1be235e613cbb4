"""Holding a result's residual against the noise model, by brightness, place and frequency.

Under the right model the residual has the noise's variance, less what the network passed, wherever one looks.
"""

from dataclasses import dataclass, field

import numpy as np

from napari_esure.data.array_types import Array
from napari_esure.noise.estimation import blocks
from napari_esure.noise.estimation.blocks import COARSER, FINE, SIDE, Bands
from napari_esure.noise.model import NoiseModel

LEVELS = 8  # groups of brightness
PLACE_SIDE = 5  # blocks
MIN_BLOCKS = 100  # that are judged
UNEVEN_ERROR = 0.06  # of the variance; with the right model, lost detail made photographs vary by up to 0.05


@dataclass
class ModelMismatch:
    """Collects blocks of a channel's first component. Each figure is an RMS share of the variance, beyond chance."""

    model: NoiseModel
    _rows: list[Array] = field(default_factory=list)
    _places: int = 0  # the numbers that have been given to places so far

    def add(self, valid: Array, *terms: Array) -> None:
        """Add some planes of one size. All arrays are (plane, y, x)."""
        restored, residual, passed, variance = terms
        known = blocks.cut_tiled(valid).all((1, 2))
        brightness, squares, passeds, variances = (
            blocks.cut_tiled(image)[known].mean((1, 2)) for image in (restored, residual**2, passed, variance)
        )
        count, height, width = valid.shape
        plane, y, x = (at.ravel()[known] for at in np.indices([count, height // SIDE, width // SIDE]))
        place = self._places + (plane * height + y // PLACE_SIDE) * width + x // PLACE_SIDE
        self._places += valid.size
        ranked = Bands.for_noise(self.model)
        power, order = ranked.power, ranked.ranking
        detail = blocks.squared_dct(blocks.cut_tiled(residual)[known])
        excesses = []
        for band in (order[:FINE], order[FINE : FINE + COARSER]):
            band_power = power[band].mean()
            excess = detail[:, band].mean(1) - band_power * variances
            # Where the spectrum is weak it is least certain and matters least, so the excess is held against the mean.
            excesses.append(excess / max(band_power, 1))
        self._rows.append(np.stack([brightness, place, squares + passeds, variances, *excesses]))

    def figures(self) -> dict[str, float]:
        brightness, place, seen, variance, *excesses = np.concatenate([np.empty((6, 0)), *self._rows], 1)
        if len(seen) < MIN_BLOCKS:
            return {}
        level = np.argsort(np.argsort(brightness)) * LEVELS // len(seen)
        excess = (seen - variance * seen.sum() / variance.sum()) / variance.mean()
        groups = {"brightness": level, "place": np.unique(place, return_inverse=True)[1]}
        figures = {name: _between(excess, numbers) for name, numbers in groups.items()}
        # A band may hold less than the noise, where the network passes it, but never more.
        largest = max(float(band.sum() / variance.sum()) for band in excesses)
        return figures | {"frequency": max(largest, 0)}


def _between(values: Array, groups: Array) -> float:
    """The standard deviation of the groups' means, by the analysis of variance, beyond what is usual."""
    counts = np.bincount(groups)
    means = (np.bincount(groups, values) / counts)[groups]
    chance = np.sum((values - means) ** 2) / max(len(values) - len(counts), 1) * len(counts) / len(values)
    return float(np.sqrt(max(np.mean(means**2) - chance - UNEVEN_ERROR**2, 0)))
