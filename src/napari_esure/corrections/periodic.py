"""Find gains that repeat across the sensor, as under a Bayer mosaic or with interleaved amplifiers.

Such a pattern would pass for noise. So it is divided out before denoising, and since it is part of the signal, it is
put back into the result.

A pixel's phase is its position within one period of the pattern. Its detail is its value less the local mean, and a
pattern shows as detail that depends on the phase. Below, σ is the noise's standard deviation. A window is a sampled
part of the image, and its box is the rectangle of the plane that it covers; `parts` are pairs of the two.
"""

import logging
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from scipy import ndimage

from napari_esure.corrections.detail import cut_blocks
from napari_esure.corrections.evidence import SIGNIFICANT_Z_SCORE, SUGGESTIVE_Z_SCORE, Evidence, Finding
from napari_esure.corrections.observation import Observation
from napari_esure.data.array_types import Array
from napari_esure.data.arrays import AnyArray, convert_like
from napari_esure.data.correction import Correction
from napari_esure.data.stack import Box

logger = logging.getLogger(__name__)

# The periods that are tried, in rows and columns: Bayer and interlacing, amplifier taps, and the larger mosaics (quad
# Bayer and X-Trans).
BAYER = (2, 2)
PERIODS = (BAYER, (1, 3), (1, 4), (4, 1), (1, 8), (8, 1), (4, 4), (1, 16), (16, 1), (6, 6))
# No sensor has these periods, which are primes that divide none of the real ones. Searching for them shows how strong a
# pattern the scene's edges and the noise give by chance.
DECOY_PERIODS = (5, 7, 11, 13, 17, 19)
COMPARED_DECOYS = 3  # a period is compared with this many of them, the nearest in length

# Finding a pattern.
MAX_SEARCHED_PIXELS = 80_000  # bounds the time of the search
MIN_PIXELS_PER_PHASE = 200  # with fewer pixels at each phase, no gains are fitted
MIN_PATTERN_RMS = 0.1  # in units of σ; a fainter pattern does no harm
# A quick first test needs only this fraction of the smallest pattern's variance. It uses the plain means of the
# phases, which the scene disturbs a little.
SIEVE_FRACTION = 0.25
# Once a period is accepted, a later one of PERIODS replaces it only if it explains this many times the variance.
MIN_IMPROVEMENT = 1.15
# Detail is clipped at twice this quantile, and at twice the opposite one, so that hot pixels make no pattern.
SPIKE_QUANTILE = 0.99

# Fitting and judging it.
# This is added to the variance of the brightness, in units of σ², so that a flat scene gives offsets and not gains.
SLOPE_RIDGE = 1 / 4
MIN_RELATIVE_GAIN = 0.15  # times the mean gain; no sensor has a lower one
MAX_RELATIVE_GAIN = 4  # times the mean gain; no sensor has a higher one
CELL_SIDE = 4  # pixels; a sensor's pattern must show in each cell, a square of this side
MAX_MISSING_FRACTION = 0.03  # this fraction of the cells may seem to lack the pattern; noise alone gives up to 2.3%


@dataclass(frozen=True, eq=False, kw_only=True)
class PeriodicGain(Correction):
    """A correction for a repeating pattern, in which ``recorded = gain * value + offset`` at each phase.

    Attributes
    ----------
    gains, offsets : arrays with the shape of one period
        The gains, which are about 1, and the offsets, in the data's units.
    """

    is_undone = True  # the pattern is put back into the result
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
        rows, columns = self.period
        return f"a pattern of gains that repeats every {rows} × {columns} pixels"

    def __str__(self) -> str:
        return f"{self.describe()}, which is kept"


