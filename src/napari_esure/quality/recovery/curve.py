"""The recovery curve: the fraction of a target's intensity that a result keeps, as a function of its amplitude.

A target is a spot or a transient that was added to the data. Its amplitude is the height of its peak above what was
there before, and its signal-to-noise ratio (SNR) is that amplitude over the standard deviation of the noise there.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from napari_esure.data.array_types import Array

RELIABLE_FRACTION = 0.9  # of a target's intensity, that must be kept for it to be measured on the result

MIN_TARGET_COUNT = 24  # with fewer, the limit is uncertain by more than a factor of about 1.5
CURVE_POINTS = 40  # enough for a smooth plot
# The standard deviation of the kernel that smooths n targets' fractions is this over the fifth root of n, in units of
# ln(SNR). A wider one steadies the limit, but rounds off the curve's knee, which makes the limit too high.
BANDWIDTH_FACTOR = 0.8
SLOPE_RIDGE = 0.1  # as a fraction of the kernel's variance; it keeps the slope sane where there are few targets
BRIGHT_QUANTILE = 0.95  # of the noise over the image, which stands for the brightest background


class Trials(NamedTuple):
    """What became of some targets, with one value for each in every array.

    Attributes
    ----------
    snr : ndarray
        The target's amplitude, over the standard deviation of the noise at its place.
    kept : ndarray
        The fraction of its intensity that the result kept. It is NaN if the target could not be measured.
    """

    snr: Array
    kept: Array


@dataclass(frozen=True, eq=False)
class RecoveryCurve:
    """The mean fraction of a target's intensity that is kept, at each amplitude.

    Attributes
    ----------
    amplitudes : ndarray
        Rising peak amplitudes in the image's units, for a place with the typical noise.
    kept : ndarray
        The fraction that is kept at each.
    noise : float
        The standard deviation of that typical noise.
    bright_noise : float
        The standard deviation of the noise on the brightest background. Amplitudes must be higher there, in proportion.
    width : float
        The targets' full width at half maximum, in pixels.
    """

    amplitudes: Array
    kept: Array
    noise: float
    bright_noise: float
    width: float

    @classmethod
    def fit(cls, trials: Sequence[Trials], noise: Array, width: float) -> RecoveryCurve | None:
        """Return the curve through some trials, or None if too few targets could be measured.

        `noise` holds the noise's standard deviation at a sample of the places where such targets could lie.
        """
        if not trials:
            return None
        values: Array = np.concatenate(trials, axis=1)
        snr, kept = values[:, np.isfinite(values).all(axis=0)]
        if len(snr) < MIN_TARGET_COUNT:
            return None
        curve_snr = np.geomspace(snr.min(), snr.max(), CURVE_POINTS)
        typical_noise = float(np.sqrt(np.nanmean(noise**2)))
        return cls(
            amplitudes=curve_snr * typical_noise,
            kept=_smooth(np.log(snr), kept, at=np.log(curve_snr)),
            noise=typical_noise,
            bright_noise=float(np.nanquantile(noise, BRIGHT_QUANTILE)),
            width=width,
        )

    def with_strength(self, strength: float) -> RecoveryCurve:
        """Return the curve of a blend of the result, which has the weight `strength`, and the input."""
        kept = strength * self.kept + (1 - strength)
        return replace(self, kept=kept)

    @property
    def limit(self) -> float | None:
        """The amplitude above which `RELIABLE_FRACTION` is kept, or None if even the brightest targets lose more.

        It is never under the lowest amplitude that was tried.
        """
        (dimmed,) = np.nonzero(self.kept < RELIABLE_FRACTION)
        if not dimmed.size:
            return float(self.amplitudes[0])
        last = dimmed[-1]
        if last == len(self.kept) - 1:
            return None
        crossing = slice(last, last + 2)
        return float(np.interp(RELIABLE_FRACTION, self.kept[crossing], self.amplitudes[crossing]))


def _smooth(x: Array, y: Array, at: Array) -> Array:
    """Return the mean of y at some values of x, by local linear regression with a Gaussian kernel."""
    bandwidth = BANDWIDTH_FACTOR / len(x) ** (1 / 5)
    distances = x - at[:, None]
    weights = np.exp(-((distances / bandwidth) ** 2) / 2)
    weights /= weights.sum(axis=1, keepdims=True)
    mean_distance = np.sum(weights * distances, axis=1)
    centred = distances - mean_distance[:, None]
    variance = np.sum(weights * centred**2, axis=1)
    slope = (weights * centred) @ y / (variance + SLOPE_RIDGE * bandwidth**2)
    return np.asarray(weights @ y - slope * mean_distance)
