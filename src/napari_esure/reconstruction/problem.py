"""What the solver is given, and the descent that fits it."""

import itertools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from napari_esure.analysis.remarks import MAX_OVER_SIGMA
from napari_esure.data.array_types import Array
from napari_esure.errors import InputError
from napari_esure.events import Progress
from napari_esure.noise.poisson_gaussian import ANSCOMBE
from napari_esure.reconstruction.operators import Linear, to_parts

WIDEST_RANGE = 1e9  # of the measurements, in σ, as squares are summed in float32
PERTURBATION = 0.1  # the step of GSURE's finite difference, as a share of the noise; an empirical choice
MIN_PHOTONS = 0.01  # stand in for the read noise of a counter, so that the dark has some variance


@dataclass(frozen=True)
class Problem:
    """y = Ax + noise, in units in which the noise's variance is 1 + gain × Ax. No x is below the floor."""

    operator: Linear
    y: Tensor
    known: Tensor  # 1 where something was measured, and else 0
    target: Tensor  # what is fitted: y, denoised if it is an image
    gain: float = 0.0
    floor: float = -math.inf
    saturated: Tensor | None = None  # true where Ax is only known to be at least y

    def variance(self) -> Tensor:
        return (1 + self.gain * self.target).clamp(min=0) * self.known

    def weights(self) -> Tensor:
        return self.known / (self.variance() + ANSCOMBE * self.gain**2).clamp(min=1e-6)

    def misfit(self, x: Tensor) -> float:
        """The weighted sum of squares by which an image misses the target."""
        return float(((self.operator.forward(x) - self.target).square() * self.weights()).sum())

    def chi_squared(self, x: Tensor) -> float:
        """Return the weighted sum of squares by which an image misses the measurements themselves."""
        return float(((self.operator.forward(x) - self.y).square() * self.weights()).sum())

    def image(self, x: Tensor) -> Tensor:
        """What is delivered of a solution."""
        return self.operator.image(self.operator.smooth(x).clamp(min=self.floor), self.y, self.known, self.floor)

    def smoothed(self, width: float) -> "Problem":
        return replace(self, operator=self.operator.smoothed(width))

    def descent(self, prior: Tensor | None = None, pull: float = 0.0) -> Iterator[Tensor]:
        """Ever likelier images, less `pull` times their squared distance from the prior.

        Each step is the gradient, scaled by the variance. For photons that is Richardson and Lucy's iteration, and for
        Gaussian noise Landweber's. Nesterov's momentum makes about the square root of their number enough.
        """
        operator, target = self.operator, self.target
        x = ahead = operator.start(target) if prior is None else prior
        step = 1 / operator.coverage(self.known if self.saturated is None else self.known + self.saturated)
        for iteration in itertools.count():
            expected = operator.forward(ahead)
            residual = (target - expected).mul_(self.known)
            if self.saturated is not None:
                residual += (self.y - expected).clamp_(min=0).mul_(self.saturated)
            gradient = operator.adjoint(residual.div_(self._relative_variance(expected)))
            last, x = x, gradient.mul_(self._relative_variance(ahead)).mul_(step).add_(ahead)
            x = (x if prior is None else x.lerp_(prior, pull / (1 + pull))).clamp_(min=self.floor)
            yield x
            ahead = torch.lerp(x, last, -iteration / (iteration + 3))
            if self.floor > -math.inf:  # at most halfway there, since a pixel without light would stay so
                ahead = ahead.maximum((x + self.floor).div_(2))

    def _relative_variance(self, x: Tensor) -> Tensor | float:
        if not self.gain or self.floor == -math.inf:
            return 1.0
        darkest = max(1 / self.gain + self.floor, MIN_PHOTONS * self.gain)
        return (x - self.floor).clamp_(min=0).add_(darkest)


@dataclass(frozen=True)
class ProbedProblem:
    """A problem, and the same after `PERTURBATION` times the probe was added. The probe is a draw of the noise."""

    problem: Problem
    perturbed: Problem
    probe: Tensor

    @classmethod
    def with_white_noise(cls, problem: Problem, rng: np.random.Generator) -> "ProbedProblem":
        probe = torch.from_numpy(rng.standard_normal(problem.y.shape, np.float32)).to(problem.y.device) * problem.known
        return cls(problem, replace(problem, y=(y := problem.y + PERTURBATION * probe), target=y), probe)


@dataclass(frozen=True)
class Iterated(Progress):
    """With the image so far, for a preview."""

    image: Callable[[], Tensor]


def check_range(largest: float, sigma: float) -> None:
    if not sigma / MAX_OVER_SIGMA <= (largest or sigma) <= WIDEST_RANGE * sigma:
        raise InputError(f"σ = {sigma:g} is out of all proportion to the measurements.")


def with_unit_noise(operator: Linear, y: Array, known: Array, device: torch.device) -> Problem:
    parts = to_parts(y).to(device)
    return Problem(operator, parts, to_parts(known).to(device), parts)
