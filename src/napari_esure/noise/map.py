"""Noise that varies with position, as after flat-fielding, stitching or parallel imaging."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from napari_esure.data.array_types import Array
from napari_esure.data.boxes import clip_box
from napari_esure.data.stack import Box


@dataclass(frozen=True, eq=False)
class NoiseMap:
    """The factor by which σ exceeds the model's, with a mean square of 1. Each value stands for a square `cell`."""

    factors: Array  # component, y, x; one component serves all
    cell: int = 1
    may_be_texture: bool = False  # and so is not to be used

    @classmethod
    def of(cls, sigmas: Array, cell: int = 1) -> Self:
        return cls((sigmas / np.sqrt(np.mean(sigmas**2, (1, 2), keepdims=True))).astype(np.float32), cell)

    def at(self, box: Box) -> Array:
        """For each pixel, as (component, y, x). Beyond the plane, it is as at the edge."""
        if self.cell == 1 and clip_box(box, self.factors.shape[1:]) == box:
            return self.factors[:, *box]
        factors = self.factors
        for axis, part in zip((1, 2), box, strict=True):
            last = factors.shape[axis] - 1
            places = ((np.arange(part.start, part.stop) + 0.5) / self.cell - 0.5).clip(0, last)
            low, share = places.astype(int), np.expand_dims(places % 1, 1 if axis == 1 else 0).astype(np.float32)
            factors = factors.take(low, axis) * (1 - share) + factors.take(np.minimum(low + 1, last), axis) * share
        return factors

    def of_one(self, component: int, box: Box) -> Array:
        return np.asarray(self.at(box)[component % len(self.factors)])

    def __str__(self) -> str:
        low, high = np.quantile(self.factors, [0.01, 0.99])
        return f"σ that varies with position, from {low:.2f} to {high:.2f} times its mean"
