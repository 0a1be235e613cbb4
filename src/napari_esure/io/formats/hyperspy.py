"""Read HyperSpy's HDF5 files (.hspy), as RosettaSciIO writes them.

A file holds one or more signals. Each has an array, and a group of attributes for each axis of that array. HyperSpy
tells navigation axes, along which a scan or series runs, from signal axes, along which each measurement extends. The
image's plane, its Y and X, may be of either kind: it is the signal axes in a series of pictures, and the navigation
axes in a spectrum image.
"""

from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from napari_esure.data.axes import LETTER_BY_AXIS_NAME, UNLETTERED_SPECTRAL, complete_axes
from napari_esure.data.spectral import SpectralKind, find_spectral_kind
from napari_esure.data.stack import Stack
from napari_esure.errors import InputError
from napari_esure.io.common import Entry, assign_array_roles
from napari_esure.io.formats.hdf5_datasets import as_text, open_dataset
from napari_esure.io.formats.hdf5_sources import open_hdf5
from napari_esure.io.units import convert_step, split_calibration

SIGNALS_GROUP = "Experiments"  # the group at the file's root that holds the signals
UNDEFINED_UNITS = ("_None_", "<undefined>")  # what is written for an axis that has no unit
ENERGY_UNITS = ("meV", "eV", "keV")
WAVELENGTH_UNITS = ("nm", "1/cm", "cm-1", "cm^-1")  # a wavenumber, as in a Raman map, counts as a wavelength


class _Axis(NamedTuple):
    """An axis as HyperSpy describes it.

    Attributes
    ----------
    name
        Its name, in lower case.
    is_navigation
        Whether it is a navigation axis, and not a signal axis.
    step, offset
        The spacing of its elements and the position of the first, in `unit`. The step is 0 if it is not uniform.
    unit
        Its unit, or "" if it has none.
    """

    name: str
    is_navigation: bool
    step: float
    offset: float
    unit: str

    def has_unit_of(self, letter: str) -> bool:
        """Tell whether the unit suits an axis of this letter: a time for T, and a length for X."""
        return bool(convert_step(letter, 1, self.unit))

    @property
    def spectral_kind(self) -> SpectralKind | None:
        """The kind of spectral axis that its name or else its unit shows it to be, if any."""
        if kind := find_spectral_kind(self.name):
            return kind
        if self.unit in ENERGY_UNITS:
            return "energy"
        # A scan or a depth is measured in nanometres too.
        may_be_space = self.is_navigation or self.name in LETTER_BY_AXIS_NAME
        return "wavelength" if self.unit in WAVELENGTH_UNITS and not may_be_space else None


def list_entries(path: Path) -> list[Entry]:
    """List the signals of a file that have two or more axes."""
    with open_hdf5(path) as file:
        signals = file.get(SIGNALS_GROUP, {})
        shapes = {name: signal["data"].shape for name, signal in signals.items() if "data" in signal}
    entries = [Entry(name, shape, partial(_load, path, name)) for name, shape in shapes.items() if len(shape) > 1]
    return assign_array_roles(entries)


def _load(path: Path, name: str) -> Stack:
    with open_hdf5(path) as file:
        data, files = open_dataset(path, file, (SIGNALS_GROUP, name, "data"))
        groups = [file[SIGNALS_GROUP][name].get(f"axis-{index}") for index in range(len(data.shape))]
        if any(group is None for group in groups):
            raise InputError(f"{path} does not describe its axes as HyperSpy 1 and later do. Save it there again.")
        axes = [_parse_axis(group.attrs) for group in groups]
    stated_letters = _assign_letters(axes)
    letters = complete_axes(stated_letters, data.shape)

    # A stack keeps one step for each letter, so axes that share a letter are left uncalibrated, as are channels (C).
    calibrated = {
        letter: axis for letter, axis in zip(letters, axes, strict=True) if letters.count(letter) == 1 and letter != "C"
    }
    # Steps that do not convert to micrometres or seconds are kept with their own units, in `other_steps`.
    scale, other_steps = split_calibration({letter: (abs(axis.step), axis.unit) for letter, axis in calibrated.items()})
    stack = Stack(
        data,
        letters,
        scale,
        name=path.name,
        guessed="?" in stated_letters,
        extras={"steps": other_steps},
        files=files,
        # A stack's origin is the position of its first pixel, counted in steps.
        origin={letter: axis.offset / axis.step for letter, axis in calibrated.items() if axis.step > 0},
    )
    return stack.with_spectral_kinds(axis.spectral_kind for axis in axes)


def _parse_axis(attributes: Any) -> _Axis:
    unit = as_text(attributes.get("units", ""))
    return _Axis(
        name=as_text(attributes.get("name", "")).lower(),
        is_navigation=bool(attributes.get("navigate")),
        step=float(attributes.get("scale", 0)),
        offset=float(attributes.get("offset", 0)),
        unit="" if unit in UNDEFINED_UNITS else unit,
    )


def _assign_letters(axes: Sequence[_Axis]) -> str:
    """Return a letter for each axis: Y, X, T, Z or C; Q for an axis of another kind; or one for `complete_axes`."""
    row_index, column_index = _find_plane(axes)
    letters = ""
    for index, axis in enumerate(axes):
        letter = _suggest_letter(axis)
        if index == row_index:
            letters += "Y"
        elif index == column_index:
            letters += "X"
        elif letter in ("?", UNLETTERED_SPECTRAL) or (letter in "TZC" and letter not in letters):
            letters += letter
        else:  # the letter is taken, as by the x and y of a scan that records a picture at each position
            letters += "Q"
    return letters


def _suggest_letter(axis: _Axis) -> str:
    """Return the letter that an axis's own unit or name suggests, whatever the other axes are."""
    if axis.has_unit_of("T"):
        return "T"
    if axis.spectral_kind:
        return UNLETTERED_SPECTRAL if axis.is_navigation else "Q"
    return LETTER_BY_AXIS_NAME.get(axis.name, "?" if axis.is_navigation else "Q")


def _find_plane(axes: Sequence[_Axis]) -> list[int]:
    """Return the indices of the axes of rows and columns: the signal's, or else the scan's, as in a spectrum image."""
    signal_indices = [index for index, axis in enumerate(axes) if not axis.is_navigation]
    if len(signal_indices) > 1:
        return signal_indices[-2:]

    def rank_as_scan_axis(index: int) -> tuple[bool, ...]:
        """Return the signs that an axis belongs to a scan, from the strongest to the weakest."""
        axis = axes[index]
        letter = LETTER_BY_AXIS_NAME.get(axis.name)
        is_time = letter == "T" or axis.has_unit_of("T")
        may_be_space = not is_time and not axis.spectral_kind
        return axis.is_navigation, may_be_space, letter in ("Y", "X"), letter is None, axis.has_unit_of("X")

    ranked = sorted(range(len(axes)), key=rank_as_scan_axis)  # the likeliest come last; a later axis wins a tie
    return sorted(ranked[-2:])
