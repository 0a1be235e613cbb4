"""A cosine or sine transform along one axis, as a matrix product that takes half of the usual work.

`convolution.py` blurs images by such transforms. Each of their waves (basis functions) is even or odd about the middle
of the axis. An even wave sees only the sum of the axis's two halves, one of them mirrored, and an odd wave only their
difference. So the axis is folded first, and the matrices need only half as many columns.
"""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from napari_esure.data.array_types import Array


class FoldedWaves:
    """A matrix with a row for each wave, which acts along one axis of some planes.

    Parameters
    ----------
    groups : sequence of ndarray
        The rows in order, in groups of (wave, position). Those of one group are all even or all odd.
    axis : int
        -1 to act along x, or -2 to act along y.
    device : torch.device
        Where the planes will be.
    """

    def __init__(self, groups: Sequence[Array], axis: int, device: torch.device) -> None:
        self._axis = axis
        self._length = groups[0].shape[1]
        self._half = (self._length + 1) // 2
        self._are_even = [np.allclose(group, group[:, ::-1]) for group in groups]
        self._waves = [torch.tensor(group[:, : self._half], dtype=torch.float32, device=device) for group in groups]
        # A middle pixel lies in both halves, so folding counts it twice.
        weights = np.where(np.arange(self._half) < self._length // 2, 1, 1 / 2)
        self._weighted = [waves * torch.tensor(weights, dtype=torch.float32, device=device) for waves in self._waves]

    def analyse(self, planes: Tensor) -> Tensor:
        """Return each wave's coefficient."""
        first_half = planes.narrow(self._axis, 0, self._half)
        mirrored_half = planes.narrow(self._axis, self._length - self._half, self._half).flip(self._axis)
        even_part = first_half + mirrored_half
        odd_part = first_half - mirrored_half
        coefficients = [
            self._multiply(waves, even_part if is_even else odd_part)
            for waves, is_even in zip(self._weighted, self._are_even, strict=True)
        ]
        return torch.cat(coefficients, self._axis)

    def synthesise(self, coefficients: Tensor) -> Tensor:
        """Return the sum of the waves with these coefficients. This is the transpose of `analyse`."""
        groups = coefficients.split([len(waves) for waves in self._waves], self._axis)
        parts = [self._multiply(waves.T, group) for waves, group in zip(self._waves, groups, strict=True)]
        first_half = parts[0]
        mirrored_half = first_half.clone() if self._are_even[0] else -first_half
        for part, is_even in zip(parts[1:], self._are_even[1:], strict=True):
            first_half += part
            mirrored_half.add_(part, alpha=1 if is_even else -1)
        second_half = mirrored_half.narrow(self._axis, 0, self._length // 2).flip(self._axis)
        return torch.cat([first_half, second_half], self._axis)

    def _multiply(self, matrix: Tensor, planes: Tensor) -> Tensor:
        """Apply a matrix along the axis on which the waves lie."""
        return planes @ matrix.T if self._axis == -1 else matrix @ planes
