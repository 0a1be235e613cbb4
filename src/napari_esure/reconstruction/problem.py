"""An inverse problem y = Ax + noise, and the iteration that fits an image x to its measurements y.

The iteration is accelerated Richardson-Lucy for Poisson noise, and accelerated Landweber for Gaussian noise.
`solver.py` alternates it with denoising. Tensors are real, and their first axis holds the components of each value:
one for real data, and two for complex data.

Throughout, σ is the noise's standard deviation. GSURE is generalised SURE, the estimate of the error in `gsure.py`.
"""

import itertools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from napari_esure.data.array_types import Array
from napari_esure.errors import InputError
from napari_esure.events import Progress
from napari_esure.noise.poisson_gaussian import ANSCOMBE_SHIFT
from napari_esure.reconstruction.operators import Linear, to_components

# A measurement may be at most this many σ. Squares are summed in float32, which larger values could overflow.
MAX_MEASUREMENT = 1e9
# A σ of over this many times the largest measurement is taken for a mistake. The value is a judgement.
MAX_SIGMA_OVER_MEASUREMENT = 1e4
# The step of GSURE's finite difference, in units of σ. It is empirical.
PERTURBATION = 0.1
# A pixel at the lower bound has at least the variance of this many photons, even from a counter without read noise.
MIN_DARK_PHOTONS = 0.01
# A floor on the variance, in units of σ², which keeps the weight of a measurement finite.
MIN_WEIGHTED_VARIANCE = 1e-6


@dataclass(frozen=True)
class Problem:
    """The problem y = Ax + noise, in units in which the variance of the noise is ``1 + gain * Ax``.

    Attributes
    ----------
    operator : Linear
        The forward model A.
    y : Tensor
        The measurements, as (component, ...).
    valid : Tensor
        1 where something was measured, and 0 elsewhere.
    target : Tensor
        What the iteration fits. This is `y`, or a denoised copy of it if the measurements are an image.
    gain : float
        The value of one photon, or 0 for Gaussian noise.
    lower_bound : float
        No pixel of x is below this. For a camera, it is the offset.
    saturated : Tensor or None
        True where Ax is only known to be at least `y`. Those measurements are not `valid`.
    """

    operator: Linear
    y: Tensor
    valid: Tensor
    target: Tensor
    gain: float = 0.0
    lower_bound: float = -math.inf
    saturated: Tensor | None = None

    @classmethod
    def with_unit_noise(cls, operator: Linear, y: Array, valid: Array, device: torch.device) -> "Problem":
        """Return the problem for real or complex measurements whose noise is Gaussian, with a σ of 1."""
        components = to_components(y).to(device)
        return cls(operator, components, to_components(valid).to(device), target=components)

    def variance(self) -> Tensor:
        """Return the variance of each measurement, or 0 where it is not valid."""
        return (1 + self.gain * self.target).clamp(min=0) * self.valid

    def weights(self) -> Tensor:
        """Return the inverse variance of each valid measurement.

        The variance of 3/8 of a photon (Anscombe's shift) is added first, which bounds the weights in the dark.
        """
        return self.valid / (self.variance() + ANSCOMBE_SHIFT * self.gain**2).clamp(min=MIN_WEIGHTED_VARIANCE)

    def chi_squared_to_target(self, x: Tensor) -> float:
        """Return the weighted sum of squares by which Ax misses the target."""
        return float(((self.operator.forward(x) - self.target).square() * self.weights()).sum())

    def chi_squared_to_measurements(self, x: Tensor) -> float:
        """Return the weighted sum of squares by which Ax misses the raw measurements."""
        return float(((self.operator.forward(x) - self.y).square() * self.weights()).sum())

    def to_result(self, x: Tensor) -> Tensor:
        """Return the image that the user gets for a solution."""
        bounded = self.operator.smooth(x).clamp(min=self.lower_bound)
        return self.operator.to_result(bounded, self.y, self.valid, self.lower_bound)

    def with_smoothing(self, sigma: float) -> "Problem":
        """Return the problem whose unknown is blurred by a Gaussian of this σ, in pixels, before it is measured."""
        return replace(self, operator=self.operator.with_smoothing(sigma))

    def iterate(self, prior: Tensor | None = None, penalty_weight: float = 0.0) -> Iterator[Tensor]:
        """Yield images that fit the target ever more closely, without end.

        With v(x) the variance at a brightness x, and c the operator's `coverage`, one step is::

            x <- x + v(x) / c * Aᵀ((target - Ax) / v(Ax))

        For Poisson noise v(x) is in proportion to x, and this is the Richardson-Lucy iteration. For Gaussian noise v
        is constant, and it is Landweber's. Nesterov's momentum accelerates both, so that about the square root of the
        usual number of iterations is enough.

        Parameters
        ----------
        prior : Tensor, optional
            An image to start from and to stay near. With it, this is the data step of half-quadratic splitting.
        penalty_weight : float
            The weight of the squared distance from `prior`.

        Yields
        ------
        Tensor
            The image after each iteration, as (component, ...).
        """
        x = self.operator.initial_guess(self.target) if prior is None else prior
        extrapolated = x
        step_size = 1 / self.operator.coverage(self.valid if self.saturated is None else self.valid + self.saturated)
        for iteration in itertools.count():
            previous = x
            x = self._gradient(extrapolated)
            x.mul_(self._relative_variance(extrapolated)).mul_(step_size).add_(extrapolated)
            if prior is not None:
                x.lerp_(prior, penalty_weight / (1 + penalty_weight))
            x.clamp_(min=self.lower_bound)
            yield x

            momentum = iteration / (iteration + 3)  # Nesterov's schedule
            extrapolated = torch.lerp(x, previous, -momentum)
            if self.lower_bound > -math.inf:
                # Go at most halfway to the bound, since a pixel at the bound takes almost no step and would stay there.
                extrapolated = extrapolated.maximum((x + self.lower_bound).div_(2))

    def _gradient(self, x: Tensor) -> Tensor:
        """Return the gradient of the log-likelihood, up to a factor, as a new tensor."""
        predicted = self.operator.forward(x)
        residual = (self.target - predicted).mul_(self.valid)
        if self.saturated is not None:  # these count only where the prediction is too dark
            residual += (self.y - predicted).clamp_(min=0).mul_(self.saturated)
        return self.operator.adjoint(residual.div_(self._relative_variance(predicted)))

    def _relative_variance(self, brightness: Tensor) -> Tensor | float:
        """Return the variance at a brightness, divided by the gain. Without a lower bound it is taken as constant."""
        if not self.gain or self.lower_bound == -math.inf:
            return 1.0
        at_lower_bound = max(1 / self.gain + self.lower_bound, MIN_DARK_PHOTONS * self.gain)
        return (brightness - self.lower_bound).clamp_(min=0).add_(at_lower_bound)


