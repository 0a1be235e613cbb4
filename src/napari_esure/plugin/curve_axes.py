"""The axes along which the mean of a region can be plotted, and the values that each puts on the plot's x axis.

A trace runs along time or depth. A spectrum runs along many channels, or along the axis that the file names as
wavelength, lifetime, energy, echo or diffusion. An axis is given by its position in the stack's axes.
"""

import re
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from napari_esure.data.array_types import Array
from napari_esure.data.stack import Stack

TRACE_AXES = "TZQ"  # a trace runs along the first of these that the stack has: time, depth or unrelated images
CALIBRATED_TRACE_LABELS = {"T": "time (s)", "Z": "depth (µm)"}  # of the x axis; without a calibration it counts frames
MIN_SPECTRUM_CHANNELS = 8  # fewer are taken for separate stains, unless the file says that they are a spectrum
QUANTITY_BY_UNIT = {"nm": "wavelength", "eV": "energy", "keV": "energy"}  # for when the file does not name the axis

# A channel's name that is a number or a band, with any unit: "500 nm", "500", or "495-505 nm".
NUMERIC_NAME = re.compile(r"(?P<start>-?\d+(\.\d+)?)(\s*-\s*(?P<stop>\d+(\.\d+)?))?\s*(?P<unit>\D.*)?")


class Coordinates(NamedTuple):
    """The quantity along an axis, with its unit, and its value at each plane."""

    label: str
    values: Array


def find_spectrum_axis(stack: Stack) -> int | None:
    """Return the axis along which a stack has a spectrum, or None if it has none."""
    if stack.spectral_axis is not None:
        axis = stack.spectral_axis.position
    elif stack.size("C") >= MIN_SPECTRUM_CHANNELS:
        axis = stack.axes.index("C")
    else:
        return None
    return axis if axis < len(_get_slider_letters(stack)) else None


def find_trace_axis(stack: Stack) -> int | None:
    """Return the axis along which a stack has a trace, or None if it has none."""
    spectrum_axis = find_spectrum_axis(stack)
    for wanted in TRACE_AXES:
        for axis, letter in enumerate(_get_slider_letters(stack)):
            if letter == wanted and axis != spectrum_axis:
                return axis
    return None


def find_coordinates(stack: Stack, axis: int) -> Coordinates:
    """Return the time, the depth or the wavelength of each plane along an axis, or else its index."""
    if axis == find_spectrum_axis(stack):
        return _find_spectrum_coordinates(stack, axis)
    letter = stack.axes[axis]
    indices = np.arange(stack.shape[axis])
    if letter in CALIBRATED_TRACE_LABELS and letter in stack.scale:
        return Coordinates(CALIBRATED_TRACE_LABELS[letter], indices * stack.scale[letter])
    return Coordinates("frame", indices)


def _get_slider_letters(stack: Stack) -> str:
    """Return the letters of the axes for which napari has sliders. It shows the last two, and RGB samples, at once."""
    return stack.axes.removesuffix("S")[:-2]


def _find_spectrum_coordinates(stack: Stack, axis: int) -> Coordinates:
    kind = None if stack.spectral_axis is None else stack.spectral_axis.kind
    numbered = _parse_names(stack.channels) if stack.axes[axis] == "C" else None
    if numbered is None:
        return Coordinates(f"{kind} (index)" if kind else "channel", np.arange(stack.shape[axis]))
    values, unit = numbered
    quantity = kind or QUANTITY_BY_UNIT.get(unit, "channel")
    return Coordinates(f"{quantity} ({unit})" if unit else quantity, values)


def _parse_names(names: Sequence[str]) -> tuple[Array, str] | None:
    """Return the number in each name and their common unit, or None if the names do not form a scale.

    A band gives its centre. The numbers must rise or fall throughout, since a curve would otherwise double back.
    """
    centres = []
    units = set()
    for name in names:
        match = NUMERIC_NAME.fullmatch(name)
        if match is None:
            return None
        start = float(match["start"])
        stop = float(match["stop"] or start)
        centres.append((start + stop) / 2)
        units.add(match["unit"] or "")
    steps = np.diff(centres)
    is_monotonic = (steps > 0).all() or (steps < 0).all()
    if len(units) != 1 or not is_monotonic:
        return None
    return np.array(centres), units.pop()
