"""Follow the rigid motion of a whole stack, and find the shift between two exposures.

Frames are binned, and registered a block of consecutive frames at a time, so that memory stays bounded in a long
recording. Shifts count only if `evidence` shows that the specimen itself moves, and are then smoothed over time.

A view is one channel at one depth. A few views are registered together, as (frame, view, y, x), and all move alike.
A stack's grid is its array of planes, which has the axes T, Z and Q (any other axis).
"""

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
    MIN_REGISTERED_SIDE,
    Scene,
    find_moving_scene,
    has_moved,
    is_significant,
    restrict_to_lines,
)
from napari_esure.motion.registration import Shifts, register, undo_shift

logger = logging.getLogger(__name__)

# For speed, at most this many views are registered together.
MAX_VIEWS = 4
MAX_BINNED_SIDE = 384  # pixels; larger planes are binned down to this, for speed
READ_SIDE = 2048  # pixels of a plane that are read at once along each axis, which bounds the memory

# The length of a block of frames.
#
# A block holds about this many binned pixels, which bounds the memory.
BLOCK_PIXELS = 2**22
MIN_BLOCK_FRAMES = 16  # even if that exceeds `BLOCK_PIXELS`, since each frame is matched to the mean of the others
MAX_BLOCK_FRAMES = 128  # even if more would fit into `BLOCK_PIXELS`

# Smoothing takes the true step between frames to be at least this fraction of a shift's standard error. So a slow
# drift is averaged over some ten frames, and no more.
MIN_STEP_FRACTION = 0.1
SHIFT_DECIMALS = 2  # shifts are rounded to a hundredth of a pixel


def choose_motion_axis(stack: Stack, repeats: str | None, *, is_asked: bool) -> int | None:
    """Return the axis in the stack's grid along which motion is sought, or None if there is none.

    An axis of `repeats` comes first, then T, then Z. `is_asked` says that the user has asked for registration.
    Otherwise T and Z count only if they may be time.
    """
    names = [axis for axis in stack.axes if axis in "TZQ"]
    sizes = [size for axis, size in zip(stack.axes, stack.shape, strict=True) if axis in "TZQ"]
    preferred = [repeats] + [name for name in "TZ" if is_asked or stack.may_be_time(name)]
    for name in preferred:
        if name in names and sizes[names.index(name)] > 1:
            return names.index(name)
    return None


def require_shift_axis(stack: Stack, repeats: str | None) -> int:
    """Return the axis in the stack's grid along which shifts are written, and refuse a stack that has none."""
    axis = choose_motion_axis(stack, repeats, is_asked=True)
    if axis is None:
        raise InputError(
            f"There are no shifts to write: the result's axes are {stack.axes}, with no frames along T or Z."
        )
    return axis


def find_motion(channels: Sequence[Channel], axis: int, thoroughly: bool = False) -> Task[Motion | None]:
    """Measure the motion along an axis, yielding progress on the way.

    The planes of a volume move together. Those along any other axis, such as stage positions, each move by themselves.

    Parameters
    ----------
    channels
        Channels of one stack, with their detector's faults corrected.
    axis
        The axis of frames, in the channels' grid.
    thoroughly
        Whether every frame is examined. Otherwise a sample from all over the recording decides whether anything moves.

    Returns
    -------
    Motion or None
        Each plane's shift in pixels, or None if all is still.
    """
    # A channel may be limited to a run of its planes (its `part`), but motion is measured over all of them.
    channels = [replace(channel, part=None) for channel in channels]
    grid = channels[0].grid
    if min(channels[0].plane_shape) < MIN_REGISTERED_SIDE:
        return None
    is_shared = [name == "Z" and number != axis for number, name in enumerate(channels[0].grid_axes)]
    own_grid = tuple(1 if shared else side for shared, side in zip(is_shared, grid, strict=True))
    shifts = np.zeros((*own_grid, 2))
    starts = list(np.ndindex(*replace_coordinate(own_grid, axis, 1)))
    for number, start in enumerate(starts):
        ranges = [range(side) if shared else [at] for at, shared, side in zip(start, is_shared, grid, strict=True)]
        yield Progress("Measuring the motion", number / len(starts))
        found = yield from _Track(_choose_views(channels, ranges), axis).follow(thoroughly=thoroughly)
        if found is not None:
            shifts[(*start[:axis], slice(None), *start[axis + 1 :])] = found
    return Motion(axis, np.broadcast_to(shifts, (*grid, 2))) if shifts.any() else None


