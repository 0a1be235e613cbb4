"""Gains that repeat across the sensor, as under a Bayer mosaic or with interleaved amplifiers. They are signal."""

import logging
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from scipy import ndimage

from napari_esure.corrections.detail import cut_blocks
from napari_esure.corrections.evidence import SIGNIFICANT, SUGGESTIVE, Evidence, Finding
from napari_esure.corrections.observation import Observation
from napari_esure.data.array_types import Array
from napari_esure.data.arrays import AnyArray, convert_like
from napari_esure.data.correction import Correction
from napari_esure.data.stack import Box

logger = logging.getLogger(__name__)

BAYER = (2, 2)
# In rows and columns: Bayer and interlacing, amplifier taps, and the larger mosaics (quad Bayer and X-Trans).
PERIODS = BAYER, (1, 3), (1, 4), (4, 1), (1, 8), (8, 1), (4, 4), (1, 16), (16, 1), (6, 6)
DECOYS = 5, 7, 11, 13, 17, 19  # periods that share no factor with those
MIN_PATTERN = 0.1  # its RMS in σ; a fainter one does no harm
SIEVE_FRACTION = 0.25  # of that variance must show in the plain means of the phases, which the scene disturbs a little
MIN_IMPROVEMENT = 1.15  # the variance that a longer period must explain, over that of a shorter one
MAX_PIXELS = 80_000  # that are looked at, for speed
MIN_PIXELS_PER_PHASE = 200  # for a gain to be fitted
SPIKE_QUANTILE = 0.99  # detail is cut at twice this quantile, so that hot pixels make no pattern
MIN_GAIN = 0.15  # no sensor has a lower one
MAX_GAIN = 4  # nor a higher one
CELL_SIDE = 4  # pixels; the pattern is looked for in each such cell
MAX_MISSING_FRACTION = 0.03  # of the cells; chance makes up to 2.3% seem to lack it


@dataclass(frozen=True, eq=False, kw_only=True)
class PeriodicGain(Correction):
    is_undone = True
    name = "periodic-gain"

    gains: Array
    offsets: Array

    def apply(self, image: AnyArray, box: Box) -> AnyArray:
        return (image - _tile(self.offsets, box, image)) / _tile(self.gains, box, image)

    def undo(self, image: AnyArray, box: Box) -> AnyArray:
        return image * _tile(self.gains, box, image) + _tile(self.offsets, box, image)

    @property
    def period(self) -> tuple[int, int]:
        return self.gains.shape[0], self.gains.shape[1]

    def describe(self) -> str:
        return "a pattern of gains that repeats every {} × {} pixels".format(*self.period)

    def __str__(self) -> str:
        return f"{self.describe()}, which is kept"


class _Pixels(NamedTuple):
    rows: Array
    columns: Array
    brightness: Array  # the mean over a period
    detail: Array  # the rest

    def phases(self, period: Sequence[int]) -> Array:
        """Return each pixel's place in a period. Looking it up is several times as quick as dividing."""
        of_rows = np.arange(self.rows.max() + 1) % period[0] * period[1]
        of_columns = np.arange(self.columns.max() + 1) % period[1]
        return np.asarray(of_rows[self.rows] + of_columns[self.columns])

    def fold(self, values: Array, period: Sequence[int]) -> Array:
        """Return the mean of these values at each phase of a period."""
        phases = self.phases(period)
        count = math.prod(period)
        return np.asarray(np.bincount(phases, values, count) / np.bincount(phases, minlength=count).clip(1))


def find_periodic_gain(seen: Observation) -> Iterator[Finding]:
    """Yield the pattern that explains most, if it lowers the noise and covers the field."""
    parts = _limit_pixels(seen.windows, seen.boxes)
    best = None
    min_variance = (MIN_PATTERN * seen.noise.sigma) ** 2
    for period in PERIODS:
        if _variance_of_phases(parts, period) < SIEVE_FRACTION * min_variance:
            continue
        pixels = _split_pixels(parts, period)
        if len(pixels.detail) < MIN_PIXELS_PER_PHASE * math.prod(period):
            continue
        limits = 2 * np.quantile(pixels.detail, [1 - SPIKE_QUANTILE, SPIKE_QUANTILE])
        pixels = pixels._replace(detail=pixels.detail.clip(*limits))
        variance = pixels.fold(pixels.detail, period).var()
        if variance < min_variance or not _is_beyond_chance(pixels, period):
            continue
        gain = replace(_fit_gains(pixels, period, seen.noise.sigma), component=seen.component)
        evidence = _judge(gain, parts)
        if evidence.shows_fault:
            best = Finding(gain, evidence)
            min_variance = MIN_IMPROVEMENT * variance
        else:  # The result holds the pattern either way, so the user has nothing to decide.
            logger.debug("%s: left to the network; %s", gain.describe(), evidence.reason)
    if best is not None:
        yield best


