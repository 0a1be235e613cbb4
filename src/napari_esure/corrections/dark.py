"""Measure dark frames, which are recorded without light.

Their mean gives each pixel's offset. Their variance shows the pixels that have more read noise than most, as on an
sCMOS sensor. `analysis.calibration` makes corrections of both.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from scipy import special

from napari_esure.corrections.evidence import SIGNIFICANT_Z_SCORE
from napari_esure.data.array_types import Array
from napari_esure.errors import InputError
from napari_esure.noise.estimation.mad import NORMAL_MAD

# A pixel whose offset is beyond this many standard deviations of all offsets is faulty. It is left out of the mean dark
# level. Offsets are measured from that level, so the level itself stays in a result.
FAULTY_OFFSET_STDS = 10
NOISY_PIXEL_P_VALUE = 1e-3  # a pixel is noisier than the rest if an ordinary one would look so with this probability
# Noisy pixels are corrected only if they are more than this fraction of all, since fewer may all be false alarms.
MIN_NOISY_FRACTION = 3 * NOISY_PIXEL_P_VALUE


class Dark(NamedTuple):
    """What dark frames show of each pixel.

    Attributes
    ----------
    offsets : array of (y, x)
        Each pixel's offset from the mean level of the pixels that are not faulty.
    excess : array of (y, x), or None
        Each pixel's noise variance beyond the usual. None if too few pixels have any, or if there was only one frame.
    """

    offsets: Array
    excess: Array | None


def measure_dark(frames: Iterator[Array]) -> Dark:
    """Return each pixel's offset and excess variance, from (y, x) frames.

    The caller must give at least one frame. A lone frame is taken for a mean of many, and so to be free of noise.
    """
    count, mean, squared_deviations = _accumulate(frames)
    if not np.isfinite(mean).any():
        raise InputError("The dark frames hold only NaN.")
    deviations = np.abs(mean - np.nanmedian(mean))
    offset_std = np.nanmedian(deviations) / NORMAL_MAD
    offsets = np.nan_to_num(mean - mean[deviations <= FAULTY_OFFSET_STDS * offset_std].mean())
    if count == 1:
        return Dark(offsets.astype(np.float32), None)

    # A sample variance follows the χ² distribution, whose quantiles `chdtri` gives.
    freedom = count - 1
    variance = np.nan_to_num(squared_deviations).clip(0) / freedom
    usual_variance = np.median(variance) * freedom / special.chdtri(freedom, 0.5)

    # An offset is known only as well as the mean of the frames is. So one that is not significant is shrunk towards 0,
    # by the fraction of its variance that is noise (Wiener's filter).
    true_variance = max(offset_std**2 - usual_variance / count, 0)
    error_variance = np.maximum(variance, usual_variance) / count
    is_significant = offsets**2 > SIGNIFICANT_Z_SCORE**2 * error_variance
    offsets *= np.where(is_significant, 1, true_variance / (true_variance + error_variance + 1e-300))

    is_noisy = variance > usual_variance * special.chdtri(freedom, NOISY_PIXEL_P_VALUE) / freedom
    excess = np.where(is_noisy, variance - usual_variance, 0).astype(np.float32)
    return Dark(offsets.astype(np.float32), excess if is_noisy.mean() > MIN_NOISY_FRACTION else None)


def _accumulate(frames: Iterator[Array]) -> tuple[int, Array, Array]:
    """Return the number of frames, each pixel's mean, and its sum of squared deviations from that mean."""
    finite = (np.where(np.isfinite(frame), frame, np.nan) for frame in frames)
    first = next(finite)  # the sums are taken about this frame, so that a high level costs no precision
    count = 1
    sums = np.zeros_like(first)
    squares = np.zeros_like(first)
    for frame in finite:
        count += 1
        sums += frame - first
        squares += (frame - first) ** 2
    return count, first + sums / count, squares - sums**2 / count
