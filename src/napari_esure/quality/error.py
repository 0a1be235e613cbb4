"""The error of a restoration, estimated without a clean image.

Two estimates are combined. SURE is unbiased, but it is a small difference of large terms, so an
error of 1% in sigma can halve it. The noise that passes through a denoiser equals its error if the
denoiser is the best possible (Tweedie's formula); that hardly depends on sigma, but holds only roughly.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from napari_esure.analysis.result import ChannelAnalysis
from napari_esure.data.array_types import Array
from napari_esure.events import Notice, Task
from napari_esure.networks.optimism import Optimism
from napari_esure.quality.mismatch import ModelMismatch
from napari_esure.quality.sure import SureTerms

# The figures are empirical choices unless a source is given.
MIN_PIXELS = 1000  # that give a useful estimate
PASSED_SCATTER = 0.37  # of the logarithm of the error over the noise passed, in the prior
TAIL_POWER = 3  # of that prior's upper tail
CONFLICT = -10  # the log density, at 4.5 standard errors, under which the two estimates conflict
WIDEST_INTERVAL = 3.0  # its top over its bottom; a wider one says nothing useful
MIN_DOUBT = 0.05  # of SURE
MIN_SENSITIVITY = 0.3  # of the variance, on which an error in σ acts
CORRECTION_RANGE = 0.5, 1, 2  # the interval of what corrections spoil, over its estimate
DOUBT_PER_MISFIT = 0.5  # of the residual's misfit, which is added to SURE's doubt
MAX_MISFIT = 0.35  # of the variance; past it there is no estimate


@dataclass(frozen=True)
class ErrorEstimate:
    """The estimated RMSE (per component, for complex data) with its 95% interval, in the data's units."""

    value: float
    low: float
    high: float
    peak: float

    @property
    def psnr(self) -> float:
        """With the input's range as the peak."""
        return 20 * math.log10(self.peak / self.value)

    def rounded(self, to_integers: bool) -> ErrorEstimate:
        value, low, high = (math.sqrt(rmse**2 + to_integers / 12) for rmse in (self.value, self.low, self.high))
        return ErrorEstimate(value, low, high, self.peak)

    def __str__(self) -> str:
        return f"RMSE {self.value:.3g} (95% interval {self.low:.3g} to {self.high:.3g}), PSNR {self.psnr:.1f} dB"


def _posterior(sure: float, passed: float, doubt: float, uncertainty: float = 0.0) -> Array | None:
    """The 2.5%, 50% and 97.5% points of the mean squared error; None if the two estimates conflict.

    `propagated` is already multiplied by the noise's `error_ratio`. It goes as the variance, so the relative `uncertainty`
    of σ counts twice in it.
    """
    if not passed > 0:
        return None
    ratios = np.linspace(-2.5, 7, 20_000)  # logarithms, out to where the prior is negligible
    errors = passed * np.exp(ratios)
    # Heavy tails upwards: a poorly trained network is far from the best possible.
    squares = (ratios / math.hypot(PASSED_SCATTER, 2 * uncertainty)) ** 2
    prior = np.where(ratios < 0, -squares / 2, -TAIL_POWER * np.log1p(squares / (2 * TAIL_POWER)))
    likelihood = -(((errors - sure) / max(doubt, MIN_DOUBT * abs(sure), 1e-30)) ** 2) / 2
    density = prior + likelihood
    if density.max() < CONFLICT and sure < passed:
        return None
    mass = np.exp(density - density.max()).cumsum()
    return np.asarray(np.interp([0.025, 0.5, 0.975], mass / mass[-1], errors))


def model_uncertainty(uncertainty: float, variance: float, passed: float) -> float:
    """The standard error of SURE that comes from this relative uncertainty of σ."""
    return 2 * uncertainty * max(abs(variance - 2 * passed), MIN_SENSITIVITY * variance)


def most_likely_error(sure: float, passed: float, doubt: float) -> float | None:
    errors = _posterior(sure, passed, doubt)
    return None if errors is None else float(errors[1])