def _limit_pixels(windows: Sequence[Array], boxes: Sequence[Box]) -> list[tuple[Array, Box]]:
    """Return the first windows, or the middle rows of the first."""
    window = windows[0]
    rows = MAX_PIXELS // window.shape[1]
    if len(window) <= rows:
        return list(zip(windows, boxes, strict=True))[: MAX_PIXELS // window.size]
    top = (len(window) - rows) // 2
    y, x = boxes[0]
    return [(window[top : top + rows], (slice(y.start + top, y.start + top + rows), x))]


def _variance_of_phases(parts: Sequence[tuple[Array, Box]], period: tuple[int, int]) -> float:
    """Return the variance between the plain means of a period's phases. It takes a twentieth of a search's time."""
    sums = np.zeros(period)
    counts = np.zeros(period)
    for window, box in parts:
        rows, columns = (
            np.eye(length)[np.arange(part.start, part.stop) % length] for part, length in zip(box, period, strict=True)
        )
        is_known = np.isfinite(window)
        sums += rows.T @ np.where(is_known, window, 0) @ columns
        counts += rows.T @ is_known @ columns
    return float(np.var(sums / counts.clip(1)))


def _tile(pattern: Array, box: Box, like: AnyArray) -> AnyArray:
    """Repeat a pattern over a box, on the device of an image."""
    rows, columns = (
        convert_like(np.arange(part.start, part.stop) % length, like)
        for part, length in zip(box, pattern.shape, strict=True)
    )
    return convert_like(pattern, like)[:, columns][rows]


def _smooth(window: Array, period: tuple[int, int]) -> Array:
    """Return the mean over a period, with NaN at the borders."""
    for axis, length in enumerate(period):
        flat = np.ones(max(length, 2))
        triangle = np.convolve(flat, flat)
        window = ndimage.convolve1d(window, triangle / triangle.sum(), axis, mode="constant", cval=np.nan)
    return window


def _split_pixels(parts: Sequence[tuple[Array, Box]], period: tuple[int, int]) -> _Pixels:
    tables = []
    for window, (rows, columns) in parts:
        smooth = _smooth(window, period)
        is_known = np.isfinite(smooth)
        y, x = np.nonzero(is_known)
        brightness = smooth[is_known]
        tables.append((y + rows.start, x + columns.start, brightness, window[is_known] - brightness))
    return _Pixels(*map(np.concatenate, zip(*tables, strict=True)))


def _is_beyond_chance(pixels: _Pixels, period: tuple[int, int]) -> bool:
    """Hold a pattern against the three nearest periods that no sensor has, as edges and noise give some at any."""

    def variance_per_phase(tried: Sequence[int]) -> float:
        return float(pixels.fold(pixels.detail, tried).var() / (math.prod(tried) - 1))

    nearest = sorted(DECOYS, key=lambda decoy: abs(decoy - max(period)))[:3]
    chance = np.mean([variance_per_phase([decoy if length > 1 else 1 for length in period]) for decoy in nearest])
    return bool(variance_per_phase(period) > SIGNIFICANT**2 * chance)


def _fit_gains(pixels: _Pixels, period: tuple[int, int], sigma: float) -> PeriodicGain:
    """Fit a line of detail against brightness at each phase."""
    means = pixels.fold(pixels.detail, period)
    level = pixels.brightness.mean()
    covariances = pixels.fold((pixels.brightness - level) * (pixels.detail - means[pixels.phases(period)]), period)
    # The noise of the local mean is in no pixel's detail, so it lowers each slope alike, and does no harm.
    slopes = covariances / (pixels.brightness.var() + sigma**2 / 4)
    gains = np.clip(1 + slopes - slopes.mean(), MIN_GAIN, MAX_GAIN)
    offsets = means - means.mean() + (1 - gains) * level
    return PeriodicGain(gains=gains.reshape(period), offsets=offsets.reshape(period))


def _judge(gain: PeriodicGain, parts: Sequence[tuple[Array, Box]]) -> Evidence:
    """Look for the pattern in each small cell. A sensor's is in all; a specimen's lattice has gaps, or ends."""
    recorded = _cut_fine_detail([window for window, _ in parts])
    corrected = _cut_fine_detail([gain.apply(window, box) for window, box in parts])
    pattern = _cut_fine_detail([gain.undo(_smooth(window, gain.period), box) for window, box in parts])
    is_known = np.isfinite(pattern).all((1, 2))
    before = np.abs(recorded[is_known]).sum()
    after = np.abs(corrected[is_known]).sum()
    if after >= before:
        return Evidence(False, "it does not lower the noise")
    # Light of one colour leaves some pixels of a mosaic dark, which then accounts for most of the detail.
    is_one_colour = gain.period == BAYER and after < before / 2
    if (gain.gains.min() == MIN_GAIN or gain.gains.max() == MAX_GAIN) and not is_one_colour:
        return Evidence(False, "no sensor has gains so far apart")
    if gain.period == BAYER:  # which changes with the scene's colour, and so may be missing in places
        return Evidence(True, "it lowers the noise, and no optics resolve its period")

    recorded = recorded[is_known]
    pattern = pattern[is_known]
    rise = np.sum((recorded - pattern) ** 2 - recorded**2, (1, 2))
    # A cell's own detail bounds its noise. The noise model would not do, as it may have taken the lattice for noise.
    error = 2 * np.sqrt(np.sum(pattern**2, (1, 2)) * np.mean(recorded**2, (1, 2)))
    missing = float(np.mean(rise > SUGGESTIVE * error))
    return Evidence(missing <= MAX_MISSING_FRACTION, f"it lowers the noise, and {missing:.1%} of the field lacks it")


def _cut_fine_detail(images: Sequence[Array]) -> Array:
    """Return the finest detail of some images, as (cell, y, x)."""
    return np.concatenate([cut_blocks(image - _smooth(image, BAYER), CELL_SIDE) for image in images])
