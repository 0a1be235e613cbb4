"""Plans for the solver of inverse problems: how long it iterates, and how strongly it denoises on the way.

There are two kinds. A plain `Plan` is plug-and-play half-quadratic splitting: several rounds, each of which fits the
measurements and then denoises the image. An `EarlyStoppingPlan` is a single round, which for a blur is Richardson-Lucy
deconvolution that is stopped early. Its number of iterations and its smoothing are chosen here, on a few samples of the
data, by generalised SURE (GSURE). That is an estimate of the error, or risk, which needs no clean image.

Throughout, σ is a standard deviation, and χ² is the sum of the squared residuals, each over its noise variance.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from torch import Tensor

from napari_esure.events import Progress, Task
from napari_esure.networks.orientations import ORIENTATIONS
from napari_esure.reconstruction.gsure import gsure
from napari_esure.reconstruction.problem import ProbedProblem, Problem

# All of these values are empirical. A denoising strength is the σ that the denoiser is told, as a multiple of the σ of
# the measurements.

# Plug-and-play rounds.
#
# The strength falls geometrically over this many rounds. More rounds take longer.
ROUND_COUNT = 8
LAST_ROUND_STRENGTH = 0.85  # more gives a smoother result, and less a noisier one
# By default, the network is trained for the last denoising in this many steps.
ROUNDS_TRAINING_STEPS = 100
# Rounds are tried on a blur only if the darkest pixel has this many photons, so that its noise is nearly Gaussian.
MIN_PHOTONS_FOR_ROUNDS = 100

# Early stopping. It fits measurements that were denoised already, which leaves little for its denoising to do or learn.
EARLY_STOPPING_STRENGTH = 0.4
EARLY_STOPPING_TRAINING_STEPS = 20
SMOOTHING_SIGMAS = (0.0, 0.56, 0.7, 0.87, 1.1, 1.35, 1.7)  # pixels; tried in turn, in steps of about a quarter
CHECK_GROWTH = 1.25  # the risk is checked whenever the iterations have grown by this factor, since checks cost time
STOPPING_PATIENCE = 2  # checks in a row without an improvement, after which the search ends
# Smoothing slows the iteration, which alone raises the risk of a run that is cut short by the limit. So there, one more
# step of smoothing is taken if it raises the risk by less than this fraction.
RISK_TOLERANCE_AT_LIMIT = 0.1

# A fall in the risk counts as an improvement only if it exceeds a fraction of the χ² that is left. Under a PSF that is
# a little wrong, small improvements would go on for ever while the image begins to ring.
MIN_IMPROVEMENT_OF_CLOSE_FIT = 0.03  # the fraction where χ² is near 0
MIN_IMPROVEMENT_OF_POOR_FIT = 0.1  # the fraction where χ² is as large as that of the noise, or larger


@dataclass(frozen=True)
class Plan:
    """Rounds that each fit the measurements and then denoise the image.

    Attributes
    ----------
    iterations : int
        How many iterations fit the measurements in each round.
    strengths : tuple of float
        For each round, the σ that the denoiser is told, as a multiple of the σ of the measurements.
    training_steps : int
        How many steps train the last denoising, unless the user sets that.
    passes : int
        How many flips and transposes of the last denoising are averaged.
    smoothing : float
        The σ, in pixels, of a Gaussian blur. The iteration solves for an image that keeps to the lower bound, and the
        result is that image with this blur applied. Rounds have none.
    """

    iterations: int
    strengths: tuple[float, ...]
    training_steps: int
    passes: int
    smoothing: float = 0.0

    def adjust(self, problem: Problem) -> Problem:
        """Return the problem as this plan solves it. Rounds fit the raw measurements, and not a denoised copy."""
        return replace(problem, target=problem.y)

    def __str__(self) -> str:
        return f"{len(self.strengths)} rounds of {_describe_iterations(self.iterations)}"


@dataclass(frozen=True)
class EarlyStoppingPlan(Plan):
    """One round, which fits the denoised measurements, and is stopped before it amplifies their noise."""

    strengths: tuple[float, ...] = (EARLY_STOPPING_STRENGTH,)
    training_steps: int = EARLY_STOPPING_TRAINING_STEPS
    passes: int = 1

    def adjust(self, problem: Problem) -> Problem:
        return problem.with_smoothing(self.smoothing)

    def __str__(self) -> str:
        text = _describe_iterations(self.iterations)
        if self.smoothing:
            text += f", smoothed by {self.smoothing:g} pixels"
        return text


class Proposal(NamedTuple):
    """A plan, and what it makes of each sample and its perturbed copy before the last denoising, if that is known."""

    plan: Plan
    fits: Sequence[tuple[Tensor, Tensor]] = ()


def propose_plans(samples: Sequence[ProbedProblem], iterations: int | None) -> Task[list[Proposal]]:
    """Return the plans that may suit some samples of the data, for the solver to compare by GSURE.

    Only rounds can fill in what an operator does not measure. A blur gets early stopping. But a blur too may lose some
    frequencies altogether, as motion blur does, so on bright data both plans are proposed. `iterations` is the number
    that the user has asked for, if any.
    """
    operator = samples[0].problem.operator
    rounds = Proposal(_plan_rounds(samples, iterations or operator.iterations_per_round))
    if operator.has_gaps:
        return [rounds]
    early_stopping = yield from _plan_early_stopping(samples, iterations)
    if operator.iterations_per_round > 0 and not iterations and all(_is_bright(each.problem) for each in samples):
        return [early_stopping, rounds]
    return [early_stopping]


def measure_lowest_risk(samples: Sequence[ProbedProblem]) -> Task[float]:
    """Return the lowest GSURE that early stopping reaches on some samples, with the smoothing that they have."""
    risk, _, _ = yield from _find_stopping_iteration(samples, fixed_iterations=None, progress=1)
    return risk


def _plan_rounds(samples: Sequence[ProbedProblem], iterations: int) -> Plan:
    """Return rounds whose first denoising is as strong as the contrast of the whole image."""
    contrast = max(float(each.problem.operator.adjoint(each.problem.y).std()) for each in samples)
    strengths = np.geomspace(max(contrast, LAST_ROUND_STRENGTH), LAST_ROUND_STRENGTH, ROUND_COUNT)
    return Plan(iterations, tuple(strengths.tolist()), ROUNDS_TRAINING_STEPS, passes=ORIENTATIONS)


def _is_bright(problem: Problem) -> bool:
    """Return whether every pixel has many photons. With few, rounds gain nothing and their GSURE is unreliable."""
    darkest_variance = 1 + problem.gain * float(problem.target.min())
    # The variance over the squared value of a photon is the number of photons. Gaussian noise, of gain 0, passes.
    return darkest_variance > MIN_PHOTONS_FOR_ROUNDS * problem.gain**2


def _plan_early_stopping(samples: Sequence[ProbedProblem], iterations: int | None) -> Task[Proposal]:
    """Return the best plan with one round. The smoothing grows for as long as that lowers the risk."""
    best_risk = math.inf
    best = Proposal(EarlyStoppingPlan(iterations=1))
    for number, smoothing in enumerate(SMOOTHING_SIGMAS):
        risk, iteration, fits = yield from _find_stopping_iteration(
            [sample.with_smoothing(smoothing) for sample in samples],
            fixed_iterations=iterations,
            progress=number / len(SMOOTHING_SIGMAS),
        )
        is_better = risk < best_risk  # a risk of NaN ends the search too
        is_at_limit = iteration == samples[0].problem.operator.max_iterations
        if is_better or (is_at_limit and risk < best_risk + RISK_TOLERANCE_AT_LIMIT * abs(best_risk)):
            best = Proposal(EarlyStoppingPlan(iteration, smoothing=smoothing), fits)
        if not is_better:
            break
        best_risk = risk
    return best


def _find_stopping_iteration(
    samples: Sequence[ProbedProblem], *, fixed_iterations: int | None, progress: float
) -> Task[tuple[float, int, list[tuple[Tensor, Tensor]]]]:
    """Iterate until GSURE stops improving, or else for the `fixed_iterations`.

    Returns
    -------
    risk : float
        The lowest GSURE, summed over `samples`.
    iteration : int
        The iteration that reached it.
    fits : list of pairs of Tensor
        The smoothed image of each sample at that iteration, and that of its perturbed copy.
    """
    iterators = [zip(sample.problem.iterate(), sample.perturbed.iterate(), strict=True) for sample in samples]
    measurement_count = max(sum(float(sample.problem.valid.sum()) for sample in samples), 1)
    max_iterations = samples[0].problem.operator.max_iterations
    best_risk = math.inf
    best_iteration = 1
    best_images = []
    checks_without_improvement = 0
    next_check = fixed_iterations or 1
    for iteration in range(1, 1 + (fixed_iterations or max_iterations)):
        images = [next(iterator) for iterator in iterators]
        yield Progress("Choosing where to stop", progress)
        if iteration < next_check:
            continue

        risk = 0.0
        chi_squared = 0.0
        for sample, (x, perturbed_x) in zip(samples, images, strict=True):
            risk += float(gsure(sample, x, perturbed_x))
            chi_squared += sample.problem.chi_squared_to_target(x)
        min_fraction = np.interp(
            chi_squared / measurement_count, (0, 1), (MIN_IMPROVEMENT_OF_CLOSE_FIT, MIN_IMPROVEMENT_OF_POOR_FIT)
        )
        if risk < best_risk - chi_squared * min_fraction:
            best_risk = risk
            best_iteration = iteration
            best_images = images
            checks_without_improvement = 0
        else:
            checks_without_improvement += 1
        if checks_without_improvement >= STOPPING_PATIENCE:
            break
        next_check = min(math.ceil(iteration * CHECK_GROWTH), max_iterations)
    fits = [
        (sample.problem.operator.smooth(x), sample.problem.operator.smooth(perturbed_x))
        for sample, (x, perturbed_x) in zip(samples, best_images, strict=False)  # there are none if the risk is NaN
    ]
    return best_risk, best_iteration, fits


def _describe_iterations(count: int) -> str:
    return f"{count} iterations" if count > 1 else f"{count} iteration"
