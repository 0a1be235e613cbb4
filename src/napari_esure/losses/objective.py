"""The loss of a batch, for each method and each kind of data."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from napari_esure.losses import divergence, speckle
from napari_esure.losses.batch import Batch
from napari_esure.losses.stein import risk
from napari_esure.networks.model import Model, Neighbours
from napari_esure.noise.batch import BatchNoise
from napari_esure.noise.model import NoiseModel
from napari_esure.noise.speckle import TARGET_SHARE, SpeckleBatch


def added_share(noise: NoiseModel) -> float:
    """eSURE's z as a share of the local sigma. A spectrum is less certain than a variance, and z smooths over that."""
    return min(0.4 + max(sum(noise.correlation.values()) / 2 - 0.1, 0) * 1.3, 1.0)


class Randomness:
    """Seeded generators for the device and for the host."""

    def __init__(self, seed: int, device: torch.device) -> None:
        self.device = torch.Generator(device).manual_seed(seed)
        self.host = np.random.default_rng(seed)


@dataclass(frozen=True)
class Losses:
    """Pixel by pixel. `passed` is the noise that reaches the output: covariance times divergence."""

    risk: Tensor
    passed: Tensor
    restored: Tensor


@dataclass(frozen=True)
class Objective:
    method: str
    divergence: str = "finite-difference"
    epsilon: float = 0.04
    blind: tuple[float, float] | None = None
    recorrupts: bool = False  # eSURE on a single stack, whose input is the stack plus z
    added: float = 0.4

    def for_checking(self) -> Objective:
        """The same risk for the predictor that is delivered, which adds no noise."""
        return Objective(self.method, blind=self.blind)

    def __call__(self, model: Model, batch: Batch, random: Randomness, orientation: int = 0) -> Losses:
        if isinstance(batch.noise, SpeckleBatch):
            return _of_speckle(model, batch, random, orientation, self.added)
        y, target, noise, neighbours, share = batch.y, batch.target, batch.noise, batch.neighbours, batch.share
        seen, spread = noise, noise.spread(ring_mean(y))
        if self.blind:
            low, high = self.blind
            drawn = torch.rand((len(y), 1, 1, 1), generator=random.device, dtype=y.dtype, device=y.device)
            total = (low + (high - low) * drawn).maximum(batch.unit) / batch.unit
            size, seen, spread = (total.square() - 1).sqrt(), noise.times(total.square()), total
            y, neighbours = y + size * noise.draw(y, random.device), _noisier(neighbours, noise, size, random)
            if self.method == "sure":
                target, noise = y, seen
        elif self.recorrupts or self.divergence == "added-noise":
            seen, neighbours = noise.with_added(self.added), _noisier(neighbours, noise, self.added * spread, random)
            if self.divergence != "added-noise":
                y = y + self.added * spread * noise.draw(y, random.device)

        def h(versions: Tensor) -> Tensor:
            rows = torch.arange(len(y), device=y.device).repeat(len(versions))
            near = None if neighbours is None else Neighbours(neighbours.planes[rows], neighbours.present[rows])
            restored: Tensor = model(versions.flatten(0, 1), seen.select(rows), near, orientation)
            return restored.view_as(versions)

        probe = noise.draw(y, random.device)
        if self.method == "n2n":
            response = divergence.Response(h(y[None]), torch.zeros_like(y))
        elif self.divergence == "exact":
            response = divergence.exact(h, y, probe)
        elif self.divergence == "finite-difference":
            response = divergence.finite_difference(h, y, probe, self.epsilon * spread)
        elif self.blind:  # the z that made the input serves as the probe too
            response = divergence.added_noise(h, batch.y, (y - batch.y) / size.clamp(min=1e-2), size.clamp(min=1e-2))
        else:
            response = divergence.added_noise(h, y, probe, self.added * spread)
        restored = response.outputs.mean(0).detach()
        covariance = share * noise.stein_weight(batch.y, restored)
        variance = share * noise.unbiased_variance(batch.y)
        losses = risk(response, target, variance, covariance)
        scale = spread.square() if self.blind else 1
        return Losses(losses / scale, covariance * response.divergence / scale, restored)


def ring_mean(y: Tensor) -> Tensor:
    """The mean of each pixel's 24 neighbours, which does not depend on the pixel itself."""
    sums = functional.avg_pool2d(torch.cat([y, torch.ones_like(y[:1])]), 5, 1, 2, divisor_override=1)
    return (sums[:-1] - y) / (sums[-1:] - 1)


def _noisier(neighbours: Neighbours | None, noise: BatchNoise, size: Tensor, random: Randomness) -> Neighbours | None:
    if neighbours is None:
        return None
    draws = noise.draw(neighbours.planes.flatten(1, 2), random.device).view(neighbours.planes.shape)
    return Neighbours(neighbours.planes + size[:, None] * draws, neighbours.present)


def _of_speckle(model: Model, batch: Batch, random: Randomness, orientation: int, added: float) -> Losses:
    y, target, noise = batch.y, batch.target, batch.noise
    assert isinstance(noise, SpeckleBatch)
    looks = noise.looks
    if target is y and not noise.white:
        seen = noise.times(1 + added**2).select(torch.arange(len(y), device=y.device).repeat(2))
        loss, restored = speckle.stein_loss(
            lambda versions: model(versions.flatten(0, 1), seen, None, orientation).view_as(versions),
            y,
            looks,
            noise.draw(y, random.device),
            added,
        )
    else:
        if target is y:
            y, target = speckle.split(y, noise.splits, random.device)
            noise = noise.times(1 / (1 - TARGET_SHARE))
        restored = model(y, noise, None, orientation)
        loss = speckle.gamma_loss(restored, target)
    return Losses(2 * loss * looks, torch.zeros_like(y), restored.detach())
