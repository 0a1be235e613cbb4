"""Restoring a channel tile by tile. The tiles overlap by all that the network sees, so they leave no seams."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from napari_esure.data.channel import Box, Index
from napari_esure.data.stack import Array
from napari_esure.data.validity import blank, filled
from napari_esure.devices import is_out_of_memory
from napari_esure.model import GRID, Model, Neighbours
from napari_esure.noise.tensors import BatchNoise
from napari_esure.survey import Survey

HALO = 96
SMALLEST_TILE = 128
ORIENTATION_ORDER = (0, 7, 1, 6, 2, 5, 3, 4)


@dataclass(frozen=True)
class Window:
    """What was read, and the same filled, padded and in standard units."""

    raw: Array
    holes: Array
    standard: Tensor


class Predictor:
    """Restores one surveyed channel, as the mean over `passes` flips and transposes."""

    def __init__(self, model: Model, survey: Survey, passes: int = 1, tile: int | None = None) -> None:
        self.model, self.survey, self.passes = model, survey, passes
        self.device = next(model.parameters()).device
        heavy = model.network != "unet" or (survey.neighbourhood is not None and survey.neighbourhood.stride > 2)
        self.tile = tile or (2048 if self.device.type == "cuda" else 1024) // (2 if heavy else 1)
        self.noise = BatchNoise.of([survey.noise]).to(self.device) if survey.is_noisy else None
        # Each plane is a neighbour of six others, and is read once for all of them.
        planes = 6 * survey.neighbourhood.stride + 1 if survey.neighbourhood else 1
        self._window: Callable[..., Window] = functools.lru_cache(planes)(functools.partial(_read, survey, self.device))

    def parts(self) -> Iterator[tuple[Index, Box]]:
        """Every tile of every plane, with neighbouring planes one after the other."""
        grid, near = self.survey.channel.grid, self.survey.neighbourhood
        order = sorted(range(len(grid)), key=lambda axis: near is not None and axis == near.axis)
        for box in _tiles(tuple(slice(0, side) for side in self.survey.channel.plane_shape), self.tile):
            for turned in np.ndindex(*(grid[axis] for axis in order)):
                yield tuple(turned[order.index(axis)] for axis in range(len(grid))), box

    def restore(self, index: Index, box: Box) -> Array:
        """(component, y, x) in the data's units, for any box."""
        top, left = box[0].start, box[1].start
        restored = np.empty((self.survey.channel.components, box[0].stop - top, box[1].stop - left))
        while True:
            try:
                for y, x in _tiles(box, self.tile):
                    restored[:, y.start - top : y.stop - top, x.start - left : x.stop - left] = self._tile(
                        index, (y, x)
                    )
                return restored
            except (RuntimeError, MemoryError) as error:
                if not is_out_of_memory(error) or self.tile <= SMALLEST_TILE:
                    raise
                self.tile //= 2

    def stored(self, index: Index, box: Box) -> Array:
        """As `restore`, but laid out as in the stack, and with the stack's own marks for missing pixels."""
        channel = self.survey.channel
        block = channel.as_stored(self.restore(index, box))
        if np.isfinite(block).all() or (channel.speckle and channel.stack.dtype.kind == "c"):
            return block
        return np.where(np.isfinite(block), block, channel.stack.read(channel.key(index, box))).astype(block.dtype)

    def inputs(self, index: Index, box: Box) -> tuple[Window, Neighbours | None]:
        ends = box[0].start, box[0].stop, box[1].start, box[1].stop
        near = self.survey.neighbourhood
        if near is None:
            return self._window(index, *ends), None
        places = near.around(index, self.survey.channel.grid)
        before = [place and self._window(place, *ends) for place in places[:3]]
        window = self._window(index, *ends)
        others = [*before, *(place and self._window(place, *ends) for place in places[3:])]
        # Where a neighbour is blank it repeats this plane, which tells the network nothing.
        planes = torch.stack([_or_else(other, window) if other else window.standard for other in others], 1)
        return window, Neighbours(planes, torch.ones(planes.shape[:2], dtype=torch.bool, device=self.device))

    @torch.inference_mode()
    def run(self, y: Tensor, neighbours: Neighbours | None) -> Tensor:
        outputs = (self.model(y, self.noise, neighbours, turn) for turn in ORIENTATION_ORDER[: self.passes])
        mean: Tensor = functools.reduce(torch.add, outputs) / self.passes
        if self.noise is not None and self.noise.speckle:
            return torch.where(self.noise.point_targets(y), y, mean)
        return mean

    def _tile(self, index: Index, box: Box) -> Array:
        if self.noise is None:
            return self.survey.channel.read(index, box)
        rows, columns = (
            slice(max((part.start - HALO) // GRID * GRID, 0), min(-(-(part.stop + HALO) // GRID) * GRID, side))
            for part, side in zip(box, self.survey.channel.plane_shape, strict=True)
        )
        window, neighbours = self.inputs(index, (rows, columns))
        y, x = (slice(a.start - b.start, a.stop - b.start) for a, b in zip(box, (rows, columns), strict=True))
        if window.holes[y, x].all():
            return window.raw[:, y, x]
        restored = self.survey.from_standard(self.run(window.standard, neighbours)[0, :, y, x].cpu().numpy())
        if not np.isfinite(restored).all():
            raise FloatingPointError(f"{self.survey.title} has values too far beyond its noise to be restored.")
        return np.where(window.holes[y, x], window.raw[:, y, x], restored)


def _read(survey: Survey, device: torch.device, index: Index, top: int, bottom: int, left: int, right: int) -> Window:
    raw = survey.channel.read(index, (slice(top, bottom), slice(left, right)))
    holes = blank(raw)
    standard = _padded(survey.to_standard(filled(raw, holes)))
    return Window(raw, holes, torch.from_numpy(standard)[None].to(device))


def _padded(planes: Array) -> Array:
    return np.pad(planes, [(0, 0), *((0, -side % GRID) for side in planes.shape[1:])], "reflect")


def _or_else(window: Window, fallback: Window) -> Tensor:
    if not window.holes.any():
        return window.standard
    holes = torch.from_numpy(_padded(window.holes[None])).to(window.standard.device)
    return torch.where(holes, fallback.standard, window.standard)


def _tiles(box: tuple[slice, ...], tile: int) -> list[Box]:
    def cuts(part: slice) -> list[slice]:
        length = part.stop - part.start
        count = 1 if length <= tile else -(-length // max(tile - 2 * HALO, tile // 2))
        ends = [part.start + length * place // count for place in range(count + 1)]
        return [slice(*ends[place : place + 2]) for place in range(count)]

    return [(y, x) for y in cuts(box[0]) for x in cuts(box[1])]
