"""What accompanies a plane into the network, in training and in restoring alike."""

import itertools
import math
import sys
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import numpy as np

from napari_esure.data.array_types import Array
from napari_esure.data.boxes import box_shape
from napari_esure.data.channel import Channel, Index, replace_coordinate
from napari_esure.data.motion import Motion, all_pass, read_shifted
from napari_esure.data.sampling import Part, shuffle_parts
from napari_esure.data.stack import Box
from napari_esure.data.validity import mask_invalid

# The distances at which the spans begin. Each has two slots among the network's inputs: before the plane, and after it.
# The first six slots hold one plane each, and the others a mean. None holds the plane itself, so the risk is unchanged.
DISTANCES = 1, 2, 3, 4, 8, 20, 64
SLOTS, NEAREST = 2 * len(DISTANCES), 6
# The rest are empirical choices. The last span is a sample of the recording, of so many pixels and within these counts.
FAR_PIXELS, FAR_PLANES = 2**25, (32, 1024)
RUN_PLANES = 8  # training reads planes in runs, which share most of their context
# Sides of the parts of planes, and of runs: if all is taken, and the bounds for a sample. Small parts spread a sample
# wider, and large ones lose less at their edges.
WHOLE_PLANE_SIDE, PLANE_SIDES, WHOLE_RUN_SIDE, RUN_SIDES = 2048, (128, 512), 1024, (96, 192)


@dataclass(frozen=True)
class Context:
    """A plane alone."""

    axis: int | None = None  # in the channel's grid

    def runs(self, channel: Channel, pixels: float) -> Iterator[Part]:
        """Parts of the channel, shuffled, and small enough that at least four of them make up `pixels`."""
        side = WHOLE_PLANE_SIDE if channel.pixels <= pixels else int(np.clip(math.sqrt(pixels / 4), *PLANE_SIDES))
        return shuffle_parts(channel, side)

    def order_for_reading(self, parts: Iterable[Part], pixels: float) -> Iterator[Part]:
        """The same parts. Each lot that holds so many pixels is in the order in which it is quickest to read."""
        return iter(parts)

    def in_order(self, grid: Index) -> Iterator[Index]:
        """Every plane, with companions one after the other."""
        order = sorted(range(len(grid)), key=lambda axis: axis == self.axis)
        for turned in np.ndindex(*(grid[axis] for axis in order)):
            yield tuple(turned[order.index(axis)] for axis in range(len(grid)))

    def lines(self, indices: Iterable[Index]) -> Iterator[Iterable[Index]]:
        """Divide some planes into those that can be read as one block. A context keeps to a line along its axis."""
        axis = self.axis
        return (
            line for _, line in itertools.groupby(indices, lambda at: axis is None or replace_coordinate(at, axis, 0))
        )

    def read_adjacent(self, channel: Channel, index: Index, box: Box) -> Array | None:
        """A plane that shows the same scene with other noise."""
        return None

    def planes_read(self, channel: Channel) -> int:
        """At most, for one plane that is restored by itself."""
        return 1


@dataclass(frozen=True)
class Neighbourhood(Context):
    """Spans of planes along an axis, as far as `reach`, at a stride that passes over those that share their noise."""

    axis: int = 0
    stride: int = 1
    reach: int = sys.maxsize
    motion: Motion | None = None

    def spans(self, place: int, length: int, plane_pixels: int = 1) -> list[range]:
        """The places in each slot. A mean takes them from a fixed comb, so that it can slide."""
        far_planes = min(max(FAR_PIXELS // plane_pixels, FAR_PLANES[0]), FAR_PLANES[1])
        far_stride = max(math.ceil(min(length, 2 * self.reach) / far_planes), self.stride)
        starts, spans = [distance * self.stride for distance in DISTANCES], []
        for number, (near, far) in enumerate(zip(starts, [*starts[1:], length], strict=True)):
            step = far_stride if near == starts[-1] else self.stride
            if number < NEAREST // 2:
                far, step = near + 1, 1
            far = min(far, self.reach + 1)
            for start, stop in ((max(place - far + 1, 0), place - near + 1), (place + near, min(place + far, length))):
                spans.append(range(start + -start % step, stop, step))
        return spans

    def spans_in(self, channel: Channel, index: Index) -> list[range]:
        return self.spans(index[self.axis], channel.grid[self.axis], math.prod(channel.plane_shape))

    def planes_read(self, channel: Channel) -> int:
        return 1 + sum(map(len, self.spans_in(channel, tuple(side // 2 for side in channel.grid))))

    def runs(self, channel: Channel, pixels: float) -> Iterator[Part]:
        side = int(np.clip(math.sqrt(pixels / 4 / RUN_PLANES), *RUN_SIDES))
        side, run = WHOLE_RUN_SIDE if channel.pixels <= pixels else side, int(np.clip(pixels // side**2, 1, RUN_PLANES))
        return self.order_for_reading(shuffle_parts(channel, side, self.axis, run), pixels)

    def order_for_reading(self, parts: Iterable[Part], pixels: float) -> Iterator[Part]:
        remaining = iter(parts)
        while True:
            batch, taken = [], 0
            while taken < pixels and (part := next(remaining, None)):
                batch.append(part)
                taken += len(part[0]) * math.prod(box_shape(part[1]))
            if not batch:
                return
            yield from sorted(
                batch, key=lambda p: (p[1][0].start, p[1][1].start, replace_coordinate(p[0][0], self.axis, 0), p[0][0])
            )

    def read_adjacent(self, channel: Channel, index: Index, box: Box) -> Array | None:
        """The next plane, or else the one before."""
        before, after = self.spans_in(channel, index)[:2]
        return self.read_aligned(channel, index, (after or before)[0], box) if after or before else None

    def read_aligned(self, channel: Channel, index: Index, place: int, box: Box) -> Array:
        """Another plane, moved onto that of `index` with its noise as it was. NaN where blank."""
        other, shift = replace_coordinate(index, self.axis, place), np.zeros(2)
        if self.motion is not None:
            shift = self.motion.at(channel, other) - self.motion.at(channel, index)
        return read_shifted(
            lambda part: mask_invalid(channel.read(other, part)), box, shift, channel.plane_shape, all_pass
        )
