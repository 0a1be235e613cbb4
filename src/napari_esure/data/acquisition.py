"""How an image was acquired: the optics of its channels, and when and where each plane was recorded.

Readers fill it and writers write it. It holds only figures and the instrument's words, so it names no person.
"""

from __future__ import annotations

import itertools
import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from napari_esure.data.array_types import Array
from napari_esure.data.optics import Optics, optics_of, with_optics
from napari_esure.data.stack import Stack

MICROMETRE = "µm"
STAGE_JITTER = 1.0  # µm; readings of a stage that differ by less are one position
# What is logged of a plane, with how far planes may differ in it and still have one value when they are merged.
QUANTITIES = {
    "time": 0.0,  # seconds since the acquisition began
    "exposure": 0.0,  # seconds
    "x": STAGE_JITTER,
    "y": STAGE_JITTER,
    "z": STAGE_JITTER,
    "stage_z": STAGE_JITTER,  # of the stack as a whole, where a file does not give that of each plane
}


@dataclass(frozen=True, eq=False)
class PlaneLog:
    """The times and stage positions of an image's planes.

    Attributes
    ----------
    axes, shape
        The axes that planes lie along, without those of length 1.
    values
        An array of that shape for each known one of `QUANTITIES`, with NaN for a plane that lacks it.
    unit
        That of the positions: µm, or OME's "reference frame" if the file does not say.
    """

    axes: str = ""
    shape: tuple[int, ...] = ()
    values: Mapping[str, Array] = field(default_factory=dict)
    unit: str = MICROMETRE

    @classmethod
    def of(
        cls, axes: Sequence[str], shape: Sequence[int], values: Mapping[str, Any], unit: str = MICROMETRE
    ) -> PlaneLog:
        """Make a log from values that broadcast to `shape`. Those that are None or all NaN are left out."""
        kept = _plane_axes(axes, shape)
        own_shape = tuple(shape[place] for place in kept)
        grid = [size if place in kept else 1 for place, size in enumerate(shape)]
        arrays = {name: np.asarray(values.get(name), float) for name in QUANTITIES}
        known = {
            name: np.broadcast_to(array, grid).reshape(own_shape)
            for name, array in arrays.items()
            if np.isfinite(array).any()
        }
        return cls("".join(axes[place] for place in kept), own_shape, known, unit)

    def fitted(self, axes: str, shape: Sequence[int]) -> PlaneLog:
        """Return what still holds for an image whose axes have been renamed, reordered or merged away."""
        empty = PlaneLog.of(axes, shape, {})
        if empty.shape == self.shape:
            return replace(self, axes=empty.axes)
        matches = [
            places
            for places in itertools.permutations(range(len(self.shape)), len(empty.shape))
            if tuple(self.shape[place] for place in places) == empty.shape
            and "".join(self.axes[place] for place in places) == empty.axes
        ]
        if len(matches) == 1:
            return self.reduced_to(matches[0])
        if len(empty.shape) < len(self.shape):  # an axis is gone, and it is not clear which
            return PlaneLog.of(empty.axes, empty.shape, self.reduced_to(()).values, self.unit)
        return empty  # the image has planes that were not logged

    def take(self, axis: str, index: int) -> PlaneLog:
        """Return the log of the planes at one index along an axis."""
        if axis not in self.axes:
            return self
        place = self.axes.index(axis)
        values = {name: array.take(index, place) for name, array in self.values.items()}
        return PlaneLog.of(self.axes.replace(axis, "", 1), np.delete(self.shape, place).tolist(), values, self.unit)

    def reduced_to(self, places: Sequence[int]) -> PlaneLog:
        """Keep these axes, in this order. A quantity that varies along the others is no longer known."""
        shape = tuple(self.shape[place] for place in places)
        values = {}
        for name, array in self.values.items():
            merged = np.moveaxis(array, places, range(len(places))).reshape(*shape, -1)
            if (np.ptp(merged, axis=-1) <= QUANTITIES[name]).all():
                values[name] = np.median(merged, axis=-1)
        return PlaneLog("".join(self.axes[place] for place in places), shape, values, self.unit)


@dataclass(frozen=True, eq=False)
class Acquisition:
    """The optics of each channel, and the log of the planes."""

    optics: Sequence[Optics] = ()
    planes: PlaneLog = field(default_factory=PlaneLog)

    def __bool__(self) -> bool:
        return bool(self.planes.values) or any(optics.facts for optics in self.optics)

    def channel(self, number: int) -> Acquisition:
        """Return the acquisition of one channel."""
        return Acquisition([self.optics[number]], self.planes.take("C", number))


def with_acquisition(stack: Stack, acquisition: Acquisition) -> Stack:
    stack = with_optics(stack, acquisition.optics)
    return replace(stack, extras={**stack.extras, "plane_log": acquisition.planes})


def acquisition_of(stack: Stack) -> Acquisition:
    """Return what holds for the stack as it is now, whatever has become of its axes since it was read."""
    planes: PlaneLog = stack.extras.get("plane_log", PlaneLog())
    return Acquisition(optics_of(stack), planes.fitted(stack.axes, stack.shape))


def with_joined_acquisition(whole: Stack, parts: Sequence[Stack], axes: str, shape: Sequence[int]) -> Stack:
    """Give a stack the acquisitions of its parts, which lie in row-major order along new `axes` of this `shape`."""
    acquisitions = [acquisition_of(part) for part in parts]
    optics = acquisitions[0].optics
    if "C" in axes:
        numbers = np.moveaxis(np.arange(len(parts)).reshape(shape), axes.index("C"), 0)
        optics = [acquisitions[np.ravel(of_channel)[0]].optics[0] for of_channel in numbers]

    logs = [acquisition.planes for acquisition in acquisitions]
    first = logs[0]
    values = {
        name: np.reshape([log.values[name] for log in logs], (*shape, *first.shape))
        for name in first.values
        if all(name in log.values and log.unit == first.unit for log in logs)
    }
    planes = PlaneLog.of(axes + first.axes, (*shape, *first.shape), values, first.unit)
    if not whole.axes.startswith(axes):  # the channels of a composite are back in their old place
        planes = planes.reduced_to(sorted(range(len(planes.axes)), key=lambda at: whole.axes.find(planes.axes[at])))
    return with_acquisition(whole, Acquisition(optics, planes))


def dump_acquisition(stack: Stack, order: Sequence[int]) -> str:
    """Return JSON for a file that has the stack's axes in this order, or "" if nothing is known."""
    acquisition = acquisition_of(stack)
    if not acquisition:
        return ""
    logged = _plane_axes(stack.axes, stack.shape)
    planes = acquisition.planes.reduced_to([logged.index(place) for place in order if place in logged])
    values = {name: _compact(array) for name, array in planes.values.items()}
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
    log = PlaneLog.of(planes["axes"], planes["shape"], planes["values"], planes["unit"])
    return Acquisition([Optics.stated(**facts) for facts in stored["channels"]], log)


def _plane_axes(axes: Sequence[str], shape: Sequence[int]) -> list[int]:
    """Return the places of the axes along which an image has several planes."""
    return [place for place, axis in enumerate(axes) if axis not in "YXS" and shape[place] > 1]


def _compact(array: Array) -> Any:
    """Return nested lists with None for NaN, and with one entry along any axis that the values do not vary along."""
    for axis in range(array.ndim):
        first = array.take([0], axis)
        if (array == first).all():
            array = first
    return np.where(np.isfinite(array), array, np.array(None)).tolist()
