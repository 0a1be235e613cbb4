"""Rigid motion from plane to plane, and reading planes as if they had not moved."""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal, TypeAlias

import numpy as np

from napari_esure.data.channel import Channel, Index
from napari_esure.data.sampling import inside, widened
from napari_esure.data.stack import Array, Box

Kernel: TypeAlias = Callable[[float], tuple[int, Array]]
RADIUS = 4  # pixels, of a kernel; a judgement between fine detail and time
LEAST_WEIGHT = 0.5  # of a plane; with less, a place lies outside what was recorded


@dataclass(frozen=True, eq=False)
class Motion:
    """How far the scene lies from its steady place, in pixels along Y and X. All channels share it."""

    axis: int  # in the stack's grid of planes
    shifts: Array  # that grid, and then Y and X

    def at(self, channel: Channel, index: Index) -> Array:
        return np.asarray(self.shifts[tuple(span[place] for span, place in zip(channel.spans, index, strict=True))])

    def around(self, box: Box) -> Box:
        """All that moves into or out of a box. It may reach beyond the plane."""
        return widened(box, self.margins)

    @functools.cached_property
    def margins(self) -> list[int]:
        return [math.ceil(most) + RADIUS for most in np.abs(self.shifts).reshape(-1, 2).max(0)]

    def __str__(self) -> str:
        distances = np.hypot(*np.moveaxis(self.shifts, -1, 0))
        return f"motion of {np.sqrt(np.mean(distances**2)):.1f} pixels RMS, and at most {distances.max():.1f}"


def weighted(plane: Array) -> Array:
    """With 0 for NaN, and a last component that is 1 where it is known. So it can be added and interpolated."""
    known = np.isfinite(plane).all(0, keepdims=True)
    return np.concatenate([np.where(known, plane, 0), known], dtype=plane.dtype)


def unweighted(sums: Array) -> Array:
    return np.asarray(sums[:-1] / np.where(sums[-1:] >= LEAST_WEIGHT, sums[-1:], np.nan))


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


def resampled(
    planes: Array, held: Box, box: Box, shift: Array, kernel: Kernel = lanczos, beyond: Literal["zero", "edge"] = "zero"
) -> Array:
    """Planes that cover `held`, at the pixels of `box` plus `shift`."""
    for axis, known, part, offset in zip((-2, -1), held, box, shift.tolist(), strict=True):
        (first, weights), length = kernel(offset) if offset % 1 else (int(offset), np.ones(1)), part.stop - part.start
        places = part.start - known.start + first + np.arange(len(weights) - 1 + length)
        lines = planes.take(places, axis, mode="clip").swapaxes(axis, -1)
        if beyond == "zero":
            lines[..., (places < 0) | (places >= planes.shape[axis])] = 0
        planes = np.zeros_like(lines[..., :length])
        for tap, weight in enumerate((weights / weights.sum()).tolist()):
            planes += weight * lines[..., tap : tap + length]
        planes = planes.swapaxes(axis, -1)
    return planes


def displaced(
    read: Callable[[Box], Array], box: Box, shift: Array, shape: tuple[int, int], kernel: Kernel = lanczos
) -> Array:
    """What a plane holds at the pixels of `box` plus `shift`, with NaN where it holds nothing."""
    if not shift.any():
        return read(box)
    held = inside(reached(box, shift), shape)
    return unweighted(resampled(weighted(read(held)), held, box, shift, kernel))


def reached(box: Box, shift: Array) -> Box:
    """The pixels that resampling a box at this shift draws on."""
    rows, columns = (
        slice(part.start + math.floor(offset) - RADIUS, part.stop + math.ceil(offset) + RADIUS)
        for part, offset in zip(box, shift, strict=True)
    )
    return rows, columns
