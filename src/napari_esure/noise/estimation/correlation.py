"""Finding the correlation of the noise between pixels, in an image that also holds a specimen.

The trained noise estimator (see `cells.py`) gives the noise's power spectrum. A specimen hides the low frequencies, so
the answer at each frequency is an interval, from a 10% to a 90% quantile. If the intervals allow a flat spectrum, the
noise is taken to be white. If the darkest regions are empty of specimen, the spectrum is measured in them. Otherwise
the low end of each interval is taken, with which denoising removes least.

The result is a table of the correlation by lag, which is the distance between two pixels along Y and X.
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

# Spectra are means of the periodograms of tapered blocks (Welch's method).
WELCH_SIDE = 32  # pixels; the estimator's spectrum is defined for blocks of this side
TAPER = np.sin(np.pi * (np.arange(WELCH_SIDE) + 0.5) / WELCH_SIDE)  # a sine window, along each axis of a block
MAX_WELCH_BLOCKS = 2000  # bounds the time that a large image takes

# The noise is white if the interval holds a flat spectrum at this fraction of the frequencies. An interval from 10% to
# 90% should hold the true spectrum at 80% of the frequencies, but does so at fewer under a texture.
MIN_WHITE_COVERAGE = 0.5
# This fraction of the blocks, the darkest, is tried as the empty regions. More blocks would give a steadier spectrum,
# but would seldom all be empty.
DARKEST_FRACTION = 0.3
SPECIMEN_FREQUENCY = 0.13  # cycles per pixel; a specimen's power lies mostly below this frequency
# A smaller correlation is set to 0, since the estimator scatters by about this much at a long lag.
NEGLIGIBLE_CORRELATION = 0.005


def find_correlation(spectrum: Interval, windows: Sequence[Array], details: Sequence[Array]) -> Lags:
    """Return the noise's correlation by lag.

    Parameters
    ----------
    spectrum
        The estimator's interval for the spectrum of the noise in `details`. White noise has 1 throughout.
    windows
        2-D images, with NaN at invalid pixels. They give the brightness.
    details
        The images in which the noise is measured: the windows themselves, or their differences from another exposure.
    """
    coverage = np.mean((spectrum.low < 1) & (spectrum.high > 1))
    logger.debug("White noise lies within the spectrum's interval at %.0f%% of the frequencies.", 100 * coverage)
    if coverage >= MIN_WHITE_COVERAGE:
        return WHITE
    empty = _measure_empty_regions(spectrum, windows, details)
    if empty is None:
        logger.debug("No region is empty, so the low end of the spectrum's interval is taken.")
        return _to_autocorrelation(spectrum.low)
    logger.debug("The darkest regions are empty, and give the spectrum.")
    return _to_autocorrelation(empty.clip(spectrum.low, spectrum.high))


def _measure_empty_regions(spectrum: Interval, windows: Sequence[Array], details: Sequence[Array]) -> Array | None:
    """Return the spectrum of the darkest blocks, or None if they are constant, missing or not empty of specimen.

    They are not empty if they have more power at low frequencies than the estimator's interval allows the noise.
    """
    values, detail_blocks = blocks.cut_overlapping([windows, details], WELCH_SIDE, MAX_WELCH_BLOCKS)
    brightness = np.abs(values.mean(axis=(1, 2)))  # the parts of a complex value are dark at zero
    if not len(brightness):
        return None
    measured = _mean_periodogram(detail_blocks[brightness <= np.quantile(brightness, DARKEST_FRACTION)])
    is_fine = np.hypot(*np.indices(measured.shape)) / WELCH_SIDE > SPECIMEN_FREQUENCY
    if not measured[is_fine].any():
        return None
    # The two spectra are matched at the fine frequencies, where both hold only noise.
    measured *= spectrum.median[is_fine].sum() / measured[is_fine].sum()
    return measured if measured[~is_fine].sum() <= spectrum.high[~is_fine].sum() else None


def _mean_periodogram(pixels: Array) -> Array:
    """Return the power of some blocks from 0 to half a cycle per pixel along each axis, in any units."""
    taper = np.outer(TAPER, TAPER)
    means = np.sum(pixels * taper, axis=(1, 2), keepdims=True) / taper.sum()
    power = np.mean(np.abs(fft.rfft2((pixels - means) * taper)) ** 2, axis=0)
    mirrored = np.roll(power[::-1], 1, axis=0)  # at the opposite Y frequencies
    quadrant = (power + mirrored)[: WELCH_SIDE // 2 + 1]
    # Subtracting the means has emptied frequency 0, so it is given the power of the frequencies next to it.
    quadrant[0, 0] = max(quadrant[0, 1], quadrant[1, 0])
    return np.asarray(quadrant)


def _to_autocorrelation(quadrant: Array) -> Lags:
    """Turn a quadrant of a power spectrum into correlations by lag, by the Wiener-Khinchin theorem."""
    whole_spectrum = np.pad(quadrant, (0, WELCH_SIDE // 2 - 1), "reflect")
    covariance = fft.fftshift(fft.ifft2(whole_spectrum).real)
    near = slice(WELCH_SIDE // 2 - LONGEST_LAG, WELCH_SIDE // 2 + LONGEST_LAG + 1)
    # The taper multiplies the covariance at each lag by its own autocorrelation, which is divided out.
    overlap = np.correlate(TAPER, TAPER, "full")[WELCH_SIDE - 1 - LONGEST_LAG : WELCH_SIDE + LONGEST_LAG]
    return tidy_autocorrelation(covariance[near, near] / np.outer(overlap, overlap), NEGLIGIBLE_CORRELATION)
