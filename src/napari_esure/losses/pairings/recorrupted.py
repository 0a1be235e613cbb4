"""eSURE with a little noise z added to the input, which smooths over quantisation and errors of the noise model."""

from __future__ import annotations

from dataclasses import dataclass

from torch import Tensor

from napari_esure.losses.batch import Batch, Randomness, ring_mean
from napari_esure.losses.pairings.exposures import Exposures
from napari_esure.losses.pairings.plain import Input, Pairing
from napari_esure.networks.model import Neighbours
from napari_esure.noise.model import NoiseModel

# z as a share of the local σ. It is least for white noise, and grows to 1 from a correlation of 0.1 to one of 0.56.
LEAST_ADDED, WHITE_ENOUGH, GROWTH = 0.4, 0.1, 1.3


def added_share(noise: NoiseModel) -> float:
    """A spectrum is less certain than a variance."""
    return min(LEAST_ADDED + max(sum(noise.correlation.values()) / 2 - WHITE_ENOUGH, 0) * GROWTH, 1.0)


@dataclass(frozen=True)
class Recorrupted(Exposures):
    added: float = LEAST_ADDED

    def input(self, batch: Batch, random: Randomness) -> Input:
        spread = batch.noise.spread(ring_mean(batch.y))
        neighbours = noisier_neighbours(batch, size := self.added * spread, random)
        direction = batch.noise.draw(batch.y, random.device)
        return Input(batch.y, batch.noise.with_added(self.added), neighbours, spread, size, direction)

    def for_checking(self) -> Pairing:
        return Exposures(self.method)


def noisier_neighbours(batch: Batch, size: Tensor, random: Randomness) -> Neighbours | None:
    if batch.neighbours is None:
        return None
    planes = batch.neighbours.planes
    draws = batch.noise.draw(planes.flatten(1, 2), random.device).view(planes.shape)
    return Neighbours(planes + size[:, None] * draws, batch.neighbours.present)
