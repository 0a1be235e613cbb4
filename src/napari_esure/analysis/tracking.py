"""Following a stack's rigid motion, a block of frames at a time."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from scipy import linalg

from napari_esure.analysis.registration import LEAST_SIDE, Shifts, is_rigid, register, steadied
from napari_esure.data.channel import Channel, Index, moved
from napari_esure.data.motion import Motion
from napari_esure.data.sampling import boxes
from napari_esure.data.stack import Array, Stack
from napari_esure.data.validity import mean_of_measured
from napari_esure.errors import InputError
from napari_esure.events import Progress, Work

# All of these are empirical choices. The channels and depths that are looked at, and the side that they are binned to;
# and the pixels and frames of a block, which bound the memory.
MOST_VIEWS, MOST_SIDE, BLOCK_PIXELS, BLOCK_FRAMES = 4, 384, 2**22, (16, 128)
READ_SIDE = 2048  # pixels of a plane that are read at once
# A frame has moved if it lies so many standard errors from the others, and so many pixels besides.
MOVED_ERRORS, MOVED_PIXELS = 6.0, 0.2
LEAST_STEP = 0.1  # of a shift's standard error; so that a slow drift is averaged over some ten frames, and no more


def axis_of_motion(stack: Stack, repeats: str | None, is_asked: bool) -> int | None:
    """In the grid."""
    names = [axis for axis in stack.axes if axis in "TZQ"]
    sizes = [size for axis, size in zip(stack.axes, stack.shape, strict=True) if axis in "TZQ"]
    wanted = [repeats, *(name for name in "TZ" if is_asked or stack.may_be_time(name))]
    return next((names.index(name) for name in wanted if name in names and sizes[names.index(name)] > 1), None)


def axis_for_shifts(stack: Stack, repeats: str | None) -> int:
    if (axis := axis_of_motion(stack, repeats, is_asked=True)) is None:
        raise InputError(
            f"There are no shifts to write: the result's axes are {stack.axes}, with no frames along T or Z."
        )
    return axis


def find_motion(channels: Sequence[Channel], axis: int, thoroughly: bool = False) -> Work[Motion | None]:
    """None if all is still. Unless it looks `thoroughly`, it goes by frames from all over the recording for that.

    The planes of a volume move together; those along any other axis, such as positions, each in their own way.
    """
    channels = [replace(channel, part=None) for channel in channels]
    grid, names = channels[0].grid, channels[0].grid_axes
    if min(channels[0].plane_shape) < LEAST_SIDE:
        return None
    own = [
        side if name != "Z" or number == axis else 1
        for number, (name, side) in enumerate(zip(names, grid, strict=True))
    ]
    shifts, starts = np.zeros((*own, 2)), [*np.ndindex(*moved(tuple(own), axis, 1))]
    for number, start in enumerate(starts):
        views = _views(
            channels, [range(side) if mine < side else [at] for at, mine, side in zip(start, own, grid, strict=True)]
        )
        track = _Track(views, axis)
        yield Progress("Measuring the motion", number / len(starts))
        if (found := (yield from track.followed(thoroughly))) is not None:
            shifts[(*start[:axis], slice(None), *start[axis + 1 :])] = found
    return Motion(axis, np.broadcast_to(shifts, (*grid, 2))) if shifts.any() else None


def find_shift(first: Sequence[Channel], second: Sequence[Channel]) -> Array:
    """How far the scene lies in a second exposure from where it is in the first; 0 if it has not moved."""
    if min(first[0].plane_shape) < LEAST_SIDE:
        return np.zeros(2)
    first, second = ([replace(channel, part=None) for channel in each] for each in (first, second))
    spans = [range(side) for side in first[0].grid]
    frames = [[_binned(*view) for view in _views(channels, spans)] for channels in (first, second)]
    found = register(_normalised(np.array(frames)))
    shift = (found.values[1] - found.values[0]) * _bin(first[0])
    return shift if _has_moved(shift, found.variances[1] * _bin(first[0]) ** 2) else np.zeros(2)


def _views(channels: Sequence[Channel], places: Sequence[Sequence[int]]) -> list[tuple[Channel, Index]]:
    """Each channel, in planes that are spread over these places along each axis."""
    planes, channels = [*itertools.product(*places)], channels[:MOST_VIEWS]
    count = min(MOST_VIEWS // len(channels), len(planes))
    return [(channel, planes[(2 * n + 1) * len(planes) // (2 * count)]) for channel in channels for n in range(count)]


class _Track:
    """The motion of some views along an axis."""

    def __init__(self, views: Sequence[tuple[Channel, Index]], axis: int) -> None:
        channel = views[0][0]
        self._views, self._axis, self._length, self._bin = views, axis, channel.grid[axis], _bin(channel)
        pixels = len(views) * math.prod(channel.plane_shape) // self._bin**2
        self._blocks = math.ceil(self._length / np.clip(BLOCK_PIXELS // pixels, *BLOCK_FRAMES))

    def followed(self, thoroughly: bool) -> Work[Array | None]:
        is_real = False
        if self._blocks > 1:  # a slow drift shows only here
            sample = register(frames := _normalised(self._read(range(0, self._length, self._blocks))))
            is_real = self._moves(sample) and is_rigid(frames)
            # A drift can be so large that frames far apart do not match.
            if not (is_real or thoroughly) and np.isfinite(sample.variances).mean() > 0.5:
                return None
        parts, anchor = [], None
        for number, places in enumerate(np.array_split(np.arange(self._length), self._blocks)):
            yield Progress("Measuring the motion", number / self._blocks)
            part, anchor = self._block(frames := self._read(places.tolist()), anchor)
            parts.append(part)
            is_real = is_real or (self._moves(part) and is_rigid(_normalised(frames)))
        found = Shifts(*np.concatenate(parts, 1))
        if not (is_real and self._moves(found)):
            return None
        shifts = np.stack([_smoothed(*each) for each in zip(found.values.T, found.variances.T, strict=True)], 1)
        return np.round((shifts - np.median(shifts, 0)) * self._bin, 2)

    def _block(self, frames: Array, anchor: tuple[Array, Array] | None) -> tuple[Shifts, tuple[Array, Array]]:
        """An anchor is a block's steadied mean and its shift. As one more frame of the next, it ties them together."""
        found = register(_normalised(frames if anchor is None else np.concatenate([anchor[0][None], frames])))
        offset = np.zeros(2) if anchor is None else anchor[1] - found.values[0]
        own = Shifts(found.values[-len(frames) :] + offset, found.variances[-len(frames) :])
        # Rounding to pixels leaves the mean displaced by the mean of what it drops.
        apart = own.values - np.round(own.values[-1])
        mean = mean_of_measured((steadied(frame, shift), 1.0) for frame, shift in zip(frames, apart, strict=True))
        return own, (mean, np.round(own.values[-1]) + np.mean(apart - np.round(apart), 0))

    def _moves(self, found: Shifts) -> bool:
        known = np.isfinite(found.variances).all(1)
        values, variances = found.values[known] * self._bin, found.variances[known] * self._bin**2
        return bool(known.any()) and _has_moved(values - np.median(values, 0), variances.clip(np.median(variances)))

    def _read(self, places: Sequence[int]) -> Array:
        views = self._views
        return np.array([[_binned(channel, moved(index, self._axis, at)) for channel, index in views] for at in places])


