"""Rigid motion from plane to plane, and reading planes as if they had not moved."""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal, TypeAlias

import numpy as np

from napari_esure.data.array_types import Array
from napari_esure.data.arrays import AnyArray, array_namespace, convert_like, cut_axis
from napari_esure.data.boxes import clip_box, pad_box
from napari_esure.data.channel import Channel, Index
from napari_esure.data.stack import Box

Kernel: TypeAlias = Callable[[float], tuple[int, Array]]
RADIUS = 4  # pixels, of a kernel; a judgement between fine detail and time
MIN_WEIGHT = 0.5  # of a plane; with less, a place lies outside what was recorded


@dataclass(frozen=True, eq=False)
class Motion:
    """How far the scene lies from its steady place, in pixels along Y and X. All channels share it."""

    axis: int  # in the stack's grid of planes
    shifts: Array  # that grid, and then Y and X

    def at(self, channel: Channel, index: Index) -> Array:
        return np.asarray(self.shifts[tuple(span[place] for span, place in zip(channel.ranges, index, strict=True))])

    def of_planes(self, channel: Channel, indices: Sequence[Index]) -> Array:
        """Return the shifts of several planes, as (plane, 2)."""
        return np.stack([self.at(channel, index) for index in indices])

    def around(self, box: Box) -> Box:
        """All that moves into or out of a box. It may reach beyond the plane."""
        return pad_box(box, self.margins)

    @functools.cached_property
    def margins(self) -> list[int]:
        return [math.ceil(most) + RADIUS for most in np.abs(self.shifts).reshape(-1, 2).max(0)]

    def __str__(self) -> str:
        distances = np.hypot(*np.moveaxis(self.shifts, -1, 0))
        return f"motion of {np.sqrt(np.mean(distances**2)):.1f} pixels RMS, and at most {distances.max():.1f}"


def attach_weights(planes: AnyArray) -> AnyArray:
    """Return planes with 0 for NaN, and a last component that is 1 where they are known. They can then be added."""
    xp = array_namespace(planes)
    is_known = xp.isfinite(planes).all(-3)[..., None, :, :]
    return xp.where(is_known, xp.concatenate([planes, xp.ones_like(planes[..., :1, :, :])], -3), 0)


def divide_by_weights(sums: AnyArray) -> AnyArray:
    """Return the means of weighted planes, with NaN where too little is known."""
    weights = sums[..., -1:, :, :]
    return sums[..., :-1, :, :] / array_namespace(sums).where(weights >= MIN_WEIGHT, weights, np.nan)


def lanczos(offset: float) -> tuple[int, Array]:
    """A kernel's first place, and its weights."""
    distances = np.arange(1 - RADIUS, RADIUS + 1) - offset % 1
    return math.floor(offset) + 1 - RADIUS, np.sinc(distances) * np.sinc(distances / RADIUS)


def linear(offset: float) -> tuple[int, Array]:
    """It blurs, but never overshoots, so the powers of speckle stay positive beside a point target."""
    return math.floor(offset), np.array([1 - offset % 1, offset % 1])


def all_pass(offset: float) -> tuple[int, Array]:
    """Thiran's, of the first order. It is less exact for fine detail, but leaves the spectrum of noise as it is."""
    last = math.ceil(offset + 0.5)
    pole = (last - offset - 1) / (last - offset + 1)
    return last - RADIUS - 1, np.array([*(1 - pole**2) * pole ** np.arange(RADIUS, -1, -1), -pole])


def resample(
    planes: AnyArray,
    held: Box,
    box: Box,
    shifts: Array,
    kernel: Kernel = lanczos,
    beyond: Literal["zero", "edge"] = "zero",
) -> AnyArray:
    """Return planes that cover `held` at the pixels of `box` plus their shifts.

    Parameters
    ----------
    planes : array or tensor of (plane, ..., y, x)
    shifts : array of (plane, 2)
        Along Y and X, in pixels.
    beyond
        What lies outside `held`.
    """
    for axis, known, part, offsets in zip((-2, -1), held, box, shifts.T.tolist(), strict=True):
        length = part.stop - part.start
        firsts, weights = _make_kernels(kernel, offsets)
        starts = firsts + part.start - known.start
        lines = _cut_lines(planes, axis, starts, length + weights.shape[1] - 1, beyond)
        if weights.shape[1] == 1:
            planes = lines
            continue
        taps = convert_like(weights.T.reshape(*weights.T.shape, *[1] * (lines.ndim - 1)), lines)
        planes = taps[0] * cut_axis(lines, axis, 0, length)
        for tap in range(1, len(taps)):
            planes += taps[tap] * cut_axis(lines, axis, tap, tap + length)
    return planes


def _make_kernels(kernel: Kernel, offsets: Sequence[float]) -> tuple[Array, Array]:
    """Return the first place and the weights for each offset. Whole offsets move the pixels as they are."""
    kernels = [kernel(offset) if offset % 1 else (int(offset), np.ones(1)) for offset in offsets]
    weights = np.zeros((len(kernels), max(len(own) for _, own in kernels)))
    for row, (_, own) in zip(weights, kernels, strict=True):
        row[: len(own)] = own / own.sum()
    return np.array([first for first, _ in kernels]), weights


def _cut_lines(planes: AnyArray, axis: int, starts: Array, count: int, beyond: Literal["zero", "edge"]) -> AnyArray:
    """Return so many rows or columns of each plane, from a start of its own."""
    xp = array_namespace(planes)
    before = max(-int(starts.min()), 0)
    after = max(int(starts.max()) + count - planes.shape[axis], 0)
    first = cut_axis(planes, axis, 0, 1)
    last = cut_axis(planes, axis, -1, None)
    if beyond == "zero":
        first = last = xp.zeros_like(first)
    extended = xp.concatenate([*[first] * before, planes, *[last] * after], axis) if before or after else planes
    ends = zip(extended, (starts + before).tolist(), strict=True)
    return xp.stack([cut_axis(plane, axis, start, start + count) for plane, start in ends])


def read_shifted(
    read: Callable[[Box], Array], box: Box, shift: Array, shape: tuple[int, int], kernel: Kernel = lanczos
) -> Array:
    """What a plane holds at the pixels of `box` plus `shift`, with NaN where it holds nothing."""
    if not shift.any():
        return read(box)
    held = clip_box(find_source_box(box, shift), shape)
    return divide_by_weights(resample(attach_weights(read(held))[None], held, box, shift[None], kernel)[0])


def find_source_box(box: Box, shifts: Array) -> Box:
    """Return the pixels that resampling a box draws on, at one shift or at any of several."""
    rows, columns = (
        slice(part.start + math.floor(offsets.min()) - RADIUS, part.stop + math.ceil(offsets.max()) + RADIUS)
        for part, offsets in zip(box, shifts.reshape(-1, 2).T, strict=True)
    )
    return rows, columns
