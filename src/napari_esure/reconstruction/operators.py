"""Linear measurements. The solver works on parts: real tensors whose first axis is a value's components."""

from dataclasses import dataclass
from typing import Protocol

import numpy as np
import torch
from torch import Tensor

from napari_esure.data.array_types import Array


class Operator(Protocol):
    """Maps an image to its measurements, on NumPy arrays; `adjoint` is the conjugate transpose of `forward`."""

    def forward(self, x: Array, /) -> Array: ...
    def adjoint(self, y: Array, /) -> Array: ...


class Linear:
    """An operator on parts. Unless it overrides `coverage`, its norm is at most 1."""

    has_gaps = True  # which only rounds of denoising can fill, however long it is fitted
    iterations_a_round: int  # 0 if rounds do not suit it

    def forward(self, x: Tensor) -> Tensor:
        raise NotImplementedError

    def adjoint(self, y: Tensor) -> Tensor:
        raise NotImplementedError

    def start(self, y: Tensor) -> Tensor:
        return self.adjoint(y)

    def coverage(self, known: Tensor) -> Tensor | float:
        """A diagonal that bounds AᵀA from above, so that its inverse is a safe step."""
        return 1.0

    def smoothed(self, width: float) -> "Linear":
        """The same, after a Gaussian blur of this σ in pixels, which `smooth` applies."""
        return self

    def smooth(self, x: Tensor) -> Tensor:
        return x

    def image(self, x: Tensor, y: Tensor, known: Tensor, floor: float) -> Tensor:
        """What is delivered of a solution."""
        return x


@dataclass(frozen=True)
class OnArrays(Linear):
    operator: Operator
    iterations_a_round: int
    norm: float = 1.0

    def forward(self, x: Tensor) -> Tensor:
        return to_parts(self.operator.forward(from_parts(x))).to(x.device) / self.norm

    def adjoint(self, y: Tensor) -> Tensor:
        return to_parts(self.operator.adjoint(from_parts(y))).to(y.device) / self.norm


def to_parts(values: Array) -> Tensor:
    parts = np.stack([values.real, values.imag]) if np.iscomplexobj(values) else np.asarray(values)[None]
    return torch.from_numpy(np.array(parts, np.float32, order="C"))


def from_parts(parts: Tensor) -> Array:
    values = parts.detach().cpu().numpy()
    return np.asarray(values[0] + 1j * values[1] if len(values) == 2 else values[0])
