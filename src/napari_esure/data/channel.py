"""A view of a stack as channels, through which the rest of the program reads pixels.

A stack may have its axes in any order. A channel hides that: it is a *grid* of planes along the stack's axes T, Z and Q
(any other axis), and a plane is addressed by its index in that grid. What is read is a *box*, a rectangle of a plane,
as an array of (component, y, x). A grey image has one component, a complex image two, and an RGB image three. The
*samples* of a pixel are its stored values, along the stack's axis S. The channel's *encoding* turns those samples into
the real components that are denoised, and its *corrections* take out faults of the detector, such as hot pixels.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeAlias

import numpy as np

from napari_esure.data.array_types import Array, Key, Writable
from napari_esure.data.arrays import AnyArray
from napari_esure.data.boxes import box_shape, intersect_boxes, pad_box
from napari_esure.data.correction import CorrectedPlanes, Correction, apply_corrections
from napari_esure.data.encodings import ENCODINGS, Colour, Complex, Encoding
from napari_esure.data.stack import Box, Stack

Index: TypeAlias = tuple[int, ...]  # the position of a plane in a channel's grid

GRID_AXES = "TZQ"  # the axes along which a channel's planes lie
COLOUR_NAMES = ("red", "green", "blue")
PIXELS_PER_COPY = 2**22  # some megabytes, so that copying a huge plane needs little memory


@dataclass(frozen=True)
class Channel:
    """The planes of a stack that share a noise model.

    Attributes
    ----------
    stack : Stack
        The image that the planes belong to.
    number : int
        The index along the stack's C axis.
    samples : range
        The indices along the stack's S axis: three for RGB that is restored together, and otherwise one.
    encoding : Encoding
        How the stored samples become the components that are restored.
    part : tuple of range, optional
        The planes that belong to the channel, as a range for each axis of the grid. By default all do.
    needs_double : bool
        Whether the result is stored in double precision.
    corrections : tuple of Correction
        The corrections of detector faults that are made, in this order, to whatever is read.
    """

    stack: Stack
    number: int = 0
    samples: range = range(1)
    encoding: Encoding = ENCODINGS["grey"]
    part: tuple[range, ...] | None = None
    needs_double: bool = False
    corrections: tuple[Correction, ...] = ()

    @property
    def name(self) -> str:
        """A name for messages, such as "GFP T 0 to 9". It is empty for an unnamed channel that is the whole stack."""
        name = self.stack.channels[self.number] if self.stack.channels else ""
        if not name and self.stack.size("C") > 1:
            name = f"channel {self.number}"
        if len(self.samples) == 1 and _count_colours(self.stack) > 1:
            name += f" {COLOUR_NAMES[self.samples.start]}"
        for axis, planes, all_planes in zip(self.grid_axes, self.ranges, self._full_ranges, strict=True):
            if planes != all_planes:
                name += f" {axis} {planes[0]}"
                if len(planes) > 1:
                    name += f" to {planes[-1]}"
        return name.strip()

    @property
    def position(self) -> int:
        """The channel's index among all those of the stack. Unlike `number`, it counts red, green and blue as three."""
        return self.number * _count_colours(self.stack) + self.samples.start

    @property
    def grid_axes(self) -> str:
        """The letters of the grid's axes, in the stack's order."""
        return "".join(axis for axis in self.stack.axes if axis in GRID_AXES)

    @property
    def ranges(self) -> tuple[range, ...]:
        """The indices in the stack that the channel covers, along each axis of the grid."""
        return self.part or self._full_ranges

    @property
    def _full_ranges(self) -> tuple[range, ...]:
        sizes = zip(self.stack.axes, self.stack.shape, strict=True)
        return tuple(range(size) for axis, size in sizes if axis in GRID_AXES)

    @property
    def grid(self) -> Index:
        """The number of planes along each axis of the grid."""
        return tuple(map(len, self.ranges))

    @property
    def plane_shape(self) -> tuple[int, int]:
        """The height and the width of a plane."""
        return self.stack.size("Y"), self.stack.size("X")

    @property
    def pixels(self) -> int:
        """The number of pixels in all the planes."""
        return int(np.prod(self.grid + self.plane_shape, dtype=np.int64))

    @property
    def result_dtype(self) -> np.dtype[Any]:
        """The type in which the restored channel is stored."""
        return self.encoding.result_dtype(self.needs_double)

    # Channels that are derived from this one

    def separate_colours(self) -> list[Channel]:
        """Return red, green and blue as three grey channels. Any other channel is returned alone."""
        encoding = Encoding() if len(self.samples) > 1 else self.encoding
        return [replace(self, samples=range(sample, sample + 1), encoding=encoding) for sample in self.samples]

    def split(self, axis: int, position: int) -> list[Channel]:
        """Split the channel in two along an axis of the grid. The second one begins with the plane at `position`."""
        planes = self.ranges[axis]
        return [
            replace(self, part=(*self.ranges[:axis], half, *self.ranges[axis + 1 :]))
            for half in (planes[:position], planes[position:])
        ]

    def in_stack(self, stack: Stack) -> Channel:
        """Return the same channel of a result or of a clean reference.

        Such a stack has no detector faults to correct. The exception is a pattern that is signal, which is taken out
        for denoising and put back into the result (`Correction.is_undone`). Only the corrections for such patterns are
        kept.
        """
        return replace(self, stack=stack, corrections=tuple(each for each in self.corrections if each.is_undone))

    def without_corrections(self) -> Channel:
        """Return the same channel without corrections, so that it reads the pixels as they were recorded."""
        return replace(self, corrections=())

    # Reading

    def key(self, index: Index, box: Box) -> Key:
        """Return the key that slices a box of one plane from the stack's array."""
        fixed: dict[str, int | slice] = {
            "C": self.number,
            "Y": box[0],
            "X": box[1],
            "S": slice(self.samples.start, self.samples.stop),
        }
        grid_keys = (planes[position] for planes, position in zip(self.ranges, index, strict=True))
        return tuple(fixed[axis] if axis in fixed else next(grid_keys) for axis in self.stack.axes)

    def read(self, index: Index, box: Box) -> Array:
        """Return a box of one plane, decoded and corrected, as a float64 array of (component, y, x)."""
        if self.corrections:
            return self.inspect(index, box).values
        return self._read_decoded(index, box)

    def inspect(self, index: Index, box: Box) -> CorrectedPlanes:
        """Read a box of one plane, together with what the corrections did to it."""
        box = self._with_explicit_bounds(box)
        source_box = self.with_margins(box)
        return apply_corrections(self._read_decoded(index, source_box), source_box, box, self.corrections)

    def inspect_planes(self, indices: Sequence[Index], box: Box) -> CorrectedPlanes:
        """Read a box of several planes as (plane, component, y, x), together with what the corrections did to it."""
        source_box = self.with_margins(box)
        return self.correct(indices, np.stack([self._read_decoded(index, source_box) for index in indices]), box)

    def correct(self, indices: Sequence[Index], recorded: AnyArray, box: Box) -> CorrectedPlanes:
        """Correct a box of some planes that were read already.

        `recorded` is (plane, component, y, x), and covers ``with_margins(box)``. `indices` says which planes those are,
        which only a subclass needs to know.
        """
        return apply_corrections(recorded, self.with_margins(box), box, self.corrections)

    def with_margins(self, box: Box) -> Box:
        """Return the part of a plane that must be read in order to correct a box."""
        margins = [sum(each.margin[axis] for each in self.corrections) for axis in (0, 1)]
        height, width = self.plane_shape
        whole_plane = (slice(0, height), slice(0, width))
        return intersect_boxes(pad_box(box, margins), whole_plane)

    def read_stored(self, indices: Sequence[Index], box: Box) -> Array:
        """Return a box of some planes as (plane, sample, y, x), neither decoded nor corrected.

        They keep the stack's own type, except that long doubles, which torch lacks, become doubles.
        """
        shape = (len(self.samples), *box_shape(box))
        dtype = self.stack.dtype
        if dtype.char in "gG":  # the real and the complex long double
            dtype = np.dtype(complex if dtype.kind == "c" else float)
        planes = np.empty((len(indices), *shape), dtype)
        done = 0
        for count, key in self._group_into_keys(indices, box):
            sliced_axes = [axis for axis, part in zip(self.stack.axes, key, strict=True) if isinstance(part, slice)]
            order = np.argsort(["SYX".find(axis) for axis in sliced_axes])  # a grid axis gets -1, so it sorts first
            planes[done : done + count] = self.stack.read(key).transpose(order).reshape(count, *shape)
            done += count
        return planes

    def _group_into_keys(self, indices: Sequence[Index], box: Box) -> Iterator[tuple[int, Key]]:
        """Yield a count of planes and one key for each run of consecutive planes, since formats read a run at once."""
        if len(indices) <= 1:
            yield 1, self.key(indices[0], box)
            return
        grid_axis = int(np.argmax(np.not_equal(indices[0], indices[-1])))  # the first along which the planes differ
        stack_axis = [position for position, axis in enumerate(self.stack.axes) if axis in GRID_AXES][grid_axis]

        def identify_run(numbered: tuple[int, Index]) -> Index:
            # Within a run, the index rises in step with the position in the list, so their difference is constant.
            number, index = numbered
            return replace_coordinate(index, grid_axis, index[grid_axis] - number)

        for _, numbered_run in itertools.groupby(enumerate(indices), identify_run):
            run = [index for _, index in numbered_run]
            key = list(self.key(run[0], box))
            start = self.ranges[grid_axis][run[0][grid_axis]]
            key[stack_axis] = slice(start, start + len(run))
            yield len(run), tuple(key)

    def _with_explicit_bounds(self, box: Box) -> Box:
        """Return a box whose slices have numbers in place of None, and lie within the plane."""
        rows, columns = (slice(*extent.indices(side)[:2]) for extent, side in zip(box, self.plane_shape, strict=True))
        return rows, columns

    def _read_decoded(self, index: Index, box: Box) -> Array:
        samples = self.stack.values(self.key(index, box)).transpose(self._order_as_syx())
        if "S" not in self.stack.axes:
            samples = samples[None]
        return self.encoding.decode(samples)

    def _order_as_syx(self) -> list[int]:
        """Return the permutation that takes a plane from the stack's order of axes to (S, Y, X), or (Y, X)."""
        plane_axes = [axis for axis in self.stack.axes if axis in "SYX"]
        return [plane_axes.index(axis) for axis in "SYX" if axis in plane_axes]

    # Writing

    def copy_to(self, target: Writable) -> None:
        """Copy the channel unchanged into an array of the stack's shape, some rows at a time."""
        height, width = self.plane_shape
        rows = max(PIXELS_PER_COPY // width, 1)
        for index, top in itertools.product(np.ndindex(*self.grid), range(0, height, rows)):
            key = self.key(index, (slice(top, top + rows), slice(None)))
            target[key] = self.stack.read(key)

    def as_stored(self, plane: Array) -> Array:
        """Return a plane of (component, y, x) in the stack's encoding and order of axes, and in the result's type."""
        return self.lay_out(self.encoding.encode(plane)).astype(self.result_dtype)

    def lay_out(self, samples: Array) -> Array:
        """Return a plane of (sample, y, x) with the axes that it has in the stack."""
        plane = samples if "S" in self.stack.axes else samples[0]
        return plane.transpose(np.argsort(self._order_as_syx()))


def _count_colours(stack: Stack) -> int:
    """Return the number of samples of a pixel that are not alpha: 3 for RGB and RGBA, and otherwise 1."""
    return len(COLOUR_NAMES) if stack.size("S") >= len(COLOUR_NAMES) else 1


def has_alpha(stack: Stack) -> bool:
    """Return whether the last sample of each pixel is alpha, as in grey with alpha, and in RGBA."""
    return stack.size("S") > _count_colours(stack)


def list_channels(stack: Stack) -> list[Channel]:
    """Return every channel of a stack, with red, green and blue together unless they are complex. Alpha is left out."""
    samples = range(_count_colours(stack))
    numbers = range(stack.size("C"))
    if stack.dtype.kind == "c":
        return [
            Channel(stack, number, range(sample, sample + 1), Complex()) for number in numbers for sample in samples
        ]
    encoding = Colour() if len(samples) > 1 else Encoding()
    return [Channel(stack, number, samples, encoding) for number in numbers]


def separate_channels(stack: Stack) -> list[Channel]:
    """Return every channel of a stack, with red, green and blue apart. Alpha is left out."""
    return [colour for channel in list_channels(stack) for colour in channel.separate_colours()]


def list_alpha_channels(stack: Stack) -> list[Channel]:
    """Return the alpha samples of a stack as channels, one for each index along C."""
    if not has_alpha(stack):
        return []
    last = stack.size("S") - 1
    return [Channel(stack, number, range(last, last + 1)) for number in range(stack.size("C"))]


def replace_coordinate(index: Index, axis: int, position: int) -> Index:
    """Return the index of the plane that lies at another position along one axis of the grid."""
    return (*index[:axis], position, *index[axis + 1 :])
