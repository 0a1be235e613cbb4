"""A stack seen as channels, each a grid of planes with one, two or three components."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Literal, TypeAlias

import numpy as np

from napari_esure.data.stack import Array, Key, Stack

Index: TypeAlias = tuple[int, ...]
Box: TypeAlias = tuple[slice, slice]
Scale: TypeAlias = Literal["intensity", "amplitude", "db"]


@dataclass(frozen=True)
class Channel:
    """Planes that share a noise model.

    Their components are the grey value; or real and imaginary part; or red, green and blue.
    Speckled data, which `speckle` marks, are read as intensities. `part` narrows the grid, along each of its axes.
    The result of a `precise` channel is in double precision.
    """

    stack: Stack
    number: int = 0
    samples: range = range(1)
    speckle: Scale | None = None
    part: tuple[range, ...] | None = None
    precise: bool = False

    @property
    def name(self) -> str:
        name = self.stack.channels[self.number] if self.stack.channels else ""
        name = name or (f"channel {self.number}" if self.stack.size("C") > 1 else "")
        if len(self.samples) == 1 and self.stack.size("S") > 2:
            name = f"{name} {('red', 'green', 'blue')[self.samples.start]}"
        for axis, span, whole in zip(self.grid_axes, self.spans, replace(self, part=None).spans, strict=True):
            name += f" {axis} {span[0]}{f' to {span[-1]}' * (len(span) > 1)}" * (span != whole)
        return name.strip()

    @property
    def place(self) -> int:
        """Among the stack's channels, with red, green and blue counted apart."""
        return self.number * (3 if self.stack.size("S") > 2 else 1) + self.samples.start

    @property
    def is_complex(self) -> bool:
        return self.stack.dtype.kind == "c" and not self.speckle

    @property
    def components(self) -> int:
        return 2 if self.is_complex else len(self.samples)

    @property
    def grid_axes(self) -> str:
        return "".join(axis for axis in self.stack.axes if axis in "TZQ")

    @property
    def spans(self) -> tuple[range, ...]:
        sizes = zip(self.stack.axes, self.stack.shape, strict=True)
        return self.part or tuple(range(size) for axis, size in sizes if axis in "TZQ")

    @property
    def grid(self) -> Index:
        return tuple(map(len, self.spans))

    @property
    def plane_shape(self) -> tuple[int, int]:
        return self.stack.size("Y"), self.stack.size("X")

    @property
    def pixels(self) -> int:
        return int(np.prod(self.grid + self.plane_shape, dtype=np.int64))

    def separated(self) -> list[Channel]:
        return [replace(self, samples=range(sample, sample + 1)) for sample in self.samples]

    def split(self, axis: int, place: int) -> list[Channel]:
        before, span, after = self.spans[:axis], self.spans[axis], self.spans[axis + 1 :]
        return [replace(self, part=(*before, half, *after)) for half in (span[:place], span[place:])]

    def key(self, index: Index, box: Box) -> Key:
        fixed: dict[str, int | slice] = {"C": self.number, "Y": box[0], "X": box[1]}
        fixed["S"] = slice(self.samples.start, self.samples.stop)
        places = (span[place] for span, place in zip(self.spans, index, strict=True))
        return tuple(fixed[axis] if axis in fixed else next(places) for axis in self.stack.axes)

    def read(self, index: Index, box: Box) -> Array:
        """A float64 array of (component, y, x)."""
        block = self.stack.values(self.key(index, box))
        block = block.transpose(self._to_syx()) if "S" in self.stack.axes else block.transpose(self._to_syx())[None]
        if self.is_complex:
            return np.concatenate([block.real, block.imag])
        if block.dtype.kind == "c" or self.speckle == "amplitude":
            return np.asarray(np.abs(block) ** 2)
        return 10 ** (block / 10) if self.speckle == "db" else block

    def as_stored(self, plane: Array) -> Array:
        """The inverse of `read`, in the result's precision. Speckled complex data stay intensities."""
        if self.is_complex:
            plane = plane[:1] + 1j * plane[1:]
        elif self.speckle == "amplitude":
            plane = np.sqrt(plane)
        elif self.speckle == "db":
            with np.errstate(divide="ignore"):
                plane = 10 * np.log10(plane)
        plane = plane if "S" in self.stack.axes else plane[0]
        return plane.transpose(np.argsort(self._to_syx())).astype(self.result_dtype)

    @property
    def result_dtype(self) -> type[np.generic]:
        real, complex_ = (np.float64, np.complex128) if self.precise else (np.float32, np.complex64)
        return complex_ if self.is_complex else real

    def _to_syx(self) -> list[int]:
        kept = [axis for axis in self.stack.axes if axis in "SYX"]
        return [kept.index(axis) for axis in "SYX" if axis in kept]


def channels_of(stack: Stack) -> list[Channel]:
    """Every channel, with red, green and blue together. Alpha belongs to none."""
    samples = range(3 if stack.size("S") > 2 else 1)
    channels = [Channel(stack, number, samples) for number in range(stack.size("C"))]
    return [part for channel in channels for part in channel.separated()] if stack.dtype.kind == "c" else channels


def alpha_of(stack: Stack) -> list[Channel]:
    last = stack.size("S") - 1
    return [Channel(stack, number, range(last, last + 1)) for number in range(stack.size("C")) if last in (1, 3)]


def moved(index: Index, axis: int, place: int) -> Index:
    return (*index[:axis], place, *index[axis + 1 :])
