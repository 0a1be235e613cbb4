"""Mask the saturated pixels of one of two exposures, so that only the other exposure counts there.

The level of saturation is found from the data: it is a channel's highest value, if pixels pile up on it.
"""

from collections import Counter
from itertools import islice

import numpy as np
from scipy import ndimage

from napari_esure.data.array_types import Array
from napari_esure.data.boxes import clip_box, pad_box, relative_box
from napari_esure.data.channel import Channel, Index, separate_channels
from napari_esure.data.planes import map_planes
from napari_esure.data.sampling import shuffle_parts
from napari_esure.data.stack import Box, Stack
from napari_esure.events import Notice, Task

SATURATION_SEARCH_SIDE = 1024  # pixels, of the windows in which the highest value is sought
MAX_SEARCHED_WINDOWS = 64  # so that a long recording is not read whole
# Noise makes each high value rarer than the one below it. A value is the level of saturation if it is more than this
# many times as frequent as the value below it.
MIN_PILE_UP_RATIO = 3
# This many pixels around a saturated one are masked too. Such a pixel may have stayed under the level only because its
# noise was negative, and so would read too low.
SATURATION_MARGIN = 1


def mask_saturated(stack: Stack) -> Task[Stack]:
    """Return the exposure with NaN at and beside its saturated pixels, or as it is if it has none."""
    if stack.dtype.kind == "c":
        return stack
    levels = {channel.position: search_saturation_level(channel) for channel in separate_channels(stack)}
    found = [level for level in levels.values() if level is not None]
    if not found:
        return stack
    yield Notice(f"{stack.name} saturates at {max(found):g}; those pixels are not combined with the other exposure.")

    def read(channel: Channel, index: Index, box: Box) -> Array:
        level = levels[channel.position]
        if level is None:
            return channel.read(index, box)
        wider = clip_box(pad_box(box, (SATURATION_MARGIN, SATURATION_MARGIN)), channel.plane_shape)
        plane = channel.read(index, wider)
        is_saturated = ndimage.maximum_filter(plane == level, 2 * SATURATION_MARGIN + 1, axes=(1, 2))
        return np.where(is_saturated, np.nan, plane)[:, *relative_box(box, wider)]

    return map_planes(stack, read)


class HighestValues:
    """The two highest values in the windows of a channel so far, and how often each has occurred."""

    def __init__(self) -> None:
        self.counts: Counter[float] = Counter()

    def add(self, window: Array) -> None:
        """Count the two highest finite values of a window."""
        values = window[np.isfinite(window)]
        for _ in range(2):
            if values.size:
                is_highest = values == values.max()
                self.counts[float(values.max())] += int(np.count_nonzero(is_highest))
                values = values[~is_highest]

    def find_saturation_level(self) -> float | None:
        """Return the highest value, if pixels pile up on it."""
        if len(self.counts) < 2:
            return None
        below, highest = sorted(self.counts)[-2:]
        return highest if self.counts[highest] > MIN_PILE_UP_RATIO * self.counts[below] else None


def search_saturation_level(channel: Channel) -> float | None:
    """Return the highest value in a sample of the channel, if pixels pile up on it."""
    highest_values = HighestValues()
    for (index,), box in islice(shuffle_parts(channel, SATURATION_SEARCH_SIDE), MAX_SEARCHED_WINDOWS):
        highest_values.add(channel.read(index, box))
    return highest_values.find_saturation_level()
