"""The `Stack`, which is how every image is held: an array with named axes, a physical scale and other metadata.

The array may be on disk or computed on demand, and is only ever read in parts. Readers return stacks, and writers take
them.
"""

from __future__ import annotations

import math
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np

from napari_esure.data.array_types import Array, Key, Sliceable
from napari_esure.data.axes import axes_from_names, find_axes_problem
from napari_esure.data.backing import find_backing_files
from napari_esure.data.extras import Extras
from napari_esure.data.lazy_array import as_complex
from napari_esure.data.spectral import (
    SpectralAxis,
    SpectralKind,
    SpectralMark,
    choose_spectral_axis,
    find_spectral_kind,
)
from napari_esure.errors import InputError, describe_error

Box: TypeAlias = tuple[slice, slice]  # a rectangle of a plane: its rows, and its columns
WHOLE_PLANE: Box = (slice(None), slice(None))  # the box that covers any plane


@dataclass(frozen=True, eq=False, repr=False)
class Stack:
    """An image of any size.

    Attributes
    ----------
    data
        Anything with ``shape`` and ``dtype`` that can be sliced.
    axes
        A letter for each axis: T, Z, C, Y, X; S for RGB(A) samples; Q for anything else. An axis named I holds the real
        and the imaginary part. The two are joined, so the stack is then complex, and lacks that axis.
    scale
        The step (the spacing of pixels or planes) along each calibrated axis: seconds for T, and micrometres for the
        others.
    channels
        The names of the channels, if they have any.
    name
        What messages call the image.
    guessed
        Whether the axes are a guess.
    images
        Descriptions of all the images in the file, if it has several.
    extras
        A dictionary of whatever else is known, such as the value that marks missing pixels (``nodata``), each
        channel's "#rrggbb" or None (``colours``), and how a result was made (``record``).
        `napari_esure.data.extras` describes every key.
    remarks
        Sentences on how the image was read, which are shown to the user as warnings.
    files
        Every file that holds pixels of this image; the one that was opened is first.
    origin
        The coordinate of the first pixel along each axis, in units of that axis's step.
    derived_from
        The files that a result was made from. Writing the result never replaces one of them.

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
        if self.dtype.kind not in "biufc":  # boolean, signed, unsigned, float, complex
            raise InputError(f"{self.name} holds {self.dtype} values, which are not intensities.")
        if 0 in self.shape:
            raise InputError(f"{self.name} is empty: its shape is {self.shape}.")
        if self.dtype.kind == "c" and len(self.axes) > len(self.shape):  # its parts are joined already
            object.__setattr__(self, "axes", self.axes.replace("I", "", 1))
        problem = find_axes_problem(self.axes, self.shape)
        if problem:
            raise InputError(f"Axes {self.axes!r} do not fit {self.name}, of shape {self.shape}: {problem}.")
        self._follow_spectral_axis()
        if "I" in self.axes:
            self._join_complex_parts()
        self._clean_calibration()
        self._clean_channel_names()
        self._clean_colours()

    def _join_complex_parts(self) -> None:
        """Turn the axis I into complex values. Its position is noted, so that related arrays can be read alike."""
        if self.dtype.kind == "c":
            raise InputError(f"{self.name} is complex already, so none of its axes is I.")
        axis_from_end = self.axes.index("I") - len(self.axes)
        object.__setattr__(self, "data", as_complex(self.data, axis_from_end, self.extras.get("nodata")))
        object.__setattr__(self, "axes", self.axes.replace("I", ""))
        object.__setattr__(self, "extras", {**self.extras, "parts_axis": axis_from_end})
        self._follow_spectral_axis()

    def _follow_spectral_axis(self) -> None:
        """Bring the mark of the spectral axis up to date with the axes, or drop it if it no longer holds."""
        if "spectral_mark" not in self.extras:
            return
        extras: Extras = {**self.extras}
        axis = extras.pop("spectral_mark").find_in(self.axes, self.shape)
        if axis is not None:
            extras["spectral_mark"] = SpectralMark(axis, self.axes, self.shape)
        object.__setattr__(self, "extras", extras)

    def _clean_calibration(self) -> None:
        """Drop steps and origins that are zero or not finite, negative steps, and those of absent axes."""
        scale = {axis: float(step) for axis, step in self.scale.items() if axis in self.axes and 0 < step < np.inf}
        object.__setattr__(self, "scale", scale)
        origin = {
            axis: float(start) for axis, start in self.origin.items() if axis in self.axes and 0 < abs(start) < np.inf
        }
        object.__setattr__(self, "origin", origin)

    def _clean_channel_names(self) -> None:
        """Keep the names only if there is one for each channel, and they are not all empty."""
        names = tuple(to_printable(str(name or "")) for name in self.channels)
        are_usable = len(names) == self.size("C") and any(names)
        object.__setattr__(self, "channels", names if are_usable else ())

    def _clean_colours(self) -> None:
        """Keep the colours only if there is an entry for each channel, and the image is not RGB."""
        if "colours" not in self.extras:
            return
        extras: Extras = {**self.extras}
        colours = tuple(map(_parse_colour, extras.pop("colours")))
        if len(colours) == self.size("C") and any(colours) and self.size("S") == 1:
            extras["colours"] = colours
        object.__setattr__(self, "extras", extras)

    def __repr__(self) -> str:
        steps = "".join(f", {axis} {self.scale[axis]:g} {unit}" for axis, unit in self.units.items())
        return f"<Stack {self.name!r}: {self.axes} {self.shape} {self.dtype}{steps}>"

    @classmethod
    def from_array(
        cls, data: Sliceable, axes: str | None = None, names: Sequence[object] | None = None, **details: Any
    ) -> Stack:
        """Make a stack from an array, with the `axes` that are given.

        If `axes` is None, they follow from the `names` of the array's dimensions, or are guessed from its shape.
        `details` are the other attributes.
        """
        if len(data.shape) < 2:
            raise InputError(f"{details.get('name', 'The array')} is not an image: its shape is {data.shape}.")
        names = names or [""] * len(data.shape)
        letters, is_guess = axes_from_names(names, data.shape)
        if spectral_axis := choose_spectral_axis(map(find_spectral_kind, names), letters, data.shape):
            mark = SpectralMark(spectral_axis, letters, tuple(data.shape))
            details["extras"] = {**details.get("extras", {}), "spectral_mark": mark}
        if axes:
            return cls(data, axes.upper(), guessed=False, **details)
        return cls(data, letters, guessed=is_guess, **details)

    @property
    def shape(self) -> tuple[int, ...]:
        """The length of each axis."""
        return tuple(map(int, self.data.shape))

    @property
    def dtype(self) -> np.dtype[Any]:
        """The type of the values, in the machine's byte order."""
        dtype: np.dtype[Any] = np.dtype(self.data.dtype).newbyteorder("=")
        return dtype

    @property
    def pixels(self) -> int:
        """The number of pixels in all planes and channels. The samples of an RGB pixel count as one."""
        return math.prod(self.shape) // self.size("S")

    @property
    def units(self) -> dict[str, str]:
        """The unit of each step in `scale`."""
        return {axis: "s" if axis == "T" else "um" for axis in self.scale}

    @property
    def inputs(self) -> tuple[Path, ...]:
        """Every file that the stack is read or computed from."""
        return (*self.files, *self.derived_from, *find_backing_files(self.data))

    @property
    def spectral_axis(self) -> SpectralAxis | None:
        """The axis that the file names as wavelength, lifetime, energy, echo or diffusion, if any.

        Its letter is C or Q, or T if the file gives it a unit or the type of time. Giving it another letter than it has
        overrules the file, and leaves None.
        """
        mark = self.extras.get("spectral_mark")
        return None if mark is None else mark.axis

    def size(self, axis: str) -> int:
        """Return the length of the axis with this letter, or 1 if there is no such axis."""
        return self.shape[self.axes.index(axis)] if axis in self.axes else 1

    def may_be_time(self, axis: str) -> bool:
        """Return whether an axis may be time. A plain series of images is guessed to be Z, but is often a movie."""
        return axis == "T" or (axis == "Z" and self.guessed)

    def with_axes(self, axes: str | None) -> Stack:
        """Return the stack with other letters for its axes, or as it is if none are given. No axis is moved."""
        return replace(self, axes=axes.upper(), guessed=False) if axes else self

    def with_spectral_axis(self, axis: SpectralAxis | None) -> Stack:
        """Return the stack with this as its spectral axis, or with none."""
        extras: Extras = {**self.extras}
        extras.pop("spectral_mark", None)
        if axis is not None:
            extras["spectral_mark"] = SpectralMark(axis, self.axes, self.shape)
        return replace(self, extras=extras)

    def with_spectral_kinds(self, kinds: Iterable[SpectralKind | None]) -> Stack:
        """Return the stack with its spectral axis chosen from what a file says of each axis, in order.

        If several axes qualify, the longest is chosen.
        """
        return self.with_spectral_axis(choose_spectral_axis(kinds, self.axes, self.shape))

    def read(self, key: Key) -> Array:
        """Read a part of the array, in its own type. A damaged file raises `InputError`."""
        try:
            return np.asarray(self.data[key])
        except (InputError, MemoryError):
            raise
        except Exception as error:  # each format's library has errors of its own
            raise InputError(f"{self.name} cannot be read: {describe_error(error)}.") from error

    def values(self, key: Key) -> Array:
        """Read a part of the array in double precision, with NaN for pixels that are marked as missing."""
        block = self.read(key)
        values = block.astype(complex if block.dtype.kind == "c" else float)
        if "nodata" in self.extras:
            values[block == self.extras["nodata"]] = np.nan
        return values

    def derive_map(self, data: Sliceable, *sources: Path) -> Stack:
        """Return a stack of another quantity, such as a residual or an error, with these axes and this calibration.

        The no-data value, such as 0, may be an ordinary value of that quantity, so NaN takes its place.
        """
        stack = self.derive(data, *sources)
        return replace(stack, extras={**stack.extras, "nodata": math.nan}) if "nodata" in stack.extras else stack

    def derive(self, data: Sliceable, *others: Path, extras: Extras | None = None, **changes: Any) -> Stack:
        """Return a stack with this one's metadata and other `data`, which were computed from this stack.

        `others` are further files that the data were computed from. The new stack remembers those and this stack's own
        files, so that writing it never replaces any of them. `extras` and `changes` replace attributes. Unless the
        extras have a "dtype" already, this stack's type is noted there.
        """
        if extras is None:
            extras = self.extras
        extras = {"dtype": self.dtype, **extras}
        return replace(self, data=data, extras=extras, files=(), derived_from=(*self.inputs, *others), **changes)


def _parse_colour(colour: object) -> str | None:
    """Return a colour as "#rrggbb", or None if it is malformed or black. Files have black where none was chosen."""
    text = str(colour).lower()
    return text if re.fullmatch("#(?!000000)[0-9a-f]{6}", text) else None


def to_printable(text: str) -> str:
    """Return text with spaces in place of control characters and undecodable bytes, which XML cannot hold."""
    return re.sub("[\x00-\x1f\x7f-\x9f\ud800-\udfff\ufffe\uffff]+", " ", text).strip()
