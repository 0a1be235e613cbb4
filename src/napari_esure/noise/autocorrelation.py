"""The spatial autocorrelation of noise, and the spectrum, filter and variances that follow from it.

An autocorrelation is held as `Lags`: a square table of the correlation between two pixels, by their distance (the lag)
along Y and X, with lag 0 in the middle.
"""

from typing import Protocol, TypeAlias

import numpy as np
from numpy.typing import ArrayLike

from napari_esure.data.array_types import Array

Lags: TypeAlias = tuple[tuple[float, ...], ...]

WHITE: Lags = ((1.0,),)  # each pixel correlates with itself alone
LONGEST_LAG = 8  # pixels; the correlation of real widefield cameras was seen to last for 7
# The denoising network is told the correlation at each lag up to this many pixels. Of the longer lags it is told only
# the sum (see `conditioning.py`).
MAX_NEAR_LAG = 2
# The radius, in pixels, of the filter that gives white noise a correlation. It covers every lag, with one to spare.
KERNEL_RADIUS = LONGEST_LAG + 1
PROFILE_SIZE = 32  # pixels; the side of the FFT with which a spectrum is plotted, which resolves the longest lag


class SpatialNoise(Protocol):
    """The spatial structure of some noise, as every `NoiseModel` gives it."""

    @property
    def autocorrelation(self) -> Lags:
        """The correlation by lag."""

    @property
    def sigma(self) -> float:
        """The standard deviation at a typical brightness, in the data's units."""

    @property
    def row_sigma(self) -> float:
        """The standard deviation of the offsets that a whole row shares."""

    @property
    def column_sigma(self) -> float:
        """The standard deviation of the offsets that a whole column shares."""


def as_lags(autocorrelation: ArrayLike) -> Lags:
    """Convert an array to nested tuples, which a frozen noise model can compare and hash."""
    return tuple(map(tuple, np.asarray(autocorrelation, float).tolist()))


def correlation_at(lags: Lags, y: int, x: int) -> float:
    """Return the correlation between pixels that are `y` rows and `x` columns apart, which is 0 beyond the table.

    The caller must give distances that are not negative.
    """
    middle = len(lags) // 2
    if max(y, x) > middle:
        return 0.0
    return lags[middle + y][middle + x]


def correlation_area(lags: Lags) -> float:
    """Return how many pixels are worth one independent pixel, in a mean over a wide region.

    The result is at least 1, so that noise with a negative correlation is treated as no better than white noise.
    """
    return max(float(np.sum(lags)), 1.0)


def sum_tails(lags: Lags) -> tuple[float, float]:
    """Sum the correlations at more than `MAX_NEAR_LAG` pixels along Y, and those along X."""
    table = np.array(lags)
    is_far = np.abs(_signed_lags(lags)) > MAX_NEAR_LAG
    return float(table[is_far].sum()), float(table[:, is_far].sum())


def variance_of_box_mean(lags: Lags, side: int) -> float:
    """Return the variance of the mean of `side` × `side` pixels, as a fraction of one pixel's variance.

    The result is never less than that of white noise, ``1 / side²``, even if the correlation is negative.
    """
    # Along one axis, a fraction 1 - |lag| / side of the box's pixels has another of its pixels at that lag.
    pair_fractions = (1 - np.abs(_signed_lags(lags)) / side).clip(0)
    return float(max(pair_fractions @ np.array(lags) @ pair_fractions, 1) / side**2)


def power_spectrum(lags: Lags, size: int) -> Array:
    """Return the power by frequency on an FFT grid of `size` × `size`, scaled to a mean of 1."""
    waves = np.exp(-2j * np.pi * np.outer(np.fft.fftfreq(size), _signed_lags(lags)))
    # A measured table is noisy and cut off, so its transform can dip under 0, which no true power does.
    power = np.maximum((waves @ np.array(lags) @ waves.T).real, 0)
    return np.asarray(power / power.mean())


def spectrum_profiles(lags: Lags) -> dict[str, Array]:
    """Return the spectrum along "Y" and "X", at each "frequency" in cycles a pixel. White noise has 1 throughout."""
    power = power_spectrum(lags, PROFILE_SIZE)
    half = slice(PROFILE_SIZE // 2 + 1)
    return {"frequency": np.fft.rfftfreq(PROFILE_SIZE), "Y": power.mean(1)[half], "X": power.mean(0)[half]}


def correlating_kernel(lags: Lags) -> Array:
    """Return the filter of unit norm that gives white noise this correlation."""
    transfer = np.sqrt(power_spectrum(lags, 2 * KERNEL_RADIUS + 1))
    kernel = np.fft.fftshift(np.fft.ifft2(transfer).real)
    return np.asarray(kernel / np.linalg.norm(kernel))


def _signed_lags(lags: Lags) -> Array:
    """Return the lag of each row of the table, which is also that of each column."""
    return np.arange(len(lags)) - len(lags) // 2
