"""Gains that repeat across the sensor, as under a Bayer mosaic or with interleaved amplifiers. They are signal."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy import ndimage

from napari_esure.data.correction import Correction
from napari_esure.data.stack import Array, Box

# In rows and columns: Bayer and interlacing, amplifier taps, and the larger mosaics (quad Bayer and X-Trans).
PERIODS = (2, 2), (1, 3), (1, 4), (4, 1), (1, 8), (8, 1), (4, 4), (1, 16), (16, 1), (6, 6)
DECOYS = 5, 7, 11, 13, 17, 19  # they share no factor with those; the three nearest are used
# The rest are empirical choices. A pattern counts if its RMS is over this many σ, and its variance this many times what
# chance gives; a longer period must explain the last share more than a shorter one.
FAINTEST, LEAST_OVER_CHANCE, LEAST_MORE = 0.1, 15, 1.15
# Pixels that are looked at, and the fewest for each place in the pattern; the quantile at which a spike is cut; and the
# range of the gains, which only a flat scene would leave.
MOST_PIXELS, FEWEST_A_PHASE, SPIKE_QUANTILE, GAINS = 80_000, 200, 0.99, (0.15, 4)


@dataclass(frozen=True, eq=False, kw_only=True)
class PeriodicGain(Correction):
    is_undone = True

    gains: Array
    offsets: Array

    def apply(self, image: Array, box: Box) -> Array:
        return np.asarray((image - _tiled(self.offsets, box)) / _tiled(self.gains, box))

    def undo(self, image: Array, box: Box) -> Array:
        return np.asarray(image * _tiled(self.gains, box) + _tiled(self.offsets, box))

    @property
    def period(self) -> tuple[int, int]:
        return len(self.gains), self.gains.shape[1]

    def __str__(self) -> str:
        return "a pattern of gains that repeats every {} × {} pixels, which is kept".format(*self.period)


def _tiled(pattern: Array, box: Box) -> Array:
    return pattern[np.ix_(*(np.arange(p.start, p.stop) % n for p, n in zip(box, pattern.shape, strict=True)))]


def find_periodic_gain(windows: Sequence[Array], boxes: Sequence[Box], sigma: float) -> PeriodicGain | None:
    parts = [*zip(windows, boxes, strict=True)][: max(MOST_PIXELS // windows[0].size, 1)]
    if len(window := windows[0]) > (rows := MOST_PIXELS // window.shape[1]):
        top, (y, x) = (len(window) - rows) // 2, boxes[0]
        parts = [(window[top : top + rows], (slice(y.start + top, y.start + top + rows), x))]
    best, explained = None, (FAINTEST * sigma) ** 2 / LEAST_MORE
    for period in PERIODS:
        pixels = np.concatenate([_pixels(*part, period) for part in parts], 1)
        count, places, (smooth, detail) = math.prod(period), pixels[:2].astype(int), pixels[2:]
        if len(detail) < FEWEST_A_PHASE * count:
            continue
        detail = np.clip(detail, *(2 * np.quantile(detail, [1 - SPIKE_QUANTILE, SPIKE_QUANTILE])))
        means = _means(phase := _phases(places, period), detail, count)
        if means.var() < LEAST_MORE * explained:
            continue
        # Edges and noise give some pattern at any period, so it is held against periods that no sensor has.
        nearest = sorted(DECOYS, key=lambda other: abs(other - max(period)))[:3]
        decoys = [tuple(other if length > 1 else 1 for length in period) for other in nearest]
        chance = np.mean([_means(_phases(places, d), detail, n := math.prod(d)).var() / (n - 1) for d in decoys])
        if means.var() / (count - 1) > LEAST_OVER_CHANCE * chance:
            # The noise of the local mean is in no pixel's detail, so it lowers each slope alike, and does no harm.
            level = smooth.mean()
            slopes = _means(phase, (smooth - level) * (detail - means[phase]), count) / (smooth.var() + sigma**2 / 4)
            gains = np.clip(1 + slopes - slopes.mean(), *GAINS)
            offsets = means - means.mean() + (1 - gains) * level
            best, explained = PeriodicGain(gains=gains.reshape(period), offsets=offsets.reshape(period)), means.var()
    return best


def _pixels(window: Array, box: Box, period: tuple[int, int]) -> Array:
    """For each: its row and column, its local mean, and the rest."""
    smooth = window
    for axis, length in enumerate(period):
        weights = np.convolve(np.ones(max(length, 2)), np.ones(max(length, 2)))
        smooth = ndimage.convolve1d(smooth, weights / weights.sum(), axis, mode="constant", cval=np.nan)
    return np.stack([*np.mgrid[box], smooth, window - smooth])[:, np.isfinite(smooth)]


def _phases(places: Array, period: Sequence[int]) -> Array:
    return np.asarray(places[0] % period[0] * period[1] + places[1] % period[1])


def _means(phase: Array, values: Array, count: int) -> Array:
    return np.asarray(np.bincount(phase, values, count) / np.bincount(phase, minlength=count).clip(1))