@dataclass(frozen=True)
class ProbedProblem:
    """A problem and a slightly perturbed copy. GSURE estimates the error from how their solutions differ.

    Attributes
    ----------
    problem : Problem
        The problem as it was measured.
    perturbed : Problem
        The same, with `PERTURBATION` times the probe added to its measurements.
    probe : Tensor
        A random draw of the noise.
    """

    problem: Problem
    perturbed: Problem
    probe: Tensor

    @classmethod
    def with_white_noise(cls, problem: Problem, rng: np.random.Generator) -> "ProbedProblem":
        """Probe a problem whose noise is white and Gaussian, with a σ of 1."""
        noise = torch.from_numpy(rng.standard_normal(problem.y.shape, np.float32))
        probe = noise.to(problem.y.device) * problem.valid
        perturbed_y = problem.y + PERTURBATION * probe
        return cls(problem, replace(problem, y=perturbed_y, target=perturbed_y), probe)

    def with_smoothing(self, sigma: float) -> "ProbedProblem":
        """Apply `Problem.with_smoothing` to both problems."""
        return self.with_operator(self.problem.operator.with_smoothing(sigma))

    def with_operator(self, operator: Linear) -> "ProbedProblem":
        """Return the same measurements with another forward model."""
        problem = replace(self.problem, operator=operator)
        return ProbedProblem(problem, replace(self.perturbed, operator=operator), self.probe)


@dataclass(frozen=True)
class IterationProgress(Progress):
    """The progress after one iteration. `get_image` computes the result so far, if a preview wants it."""

    get_image: Callable[[], Tensor]


def check_range(largest: float, sigma: float) -> None:
    """Raise an InputError if σ is absurd beside the `largest` measurement. Data that are all 0 pass."""
    if not sigma / MAX_SIGMA_OVER_MEASUREMENT <= (largest or sigma) <= MAX_MEASUREMENT * sigma:
        raise InputError(f"σ = {sigma:g} is out of all proportion to the measurements.")
