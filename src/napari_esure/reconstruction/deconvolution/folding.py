"""Products with waves that are even or odd about the middle of an axis.

An even wave sees only the sum of the axis's two halves, and an odd one their difference. Folding the axis first
therefore halves the work.
"""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from napari_esure.data.array_types import Array


class FoldedWaves:
    """A matrix with a row for each wave, which acts along the last axis (-1) or the one before (-2).

    Parameters
    ----------
    groups
        The rows, in order. Those of one group are all even or all odd.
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
        first = planes.narrow(self._axis, 0, self._half)
        second = planes.narrow(self._axis, self._length - self._half, self._half).flip(self._axis)
        folded = {True: first + second, False: first - second}
        groups = zip(self._weighted, self._are_even, strict=True)
        return torch.cat([self._multiply(waves, folded[is_even]) for waves, is_even in groups], self._axis)

    def synthesise(self, coefficients: Tensor) -> Tensor:
        """Return the sum of the waves with these coefficients. This is the transpose of `analyse`."""
        groups = coefficients.split([len(waves) for waves in self._waves], self._axis)
        first, *others = (self._multiply(waves.T, group) for waves, group in zip(self._waves, groups, strict=True))
        second = first.clone() if self._are_even[0] else -first
        for part, is_even in zip(others, self._are_even[1:], strict=True):
            first += part
            second.add_(part, alpha=1 if is_even else -1)
        return torch.cat([first, second.narrow(self._axis, 0, self._length // 2).flip(self._axis)], self._axis)

    def _multiply(self, matrix: Tensor, planes: Tensor) -> Tensor:
        return planes @ matrix.T if self._axis == -1 else matrix @ planes
