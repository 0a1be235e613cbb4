"""GSURE (Eldar, IEEE TSP 2009) for measurements y = Ax + w, and the regulariser that it needs."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from napari_esure.data.stack import Array
from napari_esure.losses.divergence import Response
from napari_esure.losses.stein import risk
from napari_esure.reconstruction.operators import Operator

TV_SMOOTHING = 1e-3  # in σ²; rounds the kink at gradients under 0.03 σ, so that flat regions have a derivative


def to_parts(values: Array) -> Tensor:
    """A real tensor whose first axis holds the value, or the real and imaginary parts."""
    parts = np.stack([values.real, values.imag]) if np.iscomplexobj(values) else values[None]
    return torch.from_numpy(np.ascontiguousarray(parts, np.float32))


def from_parts(parts: Tensor) -> Array:
    values = parts.detach().cpu().numpy()
    return np.asarray(values[0] + 1j * values[1] if len(values) == 2 else values[0])


class _Measure(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, x: Tensor, operator: Operator) -> Tensor:
        context.operator = operator
        return to_parts(operator.forward(from_parts(x)))

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> tuple[Tensor, None]:
        return to_parts(context.operator.adjoint(from_parts(gradients[0]))), None


def gsure(
    operator: Operator, y: Tensor, x: Tensor, perturbed: Tensor, probe: Tensor, step: float, variance: Tensor
) -> Tensor:
    """For each measurement, an estimate of ``(A h(y) - Ax)²``. It says nothing of A's null space.

    `x` is h(y) and `perturbed` is h(y + step · probe), all as parts. Entries that were not measured have
    variance 0 and probe 0.
    """
    measured, change = (_Measure.apply(image, operator) for image in (x, perturbed - x))  # type: ignore[no-untyped-call]
    return risk(Response(measured[None], probe * change / step), y, variance, variance)


def total_variation(x: Tensor) -> Tensor:
    """Summed over the planes of (part, ..., y, x)."""
    down, across = x.diff(dim=-2)[..., :-1], x.diff(dim=-1)[..., :-1, :]
    return ((down.square() + across.square()).sum(0) + TV_SMOOTHING).sqrt().sum()
