"""Correlation by lag: of noise that is seen alone, or as a user gives it."""

from collections.abc import Sequence

import numpy as np
from scipy import fft

from napari_esure.data.array_types import Array
from napari_esure.noise.autocorrelation import LONGEST_LAG, WHITE, Lags, as_lags

# Empirical choices. Noise with no correlation over the first is white. Pairs of pixels that each lag needs (32 × 32 has
# 576), and the standard errors by which it must stand out.
MIN_CORRELATION, MIN_PAIRS, LAG_SIGNIFICANCE = 0.025, 500, 3
MAX_BESIDE_STRIPE = 0.03  # less correlation beside a row or column shows that what lasts along it is an offset
MIN_PARITY_RATIO = 4  # of the second differences at measured pixels over those at interpolated ones, which are rounded


def autocorrelation_of_noise(windows: Sequence[Array], radius: int = LONGEST_LAG) -> Lags | None:
    """In windows that hold no specimen; None if they are too small."""
    sums, counts = np.zeros((2, 2 * radius + 1, 2 * radius + 1))
    for window in windows:
        known = np.isfinite(window)
        if known.any():
            centred = np.where(known, window - window[known].mean(), 0)
            for total, image in ((sums, centred), (counts, known * 1.0)):
                shape = np.add(image.shape, len(total))
                products = fft.irfft2(np.abs(fft.rfft2(image, shape)) ** 2, shape)
                total += np.roll(products, radius, (0, 1))[: len(total), : len(total)]
    if counts.min() < MIN_PAIRS or not sums[radius, radius] > 0:
        return None
    covariance = sums / counts
    beside = abs(covariance[radius - 1, 0]) + abs(covariance[0, radius - 1])
    if beside < MAX_BESIDE_STRIPE * covariance[radius, radius]:
        # What lasts along a whole row or column, and not beside it, is an offset, which is modelled apart.
        rows, columns = covariance[radius, 0], covariance[0, radius]
        covariance[radius] -= rows
        covariance[:, radius] -= columns
    chance = np.sqrt(np.square(covariance / covariance[radius, radius]).sum() / counts.min())  # Bartlett's formula
    return tidy_autocorrelation(covariance, least=LAG_SIGNIFICANCE * min(chance, counts.min() ** -0.5 * 2))


def tidy_autocorrelation(covariance: Array, least: float) -> Lags:
    """As correlations, without those under `least` and the empty border that they leave."""
    lags = covariance / covariance.flat[covariance.size // 2]
    lags = np.where(np.abs(lags) < least, 0, lags)
    if not np.sort(np.abs(lags).ravel())[-2] > MIN_CORRELATION:
        return WHITE
    border = np.argwhere(lags).min()
    return as_lags(lags[border : len(lags) - border, border : len(lags) - border])


def gaussian_autocorrelation(y: float, x: float) -> Lags:
    """Given the correlation of next neighbours, as a Gaussian filter would continue it."""
    lag = np.arange(-LONGEST_LAG, LONGEST_LAG + 1)
    profiles = [np.where((np.abs(lag) <= 1) | (value > 0), value ** (lag**2), 0) for value in (y, x)]
    return as_lags(np.outer(*profiles)) if y or x else WHITE


def autocorrelation_of_demosaicing(image: Array) -> Lags | None:
    """Return the correlation that linear interpolation from every second row and column gives, if the image shows it.

    An interpolated pixel is the mean of its two neighbours, so the second difference vanishes there.
    """
    for lines in (image, image.T):
        sizes = np.abs(np.nan_to_num(np.diff(lines, 2)))
        # Medians, since the spots of a lattice may lie on every second pixel too.
        low, high = sorted(np.median(sizes[:, parity::2]) for parity in (0, 1))
        if not high > MIN_PARITY_RATIO * low:
            return None
    along = np.correlate([1, 2, 1], [1, 2, 1], "full") / 6
    return as_lags(np.outer(along, along))
