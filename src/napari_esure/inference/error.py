"""The error of a restoration, estimated without a clean image.

Two estimates are combined. SURE is unbiased, but it is a small difference of large terms, so an
error of 1% in sigma can halve it. The noise that passes through a denoiser equals its error if the
denoiser is the best possible (Tweedie's formula); that hardly depends on sigma, but holds only roughly.
"""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from napari_esure.data.sampling import scattered
from napari_esure.data.stack import Array, Stack
from napari_esure.events import Notice, Progress, Work
from napari_esure.inference.misfit import Misfit
from napari_esure.inference.predictor import Predictor
from napari_esure.inference.terms import terms_in

# The figures are empirical choices unless a source is given. Pixels that are assessed, bounded for speed; the fewest
# that give a useful estimate; and the windows' side, if all of a channel is used and if not.
SAMPLE_PIXELS, FEWEST_PIXELS, WHOLE_SIDE, SAMPLE_SIDE = 600_000, 1000, 512, 256
PROBED_PIXELS, MOST_PROBES = 200_000, 8  # a smaller image is probed again, until it counts as that large
# The prior of the error over the noise passed: the scatter of its logarithm, and the power of its upper tail.
PASSED_SCATTER, TAIL_POWER = 0.37, 3
# The estimates conflict under this log density, which is 4.5 standard errors. An interval whose top is more times its
# bottom says nothing useful. SURE at this multiple of the noise's variance shows a result that is worse than its input.
CONFLICT, WIDEST_INTERVAL, WORSE_THAN_INPUT = -10, 3.0, 1.2
# SURE's doubt is at least this share of it, and an error in σ acts on at least this share of the variance.
LEAST_DOUBT, LEAST_SENSITIVITY = 0.05, 0.3
CORRECTION_RANGE = 0.5, 1, 2  # the interval of what corrections spoil, over its estimate
# The residual's misfit adds this share of itself to SURE's doubt, and past the last figure there is no estimate.
DOUBT_PER_MISFIT, MOST_MISFIT = 0.5, 0.35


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

    def after_rounding(self) -> ErrorEstimate:
        value, low, high = (math.sqrt(rmse**2 + 1 / 12) for rmse in (self.value, self.low, self.high))
        return ErrorEstimate(value, low, high, self.peak)

    def __str__(self) -> str:
        return f"RMSE {self.value:.3g} (95% interval {self.low:.3g} to {self.high:.3g}), PSNR {self.psnr:.1f} dB"


def _posterior(sure: float, passed: float, doubt: float) -> Array | None:
    """The 2.5%, 50% and 97.5% points of the mean squared error; None if the two estimates conflict.

    `passed` is already multiplied by the noise's `error_ratio`.
    """
    if not passed > 0:
        return None
    ratios = np.linspace(-2.5, 7, 20_000)  # logarithms, out to where the prior is negligible
    errors = passed * np.exp(ratios)
    # Heavy tails upwards: a poorly trained network is far from the best possible.
    squares = (ratios / PASSED_SCATTER) ** 2
    prior = np.where(ratios < 0, -squares / 2, -TAIL_POWER * np.log1p(squares / (2 * TAIL_POWER)))
    likelihood = -(((errors - sure) / max(doubt, LEAST_DOUBT * abs(sure), 1e-30)) ** 2) / 2
    density = prior + likelihood
    if density.max() < CONFLICT and sure < passed:
        return None
    mass = np.exp(density - density.max()).cumsum()
    return np.asarray(np.interp([0.025, 0.5, 0.975], mass / mass[-1], errors))


def model_doubt(uncertainty: float, variance: float, passed: float) -> float:
    """The standard error of SURE that comes from this relative uncertainty of σ."""
    return 2 * uncertainty * max(abs(variance - 2 * passed), LEAST_SENSITIVITY * variance)


def most_likely_error(sure: float, passed: float, doubt: float) -> float | None:
    errors = _posterior(sure, passed, doubt)
    return None if errors is None else float(errors[1])


