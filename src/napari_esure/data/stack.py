"""An array that may be on disk, with named axes and calibration."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Protocol, TypeAlias

import numpy as np
from numpy.typing import NDArray

from napari_esure.errors import InputError

Array: TypeAlias = NDArray[Any]
Key: TypeAlias = tuple[int | slice, ...]


class Sliceable(Protocol):
    @property
    def shape(self) -> tuple[int, ...]: ...
    @property
    def dtype(self) -> Any: ...
    def __getitem__(self, key: Any, /) -> Any: ...


class Writable(Protocol):
    def __setitem__(self, key: Any, block: Any, /) -> None: ...


@dataclass(frozen=True, eq=False)
class Stack:
    """An image of any size.

    Attributes
    ----------
    axes
        A letter for each axis: T, Z, C, Y, X; S for RGB(A) samples; Q for anything else.
    scale
        Step along each calibrated axis: seconds for T, and micrometres for the others.
    images
        Descriptions of all the images in the file, if it has several.
    extras
        What a writer of the same format can use, such as georeferencing and lookup tables; the value
        that marks missing pixels (``nodata``); and the type that a computed stack came from (``dtype``).
    remarks
        What the user should know about how it was read.
    files
        Every file that holds pixels of this image; the one that was opened is first.
    """

    data: Sliceable
    axes: str
    scale: Mapping[str, float] = field(default_factory=dict)
    channels: tuple[str, ...] = ()
    name: str = "the image"
    guessed: bool = False
    images: tuple[str, ...] = ()
    extras: Mapping[str, Any] = field(default_factory=dict)
    remarks: tuple[str, ...] = ()
    files: tuple[Path, ...] = ()

    def __post_init__(self) -> None:
        if self.dtype.kind not in "biufc":
            raise InputError(f"{self.name} holds {self.dtype} values, which are not intensities.")
        if 0 in self.shape:
            raise InputError(f"{self.name} is empty: its shape is {self.shape}.")
        if problem := _axes_problem(self.axes, self.shape):
            raise InputError(f"Axes {self.axes!r} do not fit {self.name}, of shape {self.shape}: {problem}.")
        scale = {axis: float(step) for axis, step in self.scale.items() if axis in self.axes and 0 < step < np.inf}
        object.__setattr__(self, "scale", scale)
        if len(self.channels) != self.size("C") or not any(self.channels):
            object.__setattr__(self, "channels", ())

    @classmethod
    def of(cls, data: Sliceable, axes: str | None = None, **details: Any) -> Stack:
        """A stack whose axes are guessed, unless they are given."""
        if len(data.shape) < 2:
            raise InputError(f"{details.get('name', 'The array')} is not an image: its shape is {data.shape}.")
        return cls(data, axes.upper() if axes else guess_axes(data.shape), guessed=not axes, **details)

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(map(int, self.data.shape))

    @property
    def dtype(self) -> np.dtype[Any]:
        dtype: np.dtype[Any] = np.dtype(self.data.dtype).newbyteorder("=")
        return dtype

    @property
    def units(self) -> dict[str, str]:
        return {axis: "s" if axis == "T" else "um" for axis in self.scale}

    def size(self, axis: str) -> int:
        return self.shape[self.axes.index(axis)] if axis in self.axes else 1

    def with_axes(self, axes: str | None) -> Stack:
        return replace(self, axes=axes.upper(), guessed=False) if axes else self

    def read(self, key: Key) -> Array:
        try:
            return np.asarray(self.data[key])
        except (InputError, MemoryError):
            raise
        except Exception as error:  # each format's library has errors of its own
            raise InputError(f"{self.name} is damaged or cut short: {error}") from error


def guess_axes(shape: tuple[int, ...]) -> str:
    """RGB(A) if the last axis has 3 or 4 entries; otherwise the plane is last, or first if the last
    axis is short. Other axes are channels if short, then Z, then T.
    """
    lead, tail = list(shape[:-2]), "YX"
    if len(shape) > 2 and shape[-1] in (3, 4) and min(shape[-3:-1]) > 4:
        lead, tail = list(shape[:-3]), "YXS"
    elif len(shape) == 3 and shape[-1] < 16 and min(shape[:2]) > 4 * shape[-1]:
        return "YXC" if shape[-1] <= 4 else "YXZ"
    names, unused = [], ["Z", "T"]
    for size in reversed(lead):
        if 1 < size <= 4 and "C" not in names and "S" not in tail:
            names.append("C")
        else:
            names.append(unused.pop(0) if unused and size > 1 else "Q")
    return "".join(reversed(names)) + tail


def _axes_problem(axes: str, shape: tuple[int, ...]) -> str | None:
    if len(axes) != len(shape):
        return f"give {len(shape)} letters"
    if set(axes) - set("TZCYXSQ"):
        return "use the letters T, Z, C, Y, X, S and Q"
    if "Y" not in axes or "X" not in axes:
        return "Y and X are needed"
    if any(axes.count(axis) > 1 for axis in "TZCYXS"):
        return "only Q may be repeated"
    if "S" in axes and shape[axes.index("S")] > 4:
        return "S is for RGB(A), so use C for more than four channels"
    return None
