"""Follow a stack's rigid motion, a block of frames at a time."""

import itertools
import logging
import math
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from scipy import linalg

from napari_esure.data.array_types import Array
from napari_esure.data.boxes import box_shape, cut_boxes
from napari_esure.data.channel import Channel, Index, replace_coordinate
from napari_esure.data.motion import Motion
from napari_esure.data.sampling import STACKED_PIXELS
from napari_esure.data.stack import Stack
from napari_esure.data.validity import mean_of_valid
from napari_esure.errors import InputError
from napari_esure.events import Progress, Task
from napari_esure.motion.evidence import (
    MIN_SIDE,
    Scene,
    find_moving_scene,
    has_moved,
    is_significant,
    restrict_to_lines,
)
from napari_esure.motion.registration import Shifts, register, undo_shift

logger = logging.getLogger(__name__)

MAX_VIEWS = 4  # channels and depths that are looked at, for speed
MAX_SIDE = 384  # pixels; larger planes are binned, for speed
BLOCK_PIXELS = 2**22  # that are registered together, which bounds the memory
BLOCK_FRAMES = (16, 128)  # the fewest and the most frames in a block
READ_SIDE = 2048  # pixels of a plane that are read at once
MIN_STEP = 0.1  # of a shift's standard error; so a slow drift is averaged over some ten frames, and no more


def axis_of_motion(stack: Stack, repeats: str | None, is_asked: bool) -> int | None:
    """Return the axis in the stack's grid of planes along which motion is sought, if there is one."""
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


def find_motion(channels: Sequence[Channel], axis: int, thoroughly: bool = False) -> Task[Motion | None]:
    """Return the motion along an axis, or None if all is still.

    Unless it looks `thoroughly`, a sample of frames from all over the recording decides whether anything moves.
    The planes of a volume move together. Those along any other axis, such as positions, each move in their own way.
    """
    channels = [replace(channel, part=None) for channel in channels]
    grid = channels[0].grid
    if min(channels[0].plane_shape) < MIN_SIDE:
        return None
    is_shared = [name == "Z" and number != axis for number, name in enumerate(channels[0].grid_axes)]
    own_grid = tuple(1 if shared else side for shared, side in zip(is_shared, grid, strict=True))
    shifts = np.zeros((*own_grid, 2))
    starts = list(np.ndindex(*replace_coordinate(own_grid, axis, 1)))
    for number, start in enumerate(starts):
        places = [range(side) if shared else [at] for at, shared, side in zip(start, is_shared, grid, strict=True)]
        yield Progress("Measuring the motion", number / len(starts))
        found = yield from _Track(_choose_views(channels, places), axis).follow(thoroughly)
        if found is not None:
            shifts[(*start[:axis], slice(None), *start[axis + 1 :])] = found
    return Motion(axis, np.broadcast_to(shifts, (*grid, 2))) if shifts.any() else None


def find_shift(first: Sequence[Channel], second: Sequence[Channel]) -> Array:
    """Return how far the scene lies in a second exposure from where it is in the first; 0 if it has not moved."""
    if min(first[0].plane_shape) < MIN_SIDE:
        return np.zeros(2)
    exposures = [[replace(channel, part=None) for channel in each] for each in (first, second)]
    places = [range(side) for side in exposures[0][0].grid]
    pictures = [
        np.concatenate([_read_binned(channel, [index]) for channel, index in _choose_views(exposure, places)])
        for exposure in exposures
    ]
    frames = _normalise(np.stack(pictures))
    _, found = restrict_to_lines(frames, register(frames))
    shift = found.values[1] - found.values[0]
    binning = _choose_binning(first[0])
    if not is_significant(shift, found.variances[1], binning):
        logger.debug("The second exposure shows no significant shift.")
        return np.zeros(2)
    return np.asarray(shift * binning)


