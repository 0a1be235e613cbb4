"""How an image was acquired: the optics of its channels, and when and where each plane was recorded.

File readers attach this metadata to a `Stack`, and writers copy it into the result's file. In between, axes may be
renamed, reordered or merged, so `get_acquisition` adapts the metadata to the stack's present axes. The metadata holds
only numbers and the instrument's own terms, so it names no person.
"""

from __future__ import annotations

import itertools
import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from napari_esure.data.array_types import Array
from napari_esure.data.optics import Optics, get_optics, with_optics
from napari_esure.data.stack import Stack

MICROMETRE = "µm"
STAGE_JITTER = 1.0  # µm; readings of the stage that differ by at most this count as one position (a judgement)

# The quantities that are logged for each plane, each with a tolerance in its own unit. When planes are merged into
# one, as repeated exposures are, a quantity is kept only if the planes agree on it within that tolerance.
MERGE_TOLERANCES = {
    "time": 0.0,  # seconds since the acquisition began
    "exposure": 0.0,  # seconds
    "x": STAGE_JITTER,  # x, y and z are the stage's position
    "y": STAGE_JITTER,
    "z": STAGE_JITTER,
    "stage_z": STAGE_JITTER,  # z of the stack as a whole, where a file does not give that of each plane
}


@dataclass(frozen=True, eq=False)
class PlaneLog:
    """The times and stage positions of an image's planes.

    Attributes
    ----------
    axes : str
        The letters of the axes along which the image has several planes, such as "TC". Y, X and S (the samples of a
        colour pixel) are never among them.
    shape : tuple of int
        The lengths of those axes.
    values : mapping
        An array of that shape for each known quantity in `MERGE_TOLERANCES`, with NaN for a plane that lacks it.
    unit : str
        The unit of the stage positions: µm, or OME's "reference frame" if the file does not say.
    """

    axes: str = ""
    shape: tuple[int, ...] = ()
    values: Mapping[str, Array] = field(default_factory=dict)
    unit: str = MICROMETRE

    @classmethod
    def from_values(
        cls, axes: Sequence[str], shape: Sequence[int], values: Mapping[str, Any], unit: str = MICROMETRE
    ) -> PlaneLog:
        """Make a log for an image with these axes, from values that broadcast to its planes.

        Quantities that are None or all NaN are left out.
        """
        logged_axes = _find_logged_axes(axes, shape)
        log_shape = tuple(shape[position] for position in logged_axes)
        broadcast_shape = [size if position in logged_axes else 1 for position, size in enumerate(shape)]
        arrays = {}
        for name in MERGE_TOLERANCES:
            array = np.asarray(values.get(name), float)
            if np.isfinite(array).any():
                arrays[name] = np.broadcast_to(array, broadcast_shape).reshape(log_shape)
        return cls("".join(axes[position] for position in logged_axes), log_shape, arrays, unit)

    def adapt_to_axes(self, axes: str, shape: Sequence[int]) -> PlaneLog:
        """Return what still holds of the log once the image's axes have been renamed, reordered or merged away."""
        empty = PlaneLog.from_values(axes, shape, {})
        if empty.shape == self.shape:  # the axes were at most renamed
            return replace(self, axes=empty.axes)
        # Find each way to choose and order the log's axes that gives the image's letters and lengths.
        matches = [
            order
            for order in itertools.permutations(range(len(self.shape)), len(empty.shape))
            if tuple(self.shape[position] for position in order) == empty.shape
            and "".join(self.axes[position] for position in order) == empty.axes
        ]
        if len(matches) == 1:
            return self.keep_axes(matches[0])
        if len(empty.shape) < len(self.shape):  # an axis is gone, and it is not clear which
            return PlaneLog.from_values(empty.axes, empty.shape, self.keep_axes(()).values, self.unit)
        return empty  # the image has planes that were not logged

    def take(self, axis: str, index: int) -> PlaneLog:
        """Return the log of the planes at one index along an axis."""
        if axis not in self.axes:
            return self
        position = self.axes.index(axis)
        values = {name: array.take(index, position) for name, array in self.values.items()}
        return PlaneLog.from_values(
            self.axes.replace(axis, "", 1), np.delete(self.shape, position).tolist(), values, self.unit
        )

    def keep_axes(self, positions: Sequence[int]) -> PlaneLog:
        """Keep the axes at these positions, in this order. A quantity that varies along the other axes is dropped."""
        shape = tuple(self.shape[position] for position in positions)
        values = {}
        for name, array in self.values.items():
            merged = np.moveaxis(array, positions, range(len(positions))).reshape(*shape, -1)
            if (np.ptp(merged, axis=-1) <= MERGE_TOLERANCES[name]).all():
                values[name] = np.median(merged, axis=-1)
        return PlaneLog("".join(self.axes[position] for position in positions), shape, values, self.unit)