class _Means(NamedTuple):
    """Over one channel, in the data's units. SURE has an error that channels share, and one by chance."""

    sure: float
    passed: float
    shared: float
    chance: float


def assess(
    predictors: Iterable[Predictor], bias: tuple[float, float] = (0.0, 0.0), result: Stack | None = None
) -> Work[ErrorEstimate | None]:
    """Over all the channels given; None if nothing useful can be said.

    `bias` is the training's `optimism`. A `result` that exists already is read instead of computed again.
    """
    predictors = [predictor for predictor in predictors if predictor.noise is not None]
    surveys = [predictor.survey for predictor in predictors]
    sizes = np.array([survey.channel.pixels for survey in surveys])
    if sizes.sum() < FEWEST_PIXELS or not all(survey.has_error for survey in surveys):
        return None
    rows, probes = [], min(math.ceil(PROBED_PIXELS / sizes.sum()), MOST_PROBES)
    for number, predictor in enumerate(predictors):
        rows.append((yield from _means(predictor, bias, result, probes, number, len(predictors))))
        if predictor.spans is not None:
            predictor.spans.forget()
    if None in rows:
        return None
    weight, (sures, passeds, shareds, chances) = sizes / sizes.sum(), np.array(rows).T
    errors = _posterior(weight @ sures, weight @ passeds, math.hypot(weight @ shareds, *(weight * chances)))
    if errors is None:
        return None
    errors += weight @ [survey.correction_error for survey in surveys] * np.array(CORRECTION_RANGE)
    low, value, high = np.sqrt(errors).tolist()
    return ErrorEstimate(value, low, high, max(s.peak for s in surveys)) if high <= WIDEST_INTERVAL * low else None


def _means(
    predictor: Predictor, bias: tuple[float, float], result: Stack | None, probes: int, number: int, channels: int
) -> Work[_Means | None]:
    """None if the residual shows that the noise model does not hold."""
    survey, allowance = predictor.survey, SAMPLE_PIXELS / channels
    noise, sums, count, misfit = survey.noise[0], np.zeros(5), 0, Misfit(survey.noise[0])
    parts = scattered(survey.channel, WHOLE_SIDE if survey.channel.pixels <= allowance else SAMPLE_SIDE)
    for (index,), box in survey.context.arranged(parts, allowance):
        yield Progress("Estimating the error", (number + min(count / allowance, 1)) / channels)
        if survey.channel.inspect(index, box).holes.all():
            continue
        terms = terms_in(predictor, index, box, result, probes)
        misfit.add(terms.valid, *(each[0] for each in terms.seen))
        values = [(term * survey.units**2)[:, terms.valid] for term in terms[:4]]
        sums += [*(each.mean(0).sum() for each in values), values[0].var() * terms.valid.sum()]
        if (count := count + int(terms.valid.sum())) >= allowance:
            break
    sure, passed, variance, least, scatter = (sums / max(count, 1)).tolist()
    if sure > WORSE_THAN_INPUT * variance > 0:
        yield Notice(f"{survey.title}: the result may be further from the truth than the input is. Train longer.", True)
    aspect, worst = max(misfit.figures().items(), key=lambda figure: figure[1], default=("", 0.0))
    if worst > MOST_MISFIT:
        yield Notice(
            f"{survey.title}: what was removed differs from the noise model by {worst:.0%} with {aspect}, "
            "so no error is estimated. Look at the residual; a second exposure would show the noise itself.",
            True,
        )
        return None
    square_unit = float(np.mean(survey.units**2))
    chance = math.sqrt(scatter * np.square(noise.autocorrelation).sum() / max(count * len(survey.noise), 1))
    doubts = (
        model_doubt(noise.uncertainty, variance, passed),
        DOUBT_PER_MISFIT * worst * variance,
        bias[1] * square_unit,
    )
    return _Means(sure + bias[0] * square_unit, max(passed, least) * noise.error_ratio, math.hypot(*doubts), chance)
