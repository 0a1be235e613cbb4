"""Generalised SURE (GSURE), which estimates the error of a reconstruction without a clean image.

The solver uses it to decide when to stop, and as the loss that trains its last denoising. GSURE sees only what the
operator measures, so training adds total variation as a regulariser, which is here too.

SURE is Stein's unbiased risk estimate. Its divergence term says how much the output follows the input, measurement by
measurement. Throughout, σ is the noise's standard deviation.
"""

from typing import Any

import torch
from torch import Tensor

from napari_esure.losses.divergence import Response
from napari_esure.losses.stein import risk
from napari_esure.reconstruction.operators import Linear
from napari_esure.reconstruction.problem import PERTURBATION, ProbedProblem

# This is added to each squared gradient, in units of σ². It rounds off the kink of the total variation at gradients
# under 0.03 σ, so that flat regions have a derivative.
TV_SMOOTHING = 1e-3


class _ApplyOperator(torch.autograd.Function):
    """Ax, with the adjoint as its derivative. Autograd could not follow an operator that works on NumPy arrays."""

    @staticmethod
    def forward(context: Any, x: Tensor, operator: Linear) -> Tensor:
        context.operator = operator
        return operator.forward(x)

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> tuple[Tensor, None]:
        return context.operator.adjoint(gradients[0]), None


def gsure(probed: ProbedProblem, x: Tensor, perturbed_x: Tensor) -> Tensor:
    """Estimate the squared error of a reconstruction h(y), as seen through the operator A [1]_.

    For each measurement, ``(y - A h(y))² - σ² + 2 σ² div(A h)`` has the mean of ``(A h(y) - A x_true)²``. The
    divergence is a Monte Carlo finite difference along a probe, which is a draw of the noise. The estimate says
    nothing of A's null space.

    Parameters
    ----------
    probed : ProbedProblem
        The problem, its probe, and its copy with the probe added.
    x, perturbed_x : Tensor
        What h makes of the problem and of its copy, as (component, ..., y, x).

    Returns
    -------
    Tensor
        A scalar: the sum over the measurements, each divided by its variance.

    References
    ----------
    .. [1] Eldar, IEEE Transactions on Signal Processing, 2009.
    """
    problem = probed.problem
    predicted = _ApplyOperator.apply(x, problem.operator)  # type: ignore[no-untyped-call]
    change = _ApplyOperator.apply(perturbed_x - x, problem.operator)  # type: ignore[no-untyped-call]
    response = Response(predicted[None], probed.probe * change / PERTURBATION)
    # The probe has the noise's variance already, so the divergence is only multiplied by the mask of valid values.
    risks = risk(response, problem.y, problem.variance(), covariance=problem.valid)
    return (risks * problem.weights()).sum()


def total_variation(x: Tensor) -> Tensor:
    """Return the isotropic total variation of (component, ..., y, x), summed over its planes."""
    down = x.diff(dim=-2)[..., :-1]
    across = x.diff(dim=-1)[..., :-1, :]
    squared_gradient = (down.square() + across.square()).sum(0)
    return (squared_gradient + TV_SMOOTHING).sqrt().sum()
