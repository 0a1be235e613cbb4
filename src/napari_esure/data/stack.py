"""An array that may be on disk, with named axes and calibration."""

from __future__ import annotations

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np

from napari_esure.data.array_types import Array, Key, Sliceable
from napari_esure.data.axes import axes_from_names, find_axes_problem
from napari_esure.data.backing import files_behind
from napari_esure.data.extras import Extras
from napari_esure.data.lazy_array import as_complex
from napari_esure.errors import InputError, cause

Box: TypeAlias = tuple[slice, slice]  # of a plane
WHOLE: Box = slice(None), slice(None)


@dataclass(frozen=True, eq=False, repr=False)
class Stack:
    """An image of any size.

    Attributes
    ----------
    data
        Anything with ``shape`` and ``dtype`` that can be sliced.
    axes
        A letter for each axis: T, Z, C, Y, X; S for RGB(A) samples; Q for anything else. An axis named I holds
        the real and the imaginary part (I and Q): the stack is then complex, and lacks that axis.
    scale
        Step along each calibrated axis: seconds for T, and micrometres for the others.
    channels
        Their names, if they have any.
    guessed
        Whether the axes are a guess.
    images
        Descriptions of all the images in the file, if it has several.
    extras
        A dictionary of whatever else is known, such as the value that marks missing pixels (``nodata``), each
        channel's "#rrggbb" or None (``colours``), and how a result was made (``record``).
        `napari_esure.data.extras` describes every key.
    remarks
        What the user should know about how it was read.
    files
        Every file that holds pixels of this image; the one that was opened is first.
    origin
        Where the first pixel lies along each axis, in steps.
    derived_from
        The files that a result was made from, which writing it never replaces.

    Examples
    --------
    >>> stack = Stack(np.zeros((2, 64, 48)), "CYX", {"Y": 0.1, "X": 0.1}, ("DAPI", "GFP"))
    >>> stack.size("X"), stack.units["X"]
    (48, 'um')
    >>> stack
    <Stack 'the image': CYX (2, 64, 48) float64, Y 0.1 um, X 0.1 um>
    """

    data: Sliceable
    axes: str
    scale: Mapping[str, float] = field(default_factory=dict)
    channels: tuple[str, ...] = ()
    name: str = "the image"
    guessed: bool = False
    images: tuple[str, ...] = ()
    extras: Extras = field(default_factory=Extras)
    remarks: tuple[str, ...] = ()
    files: tuple[Path, ...] = ()
    origin: Mapping[str, float] = field(default_factory=dict)
    derived_from: tuple[Path, ...] = ()

    def __post_init__(self) -> None:
        if self.dtype.kind not in "biufc":
            raise InputError(f"{self.name} holds {self.dtype} values, which are not intensities.")
        if 0 in self.shape:
            raise InputError(f"{self.name} is empty: its shape is {self.shape}.")
        if self.dtype.kind == "c" and len(self.axes) > len(self.shape):  # its parts are joined already
            object.__setattr__(self, "axes", self.axes.replace("I", "", 1))
        if problem := find_axes_problem(self.axes, self.shape):
            raise InputError(f"Axes {self.axes!r} do not fit {self.name}, of shape {self.shape}: {problem}.")
        if "I" in self.axes:
            self._join_parts(self.axes.index("I") - len(self.axes))
        scale = {axis: float(step) for axis, step in self.scale.items() if axis in self.axes and 0 < step < np.inf}
        object.__setattr__(self, "scale", scale)
        origin = {axis: float(at) for axis, at in self.origin.items() if axis in self.axes and 0 < abs(at) < np.inf}
        object.__setattr__(self, "origin", origin)
        channels = tuple(printable(str(name or "")) for name in self.channels)
        object.__setattr__(self, "channels", channels if len(channels) == self.size("C") and any(channels) else ())
        if "colours" in self.extras:  # like the names, they hold only while there is one for each channel
            extras: Extras = {**self.extras}
            colours = tuple(map(_visible, extras.pop("colours")))
            if len(colours) == self.size("C") and any(colours) and self.size("S") == 1:
                extras["colours"] = colours
            object.__setattr__(self, "extras", extras)

    def _join_parts(self, place: int) -> None:
        """The place is counted from the end, and is noted so that companions can be read alike."""
        if self.dtype.kind == "c":
            raise InputError(f"{self.name} is complex already, so none of its axes is I.")
        object.__setattr__(self, "data", as_complex(self.data, place, self.extras.get("nodata")))
        object.__setattr__(self, "axes", self.axes.replace("I", ""))
        object.__setattr__(self, "extras", {**self.extras, "parts_axis": place})

    def __repr__(self) -> str:
        steps = "".join(f", {axis} {self.scale[axis]:g} {unit}" for axis, unit in self.units.items())
        return f"<Stack {self.name!r}: {self.axes} {self.shape} {self.dtype}{steps}>"

    @classmethod
    def of(
        cls, data: Sliceable, axes: str | None = None, names: Sequence[object] | None = None, **details: Any
    ) -> Stack:
        """A stack whose axes are guessed, unless they are given or its dimensions have `names`."""
        if len(data.shape) < 2:
            raise InputError(f"{details.get('name', 'The array')} is not an image: its shape is {data.shape}.")
        found, guessed = (axes.upper(), False) if axes else axes_from_names(names or [""] * len(data.shape), data.shape)
        return cls(data, found, guessed=guessed, **details)

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(map(int, self.data.shape))

    @property
    def dtype(self) -> np.dtype[Any]:
        dtype: np.dtype[Any] = np.dtype(self.data.dtype).newbyteorder("=")
        return dtype

    @property
    def pixels(self) -> int:
        """Red, green and blue count as one."""
        return math.prod(self.shape) // self.size("S")

    @property
    def units(self) -> dict[str, str]:
        return {axis: "s" if axis == "T" else "um" for axis in self.scale}

    @property
    def inputs(self) -> tuple[Path, ...]:
        """Every file that it is read or computed from."""
        return (*self.files, *self.derived_from, *files_behind(self.data))

    def size(self, axis: str) -> int:
        return self.shape[self.axes.index(axis)] if axis in self.axes else 1

    def may_be_time(self, axis: str) -> bool:
        """A plain series of images is read as Z, but is often a movie."""
        return axis == "T" or (axis == "Z" and self.guessed)

    def with_axes(self, axes: str | None) -> Stack:
        return replace(self, axes=axes.upper(), guessed=False) if axes else self

    def read(self, key: Key) -> Array:
        try:
            return np.asarray(self.data[key])
        except (InputError, MemoryError):
            raise
        except Exception as error:  # each format's library has errors of its own
            raise InputError(f"{self.name} cannot be read: {cause(error)}.") from error

    def values(self, key: Key) -> Array:
        """In double precision, with NaN where there are no data."""
        block = self.read(key)
        values = block.astype(complex if block.dtype.kind == "c" else float)
        if "nodata" in self.extras:
            values[block == self.extras["nodata"]] = np.nan
        return values

    def derived(self, data: Sliceable, *others: Path, extras: Extras | None = None, **changes: Any) -> Stack:
        """Other values in this stack's place, made from it and from `others`."""
        if extras is None:
            extras = self.extras
        extras = {"dtype": self.dtype, **extras}
        return replace(self, data=data, extras=extras, files=(), derived_from=(*self.inputs, *others), **changes)


def _visible(colour: object) -> str | None:
    """Files have black where no colour was chosen."""
    text = str(colour).lower()
    return text if re.fullmatch("#(?!000000)[0-9a-f]{6}", text) else None


def printable(text: str) -> str:
    """Without control characters and undecodable bytes, which XML and terminals cannot hold."""
    return re.sub("[\x00-\x1f\x7f-\x9f\ud800-\udfff\ufffe\uffff]+", " ", text).strip()
