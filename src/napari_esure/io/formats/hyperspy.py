"""HyperSpy's HDF5, as RosettaSciIO writes it: each signal has its data, and a group for each axis of that array."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from napari_esure.data.axes import LETTERS, complete_axes
from napari_esure.data.stack import Stack
from napari_esure.errors import InputError
from napari_esure.io.common import Entry
from napari_esure.io.formats.hdf5 import as_text, lazy_dataset
from napari_esure.io.formats.hdf5_sources import opened
from napari_esure.io.units import calibration, step

SIGNALS, NO_UNITS = "Experiments", ("_None_", "<undefined>")


class _Axis(NamedTuple):
    """One that is not uniform has no step."""

    name: str
    navigates: bool
    step: float
    offset: float
    unit: str


def entries(path: Path) -> list[Entry]:
    with opened(path) as file:
        shapes = {name: signal["data"].shape for name, signal in file.get(SIGNALS, {}).items() if "data" in signal}
    return [Entry(name, shape, partial(_load, path, name)) for name, shape in shapes.items() if len(shape) > 1]


def _load(path: Path, name: str) -> Stack:
    with opened(path) as file:
        data, files = lazy_dataset(path, file, (SIGNALS, name, "data"))
        groups = [file[SIGNALS][name].get(f"axis-{place}") for place in range(len(data.shape))]
        if any(group is None for group in groups):
            raise InputError(f"{path} does not describe its axes as HyperSpy 1 and later do. Save it there again.")
        described = [_axis(group.attrs) for group in groups]
    stated = _letters(described)
    axes = complete_axes(stated, data.shape)
    single = {letter: axis for letter, axis in zip(axes, described, strict=True) if axes.count(letter) == 1}
    single.pop("C", None)
    scale, steps = calibration({letter: (abs(axis.step), axis.unit) for letter, axis in single.items()})
    origin = {letter: axis.offset / axis.step for letter, axis in single.items() if axis.step > 0}
    return Stack(
        data, axes, scale, name=path.name, guessed="?" in stated, extras={"steps": steps}, files=files, origin=origin
    )


def _axis(attributes: Any) -> _Axis:
    unit = as_text(attributes.get("units", ""))
    return _Axis(
        as_text(attributes.get("name", "")).lower(),
        bool(attributes.get("navigate")),
        float(attributes.get("scale", 0)),
        float(attributes.get("offset", 0)),
        "" if unit in NO_UNITS else unit,
    )


def _letters(axes: Sequence[_Axis]) -> str:
    """Return a letter for each axis, or "?" where it is not known."""
    row, column = _find_plane(axes)
    letters = ""
    for place, axis in enumerate(axes):
        letter = "T" if step("T", 1, axis.unit) else LETTERS.get(axis.name, "?" if axis.navigates else "Q")
        is_free = letter == "?" or (letter in "TZC" and letter not in letters)  # x and y are then a scan's positions
        letters += {row: "Y", column: "X"}.get(place, letter if is_free else "Q")
    return letters


def _find_plane(axes: Sequence[_Axis]) -> list[int]:
    """Return the places of the rows and columns: the signal's, or else the scan's, as in a spectrum image."""
    signal = [place for place, axis in enumerate(axes) if not axis.navigates]
    if len(signal) > 1:
        return signal[-2:]

    def likeness_to_a_scan(place: int) -> tuple[bool, ...]:
        axis = axes[place]
        letter = LETTERS.get(axis.name)
        is_time = letter == "T" or bool(step("T", 1, axis.unit))
        is_length = bool(step("X", 1, axis.unit))
        return axis.navigates, not is_time, letter in ("Y", "X"), letter is None, is_length

    ranked = sorted(range(len(axes)), key=likeness_to_a_scan)  # of equals, the last wins
    return sorted(ranked[-2:])