@dataclass(frozen=True, eq=False)
class Acquisition:
    """The metadata of an acquisition. As a boolean, it is false if nothing is known.

    Attributes
    ----------
    optics : sequence of Optics
        The light path of each channel.
    planes : PlaneLog
        The time and the stage position of each plane.
    """

    optics: Sequence[Optics] = ()
    planes: PlaneLog = field(default_factory=PlaneLog)

    def __bool__(self) -> bool:
        return bool(self.planes.values) or any(optics.facts for optics in self.optics)

    def take_channel(self, number: int) -> Acquisition:
        """Return the acquisition of one channel."""
        return Acquisition([self.optics[number]], self.planes.take("C", number))


def with_acquisition(stack: Stack, acquisition: Acquisition) -> Stack:
    """Return the stack with this acquisition in its extras."""
    stack = with_optics(stack, acquisition.optics)
    return replace(stack, extras={**stack.extras, "plane_log": acquisition.planes})


def get_acquisition(stack: Stack) -> Acquisition:
    """Return the acquisition of a stack, adapted to whatever has become of its axes since it was read."""
    planes: PlaneLog = stack.extras.get("plane_log", PlaneLog())
    return Acquisition(get_optics(stack), planes.adapt_to_axes(stack.axes, stack.shape))


def with_joined_acquisition(whole: Stack, parts: Sequence[Stack], axes: str, shape: Sequence[int]) -> Stack:
    """Return a stack that was joined from smaller ones, with their acquisitions joined in the same way.

    Parameters
    ----------
    whole : Stack
        The joined stack.
    parts : sequence of Stack
        What it was joined from, such as the files of a series, in row-major order.
    axes : str
        The letters of the new axes, along which the parts lie.
    shape : sequence of int
        The lengths of the new axes.
    """
    acquisitions = [get_acquisition(part) for part in parts]
    optics = acquisitions[0].optics
    if "C" in axes:  # each channel gets the optics of its first part
        parts_by_channel = np.moveaxis(np.arange(len(parts)).reshape(shape), axes.index("C"), 0)
        optics = [acquisitions[np.ravel(numbers)[0]].optics[0] for numbers in parts_by_channel]

    logs = [acquisition.planes for acquisition in acquisitions]
    first = logs[0]
    values = {
        name: np.reshape([log.values[name] for log in logs], (*shape, *first.shape))
        for name in first.values
        if all(name in log.values and log.unit == first.unit for log in logs)
    }
    planes = PlaneLog.from_values(axes + first.axes, (*shape, *first.shape), values, first.unit)
    # The new axes need not come first: channels that napari showed as separate layers go back to the file's C axis.
    if not whole.axes.startswith(axes):
        order = sorted(range(len(planes.axes)), key=lambda position: whole.axes.find(planes.axes[position]))
        planes = planes.keep_axes(order)
    return with_acquisition(whole, Acquisition(optics, planes))


def dump_acquisition(stack: Stack, order: Sequence[int]) -> str:
    """Return the stack's acquisition as JSON, or "" if nothing is known.

    `order` gives, for each axis of the file that is written, its position in the stack.
    """
    acquisition = get_acquisition(stack)
    if not acquisition:
        return ""
    logged_axes = _find_logged_axes(stack.axes, stack.shape)
    planes = acquisition.planes.keep_axes([logged_axes.index(axis) for axis in order if axis in logged_axes])
    values = {name: _to_compact_lists(array) for name, array in planes.values.items()}
    return json.dumps(
        {
            "channels": [optics.facts for optics in acquisition.optics],
            "planes": {"axes": planes.axes, "shape": planes.shape, "unit": planes.unit, "values": values},
        }
    )


def load_acquisition(text: str) -> Acquisition:
    """Read what `dump_acquisition` wrote."""
    stored = json.loads(text)
    planes = stored["planes"]
    log = PlaneLog.from_values(planes["axes"], planes["shape"], planes["values"], planes["unit"])
    return Acquisition([Optics.from_metadata(**facts) for facts in stored["channels"]], log)


def _find_logged_axes(axes: Sequence[str], shape: Sequence[int]) -> list[int]:
    """Return the positions of the axes along which an image has several planes."""
    return [position for position, axis in enumerate(axes) if axis not in "YXS" and shape[position] > 1]


def _to_compact_lists(array: Array) -> Any:
    """Return nested lists with None for NaN, and with one entry along any axis that the values do not vary along."""
    for axis in range(array.ndim):
        first = array.take([0], axis)
        if (array == first).all():
            array = first
    return np.where(np.isfinite(array), array, np.array(None)).tolist()
