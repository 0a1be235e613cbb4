"""A view of many channels of a stack that are denoised together, such as the bands of a spectrum.

They lie along one axis of the stack, which is C or any axis of the grid. Each has a *number*, its position along that
axis. All share the indices of their planes, in which the joined axis, if it belongs to the grid, has the coordinate 0.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace

import numpy as np

from napari_esure.data.array_types import Array, Key, Writable
from napari_esure.data.channel import GRID_AXES, Channel, Index
from napari_esure.data.stack import Box

# So many channels are read at once, which keeps the memory flat however many there are.
CHANNELS_PER_CHUNK = 32


@dataclass(frozen=True)
class JoinedChannels:
    """The channels along one axis of a stack.

    Attributes
    ----------
    whole : Channel
        The channel that the axis cuts up. If the axis is C, it is the first along that.
    position : int
        The index of the axis in the stack's axes.
    corrected : mapping
        By their numbers, the channels whose pixels are to be corrected or changed as they are read.
    """

    whole: Channel
    position: int
    corrected: Mapping[int, Channel] = field(default_factory=dict)

    def __len__(self) -> int:
        return self.whole.stack.shape[self.position]

    def __getitem__(self, number: int) -> Channel:
        if self.axis == "C":
            return replace(self.whole, number=number)
        ranges = list(self.whole.ranges)
        axis_in_grid = sum(axis in GRID_AXES for axis in self.whole.stack.axes[: self.position])
        ranges[axis_in_grid] = range(number, number + 1)
        return replace(self.whole, part=tuple(ranges))

    def __iter__(self) -> Iterator[Channel]:
        return (self[number] for number in range(len(self)))

    @property
    def axis(self) -> str:
        """The letter of the joined axis."""
        return self.whole.stack.axes[self.position]

    @property
    def name(self) -> str:
        """A name for messages, such as "32 channels" or "GFP, 64 planes along Q"."""
        if self.axis == "C":
            return f"{len(self)} channels"
        return ", ".join(filter(None, (self.whole.name, f"{len(self)} planes along {self.axis}")))

    @property
    def chunks(self) -> list[slice]:
        """The numbers of all channels, in runs that are read at once."""
        starts = range(0, len(self), CHANNELS_PER_CHUNK)
        return [slice(start, min(start + CHANNELS_PER_CHUNK, len(self))) for start in starts]

    def read_recorded(self, numbers: slice, index: Index, box: Box) -> Array:
        """Return a box of some channels as (channel, y, x), in double precision, and with NaN for no-data values."""
        return self.whole.stack.values(self._key(numbers, index, box)).transpose(self._order)

    def read(self, numbers: slice, index: Index, box: Box) -> Array:
        """Return the same as `read_recorded`, with any corrections."""
        planes = self.read_recorded(numbers, index, box)
        for number, plane in enumerate(planes, numbers.start):
            if number in self.corrected:
                channel = self.corrected[number]
                plane[...] = channel.encoding.encode(channel.inspect_planes([index], box).values)[0, 0]
        return planes

    def write(self, target: Writable, numbers: slice, index: Index, box: Box, planes: Array) -> None:
        """Put planes of (channel, y, x) in their place in an array of the stack's shape."""
        target[self._key(numbers, index, box)] = planes.transpose(np.argsort(self._order))

    def _key(self, numbers: slice, index: Index, box: Box) -> Key:
        key = self[0].key(index, box)
        return (*key[: self.position], numbers, *key[self.position + 1 :])

    @property
    def _order(self) -> list[int]:
        """The permutation that takes a block from the stack's order of axes to (channel, y, x)."""
        positions = [self.position, self.whole.stack.axes.index("Y"), self.whole.stack.axes.index("X")]
        return [sorted(positions).index(position) for position in positions]
