"""What a loss is computed on, and what it gives."""

from __future__ import annotations

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from napari_esure.networks.fusion import Neighbours
from napari_esure.noise.batch import BatchNoise


@dataclass(frozen=True)
class Batch:
    """Patches in standard units. `covariance_ratio` is cov(target, y) / var(y), and `unit` returns to the data's units."""

    y: Tensor
    target: Tensor
    reference: Tensor | None
    counted: Tensor
    noise: BatchNoise
    covariance_ratio: Tensor
    unit: Tensor
    neighbours: Neighbours | None
    has_second_exposure: bool  # whether the target includes one


@dataclass(frozen=True)
class LossTerms:
    """Pixel by pixel. `propagated` is the noise that reaches the output: covariance times divergence."""

    risk: Tensor
    propagated: Tensor
    restored: Tensor


def ring_mean(y: Tensor) -> Tensor:
    """The mean of each pixel's 24 neighbours, which does not depend on the pixel itself."""
    sums = functional.avg_pool2d(torch.cat([y, torch.ones_like(y[:1])]), 5, 1, 2, divisor_override=1)
    return (sums[:-1] - y) / (sums[-1:] - 1)