class _Pixels(NamedTuple):
    """A table of valid pixels, with one element of each array for each pixel.

    Attributes
    ----------
    rows, columns
        The pixel's position in the plane.
    brightness
        The local mean over a period, which holds none of the pattern.
    detail
        The pixel's value less that mean.
    """

    rows: Array
    columns: Array
    brightness: Array
    detail: Array

    def phases(self, period: Sequence[int]) -> Array:
        """Return each pixel's phase as one number. Looking it up is several times as quick as dividing."""
        row_phases = np.arange(self.rows.max() + 1) % period[0] * period[1]
        column_phases = np.arange(self.columns.max() + 1) % period[1]
        return np.asarray(row_phases[self.rows] + column_phases[self.columns])

    def fold(self, values: Array, period: Sequence[int]) -> Array:
        """Return the mean of these values at each phase of a period."""
        phases = self.phases(period)
        count = math.prod(period)
        return np.asarray(np.bincount(phases, values, count) / np.bincount(phases, minlength=count).clip(1))


def find_periodic_gain(observation: Observation) -> Iterator[Finding]:
    """Yield the pattern that explains most, if it lowers the noise and covers the field."""
    parts = _limit_pixels(observation.windows, observation.boxes)
    best = None
    min_variance = (MIN_PATTERN_RMS * observation.noise.sigma) ** 2
    for period in PERIODS:
        if _variance_of_phases(parts, period) < SIEVE_FRACTION * min_variance:
            continue
        pixels = _split_pixels(parts, period)
        if len(pixels.detail) < MIN_PIXELS_PER_PHASE * math.prod(period):
            continue
        limits = 2 * np.quantile(pixels.detail, [1 - SPIKE_QUANTILE, SPIKE_QUANTILE])
        pixels = pixels._replace(detail=pixels.detail.clip(*limits))
        variance = pixels.fold(pixels.detail, period).var()
        if variance < min_variance or not _is_significant(pixels, period):
            continue
        gain = replace(_fit_gains(pixels, period, observation.noise.sigma), component=observation.component)
        evidence = _judge(gain, parts)
        if evidence.shows_fault:
            best = Finding(gain, evidence)
            min_variance = MIN_IMPROVEMENT * variance
        else:
            # The result holds the pattern either way, so the user has nothing to decide, and no finding is made.
            logger.debug("%s: left to the network; %s", gain.describe(), evidence.reason)
    if best is not None:
        yield best