def _choose_views(channels: Sequence[Channel], places: Sequence[Sequence[int]]) -> list[tuple[Channel, Index]]:
    """Return each channel in some planes, which are spread over these places along each axis."""
    planes = list(itertools.product(*places))
    channels = channels[:MAX_VIEWS]
    count = min(MAX_VIEWS // len(channels), len(planes))
    return [(channel, planes[(2 * n + 1) * len(planes) // (2 * count)]) for channel in channels for n in range(count)]


class _Anchor(NamedTuple):
    """A block's registered mean, and its shift. As one more frame of the next block, it ties the two together."""

    image: Array
    shift: Array


class _Track:
    """The motion of some views along an axis."""

    def __init__(self, views: Sequence[tuple[Channel, Index]], axis: int) -> None:
        channel = views[0][0]
        self._views = views
        self._axis = axis
        self._length = channel.grid[axis]
        self._binning = _choose_binning(channel)
        pixels = len(views) * math.prod(channel.plane_shape) // self._binning**2
        self._blocks = math.ceil(self._length / np.clip(BLOCK_PIXELS // pixels, *BLOCK_FRAMES))

    def follow(self, thoroughly: bool) -> Task[Array | None]:
        """Return each frame's shift in the image's pixels, or None if the specimen is still."""
        # A slow drift shows only in a sample of the whole recording. A short recording is its own sample.
        sample = _normalise(self._read(range(0, self._length, self._blocks)))
        plain = register(sample)
        moving = find_moving_scene(sample, plain, self._binning)
        if self._blocks == 1:
            found = None if moving is None else moving[1]
        elif moving is not None:
            found = yield from self._follow_blocks(moving[0])
        elif thoroughly or not plain.is_mostly_matched:  # a drift can be so large that distant frames do not match
            found = yield from self._follow_blocks(None)
        else:
            found = None
        if found is None or not has_moved(found, self._binning):
            return None
        shifts = np.stack([_smooth(*each) for each in zip(found.values.T, found.variances.T, strict=True)], 1)
        return np.round((shifts - np.median(shifts, 0)) * self._binning, 2)

    def _follow_blocks(self, scene: Scene | None) -> Task[Shifts | None]:
        """Register every frame. If no moving `scene` is known yet, one of the blocks must show it."""
        parts = []
        anchor = None
        for number, places in enumerate(np.array_split(np.arange(self._length), self._blocks)):
            yield Progress("Measuring the motion", number / self._blocks)
            frames = self._read(places.tolist())
            part, anchor = _register_block(frames, scene or Scene(), anchor)
            parts.append(part)
            if scene is not None:
                continue
            moving = find_moving_scene(_normalise(frames), part, self._binning)
            if moving is None:
                continue
            scene = moving[0]
            if not scene.is_plain:  # the blocks so far were registered in the wrong way
                return (yield from self._follow_blocks(scene))
        return None if scene is None else Shifts(*map(np.concatenate, zip(*parts, strict=True)))

    def _read(self, places: Sequence[int]) -> Array:
        """Return the frames at some places, as (frame, view, y, x)."""
        views = [
            _read_binned(channel, [replace_coordinate(index, self._axis, at) for at in places])
            for channel, index in self._views
        ]
        return np.stack(views, 1)


def _register_block(frames: Array, scene: Scene, anchor: _Anchor | None) -> tuple[Shifts, _Anchor]:
    """Return a block's shifts, continued from those of the block before, and the anchor for the next."""
    frames = scene.isolate(frames)
    if anchor is None:
        found = register(_normalise(frames), scene.search)
    else:
        tied = register(_normalise(np.concatenate([anchor.image[None], frames])), scene.search)
        found = Shifts(tied.values[1:] - tied.values[0] + anchor.shift, tied.variances[1:], tied.curvatures[1:])
    last = np.round(found.values[-1])
    from_last = found.values - last
    mean = mean_of_valid((undo_shift(frame, shift), 1.0) for frame, shift in zip(frames, from_last, strict=True))
    # Rounding to pixels leaves the mean displaced by the mean of what it drops.
    return found, _Anchor(mean, last + np.mean(from_last - np.round(from_last), 0))


def _choose_binning(channel: Channel) -> int:
    wanted = math.ceil(max(channel.plane_shape) / MAX_SIDE)
    return max(min(wanted, min(channel.plane_shape) // MIN_SIDE), 1)


def _read_binned(channel: Channel, indices: Sequence[Index]) -> Array:
    """Return planes as grey pictures, with NaN where they are blank."""
    side = _choose_binning(channel)
    height, width = (length // side for length in channel.plane_shape)
    images = np.empty((len(indices), height, width))
    for rows, columns in cut_boxes((height, width), READ_SIDE // side):
        box = slice(rows.start * side, rows.stop * side), slice(columns.start * side, columns.stop * side)
        count = max(STACKED_PIXELS // math.prod(box_shape(box)), 1)
        for start in range(0, len(indices), count):
            planes = channel.inspect_planes(indices[start : start + count], box)
            for number, plane in enumerate(np.where(planes.invalid[:, None], np.nan, planes.values), start):
                grey = channel.encoding.to_display(plane).mean(0)
                images[number, rows, columns] = grey.reshape(len(grey) // side, side, -1, side).mean((1, 3))
    return images


def _normalise(frames: Array) -> Array:
    """Scale each view to lie between 0 and 1, which single precision can square."""
    low = np.fmin.reduce(frames, (0, 2, 3), keepdims=True)
    high = np.fmax.reduce(frames, (0, 2, 3), keepdims=True)
    return np.asarray((frames - low) / np.where(high > low, high - low, 1), np.float32)


def _smooth(shifts: Array, variances: Array) -> Array:
    """Return the most likely path, if it is a random walk with the steps that these show. That also fills gaps."""
    matched = np.isfinite(variances)
    squared_steps = np.diff(shifts[matched]) ** 2 - variances[matched][1:] - variances[matched][:-1]
    step_variance = max(squared_steps.mean(), MIN_STEP**2 * np.median(variances[matched]), 1e-6)
    weights = step_variance / (variances + 1e-6)
    links = np.ones(len(shifts))
    diagonal = weights + np.convolve(links[1:], [1, 1])
    return np.asarray(linalg.solve_banded((1, 1), [-links, diagonal, -links], weights * shifts))
