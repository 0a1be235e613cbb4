"""Speckle, under the gamma likelihood."""

from __future__ import annotations

from dataclasses import dataclass

import torch

from napari_esure.losses import speckle
from napari_esure.losses.batch import Batch, Losses, Randomness
from napari_esure.losses.pairings.exposures import Exposures
from napari_esure.losses.pairings.plain import Pairing, estimator
from napari_esure.losses.pairings.recorrupted import LEAST_ADDED
from napari_esure.networks.model import Model
from napari_esure.noise.speckle import TARGET_SHARE, SpeckleBatch


@dataclass(frozen=True)
class GammaSplit(Exposures):
    """Without a second exposure, white speckle is split in two. Correlated speckle is its own target."""

    measures_error = False

    added: float = LEAST_ADDED

    def for_checking(self) -> Pairing:
        return GammaSplit(self.method, self.divergence)

    def __call__(self, model: Model, batch: Batch, random: Randomness, orientation: int = 0) -> Losses:
        y, target, noise = batch.y, batch.target, batch.noise
        assert isinstance(noise, SpeckleBatch)
        looks = noise.looks
        if target is y and not noise.white:
            h = estimator(model, noise.with_added(self.added), None, orientation)
            loss, restored = speckle.stein_loss(h, y, looks, noise.draw(y, random.device), self.added)
        else:
            if target is y:
                (y, target), noise = speckle.split(y, noise.splits, random.device), noise.times(1 / (1 - TARGET_SHARE))
            restored = model(y, noise, None, orientation)
            loss = speckle.gamma_loss(restored, target)
        return Losses(2 * loss * looks, torch.zeros_like(y), restored.detach())