def _limit_pixels(windows: Sequence[Array], boxes: Sequence[Box]) -> list[tuple[Array, Box]]:
    """Return the first few windows with their boxes, or the middle rows of the first if that alone is too large."""
    window = windows[0]
    rows = MAX_SEARCHED_PIXELS // window.shape[1]
    if len(window) <= rows:
        return list(zip(windows, boxes, strict=True))[: MAX_SEARCHED_PIXELS // window.size]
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
        is_valid = np.isfinite(window)
        sums += rows.T @ np.where(is_valid, window, 0) @ columns
        counts += rows.T @ is_valid @ columns
    return float(np.var(sums / counts.clip(1)))


def _tile(pattern: Array, box: Box, like: AnyArray) -> AnyArray:
    """Repeat a pattern over a box. The result is an array or a tensor as the image `like` is, and on its device."""
    rows, columns = (
        convert_like(np.arange(part.start, part.stop) % length, like)
        for part, length in zip(box, pattern.shape, strict=True)
    )
    return convert_like(pattern, like)[:, columns][rows]


def _smooth(window: Array, period: tuple[int, int]) -> Array:
    """Return a local mean that holds no pattern of this period, with NaN at the borders.

    The mean over one period (of at least 2 pixels) is taken twice, which gives a centred, triangular filter.
    """
    for axis, length in enumerate(period):
        flat = np.ones(max(length, 2))
        triangle = np.convolve(flat, flat)
        window = ndimage.convolve1d(window, triangle / triangle.sum(), axis, mode="constant", cval=np.nan)
    return window


def _split_pixels(parts: Sequence[tuple[Array, Box]], period: tuple[int, int]) -> _Pixels:
    """Split each valid pixel of some windows into its brightness and its detail."""
    tables = []
    for window, (rows, columns) in parts:
        smooth = _smooth(window, period)
        is_valid = np.isfinite(smooth)
        y, x = np.nonzero(is_valid)
        brightness = smooth[is_valid]
        tables.append((y + rows.start, x + columns.start, brightness, window[is_valid] - brightness))
    return _Pixels(*map(np.concatenate, zip(*tables, strict=True)))


def _is_significant(pixels: _Pixels, period: tuple[int, int]) -> bool:
    """Return whether a pattern is far stronger than those at the nearest periods that no sensor has."""

    def variance_per_phase(tried: Sequence[int]) -> float:
        return float(pixels.fold(pixels.detail, tried).var() / (math.prod(tried) - 1))

    nearest = sorted(DECOY_PERIODS, key=lambda decoy: abs(decoy - max(period)))[:COMPARED_DECOYS]
    decoy_variance = np.mean(
        [variance_per_phase([decoy if length > 1 else 1 for length in period]) for decoy in nearest]
    )
    return bool(variance_per_phase(period) > SIGNIFICANT_Z_SCORE**2 * decoy_variance)


def _fit_gains(pixels: _Pixels, period: tuple[int, int], sigma: float) -> PeriodicGain:
    """Fit a line of detail against brightness at each phase. Its slope gives the gain, and its level the offset."""
    means = pixels.fold(pixels.detail, period)
    level = pixels.brightness.mean()
    covariances = pixels.fold((pixels.brightness - level) * (pixels.detail - means[pixels.phases(period)]), period)
    # The noise of the local mean is independent of every pixel's detail. So it only lowers all slopes alike, which does
    # no harm.
    slopes = covariances / (pixels.brightness.var() + SLOPE_RIDGE * sigma**2)
    gains = np.clip(1 + slopes - slopes.mean(), MIN_RELATIVE_GAIN, MAX_RELATIVE_GAIN)
    offsets = means - means.mean() + (1 - gains) * level
    return PeriodicGain(gains=gains.reshape(period), offsets=offsets.reshape(period))


def _judge(gain: PeriodicGain, parts: Sequence[tuple[Array, Box]]) -> Evidence:
    """Return the evidence on whether a fitted pattern is the sensor's.

    Dividing it out must lower the fine detail, and its gains must be plausible. Unless it is a Bayer mosaic, it must
    also show in nearly every small cell, since a specimen's lattice has gaps or ends.
    """
    recorded = _cut_fine_detail([window for window, _ in parts])
    corrected = _cut_fine_detail([gain.apply(window, box) for window, box in parts])
    pattern = _cut_fine_detail([gain.undo(_smooth(window, gain.period), box) for window, box in parts])
    is_valid = np.isfinite(pattern).all((1, 2))
    before = np.abs(recorded[is_valid]).sum()
    after = np.abs(corrected[is_valid]).sum()
    if after >= before:
        return Evidence(False, "it does not lower the noise")
    # Light of one colour leaves some pixels of a mosaic dark. The pattern then accounts for over half of the detail,
    # and its extreme gains are real. Otherwise gains that reached the limits of the fit rule a sensor out.
    is_one_colour = gain.period == BAYER and after < before / 2
    if (gain.gains.min() == MIN_RELATIVE_GAIN or gain.gains.max() == MAX_RELATIVE_GAIN) and not is_one_colour:
        return Evidence(False, "no sensor has gains so far apart")
    if gain.period == BAYER:  # a Bayer pattern changes with the scene's colour, and so may be missing in places
        return Evidence(True, "it lowers the noise, and no optics resolve its period")

    recorded = recorded[is_valid]
    pattern = pattern[is_valid]
    # Where a cell lacks the pattern, subtracting the pattern raises its energy.
    rise = np.sum((recorded - pattern) ** 2 - recorded**2, (1, 2))
    # This is the standard error of the rise, with a cell's own detail as a bound on its noise. The noise model would
    # not do, as it may have taken a specimen's lattice for noise.
    error = 2 * np.sqrt(np.sum(pattern**2, (1, 2)) * np.mean(recorded**2, (1, 2)))
    missing = float(np.mean(rise > SUGGESTIVE_Z_SCORE * error))
    return Evidence(missing <= MAX_MISSING_FRACTION, f"it lowers the noise, and {missing:.1%} of the field lacks it")


def _cut_fine_detail(images: Sequence[Array]) -> Array:
    """Return the finest detail of some images, as (cell, y, x)."""
    return np.concatenate([cut_blocks(image - _smooth(image, BAYER), CELL_SIDE) for image in images])
