"""Losses for speckle, from a single image."""

import torch
from torch import Tensor

from napari_esure.losses.divergence import Estimator
from napari_esure.noise.speckle import QUANTILES, TARGET_SHARE

OPTIMISM_MARGIN = 1.1  # real speckle fits its model less well than simulated, and the identity then leaves some in


def split(y: Tensor, shares: Tensor, generator: torch.Generator) -> tuple[Tensor, Tensor]:
    """Two independent gamma images with y's mean, given each patch's `splits`."""
    drawn = torch.randint(QUANTILES, y.shape, generator=generator, device=y.device)
    share = shares.flatten(1).gather(1, drawn.flatten(1)).view(y.shape)
    return y * (1 - share) / (1 - TARGET_SHARE), y * share / TARGET_SHARE


def gamma_loss(restored: Tensor, target: Tensor) -> Tensor:
    """The gamma likelihood, which the mean intensity minimises."""
    return restored.log() + target / restored


def stein_loss(h: Estimator, y: Tensor, looks: Tensor, probe: Tensor, size: float) -> tuple[Tensor, Tensor]:
    """For correlated speckle, which cannot be split: the loss against y itself, less its optimism; and h(y).

    Gamma noise has ``E[(y - x) g] = x / looks · E[dg / d log y]``, in which h stands in for x.
    """
    step = size / looks.sqrt()
    outputs = h(y * (torch.stack([probe, -probe]) * step - step.square() / 2).exp())
    restored, slope = outputs.mean(0), probe * (1 / outputs[0] - 1 / outputs[1]) / (2 * step)
    return gamma_loss(outputs, y).mean(0) - OPTIMISM_MARGIN * restored.detach() / looks * slope, restored
