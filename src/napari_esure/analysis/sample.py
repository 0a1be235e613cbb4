"""A bounded sample of a channel, in which its noise is measured."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from napari_esure.data.array_types import Array
from napari_esure.data.channel import Channel, Index
from napari_esure.data.correction import Correction
from napari_esure.data.sampling import shuffle_parts
from napari_esure.data.stack import Box
from napari_esure.data.validity import mask_invalid
from napari_esure.errors import InputError

# All but the range of values are empirical choices. For speed, this many pixels are measured, and at most so many read
# in search of them; however small a window is, reading it is counted as the last figure.
SAMPLE_PIXELS, MAX_READ, MIN_READ = 700_000, 16_000_000, 10_000
SAMPLE_SIDE, WHOLE_SIDE = 192, 512  # of the windows: small to spread a sample over a channel, and larger if all is used
WIDEST_RANGE = 1e60  # the fits take fourth powers of the values, in float64


@dataclass(frozen=True)
class Sample:
    channel: Channel
    places: list[tuple[Index, Box]]
    windows: list[Array]  # component, y, x; NaN where blank

    @classmethod
    def from_channel(cls, channel: Channel) -> Self:
        places, windows, read, found = [], [], 0, 0
        for (index,), box in shuffle_parts(channel, WHOLE_SIDE if channel.pixels <= SAMPLE_PIXELS else SAMPLE_SIDE):
            window = mask_invalid(channel.read(index, box))
            if (size := np.fmax.reduce(np.abs(window), None)) > WIDEST_RANGE or 0 < size < 1 / WIDEST_RANGE:
                raise InputError(
                    f"{channel.stack.name} has values of {size:.0e}, too far from 1 to compute with. Rescale it."
                )
            read += max(window[0].size, MIN_READ)
            if count := int(np.isfinite(window[0]).sum()):
                places.append((index, box))
                windows.append(window)
                found += count
            if found >= SAMPLE_PIXELS or (read >= MAX_READ and found):
                break
        return cls(channel, places, windows)

    @property
    def boxes(self) -> list[Box]:
        return [box for _, box in self.places]

    @property
    def pixels(self) -> int:
        return sum(window[0].size for window in self.windows)

    def images(self, component: int) -> list[Array]:
        return [window[component] for window in self.windows]

    def shares_windows_with(self, other: Self) -> bool:
        """Return whether no correction has changed a pixel between the two samples, without comparing the pixels."""
        return self.windows is other.windows

    def with_correction(self, correction: Correction, component: int) -> Self:
        """Return the sample without a fault, and without reading again. Unchanged windows stay the same list."""
        correction = replace(correction, component=component)
        channel = replace(self.channel, corrections=(*self.channel.corrections, correction))
        before = self.images(component)
        after = list(map(correction.apply_to_window, before, self.boxes))
        if all(a is b for a, b in zip(before, after, strict=True)):
            return replace(self, channel=channel)
        windows = [window.copy() for window in self.windows]
        for window, image in zip(windows, after, strict=True):
            np.copyto(window[component], image, where=np.isfinite(window[component]))
        return replace(self, channel=channel, windows=windows)
