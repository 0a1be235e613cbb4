"""Measuring intensities under a shape that the user has drawn, to compare an image with its restoration.

A line gives a profile: the intensity along it, in the plane in view. A region gives a trace: its mean in each frame of
a movie or each slice of a stack. It also gives a spectrum: its mean in each of many channels. `profile_plot.py` draws
them. This code runs in the background, and touches neither Qt nor the viewer.
"""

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
from napari_esure.io.tables import escape_formula
from napari_esure.plugin.curve_axes import find_coordinates
from napari_esure.plugin.shapes import Outline, rasterise

PIXELS_PER_READ = 2**21  # a region is read in chunks of this size, which bounds its memory and lets it be interrupted
LENGTH_TOLERANCE = 1e-6  # pixels; a line keeps its end point if rounding left its length just under a whole number


@dataclass(frozen=True)
class Curves:
    """The profiles, traces or spectra of several stacks under one shape.

    Attributes
    ----------
    label : str
        The quantity on the x axis, with its unit.
    x : array of shape (N,)
        The distance along the line, or the time, depth, wavelength or index of each plane.
    by_name : dict of arrays of shape (N,)
        The intensities, by the name of their stack.
    """

    label: str
    x: Array
    by_name: dict[str, Array]

    def as_csv(self) -> str:
        """Return a table with a header, a column for x and a column for each stack."""
        text = io.StringIO()
        writer = csv.writer(text, lineterminator="\n")
        writer.writerow(escape_formula(name) for name in (self.label, *self.by_name))
        for row in zip(self.x, *self.by_name.values(), strict=True):
            writer.writerow(f"{value:.8g}" for value in row)
        return text.getvalue()


def measure_curves(
    stacks: Sequence[Stack], outline: Outline, plane: Sequence[int], axis: int | None
) -> Generator[None, None, Curves]:
    """Measure a profile if the outline is a line, and else a trace or a spectrum.

    This is a generator that yields nothing but None, before each read of a region, so that its worker can be stopped.

    Parameters
    ----------
    stacks : sequence of Stack
        The images to compare, the raw one first. They have one shape, which ends with Y and X, and S if RGB.
    outline : Outline
        The shape that was drawn.
    plane : sequence of int
        The index of the plane in view, along each axis before Y.
    axis : int or None
        The position of the axis along which a region's mean is measured, if the stacks have one that suits.
    """
    if stacks[0].dtype.kind == "c":  # the raw layer shows an amplitude, but despeckling gives an intensity
        stacks = [stack if stack.dtype.kind == "c" else _as_amplitude(stack) for stack in stacks]
    if outline.is_line:
        return _measure_profiles(stacks, outline.vertices, plane)
    if axis is None:
        raise InputError("A region is plotted only in a movie, a stack or a spectral image. Draw a line for a profile.")
    return (yield from _measure_means(stacks, outline, plane, axis))


def _measure_means(
    stacks: Sequence[Stack], outline: Outline, plane: Sequence[int], axis: int
) -> Generator[None, None, Curves]:
    """Average the finite pixels inside an outline, in each plane along an axis."""
    restored = stacks[-1]  # its axes are those that the user has typed, if the raw layer's were wrong
    y_axis = len(plane)
    box, mask = rasterise([outline], (restored.shape[y_axis], restored.shape[y_axis + 1]))
    if not mask.any():
        raise InputError("The region covers no pixel of the image.")

    length = restored.shape[axis]
    planes_per_read = max(PIXELS_PER_READ // mask.size, 1)
    means = {stack.name: np.empty(length) for stack in stacks}
    for start in range(0, length, planes_per_read):
        chunk = slice(start, start + planes_per_read)
        planes: tuple[int | slice, ...] = (*plane[:axis], chunk, *plane[axis + 1 :])
        for stack in stacks:
            yield
            values = _read_intensities(stack, planes, box)[:, mask]
            means[stack.name][chunk] = np.ma.masked_invalid(values).mean(axis=1).filled(np.nan)
    coordinates = find_coordinates(restored, axis)
    return Curves(coordinates.label, coordinates.values, means)


def _measure_profiles(stacks: Sequence[Stack], vertices: Array, plane: Sequence[int]) -> Curves:
    """Interpolate the intensity linearly at points one pixel apart along a line, as far as it is inside the image."""
    first = stacks[0]
    plane_axes = slice(len(plane), len(plane) + 2)
    plane_shape = np.array(first.shape[plane_axes])
    pixel_size = [first.scale.get(axis) for axis in first.axes[plane_axes]]

    # How far each vertex is along the line, in pixels and in the unit that is plotted.
    segments = np.diff(vertices, axis=0, prepend=vertices[:1])
    vertex_pixels = np.hypot(*segments.T).cumsum()
    if all(pixel_size):
        vertex_distances = np.hypot(*(segments * pixel_size).T).cumsum()
        unit = "µm"
    else:
        vertex_distances = vertex_pixels
        unit = "pixels"

    point_pixels = np.arange(int(vertex_pixels[-1] + LENGTH_TOLERANCE) + 1)
    points = np.stack([np.interp(point_pixels, vertex_pixels, coordinates) for coordinates in vertices.T], axis=1)
    is_inside = ((points >= 0) & (points <= plane_shape - 1)).all(axis=1)
    if not is_inside.any():
        raise InputError("The line lies outside the image.")
    points = points[is_inside]
    distances = np.interp(point_pixels, vertex_pixels, vertex_distances)[is_inside]

    # Only the box around the line is read.
    start = np.floor(points.min(axis=0)).astype(int)
    stop = np.ceil(points.max(axis=0)).astype(int) + 1
    box = (slice(start[0], stop[0]), slice(start[1], stop[1]))
    coordinates_in_box = (points - start).T
    profiles = {
        stack.name: ndimage.map_coordinates(_read_intensities(stack, plane, box), coordinates_in_box, order=1)
        for stack in stacks
    }
    return Curves(f"distance ({unit})", distances, profiles)


def _as_amplitude(stack: Stack) -> Stack:
    return replace(stack, data=LazyArray(stack.shape, stack.dtype, lambda key: np.sqrt(stack.read(key))))


def _read_intensities(stack: Stack, planes: Sequence[int | slice], box: Box) -> Array:
    """Read a box of some planes. Complex values give their magnitude, and RGB gives the mean of its three colours."""
    is_rgb = stack.axes.endswith("S")
    key = (*planes, *box)
    if is_rgb:
        key = (*key, slice(3))  # without alpha
    values = stack.values(key)
    if values.dtype.kind == "c":
        values = np.abs(values)
    return values.mean(axis=-1) if is_rgb else values
