"""The patch as its own target, as in SURE; and the loss that all pairings of additive noise share."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import ClassVar, NamedTuple

import torch
from torch import Tensor

from napari_esure.analysis.exposures import SecondExposure
from napari_esure.losses import divergence
from napari_esure.losses.batch import Batch, Losses, Randomness, ring_mean
from napari_esure.losses.stein import risk
from napari_esure.networks.model import Model, Neighbours
from napari_esure.noise.batch import BatchNoise
from napari_esure.settings import Settings


class Target(NamedTuple):
    """``weight * y + (1 - weight) * second exposure``, whose covariance with y is `share` times y's variance."""

    weight: float
    share: float


class Input(NamedTuple):
    """The network is given ``y + size * direction``, which has this `noise` and local `spread`."""

    y: Tensor
    noise: BatchNoise
    neighbours: Neighbours | None
    spread: Tensor
    size: Tensor | float = 0.0
    direction: Tensor | float = 0.0


@dataclass(frozen=True)
class Pairing:
    measures_error: ClassVar[bool] = True  # whether its risk follows the error on the data as they are

    method: str = "sure"  # only its name
    divergence: str = "finite-difference"  # as in the settings; or "none", where input and target share no noise
    epsilon: float = Settings.epsilon

    def target(self, partner: SecondExposure | None) -> Target:
        return Target(1.0, 1.0)

    def input(self, batch: Batch, random: Randomness) -> Input:
        return Input(batch.y, batch.noise, batch.neighbours, batch.noise.spread(ring_mean(batch.y)))

    def for_checking(self) -> Pairing:
        """The same risk for the denoiser as it is delivered, to which no noise is added."""
        usual = "none" if self.divergence == "none" else "finite-difference"
        return replace(self, divergence=usual, epsilon=Settings.epsilon)

    def __call__(self, model: Model, batch: Batch, random: Randomness, orientation: int = 0) -> Losses:
        return self.losses(model, batch, self.input(batch, random), random, orientation)

    def losses(self, model: Model, batch: Batch, given: Input, random: Randomness, orientation: int) -> Losses:
        h, y = estimator(model, given.noise, given.neighbours, orientation), given.y + given.size * given.direction
        if self.divergence == "none":
            response = divergence.Response(h(y[None]), torch.zeros_like(y))
        elif self.divergence == "added-noise":
            response = divergence.added_noise(h, given.y, given.direction, given.size)
        elif self.divergence == "exact":
            response = divergence.exact(h, y, batch.noise.draw(y, random.device))
        else:
            step = self.epsilon * given.spread
            response = divergence.finite_difference(h, y, batch.noise.draw(y, random.device), step)
        restored = response.outputs.mean(0).detach()
        covariance = batch.share * batch.noise.stein_weight(batch.y, restored)
        variance = batch.share * batch.noise.unbiased_variance(batch.y)
        return Losses(risk(response, batch.target, variance, covariance), covariance * response.divergence, restored)


def estimator(model: Model, noise: BatchNoise, neighbours: Neighbours | None, orientation: int) -> divergence.Estimator:
    def h(versions: Tensor) -> Tensor:
        rows = torch.arange(versions.shape[1], device=versions.device).repeat(len(versions))
        near = None if neighbours is None else Neighbours(neighbours.planes[rows], neighbours.present[rows])
        restored: Tensor = model(versions.flatten(0, 1), noise.select(rows), near, orientation)
        return restored.view_as(versions)

    return h