def find_shift(first: Sequence[Channel], second: Sequence[Channel]) -> Array:
    """Return the second exposure's shift from the first, in pixels along Y and X, or zeros if it is not significant."""
    if min(first[0].plane_shape) < MIN_REGISTERED_SIDE:
        return np.zeros(2)
    exposures = [[replace(channel, part=None) for channel in each] for each in (first, second)]
    ranges = [range(side) for side in exposures[0][0].grid]
    pictures = [
        np.concatenate([_read_binned(channel, [index]) for channel, index in _choose_views(exposure, ranges)])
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


def _choose_views(channels: Sequence[Channel], ranges: Sequence[Sequence[int]]) -> list[tuple[Channel, Index]]:
    """Return the first few channels, each in a few planes that are spread evenly over these ranges of the grid."""
    planes = list(itertools.product(*ranges))
    channels = channels[:MAX_VIEWS]
    count = min(MAX_VIEWS // len(channels), len(planes))
    chosen = [planes[(2 * number + 1) * len(planes) // (2 * count)] for number in range(count)]
    return [(channel, index) for channel in channels for index in chosen]


class _Anchor(NamedTuple):
    """A block's registered mean, and its shift. As one more frame of the next block, it ties the two together."""

    image: Array
    shift: Array


class _Track:
    """Follows some views, which move together, along an axis."""

    def __init__(self, views: Sequence[tuple[Channel, Index]], axis: int) -> None:
        channel = views[0][0]
        self._views = views
        self._axis = axis
        self._length = channel.grid[axis]
        self._binning = _choose_binning(channel)
        pixels = len(views) * math.prod(channel.plane_shape) // self._binning**2
        block_frames = np.clip(BLOCK_PIXELS // pixels, MIN_BLOCK_FRAMES, MAX_BLOCK_FRAMES)
        self._block_count = math.ceil(self._length / block_frames)

    def follow(self, *, thoroughly: bool) -> Task[Array | None]:
        """Return each frame's shift in the image's pixels, or None if the specimen is still."""
        # A slow drift shows only in a sample of the whole recording. A short recording is its own sample.
        sample = _normalise(self._read(range(0, self._length, self._block_count)))
        plain = register(sample)
        moving = find_moving_scene(sample, plain, self._binning)
        if self._block_count == 1:
            found = None if moving is None else moving[1]
        elif moving is not None:
            found = yield from self._follow_blocks(moving[0])
        elif thoroughly or not plain.is_mostly_matched:  # a drift can be so large that distant frames do not match
            found = yield from self._follow_blocks(None)
        else:
            found = None
        if found is None or not has_moved(found, self._binning):
            return None
        shifts = np.stack([_smooth(found.values[:, axis], found.variances[:, axis]) for axis in (0, 1)], 1)
        return np.round((shifts - np.median(shifts, 0)) * self._binning, SHIFT_DECIMALS)

    def _follow_blocks(self, scene: Scene | None) -> Task[Shifts | None]:
        """Register every frame, block by block.

        A `scene` of None means that no motion has been shown yet. Each block is then examined for it, and None is
        returned if no block shows any.
        """
        parts = []
        anchor = None
        for number, frame_numbers in enumerate(np.array_split(np.arange(self._length), self._block_count)):
            yield Progress("Measuring the motion", number / self._block_count)
            frames = self._read(frame_numbers.tolist())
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
        if scene is None:
            return None
        return Shifts(
            values=np.concatenate([part.values for part in parts]),
            variances=np.concatenate([part.variances for part in parts]),
            curvatures=np.concatenate([part.curvatures for part in parts]),
        )

    def _read(self, frame_numbers: Sequence[int]) -> Array:
        """Return the frames with these numbers, as (frame, view, y, x)."""
        views = [
            _read_binned(channel, [replace_coordinate(index, self._axis, at) for at in frame_numbers])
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
    # `undo_shift` moves by whole pixels, so the mean image is still displaced by the mean of the fractions left over.
    return found, _Anchor(mean, last + np.mean(from_last - np.round(from_last), 0))


def _choose_binning(channel: Channel) -> int:
    """Return the side of the squares of pixels that are averaged, leaving the frame large enough to register."""
    wanted = math.ceil(max(channel.plane_shape) / MAX_BINNED_SIDE)
    return max(min(wanted, min(channel.plane_shape) // MIN_REGISTERED_SIDE), 1)


def _read_binned(channel: Channel, indices: Sequence[Index]) -> Array:
    """Return binned grey pictures of some planes, as (plane, y, x), with NaN where they are invalid."""
    side = _choose_binning(channel)
    height, width = (length // side for length in channel.plane_shape)
    images = np.empty((len(indices), height, width))
    for rows, columns in cut_boxes((height, width), READ_SIDE // side):
        box = (slice(rows.start * side, rows.stop * side), slice(columns.start * side, columns.stop * side))
        count = max(STACKED_PIXELS // math.prod(box_shape(box)), 1)
        for start in range(0, len(indices), count):
            planes = channel.inspect_planes(indices[start : start + count], box)
            for number, plane in enumerate(np.where(planes.invalid[:, None], np.nan, planes.values), start):
                grey = channel.encoding.to_display(plane).mean(0)
                images[number, rows, columns] = grey.reshape(len(grey) // side, side, -1, side).mean((1, 3))
    return images


def _normalise(frames: Array) -> Array:
    """Scale each view to lie between 0 and 1, so that its squares do not overflow float32."""
    low = np.fmin.reduce(frames, (0, 2, 3), keepdims=True)
    high = np.fmax.reduce(frames, (0, 2, 3), keepdims=True)
    return np.asarray((frames - low) / np.where(high > low, high - low, 1), np.float32)


def _smooth(shifts: Array, variances: Array) -> Array:
    """Return the most likely true shifts along one axis, taking the motion to be a random walk.

    The path x minimises ``sum((x - shifts)**2 / variances) + sum(diff(x)**2) / step_variance``, which is a tridiagonal
    system. The variance of a step is estimated from the shifts. Frames without a match have an infinite variance, and
    so are interpolated. At least two frames must have a match.
    """
    matched = np.isfinite(variances)
    squared_steps = np.diff(shifts[matched]) ** 2 - variances[matched][1:] - variances[matched][:-1]
    # The two floors of 1e-6, in squared pixels, keep the system solvable for shifts that have no noise.
    step_variance = max(squared_steps.mean(), MIN_STEP_FRACTION**2 * np.median(variances[matched]), 1e-6)
    weights = step_variance / (variances + 1e-6)
    links = np.ones(len(shifts))
    neighbour_counts = np.convolve(links[1:], [1, 1])
    diagonal = weights + neighbour_counts
    return np.asarray(linalg.solve_banded((1, 1), [-links, diagonal, -links], weights * shifts))
