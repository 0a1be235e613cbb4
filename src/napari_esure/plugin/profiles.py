"""Intensities along a line, and a region's mean over time. Nothing here touches Qt or the viewer."""

import csv
import io
from collections.abc import Generator, Sequence
from dataclasses import dataclass, replace

import numpy as np
from scipy import ndimage

from napari_esure.data.array_types import Array
from napari_esure.data.lazy_array import LazyArray
from napari_esure.data.stack import Box, Stack
from napari_esure.errors import InputError
from napari_esure.plugin.shapes import Outline, covered

PIXELS_A_READ = 2**21  # of a trace; between reads it can be dropped for a newer shape
FORMULA_SIGNS = tuple("=+-@\t\r")  # with which a spreadsheet would run a cell


@dataclass(frozen=True)
class Curves:
    label: str
    x: Array
    by_name: dict[str, Array]

    def as_csv(self) -> str:
        writer = csv.writer(text := io.StringIO(), lineterminator="\n")
        writer.writerow("'" * name.lstrip().startswith(FORMULA_SIGNS) + name for name in (self.label, *self.by_name))
        writer.writerows([f"{value:.8g}" for value in row] for row in zip(self.x, *self.by_name.values(), strict=True))
        return text.getvalue()


def measure_curves(stacks: Sequence[Stack], outline: Outline, plane: Sequence[int]) -> Generator[None, None, Curves]:
    """The stacks have one shape, with the plane last. `plane` is the index of the one in view."""
    if stacks[0].dtype.kind == "c":  # despeckling gives an intensity
        stacks = [stack if stack.dtype.kind == "c" else _as_amplitude(stack) for stack in stacks]
    if outline.is_line:
        return _profile(stacks, outline.vertices, plane)
    first, (box, mask) = stacks[0], covered([outline], stacks[0].shape[len(plane) :][:2])  # type: ignore[arg-type]
    axis = next((at for letter in "TZQ" if 0 <= (at := first.axes.find(letter)) < len(plane)), None)
    if axis is None:
        raise InputError("A region gives a trace only in a movie or a stack. Draw a line for a profile.")
    if not mask.any():
        raise InputError("The region covers no pixel of the image.")
    length, step = first.shape[axis], max(PIXELS_A_READ // mask.size, 1)
    traces = {stack.name: np.empty(length) for stack in stacks}
    for start in range(0, length, step):
        for stack in stacks:
            yield
            values = _read(stack, (*plane[:axis], slice(start, start + step), *plane[axis + 1 :]), box)[:, mask]
            traces[stack.name][start : start + step] = np.ma.masked_invalid(values).mean(1).filled(np.nan)
    letter = first.axes[axis]
    label = {"T": "time (s)", "Z": "depth (µm)"}[letter] if letter in first.scale else "frame"
    return Curves(label, np.arange(length) * first.scale.get(letter, 1), traces)


def _profile(stacks: Sequence[Stack], vertices: Array, plane: Sequence[int]) -> Curves:
    """A point for each pixel of the line's length, interpolated linearly."""
    first, shape = stacks[0], np.array(stacks[0].shape[len(plane) :][:2])
    steps = [first.scale.get(axis) for axis in first.axes[len(plane) :][:2]]
    sides = np.diff(vertices, axis=0, prepend=vertices[:1])
    pixels, distances = (np.hypot(*(sides * scale).T).cumsum() for scale in (1, steps if all(steps) else 1))
    along = np.arange(int(pixels[-1] + 1e-6) + 1)
    points = np.stack([np.interp(along, pixels, places) for places in vertices.T], 1)
    if not (inside := ((points >= 0) & (points <= shape - 1)).all(1)).any():
        raise InputError("The line lies outside the image.")
    low, high = np.floor(points[inside].min(0)).astype(int), np.ceil(points[inside].max(0)).astype(int) + 1
    box, within = (slice(low[0], high[0]), slice(low[1], high[1])), (points[inside] - low).T
    by_name = {stack.name: ndimage.map_coordinates(_read(stack, plane, box), within, order=1) for stack in stacks}
    unit = "µm" if all(steps) else "pixels"
    return Curves(f"distance ({unit})", np.interp(along, pixels, distances)[inside], by_name)


def _as_amplitude(stack: Stack) -> Stack:
    return replace(stack, data=LazyArray(stack.shape, stack.dtype, lambda key: np.sqrt(stack.read(key))))


def _read(stack: Stack, planes: Sequence[int | slice], box: Box) -> Array:
    """Complex values give their magnitude, and colours their mean."""
    is_colour = stack.axes.endswith("S")
    values = stack.values((*planes, *box, *[slice(3)] * is_colour))
    values = np.abs(values) if values.dtype.kind == "c" else values
    return values.mean(-1) if is_colour else values
