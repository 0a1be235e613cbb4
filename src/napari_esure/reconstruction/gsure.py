"""GSURE (Eldar, IEEE TSP 2009) for measurements y = Ax + w, and the regulariser that it needs."""

from typing import Any

import torch
from torch import Tensor

from napari_esure.losses.divergence import Response
from napari_esure.losses.stein import risk
from napari_esure.reconstruction.operators import Linear
from napari_esure.reconstruction.problem import PERTURBATION, ProbedProblem

TV_SMOOTHING = 1e-3  # in σ²; rounds the kink at gradients under 0.03 σ, so that flat regions have a derivative


class _Measure(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, x: Tensor, operator: Linear) -> Tensor:
        context.operator = operator
        return operator.forward(x)

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> tuple[Tensor, None]:
        return context.operator.adjoint(gradients[0]), None


def gsure(trial: ProbedProblem, x: Tensor, perturbed: Tensor) -> Tensor:
    """An estimate of the weighted sum of ``(A h(y) - Ax)²``. It says nothing of A's null space.

    `x` and `perturbed` are what h makes of the trial's two problems.
    """
    problem = trial.problem
    measured, change = (_Measure.apply(image, problem.operator) for image in (x, perturbed - x))  # type: ignore[no-untyped-call]
    response = Response(measured[None], trial.probe * change / PERTURBATION)
    return (risk(response, problem.y, problem.variance(), problem.known) * problem.weights()).sum()


def total_variation(x: Tensor) -> Tensor:
    """Summed over the planes of (part, ..., y, x)."""
    down, across = x.diff(dim=-2)[..., :-1], x.diff(dim=-1)[..., :-1, :]
    return ((down.square() + across.square()).sum(0) + TV_SMOOTHING).sqrt().sum()
