"""A stack seen as channels, each a grid of planes with one, two or three components."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeAlias

import numpy as np

from napari_esure.data.array_types import Array, Key, Writable
from napari_esure.data.arrays import AnyArray
from napari_esure.data.boxes import intersect_boxes, pad_box
from napari_esure.data.correction import CorrectedPlanes, Correction, apply_corrections
from napari_esure.data.encodings import ENCODINGS, Colour, Complex, Encoding
from napari_esure.data.stack import Box, Stack

Index: TypeAlias = tuple[int, ...]
COPIED_PIXELS = 2**22  # a block of some megabytes


@dataclass(frozen=True)
class Channel:
    """Planes that share a noise model.

    `part` narrows the grid, along each of its axes. The result of a `needs_double` channel is in double precision.
    Its `corrections` are made, in order, to whatever is read.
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
        name = self.stack.channels[self.number] if self.stack.channels else ""
        name = name or (f"channel {self.number}" if self.stack.size("C") > 1 else "")
        if len(self.samples) == 1 and self.stack.size("S") > 2:
            name = f"{name} {('red', 'green', 'blue')[self.samples.start]}"
        for axis, span, whole in zip(self.grid_axes, self.ranges, replace(self, part=None).ranges, strict=True):
            name += f" {axis} {span[0]}{f' to {span[-1]}' * (len(span) > 1)}" * (span != whole)
        return name.strip()

    @property
    def place(self) -> int:
        """Among the stack's channels, with red, green and blue counted apart."""
        return self.number * (3 if self.stack.size("S") > 2 else 1) + self.samples.start

    @property
    def grid_axes(self) -> str:
        return "".join(axis for axis in self.stack.axes if axis in "TZQ")

    @property
    def ranges(self) -> tuple[range, ...]:
        sizes = zip(self.stack.axes, self.stack.shape, strict=True)
        return self.part or tuple(range(size) for axis, size in sizes if axis in "TZQ")

    @property
    def grid(self) -> Index:
        return tuple(map(len, self.ranges))

    @property
    def plane_shape(self) -> tuple[int, int]:
        return self.stack.size("Y"), self.stack.size("X")

    @property
    def pixels(self) -> int:
        return int(np.prod(self.grid + self.plane_shape, dtype=np.int64))

    def separate_colours(self) -> list[Channel]:
        encoding = Encoding() if len(self.samples) > 1 else self.encoding
        return [replace(self, samples=range(sample, sample + 1), encoding=encoding) for sample in self.samples]

    def split(self, axis: int, place: int) -> list[Channel]:
        before, span, after = self.ranges[:axis], self.ranges[axis], self.ranges[axis + 1 :]
        return [replace(self, part=(*before, half, *after)) for half in (span[:place], span[place:])]

    def key(self, index: Index, box: Box) -> Key:
        fixed: dict[str, int | slice] = {"C": self.number, "Y": box[0], "X": box[1]}
        fixed["S"] = slice(self.samples.start, self.samples.stop)
        places = (span[place] for span, place in zip(self.ranges, index, strict=True))
        return tuple(fixed[axis] if axis in fixed else next(places) for axis in self.stack.axes)

    def read(self, index: Index, box: Box) -> Array:
        """A float64 array of (component, y, x)."""
        return self.inspect(index, box).values if self.corrections else self._decoded(index, box)

    def inspect(self, index: Index, box: Box) -> CorrectedPlanes:
        """Return a box of one plane, with what the corrections did to it."""
        box = self._bounded(box)
        held = self.with_margins(box)
        return apply_corrections(self._decoded(index, held), held, box, self.corrections)

    def inspect_planes(self, indices: Sequence[Index], box: Box) -> CorrectedPlanes:
        """Return the same for several planes, along a new first axis."""
        held = self.with_margins(box)
        return self.correct(indices, np.stack([self._decoded(index, held) for index in indices]), box)

    def correct(self, indices: Sequence[Index], recorded: AnyArray, box: Box) -> CorrectedPlanes:
        """Correct a box of some planes, which were read `with_margins`."""
        return apply_corrections(recorded, self.with_margins(box), box, self.corrections)

    def with_margins(self, box: Box) -> Box:
        """Return the part of a plane that correcting a box draws on."""
        margins = [sum(each.margin[axis] for each in self.corrections) for axis in (0, 1)]
        height, width = self.plane_shape
        whole_plane = (slice(0, height), slice(0, width))
        return intersect_boxes(pad_box(box, margins), whole_plane)

    def read_stored(self, indices: Sequence[Index], box: Box) -> Array:
        """Return a box of some planes as (plane, sample, y, x), in the stack's own type as far as torch has that."""
        shape = len(indices), len(self.samples), *(part.stop - part.start for part in box)
        dtype = self.stack.dtype
        if dtype.char in "gG":  # the long doubles
            dtype = np.dtype(complex if dtype.kind == "c" else float)
        planes = np.empty(shape, dtype)
        done = 0
        for count, key in self._keys_of_runs(indices, box):
            kept = [axis for axis, part in zip(self.stack.axes, key, strict=True) if isinstance(part, slice)]
            order = np.argsort(["SYX".find(axis) for axis in kept])
            planes[done : done + count] = self.stack.read(key).transpose(order).reshape(count, *shape[1:])
            done += count
        return planes

    def _keys_of_runs(self, indices: Sequence[Index], box: Box) -> Iterator[tuple[int, Key]]:
        """Yield one key for planes that follow one another along an axis, since formats read them at once."""
        axis = int(np.argmax(np.not_equal(indices[0], indices[-1]))) if len(indices) > 1 else None
        if axis is None:
            yield 1, self.key(indices[0], box)
            return
        place = [number for number, name in enumerate(self.stack.axes) if name in "TZQ"][axis]
        for _, run in itertools.groupby(
            enumerate(indices), lambda at: replace_coordinate(at[1], axis, at[1][axis] - at[0])
        ):
            first, *others = (index for _, index in run)
            key = list(self.key(first, box))
            start = self.ranges[axis][first[axis]]
            key[place] = slice(start, start + 1 + len(others))
            yield 1 + len(others), tuple(key)

    def _bounded(self, box: Box) -> Box:
        rows, columns = (slice(*part.indices(side)[:2]) for part, side in zip(box, self.plane_shape, strict=True))
        return rows, columns

    def in_stack(self, stack: Stack) -> Channel:
        """The same channel of a result or a reference, which has only those faults of the detector that are kept."""
        return replace(self, stack=stack, corrections=tuple(each for each in self.corrections if each.is_undone))

    def uncorrected(self) -> Channel:
        return replace(self, corrections=())

    def _decoded(self, index: Index, box: Box) -> Array:
        block = self.stack.values(self.key(index, box))
        block = block.transpose(self._to_syx()) if "S" in self.stack.axes else block.transpose(self._to_syx())[None]
        return self.encoding.decode(block)

    def copy_to(self, target: Writable) -> None:
        """Unchanged, and some rows at a time."""
        height, width = self.plane_shape
        rows = max(COPIED_PIXELS // width, 1)
        for index, top in itertools.product(np.ndindex(*self.grid), range(0, height, rows)):
            key = self.key(index, (slice(top, top + rows), slice(None)))
            target[key] = self.stack.read(key)

    def as_stored(self, plane: Array) -> Array:
        """The inverse of `read`, in the result's type."""
        return self.lay_out(self.encoding.encode(plane)).astype(self.result_dtype)

    def lay_out(self, samples: Array) -> Array:
        """Return a plane of (sample, y, x) with the axes that it has in the stack."""
        block = samples if "S" in self.stack.axes else samples[0]
        return block.transpose(np.argsort(self._to_syx()))

    @property
    def result_dtype(self) -> np.dtype[Any]:
        return self.encoding.result_dtype(self.needs_double)

    def _to_syx(self) -> list[int]:
        kept = [axis for axis in self.stack.axes if axis in "SYX"]
        return [kept.index(axis) for axis in "SYX" if axis in kept]


def list_channels(stack: Stack) -> list[Channel]:
    """Every channel, with red, green and blue together. Alpha belongs to none."""
    samples, numbers = range(3 if stack.size("S") > 2 else 1), range(stack.size("C"))
    if stack.dtype.kind == "c":
        return [Channel(stack, number, range(at, at + 1), Complex()) for number in numbers for at in samples]
    return [Channel(stack, number, samples, Colour() if len(samples) > 1 else Encoding()) for number in numbers]


def separate_channels(stack: Stack) -> list[Channel]:
    """Return every channel, with red, green and blue apart."""
    return [part for whole in list_channels(stack) for part in whole.separate_colours()]


def list_alpha_channels(stack: Stack) -> list[Channel]:
    last = stack.size("S") - 1
    return [Channel(stack, number, range(last, last + 1)) for number in range(stack.size("C")) if last in (1, 3)]


def replace_coordinate(index: Index, axis: int, place: int) -> Index:
    return (*index[:axis], place, *index[axis + 1 :])
