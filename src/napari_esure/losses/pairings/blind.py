"""Good images as the targets, for inputs that are made noisier by any amount within a range."""

from __future__ import annotations

from dataclasses import dataclass, replace

import torch

from napari_esure.losses.batch import Batch, Losses, Randomness
from napari_esure.losses.pairings.exposures import Exposures
from napari_esure.losses.pairings.plain import Input
from napari_esure.losses.pairings.recorrupted import noisier_neighbours
from napari_esure.networks.model import Model

LEAST_SIZE = 0.01  # of z, in the images' σ, since the divergence is divided by it


@dataclass(frozen=True, kw_only=True)
class Blind(Exposures):
    measures_error = False

    sigmas: tuple[float, float]
    is_own_target: bool = False  # as in SURE, which makes no use of the good image

    def input(self, batch: Batch, random: Randomness) -> Input:
        y, (low, high) = batch.y, self.sigmas
        drawn = torch.rand((len(y), 1, 1, 1), generator=random.device, dtype=y.dtype, device=y.device)
        total = (low + (high - low) * drawn).maximum(batch.unit) / batch.unit
        size, direction = (total.square() - 1).sqrt().clamp(min=LEAST_SIZE), batch.noise.draw(y, random.device)
        neighbours = noisier_neighbours(batch, size, random)
        return Input(y, batch.noise.times(total.square()), neighbours, total, size, direction)

    def __call__(self, model: Model, batch: Batch, random: Randomness, orientation: int = 0) -> Losses:
        """In units of each patch's noise, so that every σ counts alike."""
        given = self.input(batch, random)
        if self.is_own_target:
            batch = replace(batch, target=given.y + given.size * given.direction, noise=given.noise)
        losses, variance = self.losses(model, batch, given, random, orientation), given.spread.square()
        return Losses(losses.risk / variance, losses.passed / variance, losses.restored)