def _has_moved(shifts: Array, variances: Array) -> bool:
    return bool((np.abs(shifts) > MOVED_ERRORS * np.sqrt(variances) + MOVED_PIXELS).any())


def _bin(channel: Channel) -> int:
    return max(min(math.ceil(max(channel.plane_shape) / MOST_SIDE), min(channel.plane_shape) // LEAST_SIDE), 1)


def _binned(channel: Channel, index: Index) -> Array:
    """A plane as a grey picture, with NaN where it is blank."""
    side = _bin(channel)
    image = np.empty([length // side for length in channel.plane_shape])
    for rows, columns in boxes((len(image), image.shape[1]), READ_SIDE // side):
        plane = channel.inspect(
            index, (slice(rows.start * side, rows.stop * side), slice(columns.start * side, columns.stop * side))
        )
        grey = channel.encoding.displayed(np.where(plane.holes, np.nan, plane.values)).mean(0)
        image[rows, columns] = grey.reshape(len(grey) // side, side, -1, side).mean((1, 3))
    return image


def _normalised(frames: Array) -> Array:
    """Each view from 0 to 1, which single precision can square."""
    low, high = (each.reduce(frames, (0, 2, 3), keepdims=True) for each in (np.fmin, np.fmax))
    return np.asarray((frames - low) / np.where(high > low, high - low, 1), np.float32)


def _smoothed(shifts: Array, variances: Array) -> Array:
    """The most likely path, if it is a random walk with the steps that these show. That also fills their gaps."""
    known = np.isfinite(variances)
    steps = np.diff(shifts[known]) ** 2 - variances[known][1:] - variances[known][:-1]
    step = max(steps.mean(), LEAST_STEP**2 * np.median(variances[known]), 1e-6)
    weights, links = step / (variances + 1e-6), np.ones(len(shifts))
    diagonal = weights + np.convolve(links[1:], [1, 1])
    return np.asarray(linalg.solve_banded((1, 1), [-links, diagonal, -links], weights * shifts))
