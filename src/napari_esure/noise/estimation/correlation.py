"""The noise's correlation between pixels, from the spectrum that the estimator gives."""

import logging

import numpy as np
from scipy import fft

from napari_esure.data.stack import Array
from napari_esure.noise.estimation.lags import tidied
from napari_esure.noise.estimation.reading import Reading
from napari_esure.noise.model import LONGEST_LAG, WHITE, Lags

logger = logging.getLogger(__name__)

# A right spectrum lies within the 10% and 90% quantiles at 80% of the frequencies, or somewhat fewer by chance.
MIN_WHITE_COVERAGE = 2 / 3
NEGLIGIBLE_CORRELATION = 0.005  # about the estimator's own scatter at a far lag


def find_correlation(reading: Reading) -> Lags:
    """Return white noise if the estimator allows it, since that removes least of a specimen; and else its best guess."""
    spectrum = reading.spectrum
    coverage = np.mean((spectrum.low < 1) & (spectrum.high > 1))
    logger.debug("White noise lies within the spectrum's interval at %.0f%% of the frequencies.", 100 * coverage)
    if coverage >= MIN_WHITE_COVERAGE:
        return WHITE
    return tidied(_autocovariance(spectrum.median), NEGLIGIBLE_CORRELATION)


def _autocovariance(quadrant: Array) -> Array:
    """Invert a spectrum of Welch's method with a sine window (the Wiener–Khinchin theorem)."""
    side = 2 * (len(quadrant) - 1)
    windowed = fft.fftshift(fft.ifft2(np.pad(quadrant, (0, len(quadrant) - 2), "reflect")).real)
    near = slice(side // 2 - LONGEST_LAG, side // 2 + LONGEST_LAG + 1)
    # The window lowers the covariance at each lag by its own overlap there.
    window = np.sin(np.pi * (np.arange(side) + 0.5) / side)
    overlap = np.correlate(window, window, "full")[side - 1 - LONGEST_LAG : side + LONGEST_LAG]
    return np.asarray(windowed[near, near] / np.outer(overlap, overlap))
