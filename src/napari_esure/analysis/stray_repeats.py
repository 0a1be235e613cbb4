"""Find the strays among repeated exposures, so that they are left out when the repeats are merged.

A stray is a plane that differs from the rest, because of a closed shutter, a flash, or a passing particle. It is
recognised by its distance from the median of all the repeats.
"""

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

Plane: TypeAlias = tuple[int, Index]  # a channel's position among the stack's channels, and an index in its grid

BINNING_SIDE = 8  # pixels; planes are compared by their means over such blocks, which show the scene through the noise
READ_TILE_SIDE = 512  # pixels that are read at once along each axis, which bounds the memory
MIN_REPEATS = 3  # with fewer, no majority says which is the stray
# A stray's mean squared distance is over this many times the typical plane's. Averaging a plane in does more harm than
# good once its own error is as large as the noise, which doubles that distance.
MIN_DISTANCE_RATIO = 2.0
# It also lies this many standard deviations beyond the others, so that bleaching or a flickering lamp makes no strays.
MIN_STRAY_Z_SCORE = 5.0


def find_strays(aligned: Stack, repeats: str) -> Task[set[Plane]]:
    """Return the planes that lie far from the median of the aligned planes along the axis named `repeats`."""
    strays: set[Plane] = set()
    channels = separate_channels(aligned)
    if repeats not in channels[0].grid_axes or aligned.size(repeats) < MIN_REPEATS:
        return strays
    axis = channels[0].grid_axes.index(repeats)
    series_starts = list(np.ndindex(*replace_coordinate(channels[0].grid, axis, 1)))
    for channel_number, channel in enumerate(channels):
        for number, start in enumerate(series_starts):
            yield Progress("Comparing the repeats", (channel_number + number / len(series_starts)) / len(channels))
            series = [replace_coordinate(start, axis, repeat) for repeat in range(channel.grid[axis])]
            is_stray = _mark_strays(_measure_distances(channel, series))
            strays |= {(channel.position, series[repeat]) for repeat in np.flatnonzero(is_stray)}
    return strays


def mask_strays(stack: Stack, strays: Collection[Plane]) -> Stack:
    """Return the stack with NaN in these planes."""

    def read(channel: Channel, index: Index, box: Box) -> Array:
        plane = channel.read(index, box)
        return np.full_like(plane, np.nan) if (channel.position, index) in strays else plane

    return map_planes(stack, read)


def _measure_distances(channel: Channel, series: list[Index]) -> Array:
    """Return the mean squared distance of each binned plane from the series' median; NaN for an invalid plane."""
    sums = np.zeros(len(series))
    counts = np.zeros(len(series))
    for box in cut_boxes(channel.plane_shape, READ_TILE_SIDE):
        with warnings.catch_warnings(action="ignore", category=RuntimeWarning):  # for blocks that are all invalid
            means = np.stack([_bin_plane(channel.read(index, box)) for index in series])
            squares = np.square(means - np.nanmedian(means, axis=0))
        sums += np.nansum(squares, axis=1)
        counts += np.isfinite(squares).sum(axis=1)
    return sums / np.where(counts > 0, counts, np.nan)


def _bin_plane(plane: Array) -> Array:
    """Return the means of the valid pixels in each block of (component, y, x), as a flat array."""
    return block_reduce(plane, (1, BINNING_SIDE, BINNING_SIDE), np.nanmean, cval=np.nan).ravel()


def _mark_strays(distances: Array) -> Array:
    """Return which of the mean squared distances are those of strays."""
    rms = np.sqrt(distances)
    valid = rms[np.isfinite(rms)]
    if len(valid) < MIN_REPEATS:
        return np.zeros(len(distances), bool)
    typical = np.median(valid)
    # The median absolute deviation gives a standard deviation that the strays do not inflate.
    std = np.median(np.abs(valid - typical)) / NORMAL_MAD
    return rms > max(math.sqrt(MIN_DISTANCE_RATIO) * typical, typical + MIN_STRAY_Z_SCORE * std)
