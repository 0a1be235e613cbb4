"""Take a sample of bounded size from a channel, in which its noise and its detector's faults are measured.

A sample consists of windows, which are boxes read from planes all over the channel in a shuffled but fixed order. So
the analysis takes about as long for a huge stack as for a small one, and is repeatable.

A box is a rectangle of a plane. A component is one of the real values at a pixel, such as a colour. A correction mends
one fault of the detector. "Sample" here never means one of a pixel's stored values, as it does in `Channel.samples`.
"""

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

# The size of a sample. The values are empirical, and trade precision against speed.
SAMPLE_PIXELS = 700_000  # valid pixels, after which sampling stops
# Sampling also stops once this many pixels have been read, valid or not, provided that some were valid.
MAX_READ_PIXELS = 16_000_000
MIN_PIXELS_PER_READ = 10_000  # even a tiny window takes time to read, so it counts as this many towards that limit
SAMPLE_WINDOW_SIDE = 192  # pixels; small windows spread the sample over the channel
FULL_READ_SIDE = 512  # pixels; larger windows are used if the whole channel fits into the sample

# A window's largest magnitude must be 0, or lie between 1 / this and this, since the fits take their fourth powers in
# float64.
MAX_MAGNITUDE = 1e60


@dataclass(frozen=True)
class Sample:
    """Some windows of a channel.

    Attributes
    ----------
    channel
        The channel that was read, with the corrections that the windows have had.
    positions
        For each window, the index of its plane and its box in that plane.
    windows : list of arrays of (component, y, x)
        The values, with NaN at invalid pixels, such as padding.
    """

    channel: Channel
    positions: list[tuple[Index, Box]]
    windows: list[Array]

    @classmethod
    def from_channel(cls, channel: Channel) -> Self:
        """Read a sample. It has no windows if the channel has no valid pixels."""
        positions = []
        windows = []
        read_pixels = 0
        valid_pixels = 0
        side = FULL_READ_SIDE if channel.pixels <= SAMPLE_PIXELS else SAMPLE_WINDOW_SIDE
        for (index,), box in shuffle_parts(channel, side):
            window = mask_invalid(channel.read(index, box))
            magnitude = np.fmax.reduce(np.abs(window), axis=None)
            if magnitude > MAX_MAGNITUDE or 0 < magnitude < 1 / MAX_MAGNITUDE:
                raise InputError(
                    f"{channel.stack.name} has values of {magnitude:.0e}, too far from 1 to compute with. Rescale it."
                )
            read_pixels += max(window[0].size, MIN_PIXELS_PER_READ)
            valid_in_window = int(np.isfinite(window[0]).sum())
            if valid_in_window:
                positions.append((index, box))
                windows.append(window)
                valid_pixels += valid_in_window
            if valid_pixels >= SAMPLE_PIXELS or (read_pixels >= MAX_READ_PIXELS and valid_pixels):
                break
        return cls(channel, positions, windows)

    @property
    def boxes(self) -> list[Box]:
        """The box of each window."""
        return [box for _, box in self.positions]

    @property
    def pixels(self) -> int:
        """The number of pixels in the windows, valid or not."""
        return sum(window[0].size for window in self.windows)

    def images(self, component: int) -> list[Array]:
        """Return one component of each window, as (y, x)."""
        return [window[component] for window in self.windows]

    def shares_windows_with(self, other: Self) -> bool:
        """Return whether no correction has changed a pixel between the two samples, without comparing the pixels."""
        return self.windows is other.windows

    def with_correction(self, correction: Correction, component: int) -> Self:
        """Return the sample with one component corrected, without reading the channel again.

        If no pixel changes, the new sample has the very same list of windows, which `shares_windows_with` relies on.
        """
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
