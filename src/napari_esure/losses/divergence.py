"""Monte Carlo estimates of a denoiser's divergence, pixel by pixel.

The divergence of a denoiser h is the trace of its Jacobian J. It says how closely the output follows the input's noise,
and Stein's unbiased risk estimate (`stein.py`) needs it. J is far too large to compute. But for a random probe b of
covariance Σ, the mean of ``b · Jb`` is the trace of ΣJ. So a white probe gives the divergence, and a probe with the
noise's correlation gives what correlated noise needs. The three functions here differ in how they obtain Jb.

A version of a batch is a copy of it with some perturbation. The leading axis of a denoiser's input runs over versions.
"""

from collections.abc import Callable
from enum import Enum
from typing import NamedTuple, TypeAlias

import torch
from torch import Tensor

# A denoiser that takes and returns (version, patch, ...), so that several perturbed versions of a batch share one call.
Estimator: TypeAlias = Callable[[Tensor], Tensor]


class DivergenceMethod(Enum):
    """How a loss estimates the divergence. Each value is its name in the settings and in a report."""

    ADDED_NOISE = "added-noise"
    FINITE_DIFFERENCE = "finite-difference"
    EXACT = "exact"
    NONE = "none"  # for a target that shares no noise with the input; users cannot choose it

    @property
    def allows_low_precision(self) -> bool:
        """Whether the method works in bfloat16, whose rounding would drown a finite difference or exact derivative."""
        return self in (DivergenceMethod.ADDED_NOISE, DivergenceMethod.NONE)


class Response(NamedTuple):
    """What a denoiser gave when it was probed.

    Attributes
    ----------
    outputs : tensor of (version, patch, ...)
        The denoiser's outputs that the loss compares with its target. If there are several, the loss is their mean.
    divergence : tensor of (patch, ...)
        Each pixel's term of the dot product ``b · Jb``. The terms are not summed.
    """

    outputs: Tensor
    divergence: Tensor


def estimate_by_finite_difference(h: Estimator, y: Tensor, probe: Tensor, step: Tensor | float) -> Response:
    """Estimate the divergence at y as ``b (h(y + εb) - h(y)) / ε`` [1]_.

    Parameters
    ----------
    h : Estimator
        The denoiser.
    y : tensor of (patch, ...)
        Its input.
    probe : tensor like `y`
        b, a random draw of unit variance with the noise's correlation.
    step : tensor or float
        ε, in the units of `y`. It is usually 0.04 times the noise's standard deviation.

    Returns
    -------
    Response
        The one output h(y), and the divergence.

    References
    ----------
    .. [1] Ramani, Blu and Unser, IEEE TIP 2008.
    """
    outputs = h(torch.stack([y, y + step * probe]))
    return Response(outputs[:1], probe * (outputs[1] - outputs[0]) / step)


def estimate_by_autodiff(h: Estimator, y: Tensor, probe: Tensor) -> Response:
    """Estimate the divergence at y as ``b Jb``, with the exact Jb from automatic differentiation.

    Training through it needs smooth activations. The parameters and the result are those of
    `estimate_by_finite_difference`, without a step.
    """
    outputs, derivative = torch.autograd.functional.jvp(h, y[None], probe[None], create_graph=True)
    return Response(outputs, probe * derivative[0])


def estimate_by_added_noise(h: Estimator, y: Tensor, probe: Tensor | float, added_std: Tensor | float) -> Response:
    """Estimate the divergence at y + z as ``b (h(y + z) - h(y - z)) / 2s``, for added noise z = s b.

    For Gaussian z, Stein's lemma makes this unbiased, however large z is.

    Parameters
    ----------
    h : Estimator
        The denoiser.
    y : tensor of (patch, ...)
        Its input before noise is added.
    probe : tensor like `y`, or float
        b, a Gaussian draw of unit variance with the noise's correlation.
    added_std : tensor or float
        s, in the units of `y`. It must not depend on the pixel's own value.

    Returns
    -------
    Response
        The two outputs h(y + z) and h(y - z), and the divergence.
    """
    outputs = h(torch.stack([y + added_std * probe, y - added_std * probe]))
    return Response(outputs, probe * (outputs[0] - outputs[1]) / (2 * added_std))
