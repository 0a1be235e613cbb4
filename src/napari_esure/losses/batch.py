"""What a loss is computed on."""

from __future__ import annotations

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from napari_esure.networks.model import Neighbours
from napari_esure.noise.batch import BatchNoise


@dataclass(frozen=True)
class Batch:
    """Patches in standard units. `share` is cov(target, y) / var(y), and `unit` returns to the data's units."""

    y: Tensor
    target: Tensor
    reference: Tensor | None
    counted: Tensor
    noise: BatchNoise
    share: Tensor
    unit: Tensor
    neighbours: Neighbours | None

    def alone(self) -> Batch:
        """Without any second exposure."""
        return replace(self, target=self.y, share=torch.ones_like(self.share))
