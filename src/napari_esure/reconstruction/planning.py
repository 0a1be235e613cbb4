"""How far to iterate, and how hard to denoise on the way."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from napari_esure.events import Progress, Task
from napari_esure.networks.orientations import ORIENTATIONS
from napari_esure.reconstruction.gsure import gsure
from napari_esure.reconstruction.problem import ProbedProblem, Problem

# All of these are empirical choices, and σ is in units of the noise.
# For rounds: their number, the last one's σ, and the steps that train it.
ROUNDS, LAST_SIGMA, STEPS = 8, 0.85, 100
# Measurements that were denoised already leave little for the last denoising to do, or to learn.
SIGMA_IF_DENOISED, STEPS_IF_DENOISED = 0.4, 20
BRIGHT_PHOTONS = 100  # in the darkest pixel, for its noise to pass for Gaussian
SMOOTHINGS = 0.0, 0.56, 0.7, 0.87, 1.1, 1.35, 1.7  # pixels; each is a quarter more than the last
# The risk is checked whenever the iterations have grown by a factor. They end after so many checks without a gain.
CHECK_GROWTH, PATIENCE, MAX_ITERATIONS = 1.25, 2, 400
# A gain counts if it is a share of the misfit that is left: the first, rising to the second where that is as large as
# the noise. Under a PSF that is a little wrong, small gains would go on for ever while the image begins to ring.
MIN_GAINS = 0.03, 0.1


@dataclass(frozen=True)
class Plan:
    """Each round fits for some iterations, and then denoises with one of the sigmas."""

    iterations: int
    sigmas: tuple[float, ...]
    steps: int
    passes: int

    def applied(self, problem: Problem) -> Problem:
        return replace(problem, target=problem.y)

    def __str__(self) -> str:
        return f"{len(self.sigmas)} rounds of {self.iterations} iteration{'s' * (self.iterations > 1)}"


@dataclass(frozen=True)
class EarlyStoppingPlan(Plan):
    """One round, which fits the denoised measurements, and is stopped before it amplifies what is left of the noise."""

    sigmas: tuple[float, ...] = (SIGMA_IF_DENOISED,)
    steps: int = STEPS_IF_DENOISED
    passes: int = 1
    smoothing: float = 0.0  # the image is a Gaussian blur of this σ, of one that is above the floor

    def applied(self, problem: Problem) -> Problem:
        return problem.smoothed(self.smoothing)

    def __str__(self) -> str:
        smoothing = f", smoothed by {self.smoothing:g} pixels" * bool(self.smoothing)
        return f"{self.iterations} iteration{'s' * (self.iterations > 1)}{smoothing}"


def candidates(trials: Sequence[ProbedProblem], iterations: int | None) -> Task[list[Plan]]:
    """Only rounds fill gaps. A blur may have some too, as motion does, so where it can, GSURE chooses between both."""
    operator = trials[0].problem.operator
    strongest = max(float(trial.problem.operator.adjoint(trial.problem.y).std()) for trial in trials)
    sigmas = tuple(np.geomspace(max(strongest, LAST_SIGMA), LAST_SIGMA, ROUNDS).tolist())
    rounds = Plan(iterations or operator.iterations_a_round, sigmas, STEPS, ORIENTATIONS)
    if operator.has_gaps:
        return [rounds]
    may_suit = operator.iterations_a_round > 0 and not iterations and all(map(_is_bright, trials))
    return [(yield from _stopped(trials, iterations)), *[rounds] * may_suit]


def _is_bright(trial: ProbedProblem) -> bool:
    """On few photons rounds did no better, and their GSURE cannot be trusted."""
    problem = trial.problem
    return 1 + problem.gain * float(problem.target.min()) > BRIGHT_PHOTONS * problem.gain**2


def _stopped(trials: Sequence[ProbedProblem], iterations: int | None) -> Task[Plan]:
    """The smoothing grows for as long as that lowers the risk."""
    least, plan = math.inf, EarlyStoppingPlan(1)
    for number, smoothing in enumerate(SMOOTHINGS):
        risk, count = yield from _least_risk(trials, smoothing, iterations, number / len(SMOOTHINGS))
        if not risk < least:
            break
        least, plan = risk, EarlyStoppingPlan(count, smoothing=smoothing)
    return plan


def _least_risk(
    trials: Sequence[ProbedProblem], smoothing: float, only: int | None, done: float
) -> Task[tuple[float, int]]:
    """And the iteration that has it."""
    smooth = [
        ProbedProblem(each.problem.smoothed(smoothing), each.perturbed.smoothed(smoothing), each.probe)
        for each in trials
    ]
    descents = [zip(each.problem.descent(), each.perturbed.descent(), strict=True) for each in smooth]
    measured = max(sum(float(each.problem.known.sum()) for each in trials), 1)
    best, setbacks, next_check = (math.inf, 1), 0, only or 1
    for iteration, images in zip(range(1, 1 + (only or MAX_ITERATIONS)), zip(*descents, strict=True), strict=False):
        yield Progress("Choosing where to stop", done)
        if iteration < next_check:
            continue
        risk = misfit = 0.0
        for trial, (x, perturbed) in zip(smooth, images, strict=True):
            risk, misfit = risk + float(gsure(trial, x, perturbed)), misfit + trial.problem.misfit(x)
        least_gain = misfit * np.interp(misfit / measured, (0, 1), MIN_GAINS)
        best, setbacks = ((risk, iteration), 0) if risk < best[0] - least_gain else (best, setbacks + 1)
        if setbacks >= PATIENCE:
            break
        next_check = min(math.ceil(iteration * CHECK_GROWTH), MAX_ITERATIONS)
    return best
