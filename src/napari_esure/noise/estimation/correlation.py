"""The noise's correlation between pixels, from the spectrum that the estimator gives.

A specimen hides the low frequencies of the noise, so there the estimator can only give an interval. If the darkest
regions are empty, they show the spectrum itself. Otherwise the low end is taken, which removes least.
"""

import logging
from collections.abc import Sequence

import numpy as np
from scipy import fft

from napari_esure.data.array_types import Array
from napari_esure.noise.autocorrelation import LONGEST_LAG, WHITE, Lags
from napari_esure.noise.estimation import blocks
from napari_esure.noise.estimation.cells import Interval
from napari_esure.noise.estimation.lags import tidy_autocorrelation

logger = logging.getLogger(__name__)

SIDE = 32  # pixels, of the blocks in which the estimator's spectrum is defined (Welch's method)
WINDOW = np.sin(np.pi * (np.arange(SIDE) + 0.5) / SIDE)
# A right spectrum lies within the 10% and 90% quantiles at 80% of the frequencies; under a texture, at fewer.
MIN_WHITE_COVERAGE = 0.5
NEGLIGIBLE_CORRELATION = 0.005  # about the estimator's own scatter at a far lag
DARKEST_FRACTION = 0.3  # of the blocks, which may be empty
MAX_BLOCKS = 2000  # for speed
SPECIMEN_FREQUENCY = 0.13  # cycles per pixel; a specimen's power lies mostly below it


def find_correlation(spectrum: Interval, windows: Sequence[Array], details: Sequence[Array]) -> Lags:
    """Return the correlation by lag, from the estimator's spectrum of `details`. The `windows` give the brightness."""
    coverage = np.mean((spectrum.low < 1) & (spectrum.high > 1))
    logger.debug("White noise lies within the spectrum's interval at %.0f%% of the frequencies.", 100 * coverage)
    if coverage >= MIN_WHITE_COVERAGE:
        return WHITE
    empty = _spectrum_of_empty_regions(spectrum, windows, details)
    if empty is None:
        logger.debug("No region is empty, so the low end of the spectrum's interval is taken.")
        return _autocorrelation(spectrum.low)
    logger.debug("The darkest regions are empty, and give the spectrum.")
    return _autocorrelation(empty.clip(spectrum.low, spectrum.high))


def _spectrum_of_empty_regions(spectrum: Interval, windows: Sequence[Array], details: Sequence[Array]) -> Array | None:
    """Return the spectrum of the darkest blocks, unless it has more low frequencies than noise is allowed."""
    values, detail_blocks = blocks.cut_overlapping([windows, details], SIDE, MAX_BLOCKS)
    brightness = np.abs(values.mean(axis=(1, 2)))  # the parts of a complex value are dark at zero
    if not len(brightness):
        return None
    measured = _mean_periodogram(detail_blocks[brightness <= np.quantile(brightness, DARKEST_FRACTION)])
    is_fine = np.hypot(*np.indices(measured.shape)) / SIDE > SPECIMEN_FREQUENCY
    if not measured[is_fine].any():
        return None
    measured *= spectrum.median[is_fine].sum() / measured[is_fine].sum()
    return measured if measured[~is_fine].sum() <= spectrum.high[~is_fine].sum() else None


def _mean_periodogram(cut: Array) -> Array:
    """Return the power of some blocks from 0 to half a cycle per pixel along each axis, in any units."""
    window = np.outer(WINDOW, WINDOW)
    means = np.sum(cut * window, axis=(1, 2), keepdims=True) / window.sum()
    power = np.mean(np.abs(fft.rfft2((cut - means) * window)) ** 2, axis=0)
    mirrored = np.roll(power[::-1], 1, axis=0)  # at the opposite Y frequencies
    quadrant = (power + mirrored)[: SIDE // 2 + 1]
    quadrant[0, 0] = max(quadrant[0, 1], quadrant[1, 0])  # the means were taken off
    return np.asarray(quadrant)


def _autocorrelation(quadrant: Array) -> Lags:
    """Invert a spectrum, by the Wiener-Khinchin theorem."""
    windowed = fft.fftshift(fft.ifft2(np.pad(quadrant, (0, SIDE // 2 - 1), "reflect")).real)
    near = slice(SIDE // 2 - LONGEST_LAG, SIDE // 2 + LONGEST_LAG + 1)
    # The window lowers the covariance at each lag by its own overlap there.
    overlap = np.correlate(WINDOW, WINDOW, "full")[SIDE - 1 - LONGEST_LAG : SIDE + LONGEST_LAG]
    return tidy_autocorrelation(windowed[near, near] / np.outer(overlap, overlap), NEGLIGIBLE_CORRELATION)
