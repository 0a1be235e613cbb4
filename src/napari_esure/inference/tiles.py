"""The parts of a plane that the network is given: where they lie, and reading them."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from napari_esure.analysis.survey import Survey
from napari_esure.data.channel import Index
from napari_esure.data.correction import Corrected
from napari_esure.data.stack import Array, Box
from napari_esure.data.validity import filled
from napari_esure.networks.model import GRID, Neighbours

HALO = 96  # all that the network sees around a pixel; conserving light adds only what it hardly sees
FAINT_OUTLIER = 10  # σ; an empirical bound on the tail of an sCMOS sensor's read noise


def boxes_for(box: Box, side: int) -> list[Box]:
    """Boxes of nearly equal size that fit in `side` with their halos."""

    def cuts(part: slice) -> list[slice]:
        length = part.stop - part.start
        count = 1 if length <= side else -(-length // max(side - 2 * HALO, side // 2))
        ends = [part.start + length * place // count for place in range(count + 1)]
        return [slice(*ends[place : place + 2]) for place in range(count)]

    return [(y, x) for y in cuts(box[0]) for x in cuts(box[1])]


def with_halo(box: Box, shape: Sequence[int], halo: int = HALO) -> Box:
    rows, columns = (
        slice(max((part.start - halo) // GRID * GRID, 0), min(-(-(part.stop + halo) // GRID) * GRID, side))
        for part, side in zip(box, shape, strict=True)
    )
    return rows, columns


def within(box: Box, outer: Box) -> Box:
    rows, columns = (slice(a.start - b.start, a.stop - b.start) for a, b in zip(box, outer, strict=True))
    return rows, columns


@dataclass(frozen=True)
class Tile:
    """What was read, and the same filled, padded and in standard units."""

    box: Box
    plane: Corrected
    prepared: Array
    device: torch.device

    @classmethod
    def read(cls, survey: Survey, device: torch.device, index: Index, *ends: int) -> Tile:
        """The box comes as four numbers, so that calls can be cached. Any thread may call this."""
        box = slice(*ends[:2]), slice(*ends[2:])
        plane = survey.channel.inspect(index, box)
        return cls(box, plane, padded(survey.to_standard(filled(plane.values, plane.holes))), device)

    @property
    def holes(self) -> Array:
        return self.plane.holes

    @functools.cached_property
    def standard(self) -> Tensor:
        """Moved to the device by the thread that computes, since MPS allows only one."""
        return torch.from_numpy(self.prepared)[None].to(self.device)

    def light(self, units: Array) -> Tensor:
        """What a result must conserve. Faint outliers are the tail of a noise whose mean is zero, so they count."""
        if not (removed := self.plane.removed / units).any():
            return self.standard
        faint = np.where(np.abs(removed) < FAINT_OUTLIER, removed, 0).astype(np.float32)
        return self.standard + torch.from_numpy(padded(faint)).to(self.device)

    def neighbours(self, others: Sequence[Tile | None]) -> Neighbours | None:
        """Where a neighbour is absent or blank it repeats this plane, which tells the network nothing."""
        if not others:
            return None
        planes = torch.stack([self._completed(other) for other in others], 1)
        return Neighbours(planes, torch.ones(planes.shape[:2], dtype=torch.bool, device=self.device))

    def _completed(self, other: Tile | None) -> Tensor:
        if other is None or not other.holes.any():
            return (other or self).standard
        return torch.where(torch.from_numpy(padded(other.holes[None])).to(self.device), self.standard, other.standard)


def padded(planes: Array) -> Array:
    margins = [(0, -side % GRID) for side in planes.shape[1:]]
    return np.pad(planes, [(0, 0), *margins], "reflect") if np.any(margins) else planes
