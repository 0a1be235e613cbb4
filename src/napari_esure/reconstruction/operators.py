"""The linear operator A of an inverse problem y = Ax + noise: as users give it, and as the solver uses it.

The solver works on real tensors whose first axis holds the components of each value. A real value has one component,
and a complex value has two.
"""

from dataclasses import dataclass
from typing import Protocol

import numpy as np
import torch
from torch import Tensor

from napari_esure.data.array_types import Array


class Operator(Protocol):
    """A linear map from an image to its measurements, on NumPy arrays."""

    def forward(self, x: Array, /) -> Array:
        """Return the measurements of an image, without noise."""

    def adjoint(self, y: Array, /) -> Array:
        """Apply the conjugate transpose of `forward` to measurements."""


class Linear:
    """A linear operator on tensors of (component, ...).

    A subclass defines `forward` and `adjoint`. Its norm must be at most 1, unless it overrides `coverage` too.

    Attributes
    ----------
    has_gaps : bool
        Whether a part of the image is not measured at all, as in undersampled k-space. No number of iterations
        recovers that, so the solver must fill it in by rounds of fitting and denoising (plug-and-play).
    iterations_per_round : int
        How many iterations fit the measurements between two denoisings; 0 if rounds do not suit the operator.
    max_iterations : int
        The most iterations that early stopping may choose.
    """

    has_gaps = True
    max_iterations = 400  # bounds the time if the risk keeps falling
    iterations_per_round: int

    def forward(self, x: Tensor) -> Tensor:
        """Return Ax."""
        raise NotImplementedError

    def adjoint(self, y: Tensor) -> Tensor:
        """Return Aᵀy."""
        raise NotImplementedError

    def initial_guess(self, y: Tensor) -> Tensor:
        """Return the image from which the iterations start."""
        return self.adjoint(y)

    def coverage(self, valid: Tensor) -> Tensor | float:
        """Return how strongly the `valid` measurements see each pixel.

        This is a diagonal that bounds AᵀA from above, so its inverse is a safe step size.
        """
        return 1.0

    def with_smoothing(self, sigma: float) -> "Linear":
        """Return the operator AG, where G is a Gaussian blur of this σ in pixels, or A if it cannot smooth."""
        return self

    def smooth(self, x: Tensor) -> Tensor:
        """Apply the G of `with_smoothing`, which turns a solution for AG into one for A."""
        return x

    def to_result(self, x: Tensor, y: Tensor, valid: Tensor, lower_bound: float) -> Tensor:
        """Return the image that the user gets for a solution `x`. The other arguments are fields of its `Problem`."""
        return x


@dataclass(frozen=True)
class NumpyOperator(Linear):
    """An `Operator` on NumPy arrays, wrapped for the solver and divided by its `norm`."""

    operator: Operator
    iterations_per_round: int
    norm: float = 1.0

    def forward(self, x: Tensor) -> Tensor:
        measurements = self.operator.forward(from_components(x))
        return to_components(measurements).to(x.device) / self.norm

    def adjoint(self, y: Tensor) -> Tensor:
        image = self.operator.adjoint(from_components(y))
        return to_components(image).to(y.device) / self.norm


def to_components(values: Array) -> Tensor:
    """Return a real or complex array as a float32 tensor of (component, ...)."""
    components = np.stack([values.real, values.imag]) if np.iscomplexobj(values) else np.asarray(values)[None]
    return torch.from_numpy(np.array(components, np.float32, order="C"))


def from_components(components: Tensor) -> Array:
    """Return a tensor of (component, ...) as a real or complex array."""
    values = components.detach().cpu().numpy()
    if len(values) == 2:
        real, imaginary = values
        return np.asarray(real + 1j * imaginary)
    return np.asarray(values[0])
