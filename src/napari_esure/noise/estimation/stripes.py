"""Measuring stripes: random offsets that a whole row or column shares, as sCMOS cameras add them.

The left and the right half of a row have the same offset, but independent pixel noise. So the sum of the halves' means
varies more from row to row than their difference does, and the excess gives the variance of the offsets. A second
difference between rows first removes the smooth specimen. σ is the standard deviation of the pixel noise.
"""

from collections.abc import Sequence

import numpy as np

from napari_esure.data.array_types import Array
from napari_esure.noise.estimation.mad import NORMAL_MAD, sigma_mad

# The constants are empirical, between missing stripes and taking a specimen for them.
MIN_WINDOW_SIDE = 48  # pixels; the rows of a smaller image are too short to average the pixel noise away
MIN_STRIPE_SIGMA = 0.1  # in units of σ; fainter offsets are ignored
# Second differences are clipped at this many σ, so that a specimen's edges count for little. That is 3.3 times the √6 σ
# that noise gives them.
MAX_SECOND_DIFFERENCE = 8

# A grating in the specimen is periodic, whereas the second difference of random offsets correlates only up to lag 2.
GRATING_LAGS = range(3, 24)  # rows; the distances at which a period is looked for
MAX_GRATING_CORRELATION = 0.4  # more at any of those distances shows a grating

# Without stripes, the sum and the difference of the halves have the same variance.
MIN_VARIANCE_RATIO = 1.6  # the sum must have this many times the variance of the difference, for stripes to be believed
SAMPLING_ALLOWANCE = 12  # this number over √rows is added to that ratio, since few rows give uncertain variances


def find_stripes(windows: Sequence[Array]) -> tuple[float, float]:
    """Return the standard deviations of the offsets of rows and of columns, which are 0 if there are none.

    The `windows` are 2-D parts of the image, with NaN at invalid pixels.
    """
    sigma = sigma_mad(windows)  # it is measured in the diagonal wavelet coefficients, which stripes do not reach
    row_sigma = _measure_row_offsets(windows, sigma)
    column_sigma = _measure_row_offsets([window.T for window in windows], sigma)
    return row_sigma, column_sigma


def remove_stripes(windows: Sequence[Array], *, rows: bool, columns: bool) -> list[Array]:
    """Return the windows less the mean of each row, of each column, or of both, as `rows` and `columns` ask.

    Otherwise stripes would be counted twice, as offsets and as a correlation of the noise.
    """
    centred = list(windows)
    if rows:
        centred = [_subtract_mean(window, axis=1) for window in centred]
    if columns:
        centred = [_subtract_mean(window, axis=0) for window in centred]
    return centred


def _subtract_mean(window: Array, axis: int) -> Array:
    return window - np.ma.masked_invalid(window).mean(axis, keepdims=True).filled(0)


def _measure_row_offsets(windows: Sequence[Array], sigma: float) -> float:
    """Return the standard deviation of what the two halves of each row share, or 0 unless it is clear and random."""
    halves = [_average_half_rows(window, sigma) for window in windows if min(window.shape) >= MIN_WINDOW_SIDE]
    if not halves:
        return 0.0
    left, right = np.concatenate(halves, axis=1)
    sum_variance = _robust_variance((left + right) / 2)
    difference_variance = _robust_variance((left - right) / 2)
    offset_variance = sum_variance - difference_variance

    min_ratio = MIN_VARIANCE_RATIO + SAMPLING_ALLOWANCE / np.sqrt(len(left))
    is_insignificant = sum_variance < min_ratio * difference_variance
    is_faint = offset_variance < (MIN_STRIPE_SIGMA * sigma) ** 2
    if is_insignificant or is_faint or _is_periodic(left + right):
        return 0.0
    return float(np.sqrt(offset_variance))


def _average_half_rows(window: Array, sigma: float) -> Array:
    """Return the mean second difference between rows, in the left and in the right half, as (2, row)."""
    limit = MAX_SECOND_DIFFERENCE * sigma
    detail = np.diff(window, 2, axis=0).clip(-limit, limit) / np.sqrt(6)  # √6 is the norm of the filter (1, -2, 1)
    even_width = detail.shape[1] // 2 * 2
    halves = np.stack(np.split(detail[:, :even_width], 2, axis=1))
    return np.nansum(halves, axis=2) / np.maximum(np.isfinite(halves).sum(axis=2), 1)


def _robust_variance(values: Array) -> float:
    """Return the variance of values of mean 0, from their median absolute value."""
    return (np.median(np.abs(values)) / NORMAL_MAD) ** 2


def _is_periodic(profile: Array) -> bool:
    covariances = [abs(profile[lag:] @ profile[:-lag]) for lag in GRATING_LAGS]
    return bool(max(covariances) > MAX_GRATING_CORRELATION * (profile @ profile))
