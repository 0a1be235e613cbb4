"""What accompanies a plane into the network, in training and in restoring alike."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np

from napari_esure.data.channel import Channel, Index, moved
from napari_esure.data.sampling import scattered
from napari_esure.data.stack import Box
from napari_esure.events import T

OFFSETS = (-3, -2, -1, 1, 2, 3)  # of the planes that the network has inputs for
# Training reads planes in runs, so that most have all their neighbours; in longer ones if it takes the whole channel.
RUN_PLANES, WHOLE_RUN_PLANES = 16, 128
# Sides of the parts of planes, and of runs: if all is taken, and the bounds for a sample. Empirical choices: small
# parts spread a sample wider, and large ones lose less at their edges.
WHOLE_PLANE_SIDE, PLANE_SIDES, WHOLE_RUN_SIDE, RUN_SIDES = 2048, (128, 512), 1024, (96, 256)


@dataclass(frozen=True)
class Context:
    """A plane alone."""

    axis: int | None = None  # in the channel's grid
    stride: int = 1

    @property
    def reach(self) -> int:
        """How many planes must be kept so that each is read only once."""
        return 1

    def places(self, index: Index, grid: Index) -> list[Index | None]:
        """One for each of the network's inputs, with None where the stack ends; or no list at all."""
        return []

    def runs(self, channel: Channel, pixels: float) -> Iterator[tuple[list[Index], Box]]:
        """Parts of the channel, shuffled, and small enough that at least four of them make up `pixels`."""
        side = WHOLE_PLANE_SIDE if channel.pixels <= pixels else int(np.clip(math.sqrt(pixels / 4), *PLANE_SIDES))
        return scattered(channel, side)

    def gather(self, read: Callable[[Index], T], index: Index, grid: Index) -> tuple[T, list[T | None]]:
        """The plane and its companions. They are read in the stack's order, which suits a cache."""
        places = self.places(index, grid)
        planes = {place: read(place) for place in sorted({index, *filter(None, places)})}
        return planes[index], [planes[place] if place else None for place in places]

    def in_order(self, grid: Index) -> Iterator[Index]:
        """Every plane, with companions one after the other."""
        order = sorted(range(len(grid)), key=lambda axis: axis == self.axis)
        for turned in np.ndindex(*(grid[axis] for axis in order)):
            yield tuple(turned[order.index(axis)] for axis in range(len(grid)))

    def nearest(self, index: Index, grid: Index) -> Index | None:
        """The next plane, or else the one before."""
        places = dict(zip(OFFSETS, self.places(index, grid), strict=False))
        return places.get(1) or places.get(-1)


@dataclass(frozen=True)
class Neighbourhood(Context):
    """The nearest planes along an axis, at a stride that passes over those that share the plane's noise."""

    axis: int = 0

    @property
    def reach(self) -> int:
        return (len(OFFSETS) + 1) * self.stride

    def places(self, index: Index, grid: Index) -> list[Index | None]:
        places = [index[self.axis] + offset * self.stride for offset in OFFSETS]
        return [moved(index, self.axis, place) if 0 <= place < grid[self.axis] else None for place in places]

    def runs(self, channel: Channel, pixels: float) -> Iterator[tuple[list[Index], Box]]:
        run = RUN_PLANES * self.stride
        if channel.pixels <= pixels:
            return scattered(channel, WHOLE_RUN_SIDE, self.axis, WHOLE_RUN_PLANES * self.stride)
        return scattered(channel, int(np.clip(math.sqrt(pixels / 4 / run), *RUN_SIDES)), self.axis, run)
