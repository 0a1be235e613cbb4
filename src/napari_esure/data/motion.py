"""The rigid motion of a movie, and the sub-pixel interpolation that registers its planes.

The package `motion` measures the shifts. This module holds them, and resamples a box (a rectangle of a plane) by them.
Invalid pixels are handled by normalised convolution: each pixel has a weight, which is 0 if it is invalid (holds no
measurement) and otherwise 1. The weights are interpolated like the values, which are then divided by them.

A *component* is one of the real values of a pixel, such as a colour. A *tap* is one coefficient of a kernel.
"""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal, TypeAlias

import numpy as np

from napari_esure.data.array_types import Array
from napari_esure.data.arrays import AnyArray, array_namespace, convert_like, slice_axis
from napari_esure.data.boxes import clip_box, pad_box
from napari_esure.data.channel import Channel, Index
from napari_esure.data.stack import Box

# A 1D interpolation kernel. Given an offset in pixels, it returns the position of its first tap, and the weights of
# its consecutive taps. The value at x + offset is then sum(weights[k] * image[x + first + k]).
Kernel: TypeAlias = Callable[[float], tuple[int, Array]]

KERNEL_RADIUS = 4  # pixels; a wider kernel keeps more fine detail and takes longer, and this is a judgement
# A valid pixel has a weight of 1. An interpolated pixel with less than this weight drew mostly on pixels that were
# invalid or outside the frame, and is invalid too.
MIN_VALID_WEIGHT = 0.5


@dataclass(frozen=True, eq=False)
class Motion:
    """The translation of the scene in each plane of a stack. All channels share it.

    Attributes
    ----------
    axis : int
        The axis along which the frames follow each other, as a position among the axes of the stack's grid of planes
        (T, Z and Q).
    shifts : array of (*grid, 2)
        How far the scene lies from its registered position, in pixels along Y and X.
    """

    axis: int
    shifts: Array

    def get_shift(self, channel: Channel, index: Index) -> Array:
        """Return the shift of one plane of a channel, along Y and X."""
        index_in_stack = tuple(planes[position] for planes, position in zip(channel.ranges, index, strict=True))
        return np.asarray(self.shifts[index_in_stack])

    def get_shifts(self, channel: Channel, indices: Sequence[Index]) -> Array:
        """Return the shifts of several planes of a channel, as (plane, 2)."""
        return np.stack([self.get_shift(channel, index) for index in indices])

    def grow_box(self, box: Box) -> Box:
        """Grow a box so that it holds all that ever moves into it or out of it. It may reach beyond the plane."""
        return pad_box(box, self.margins)

    @functools.cached_property
    def margins(self) -> list[int]:
        """The largest shift along Y and along X, plus the radius of the interpolation, in whole pixels."""
        largest_shifts = np.abs(self.shifts).reshape(-1, 2).max(0)
        return [math.ceil(shift) + KERNEL_RADIUS for shift in largest_shifts]

    def __str__(self) -> str:
        distances = np.hypot(self.shifts[..., 0], self.shifts[..., 1])
        return f"motion of {np.sqrt(np.mean(distances**2)):.1f} pixels RMS, and at most {distances.max():.1f}"


def attach_weights(planes: AnyArray) -> AnyArray:
    """Prepare planes of (..., component, y, x) that hold NaN for being summed or interpolated.

    A last component is added, the weight, which is 1 for a valid pixel. All components of an invalid pixel are 0.
    """
    xp = array_namespace(planes)
    is_valid = xp.isfinite(planes).all(-3)[..., None, :, :]
    weights = xp.ones_like(planes[..., :1, :, :])
    return xp.where(is_valid, xp.concatenate([planes, weights], -3), 0)


def divide_by_weights(sums: AnyArray) -> AnyArray:
    """Turn sums of planes from `attach_weights` into means, with NaN where the weight is below `MIN_VALID_WEIGHT`."""
    weights = sums[..., -1:, :, :]
    return sums[..., :-1, :, :] / array_namespace(sums).where(weights >= MIN_VALID_WEIGHT, weights, np.nan)


def lanczos(offset: float) -> tuple[int, Array]:
    """Return the Lanczos `Kernel`, sinc(d) sinc(d / radius) at a distance d, which keeps fine detail best."""
    distances = np.arange(1 - KERNEL_RADIUS, KERNEL_RADIUS + 1) - offset % 1
    return math.floor(offset) + 1 - KERNEL_RADIUS, np.sinc(distances) * np.sinc(distances / KERNEL_RADIUS)


def linear(offset: float) -> tuple[int, Array]:
    """Return the linear `Kernel`. It blurs but never overshoots, so speckle stays positive beside a bright point."""
    return math.floor(offset), np.array([1 - offset % 1, offset % 1])


def all_pass(offset: float) -> tuple[int, Array]:
    """Return Thiran's all-pass filter of the first order, as a `Kernel`.

    It shifts fine detail less exactly than `lanczos`, but it has a gain of 1 at all frequencies, and so leaves the
    spectrum of noise as it is. For a delay d between 0.5 and 1.5 pixels, its pole is p = (d - 1) / (d + 1), and its
    impulse response is -p, followed by (1 - p²) pᵏ for k = 0, 1, ... The response is cut off after k = `KERNEL_RADIUS`,
    so that it needs no wider margin than the other kernels.
    """
    last_tap = math.ceil(offset + 0.5)
    delay = last_tap - offset
    pole = (delay - 1) / (delay + 1)
    tail = (1 - pole**2) * pole ** np.arange(KERNEL_RADIUS, -1, -1)
    return last_tap - KERNEL_RADIUS - 1, np.append(tail, -pole)


