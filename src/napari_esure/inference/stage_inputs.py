"""Hold the inputs of the network and its refits, and join those of several blocks into one batch.

A block is one box of some planes. Each call of the network has a fixed cost, which on a small block exceeds that of
its pixels. So small blocks of one shape share a call, even if they come from different places or files.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from napari_esure.networks.fusion import Neighbours
from napari_esure.noise.batch import BatchNoise


class StageInputs(NamedTuple):
    """The arguments of `Stages`, in order. `Stages.mean` explains them."""

    y: Tensor
    noise: BatchNoise
    neighbours: Neighbours | None
    flux: Tensor

    @classmethod
    def join(cls, parts: Sequence[StageInputs]) -> StageInputs:
        """Return the planes of all parts as one batch. They must have one shape, and one kind of noise and context."""
        if len(parts) == 1:
            return parts[0]
        noise = BatchNoise.join([part.noise for part in parts], [len(part.y) for part in parts])
        contexts = [part.neighbours for part in parts if part.neighbours is not None]
        neighbours = None
        if contexts:
            planes = torch.cat([context.planes for context in contexts])
            counts = torch.cat([context.counts for context in contexts])
            neighbours = Neighbours(planes, counts)
        y = torch.cat([part.y for part in parts])
        flux = torch.cat([part.flux for part in parts])
        return cls(y, noise, neighbours, flux)