class ChannelRisk(NamedTuple):
    """Means over the pixels of one channel, in squared data units."""

    sure: float  # Stein's unbiased estimate of the mean squared error
    propagated: float  # the noise that reaches the result
    variance: float  # of the noise
    faults: float  # what the corrections took out
    shared: float  # the standard error of SURE that is common to all channels
    chance: float  # and that which is independent between them
    unproven: float = 0.0  # what was removed on request alone, and is an error if it was the specimen


def combine_risks(
    analyses: Sequence[ChannelAnalysis], means: Sequence[ChannelRisk], strength: float = 1.0
) -> ErrorEstimate | None:
    """Return the error of these channels together, with the input mixed back in; None if nothing useful can be said."""
    sizes = np.array([analysis.channel.pixels for analysis in analyses])
    if sizes.sum() < MIN_PIXELS:
        return None
    weights = sizes / sizes.sum()
    mean = ChannelRisk(*weights @ np.array(means))
    passed = weights @ [
        each.propagated * analysis.noise[0].error_ratio for each, analysis in zip(means, analyses, strict=True)
    ]
    standard_error = math.hypot(mean.shared, *(weights * [each.chance for each in means]))
    uncertainty = max(analysis.noise[0].uncertainty for analysis in analyses)
    errors = _posterior(mean.sure, passed, standard_error, uncertainty)
    if errors is None:
        return None
    # What was removed on evidence is no error, but the uncertainty of its removal is.
    errors += weights @ [analysis.correction_error for analysis in analyses] * np.array(CORRECTION_RANGE)
    errors[-1] += mean.unproven
    if errors[-1] > WIDEST_INTERVAL**2 * errors[0]:
        return None

    # The noise that passed is the covariance of the result's error with the input's. An error in σ moves what is added.
    rest = 1 - strength
    added = 2 * strength * rest * mean.propagated + rest**2 * (mean.variance + mean.faults)
    low, value, high = np.sqrt(strength**2 * errors + added * np.exp(uncertainty * np.array([-4, 0, 4]))).tolist()
    return ErrorEstimate(value, low, high, max(analysis.peak for analysis in analyses))


class RiskAccumulator:
    """Sums the terms of SURE over windows of one channel."""

    def __init__(self, analysis: ChannelAnalysis) -> None:
        self._analysis, self._misfit, self._sums, self._count = (
            analysis,
            ModelMismatch(analysis.noise[0]),
            np.zeros(6),
            0,
        )

    def add(self, terms: SureTerms) -> None:
        self._misfit.add(terms.valid, *(each[:, 0] for each in terms.seen))
        values = [(term * self._analysis.units**2).swapaxes(0, 1)[:, terms.valid] for term in terms[:4]]
        faults = (terms.faults * self._analysis.units**2).mean(1).sum()
        self._sums += [*(each.mean(0).sum() for each in values), faults, values[0].var() * terms.valid.sum()]
        self._count += int(terms.valid.sum())

    @property
    def relative_sure(self) -> float:
        """SURE as a multiple of the noise's variance, which is the input's own error."""
        sure, _, variance = self._sums[:3]
        return float(sure / variance) if variance > 0 else 0.0

    def means(self, optimism: Optimism) -> Task[ChannelRisk | None]:
        """Return the channel's means, or None if the residual shows that the noise model does not hold."""
        analysis, noise, count = self._analysis, self._analysis.noise[0], self._count
        sure, passed, variance, least, faults, scatter = (self._sums / max(count, 1)).tolist()
        aspect, worst = max(self._misfit.figures().items(), key=lambda figure: figure[1], default=("", 0.0))
        if worst > MAX_MISFIT:
            yield Notice(
                f"{analysis.title}: what was removed differs from the noise model by {worst:.0%} with {aspect}, "
                "so no error is estimated. Look at the residual; a second exposure would show the noise itself.",
                True,
            )
            return None
        square_unit = float(np.mean(analysis.units**2))
        chance = math.sqrt(scatter * np.square(noise.autocorrelation).sum() / max(count * len(analysis.noise), 1))
        doubts = model_uncertainty(noise.uncertainty, variance, passed), DOUBT_PER_MISFIT * worst * variance
        shared = math.hypot(*doubts, optimism.standard_error * square_unit)
        return ChannelRisk(sure + optimism.value * square_unit, max(passed, least), variance, faults, shared, chance)
