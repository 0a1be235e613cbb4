"""Tables of the noise's correlation by lag (the distance between two pixels), where no specimen is in the way.

The table comes from a recording of noise alone, from the correlation that a user gives, or from the known filter of a
colour camera's demosaicing. Where a specimen is in the way, `correlation.py` finds the table.
"""

from collections.abc import Sequence

import numpy as np
from scipy import fft

from napari_esure.data.array_types import Array
from napari_esure.noise.autocorrelation import LONGEST_LAG, WHITE, Lags, as_lags
from napari_esure.noise.estimation.lattice import cancel_lattice

# The constants are empirical.
MIN_CORRELATION = 0.025  # noise is taken to be white unless it correlates more than this at some lag
MIN_PAIRS = 500  # pairs of pixels that each lag needs for a steady mean; 32 × 32 pixels have 576 at the longest lag
LAG_Z_SCORE = 3  # standard errors by which a correlation must differ from 0, or it is set to 0
MAX_ERROR_INFLATION = 2  # that standard error is taken to be at most this many times white noise's
# A correlation that lasts along a row (or column) is an offset of that row, if the correlation with the adjacent row at
# the same distance is under this.
MAX_BESIDE_STRIPE = 0.03
# In a demosaiced image, the second differences at measured pixels are at least this many times those at interpolated
# pixels, which would be 0 but for rounding.
MIN_PARITY_RATIO = 4

LINEAR_INTERPOLATION = (1, 2, 1)  # the filter that fills in every second pixel, in any scale


def measure_autocorrelation(windows: Sequence[Array], radius: int = LONGEST_LAG) -> Lags | None:
    """Measure the autocorrelation of images that hold no specimen.

    Parameters
    ----------
    windows
        2-D images, with NaN at invalid pixels.
    radius
        The longest lag to measure, in pixels.

    Returns
    -------
    Lags or None
        The significant correlations, without those of row and column offsets. None if the images are too small or
        constant.
    """
    size = 2 * radius + 1
    sums = np.zeros((size, size))
    pair_counts = np.zeros((size, size))
    for window in windows:
        is_valid = np.isfinite(window)
        if is_valid.any():
            centred = np.where(is_valid, window - window[is_valid].mean(), 0)
            sums += _sum_lagged_products(centred, radius)
            pair_counts += _sum_lagged_products(is_valid.astype(float), radius)
    min_pairs = pair_counts.min()
    if min_pairs < MIN_PAIRS or not sums[radius, radius] > 0:
        return None
    covariance = sums / pair_counts
    _subtract_stripes(covariance, radius)
    correlation = covariance / covariance[radius, radius]
    standard_error = np.sqrt(np.square(correlation).sum() / min_pairs)  # Bartlett's formula
    standard_error = min(standard_error, min_pairs**-0.5 * MAX_ERROR_INFLATION)
    return tidy_autocorrelation(covariance, threshold=LAG_Z_SCORE * standard_error)


def _sum_lagged_products(image: Array, radius: int) -> Array:
    """Return the sum of the products of all pairs of pixels, for each lag up to `radius`, with lag 0 in the middle."""
    size = 2 * radius + 1
    padded_shape = np.add(image.shape, size)  # so that the FFT does not wrap around
    products = fft.irfft2(np.abs(fft.rfft2(image, padded_shape)) ** 2, padded_shape)
    return np.roll(products, radius, (0, 1))[:size, :size]


def _subtract_stripes(covariance: Array, radius: int) -> None:
    """Subtract, in place, the covariance that offsets of whole rows and columns give. The noise model has them apart.

    Such an offset correlates pixels of its own row or column even at the longest lag, but not those of the next.
    """
    beside = abs(covariance[radius - 1, 0]) + abs(covariance[0, radius - 1])
    if beside < MAX_BESIDE_STRIPE * covariance[radius, radius]:
        row_variance = covariance[radius, 0]
        column_variance = covariance[0, radius]
        covariance[radius] -= row_variance
        covariance[:, radius] -= column_variance


def tidy_autocorrelation(covariance: Array, threshold: float) -> Lags:
    """Turn covariances into correlations, set those under `threshold` to 0, and crop the border of zeros."""
    lags = covariance / covariance.flat[covariance.size // 2]
    lags = np.where(np.abs(lags) < threshold, 0, lags)
    strongest = np.sort(np.abs(lags).ravel())[-2]  # the last is the 1 at lag 0
    if not strongest > MIN_CORRELATION:
        return WHITE
    border = np.argwhere(lags).min()
    return as_lags(lags[border : len(lags) - border, border : len(lags) - border])


def gaussian_autocorrelation(y: float, x: float) -> Lags:
    """Return the autocorrelation ``r ** (lag²)`` of a Gaussian filter.

    `y` and `x` are the correlation r of adjacent pixels along Y and along X.

    No Gaussian filter gives a negative r, so a negative correlation is not continued beyond lag 1.
    """
    if not y and not x:
        return WHITE
    lag = np.arange(-LONGEST_LAG, LONGEST_LAG + 1)
    along_y, along_x = (np.where((np.abs(lag) <= 1) | (r > 0), r ** (lag**2), 0) for r in (y, x))
    return as_lags(np.outer(along_y, along_x))


def detect_demosaicing(image: Array) -> Lags | None:
    """Return the correlation that linear interpolation from every second row and column gives, if the image shows it.

    The flanks of a lattice's spots are nearly straight, so they too can look interpolated. The image must therefore
    look so even without any lattice that it holds.
    """
    if not _looks_interpolated(image):
        return None
    without_lattice = cancel_lattice([image])
    if without_lattice is not None and not _looks_interpolated(without_lattice[0]):
        return None
    covariance = np.correlate(LINEAR_INTERPOLATION, LINEAR_INTERPOLATION, "full")
    correlation = covariance / covariance.max()
    return as_lags(np.outer(correlation, correlation))


def _looks_interpolated(image: Array) -> bool:
    """Return whether every second pixel is the mean of its two neighbours, along both axes.

    The second difference then vanishes at every second pixel.
    """
    for lines in (image, image.T):
        sizes = np.abs(np.nan_to_num(np.diff(lines, 2)))
        # Medians are compared, since the spots of a lattice may lie on every second pixel too.
        low, high = sorted(np.median(sizes[:, parity::2]) for parity in (0, 1))
        if not high > MIN_PARITY_RATIO * low:
            return False
    return True
