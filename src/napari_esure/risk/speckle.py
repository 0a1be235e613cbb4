"""Noise2Noise for speckle, from a single image."""

from __future__ import annotations

import numpy as np
import torch
from torch import Tensor

TARGET_SHARE = 0.2


def split(y: Tensor, looks: Tensor, rng: np.random.Generator) -> tuple[Tensor, Tensor]:
    """Two independent gamma images with y's mean; the second has TARGET_SHARE of its looks."""
    shape = looks.cpu().numpy()
    drawn = rng.beta(TARGET_SHARE * shape, (1 - TARGET_SHARE) * shape, y.shape)
    share = torch.from_numpy(drawn.astype(np.float32)).to(y.device)
    return y * (1 - share) / (1 - TARGET_SHARE), y * share / TARGET_SHARE


def gamma_loss(restored: Tensor, target: Tensor) -> Tensor:
    """The gamma likelihood, which the mean intensity minimises."""
    return restored.log() + target / restored