def resample(
    planes: AnyArray,
    source_box: Box,
    box: Box,
    shifts: Array,
    kernel: Kernel = lanczos,
    beyond: Literal["zero", "edge"] = "zero",
) -> AnyArray:
    """Interpolate each plane at the pixels of `box` plus that plane's shift, first along Y and then along X.

    Parameters
    ----------
    planes : array or tensor of (plane, ..., y, x)
        The pixels to interpolate.
    source_box : Box
        The part of the frame that `planes` covers.
    box : Box
        The part of the frame to compute.
    shifts : array of (plane, 2)
        Along Y and X, in pixels.
    kernel : Kernel
        The interpolation: `lanczos`, `linear` or `all_pass`.
    beyond : {"zero", "edge"}
        What is taken to lie outside `source_box`: zeros, or copies of the pixels at its edge.

    Returns
    -------
    resampled : array or tensor of (plane, ..., y, x)
        It has the height and the width of `box`.
    """
    for axis, source, target, offsets in zip((-2, -1), source_box, box, shifts.T.tolist(), strict=True):
        length = target.stop - target.start
        first_taps, weights = _make_kernels(kernel, offsets)
        tap_count = weights.shape[1]
        starts = first_taps + target.start - source.start
        lines = _cut_lines(planes, axis, starts, length + tap_count - 1, beyond)
        if tap_count == 1:  # all the shifts are whole pixels
            planes = lines
            continue
        broadcast_shape = weights.T.shape + (1,) * (lines.ndim - 1)  # (tap, plane, 1, ..., 1)
        taps = convert_like(weights.T.reshape(broadcast_shape), lines)
        planes = taps[0] * slice_axis(lines, axis, 0, length)
        for tap in range(1, tap_count):
            planes += taps[tap] * slice_axis(lines, axis, tap, tap + length)
    return planes


def _make_kernels(kernel: Kernel, offsets: Sequence[float]) -> tuple[Array, Array]:
    """Return the first tap for each offset, and normalised weights of (offset, tap) that are padded with zeros."""
    # A whole offset needs no interpolation, and moves the pixels as they are.
    kernels = [kernel(offset) if offset % 1 else (int(offset), np.ones(1)) for offset in offsets]
    tap_count = max(len(taps) for _, taps in kernels)
    weights = np.zeros((len(kernels), tap_count))
    for row, (_, taps) in zip(weights, kernels, strict=True):
        row[: len(taps)] = taps / taps.sum()
    return np.array([first_tap for first_tap, _ in kernels]), weights


def _cut_lines(planes: AnyArray, axis: int, starts: Array, count: int, beyond: Literal["zero", "edge"]) -> AnyArray:
    """Return `count` rows or columns of each plane, from that plane's own start, padding the planes where needed."""
    xp = array_namespace(planes)
    before = max(-int(starts.min()), 0)
    after = max(int(starts.max()) + count - planes.shape[axis], 0)
    if before or after:
        first_line = slice_axis(planes, axis, 0, 1)
        last_line = slice_axis(planes, axis, -1, None)
        if beyond == "zero":
            first_line = last_line = xp.zeros_like(first_line)
        planes = xp.concatenate([first_line] * before + [planes] + [last_line] * after, axis)
    planes_and_starts = zip(planes, (starts + before).tolist(), strict=True)
    return xp.stack([slice_axis(plane, axis, start, start + count) for plane, start in planes_and_starts])


def read_shifted(
    read: Callable[[Box], Array], box: Box, shift: Array, shape: tuple[int, int], kernel: Kernel = lanczos
) -> Array:
    """Read one plane at the pixels of `box` plus `shift`.

    Parameters
    ----------
    read : callable
        Given a box, it returns that part of the plane as (component, y, x), with NaN for invalid pixels.
    box : Box
        The part of the plane to return. It may be shifted beyond the plane's edges.
    shift : array of (2,)
        Along Y and X, in pixels.
    shape : tuple of int
        The height and the width of the whole plane.
    kernel : Kernel
        The interpolation, as for `resample`.

    Returns
    -------
    shifted : array of (component, y, x)
        It is NaN where the plane is invalid, and where the shift leads out of the plane.
    """
    if not shift.any():
        return read(box)
    source_box = clip_box(find_source_box(box, shift), shape)
    weighted = attach_weights(read(source_box))
    return divide_by_weights(resample(weighted[None], source_box, box, shift[None], kernel)[0])


def find_source_box(box: Box, shifts: Array) -> Box:
    """Return the pixels that are needed to resample a box, at one shift of (2,) or at any of several of (..., 2)."""
    extents = []
    for extent, offsets in zip(box, shifts.reshape(-1, 2).T, strict=True):
        start = extent.start + math.floor(offsets.min()) - KERNEL_RADIUS
        stop = extent.stop + math.ceil(offsets.max()) + KERNEL_RADIUS
        extents.append(slice(start, stop))
    return extents[0], extents[1]
