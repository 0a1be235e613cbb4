"""Solving y = Ax + w in rounds that fit the measurements and then denoise. GSURE trains the last denoising.

Several rounds are half-quadratic splitting with a denoiser as the prior (Zhang and others, IEEE TPAMI 2021).
"""

import functools
import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from napari_esure.events import Progress, Task
from napari_esure.inference.stages import Stages
from napari_esure.networks.model import starting_model
from napari_esure.networks.orientations import ORIENTATIONS
from napari_esure.noise.batch import BatchNoise
from napari_esure.noise.poisson_gaussian import PoissonGaussian
from napari_esure.optimisation.loop import Budget, StepResult, TrainingLoop
from napari_esure.reconstruction.gsure import gsure, total_variation
from napari_esure.reconstruction.planning import Plan, candidates
from napari_esure.reconstruction.problem import Iterated, ProbedProblem, Problem
from napari_esure.settings import ReconstructionSettings

MAX_VALUES = 2**26  # of measurements that are solved whole; each takes up to 300 bytes
# The rest are empirical choices. How hard a fit is pulled towards the denoised image, and the weight of total
# variation; in units of the noise, so they need no tuning to the data.
COUPLING, TV_WEIGHT = 0.17, 0.02
LEARNING_RATE = 5e-4  # Muon's
WARM_UP_STEPS = 5  # over which the learning rate rises
# For speed, a step restores one window, whose rim is context only; and flips are averaged only under so many values.
WINDOW_SIDE, RIM, MAX_AVERAGED = 128, 8, 2**21


class _Attempt(NamedTuple):
    trial: ProbedProblem
    starts: list[Tensor]  # of the last denoising, for its two problems
    image: Tensor
    risk: float


class Solver:
    """It adapts to some trials, and then solves any number of problems like theirs, all in the same way."""

    plan: Plan
    images: list[Tensor]  # of the trials, before training

    def __init__(self, settings: ReconstructionSettings) -> None:
        self.settings, self.steps = settings, 0

    def adapt(self, trials: Sequence[ProbedProblem]) -> Task[None]:
        image = trials[0].problem.operator.start(trials[0].problem.y)
        self._model = starting_model("unet", len(image)).to(image.device)
        tried = []
        for plan in (yield from candidates(trials, self.settings.iterations)):
            attempts = []
            for trial in trials:
                attempts.append((yield from self._attempt(trial, plan)))
            tried.append((plan, attempts))
        self.plan, attempts = min(tried, key=lambda each: sum(attempt.risk for attempt in each[1]))
        self.images = [attempt.image for attempt in attempts]
        yield from self._train(attempts)

    def solve(self, problem: Problem) -> Task[Tensor]:
        x = yield from self._approach(problem, self.plan)
        total, passes = torch.zeros_like(x), self.plan.passes if x.numel() < MAX_AVERAGED else 1
        for orientation in range(passes):
            total += yield from self._denoising(problem, x, self.plan.sigmas[-1], orientation)
        return problem.image(total.div_(passes))

    def _attempt(self, trial: ProbedProblem, plan: Plan) -> Task[_Attempt]:
        starts, images = [], []
        for problem in (trial.problem, trial.perturbed):
            starts.append((yield from self._approach(problem, plan)))
            images.append((yield from self._denoising(problem, starts[-1], plan.sigmas[-1])))
        return _Attempt(trial, starts, images[0], float(gsure(trial, *images)))

    def _approach(self, problem: Problem, plan: Plan) -> Task[Tensor]:
        """All but the last denoising."""
        prior, smooth = None, plan.applied(problem)
        for number, sigma in enumerate(plan.sigmas):
            for iteration, x in enumerate(
                itertools.islice(smooth.descent(prior, COUPLING / sigma**2), plan.iterations)
            ):
                done = (number + iteration / plan.iterations) / len(plan.sigmas)
                yield Iterated("Reconstructing", done, functools.partial(smooth.image, x))
            if number < len(plan.sigmas) - 1:
                prior = yield from self._denoising(problem, x, sigma, number % ORIENTATIONS, done)
        return smooth.operator.smooth(x)

    def _denoising(self, problem: Problem, x: Tensor, sigma: float, turn: int = 0, done: float = 1) -> Task[Tensor]:
        denoised = torch.empty_like(x)
        for index in np.ndindex(x.shape[1:-2]):
            yield Progress("Reconstructing", done)
            with torch.no_grad():
                denoised[:, *index] = self._denoised(problem, x[:, *index], sigma, turn)
        return denoised

    def _denoised(self, problem: Problem, plane: Tensor, sigma: float, turn: int) -> Tensor:
        """As if it had white noise, `sigma` times as strong as the measurements'."""
        noise = BatchNoise.from_models([[PoissonGaussian(0.0, 1.0, gain=problem.gain * sigma)] * len(plane)]).to(
            plane.device
        )
        stages = Stages(self._model, (turn,), follows_phase=self._model.follows_phase)
        return stages(plane[None] / sigma, noise)[0] * sigma

    def _train(self, attempts: Sequence[_Attempt]) -> Task[None]:
        """Train the last denoising, by GSURE and total variation."""
        settings = self.settings
        rng = np.random.default_rng(settings.seed)
        in_turn = itertools.cycle(attempts)

        def compute_loss() -> Tensor:
            trial, starts, whole, _ = next(in_turn)
            box, inner = _window(whole.shape, rng)
            turn = int(rng.integers(ORIENTATIONS))
            # Only a window is restored anew; the rest of the image keeps its first solution.
            images = whole.clone(), whole.clone()
            for image, start in zip(images, starts, strict=True):
                image[box][inner] = self._denoised(trial.problem, start[box], self.plan.sigmas[-1], turn)[inner]
            window = images[0][box]
            loss = gsure(trial, *images) + settings.regulariser * TV_WEIGHT * total_variation(window)
            return loss / window.numel()

        budget = Budget.from_settings(settings, self.plan.steps)
        loop = TrainingLoop(StepResult(self._model, compute_loss), budget, LEARNING_RATE, WARM_UP_STEPS)
        while loop.done < 1:
            loop.take_step()
            self.steps += 1
            yield Progress("Training", loop.done)


def _window(shape: Sequence[int], rng: np.random.Generator) -> tuple[tuple[Any, ...], tuple[Any, ...]]:
    """A part of one plane, and its middle, which has enough around it."""
    index, lengths = map(int, rng.integers(shape[1:-2] or 1, size=len(shape) - 3)), np.minimum(shape[-2:], WINDOW_SIDE)
    starts = rng.integers(np.subtract(shape[-2:], lengths) + 1)
    box = (slice(None), *index, *map(slice, starts.tolist(), (starts + lengths).tolist()))
    return box, (..., *(slice(RIM, -RIM) if length == WINDOW_SIDE else slice(None) for length in lengths))
