"""The solver of inverse problems y = Ax + noise, with a denoising network as the prior (plug-and-play).

It works in rounds. Each fits the measurements by `Problem.iterate`, which is accelerated Richardson-Lucy for Poisson
noise and Landweber for Gaussian noise, and then denoises the image. Several rounds are half-quadratic splitting [1]_:
each fit is tied to the denoised image of the round before, ever more tightly. A single round is Richardson-Lucy with
early stopping, and one light denoising.

No clean image is needed. Generalised SURE (GSURE), an estimate of the error or risk, chooses between those plans, and
is the loss that fine-tunes the network for the last denoising.

A sample is a small problem from the data, with a copy that has a little noise added, as GSURE needs. A denoising
strength is the noise level that the network is told of, as a multiple of the level in the measurements.

References
----------
.. [1] Zhang and others, IEEE Transactions on Pattern Analysis and Machine Intelligence, 2021.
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
from napari_esure.networks.model import load_starting_model
from napari_esure.networks.orientations import ORIENTATIONS
from napari_esure.noise.batch import BatchNoise
from napari_esure.noise.poisson_gaussian import PoissonGaussian
from napari_esure.optimisation.loop import Budget, TrainingLoop, TrainingStep
from napari_esure.reconstruction.gsure import gsure, total_variation
from napari_esure.reconstruction.planning import Plan, Proposal, propose_plans
from napari_esure.reconstruction.problem import IterationProgress, ProbedProblem, Problem
from napari_esure.settings import ReconstructionSettings

# A problem that cannot be cut into tiles may have this many values. Each takes up to 300 bytes of memory.
MAX_SOLVED_VALUES = 2**26

# The other values are empirical. `COUPLING` and `TV_WEIGHT` are in units of the noise, so they need no tuning to the
# data.
COUPLING = 0.17  # weight of the penalty that ties a fit to the denoised image, at a denoising strength of 1
# The last denoising is averaged over flips and transposes only in an image with fewer values than this, for speed.
MAX_AVERAGED_VALUES = 2**21

# Training of the last denoising.
TV_WEIGHT = 0.02  # of total variation beside GSURE in the loss; more gives a smoother result
LEARNING_RATE = 5e-4  # of the Muon optimiser
WARM_UP_STEPS = 5  # over which the learning rate rises from 0
TRAINING_WINDOW_SIDE = 128  # pixels; for speed, a step denoises only one window of one plane
TRAINING_WINDOW_RIM = 8  # pixels at each edge of that window, which the network sees but whose result is not used


class _SolvedSample(NamedTuple):
    """A sample of the data, solved by one plan with the network as it was before training.

    Attributes
    ----------
    sample : ProbedProblem
        The problem and its perturbed copy.
    fitted, perturbed_fitted : Tensor
        Their images just before the last denoising.
    image : Tensor
        The problem's image after the last denoising.
    risk : float
        The GSURE of that image.
    """

    sample: ProbedProblem
    fitted: Tensor
    perturbed_fitted: Tensor
    image: Tensor
    risk: float


class Solver:
    """A plug-and-play solver that adapts to a few samples, and then solves any number of like problems in one way.

    Attributes
    ----------
    plan : Plan
        The plan that `adapt` chose.
    steps : int
        How many training steps were taken.
    """

    plan: Plan

    def __init__(self, settings: ReconstructionSettings) -> None:
        self.settings = settings
        self.steps = 0

    def adapt(self, samples: Sequence[ProbedProblem], plan: Plan | None = None) -> Task[list[Tensor]]:
        """Choose the plan with the lowest GSURE on some samples of the data, and train its last denoising on them.

        A `plan` that is given is followed. Return the solution of each sample, from before the training.
        """
        problem = samples[0].problem
        image = problem.operator.initial_guess(problem.y)
        self._model = load_starting_model("unet", len(image)).to(image.device)

        proposals = [Proposal(plan)] if plan else (yield from propose_plans(samples, self.settings.iterations))
        solutions: dict[Plan, list[_SolvedSample]] = {}
        for candidate, fits in proposals:
            solutions[candidate] = []
            for sample, fit in itertools.zip_longest(samples, fits):
                solved = yield from self._solve_sample(sample, candidate, fit)
                solutions[candidate].append(solved)
        self.plan = min(solutions, key=lambda candidate: sum(solved.risk for solved in solutions[candidate]))
        yield from self._train(solutions[self.plan])
        return [solved.image for solved in solutions[self.plan]]

    def solve(self, problem: Problem) -> Task[Tensor]:
        """Return the solution of a problem, as (component, ..., y, x) in the problem's units. `adapt` must have run."""
        x = yield from self._run_rounds(problem, self.plan)
        passes = self.plan.passes if x.numel() < MAX_AVERAGED_VALUES else 1
        total = torch.zeros_like(x)
        for orientation in range(passes):
            total += yield from self._denoise(problem, x, self.plan.strengths[-1], orientation)
        return total.div_(passes)

    def _solve_sample(
        self, sample: ProbedProblem, plan: Plan, fit: tuple[Tensor, Tensor] | None
    ) -> Task[_SolvedSample]:
        """Solve a sample and its perturbed copy. `fit` has their images before the last denoising, if they exist."""
        if fit is None:
            fitted = yield from self._run_rounds(sample.problem, plan)
            perturbed_fitted = yield from self._run_rounds(sample.perturbed, plan)
        else:
            fitted, perturbed_fitted = fit
        strength = plan.strengths[-1]
        image = yield from self._denoise(sample.problem, fitted, strength)
        perturbed_image = yield from self._denoise(sample.perturbed, perturbed_fitted, strength)
        risk = float(gsure(sample, image, perturbed_image))
        return _SolvedSample(sample, fitted, perturbed_fitted, image, risk)

    def _run_rounds(self, problem: Problem, plan: Plan) -> Task[Tensor]:
        """Run a plan up to its last denoising, and return the image that is to be denoised."""
        adjusted = plan.adjust(problem)
        round_count = len(plan.strengths)
        prior = None
        for round_number, strength in enumerate(plan.strengths):
            images = adjusted.iterate(prior, penalty_weight=COUPLING / strength**2)
            for iteration in range(plan.iterations):
                x = next(images)
                progress = (round_number + iteration / plan.iterations) / round_count
                yield IterationProgress("Reconstructing", progress, functools.partial(adjusted.to_result, x))
            del images  # frees the iteration's arrays before the network runs
            if round_number < round_count - 1:
                prior = yield from self._denoise(problem, x, strength, round_number % ORIENTATIONS, progress)
        return adjusted.operator.smooth(x)

    def _denoise(
        self, problem: Problem, x: Tensor, strength: float, orientation: int = 0, progress: float = 1
    ) -> Task[Tensor]:
        """Denoise an image plane by plane, in one of the eight flips and transposes, reporting `progress` unchanged."""
        denoised = torch.empty_like(x)
        for index in np.ndindex(x.shape[1:-2]):
            yield Progress("Reconstructing", progress)
            with torch.no_grad():
                denoised[:, *index] = self._denoise_plane(problem, x[:, *index], strength, orientation)
        return denoised

    def _denoise_plane(self, problem: Problem, plane: Tensor, strength: float, orientation: int) -> Tensor:
        """Denoise (component, y, x) as if it had white noise, `strength` times as strong as the measurements have."""
        # The plane is divided by the strength, which gives its noise a variance of 1 at a brightness of 0.
        noise_model = PoissonGaussian(0.0, 1.0, gain=problem.gain * strength)
        noise = BatchNoise.from_models([[noise_model] * len(plane)]).to(plane.device)
        stages = Stages(self._model, (orientation,), follows_phase=self._model.follows_phase)
        return stages(plane[None] / strength, noise)[0] * strength

    def _train(self, solutions: Sequence[_SolvedSample]) -> Task[None]:
        """Train the network for the last denoising, on each sample in turn."""
        rng = np.random.default_rng(self.settings.seed)
        in_turn = itertools.cycle(solutions)

        def compute_loss() -> Tensor:
            return self._compute_loss(next(in_turn), rng)

        budget = Budget.from_settings(self.settings, self.plan.training_steps)
        loop = TrainingLoop(TrainingStep(self._model, compute_loss), budget, LEARNING_RATE, WARM_UP_STEPS)
        while loop.fraction_done < 1:
            loop.take_step()
            self.steps += 1
            yield Progress("Training", loop.fraction_done)

    def _compute_loss(self, solved: _SolvedSample, rng: np.random.Generator) -> Tensor:
        """Return GSURE plus total variation, after denoising one random window anew.

        GSURE needs a whole image, so the pixels outside the window keep their solution from before training.
        """
        window, interior = _draw_window(solved.image.shape, rng)
        orientation = int(rng.integers(ORIENTATIONS))

        def denoise_window(fitted: Tensor) -> Tensor:
            image = solved.image.clone()
            denoised = self._denoise_plane(solved.sample.problem, fitted[window], self.plan.strengths[-1], orientation)
            image[window][interior] = denoised[interior]
            return image

        image = denoise_window(solved.fitted)
        perturbed_image = denoise_window(solved.perturbed_fitted)
        in_window = image[window]
        risk = gsure(solved.sample, image, perturbed_image)
        penalty = self.settings.regulariser * TV_WEIGHT * total_variation(in_window)
        return (risk + penalty) / in_window.numel()


def _draw_window(shape: Sequence[int], rng: np.random.Generator) -> tuple[tuple[Any, ...], tuple[Any, ...]]:
    """Return the index of a random window in one plane of (component, ..., y, x), and that of its interior within it.

    Along an axis on which the image is shorter than a window, no rim is left out.
    """
    grid_shape = shape[1:-2]
    plane_shape = shape[-2:]
    plane_index = rng.integers(grid_shape or 1, size=len(grid_shape)).tolist()
    lengths = np.minimum(plane_shape, TRAINING_WINDOW_SIDE)
    starts = rng.integers(np.subtract(plane_shape, lengths) + 1)

    window = [slice(None), *plane_index]
    interior: list[Any] = [...]
    for start, length in zip(starts.tolist(), lengths.tolist(), strict=True):
        window.append(slice(start, start + length))
        has_rim = length == TRAINING_WINDOW_SIDE
        interior.append(slice(TRAINING_WINDOW_RIM, -TRAINING_WINDOW_RIM) if has_rim else slice(None))
    return tuple(window), tuple(interior)
