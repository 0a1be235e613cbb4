"""Monte Carlo estimates of a denoiser's divergence, pixel by pixel.

For a probe b of covariance Σ, the mean of ``b · Jb`` is the trace of ΣJ. So a white probe gives the
divergence, and a probe with the noise's colour gives what coloured noise needs.
"""

from collections.abc import Callable
from enum import Enum
from typing import NamedTuple, TypeAlias

import torch
from torch import Tensor

# Takes and returns (version, patch, ...), so that the versions of a batch share one call.
Estimator: TypeAlias = Callable[[Tensor], Tensor]


class DivergenceMethod(Enum):
    """How a loss estimates the divergence. Each value is its name in the settings and in a report."""

    ADDED_NOISE = "added-noise"
    FINITE_DIFFERENCE = "finite-difference"
    EXACT = "exact"
    NONE = "none"  # for a target that shares no noise with the input; it is no setting

    @property
    def allows_low_precision(self) -> bool:
        """Whether it works in bfloat16, whose rounding would drown a finite difference or an exact derivative."""
        return self in (DivergenceMethod.ADDED_NOISE, DivergenceMethod.NONE)


class Response(NamedTuple):
    outputs: Tensor  # version, patch, ...
    divergence: Tensor


def finite_difference(h: Estimator, y: Tensor, probe: Tensor, step: Tensor | float) -> Response:
    """Ramani, Blu and Unser, IEEE TIP 2008. The step is in y's units: about 0.04σ."""
    outputs = h(torch.stack([y, y + step * probe]))
    return Response(outputs[:1], probe * (outputs[1] - outputs[0]) / step)


def exact(h: Estimator, y: Tensor, probe: Tensor) -> Response:
    """``b · Jb`` by automatic differentiation. Training through it needs smooth activations."""
    outputs, change = torch.autograd.functional.jvp(h, y[None], probe[None], create_graph=True)
    return Response(outputs, probe * change[0])


def added_noise(h: Estimator, y: Tensor, probe: Tensor | float, size: Tensor | float) -> Response:
    """The response to y ± z, with z = size · probe.

    For Gaussian z, Stein's lemma makes this the divergence at y + z without bias, however large z
    is. `size` must not depend on the pixel's own value.
    """
    outputs = h(torch.stack([y + size * probe, y - size * probe]))
    return Response(outputs, probe * (outputs[0] - outputs[1]) / (2 * size))
