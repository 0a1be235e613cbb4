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
# The powers of the SNR that are tried for the steepness of the curve. Transients have about 2, and spots about 3.
HILL_EXPONENTS = np.geomspace(1, 6, 12)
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
            kept=_fit_hill_curve(snr, kept, at=curve_snr),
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


def _fit_hill_curve(snr: Array, kept: Array, at: Array) -> Array:
    """Fit ``low + rise / (1 + (midpoint / snr) ** exponent)`` by least squares, and evaluate it `at` some SNRs.

    Single targets scatter widely, and a curve of few parameters lets all of them help to place the limit. It is linear
    in `low` and `rise`, so those are solved for, at each of a grid of midpoints and exponents.
    """
    midpoints, exponents = (grid.reshape(-1, 1) for grid in np.meshgrid(at, HILL_EXPONENTS))
    steps = 1 / (1 + (midpoints / snr) ** exponents)  # (candidate, target)
    weights = snr / snr.sum()  # the variance of a target's fraction falls about so with its amplitude
    mean_steps = steps @ weights
    centred = steps - mean_steps[:, None]
    covariances = centred @ (weights * kept)
    rises = covariances / (centred**2 @ weights)
    best = np.argmax(rises * covariances)  # which is the variance that a candidate explains
    step = 1 / (1 + (midpoints[best] / at) ** exponents[best])
    return np.asarray(weights @ kept + rises[best] * (step - mean_steps[best]))
