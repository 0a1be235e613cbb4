"""Finding the repeats that show something else than the rest: a closed shutter, a flash, a passing particle."""

import math
import warnings
from collections.abc import Collection
from typing import TypeAlias

import numpy as np
from skimage.measure import block_reduce

from napari_esure.data.array_types import Array
from napari_esure.data.boxes import cut_boxes
from napari_esure.data.channel import Channel, Index, replace_coordinate, separate_channels
from napari_esure.data.planes import map_planes
from napari_esure.data.stack import Box, Stack
from napari_esure.events import Progress, Task
from napari_esure.noise.estimation.mad import NORMAL_MAD

Plane: TypeAlias = tuple[int, Index]  # a channel's place, and an index in its grid

BLOCK_SIDE = 8  # pixels; means over such blocks show the scene through the noise
TILE_SIDE = 512  # pixels that are read at once
MIN_REPEATS = 3  # with fewer, no majority says which is the stray
# Averaging a plane in does more harm than good once its own error is as large as the noise, which doubles its distance.
MIN_DISTANCE_RATIO = 2.0  # of the mean squared distance, over that of the median plane
# It must also stand out from the others, so that bleaching or a flickering lamp makes no strays.
MIN_Z_SCORE = 5.0


def find_strays(aligned: Stack, repeats: str) -> Task[set[Plane]]:
    """Return the planes that lie far from the median of the aligned repeats."""
    strays: set[Plane] = set()
    channels = separate_channels(aligned)
    if repeats not in channels[0].grid_axes or aligned.size(repeats) < MIN_REPEATS:
        return strays
    axis = channels[0].grid_axes.index(repeats)
    firsts = list(np.ndindex(*replace_coordinate(channels[0].grid, axis, 1)))
    for channel_number, channel in enumerate(channels):
        for number, first in enumerate(firsts):
            yield Progress("Comparing the repeats", (channel_number + number / len(firsts)) / len(channels))
            series = [replace_coordinate(first, axis, repeat) for repeat in range(channel.grid[axis])]
            is_stray = _stand_out(_distances_from_median(channel, series))
            strays |= {(channel.place, series[repeat]) for repeat in np.flatnonzero(is_stray)}
    return strays


def mask_strays(stack: Stack, strays: Collection[Plane]) -> Stack:
    """Return the stack with NaN in these planes."""

    def read(channel: Channel, index: Index, box: Box) -> Array:
        plane = channel.read(index, box)
        return np.full_like(plane, np.nan) if (channel.place, index) in strays else plane

    return map_planes(stack, read)


def _distances_from_median(channel: Channel, series: list[Index]) -> Array:
    """Return the mean squared distance of each plane's block means from their median. A blank plane has NaN."""
    sums = np.zeros(len(series))
    counts = np.zeros(len(series))
    for box in cut_boxes(channel.plane_shape, TILE_SIDE):
        with warnings.catch_warnings(action="ignore", category=RuntimeWarning):  # for blocks that are all blank
            means = np.stack([_block_means(channel.read(index, box)) for index in series])
            squares = np.square(means - np.nanmedian(means, axis=0))
        sums += np.nansum(squares, axis=1)
        counts += np.isfinite(squares).sum(axis=1)
    return sums / np.where(counts > 0, counts, np.nan)


def _block_means(plane: Array) -> Array:
    return block_reduce(plane, (1, BLOCK_SIDE, BLOCK_SIDE), np.nanmean, cval=np.nan).ravel()


def _stand_out(distances: Array) -> Array:
    rms = np.sqrt(distances)
    measured = rms[np.isfinite(rms)]
    if len(measured) < MIN_REPEATS:
        return np.zeros(len(distances), bool)
    typical = np.median(measured)
    std = np.median(np.abs(measured - typical)) / NORMAL_MAD
    return rms > max(math.sqrt(MIN_DISTANCE_RATIO) * typical, typical + MIN_Z_SCORE * std)
