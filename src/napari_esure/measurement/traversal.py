"""Going through the planes of a stack, and turning the sums of each time point and channel into rows."""

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from napari_esure.analysis.result import ChannelAnalysis
from napari_esure.data.acquisition import get_acquisition
from napari_esure.data.channel import GRID_AXES, Index, replace_coordinate
from napari_esure.data.stack import WHOLE_PLANE, Stack
from napari_esure.measurement.meter import Meter
from napari_esure.measurement.regions import Footprints, Regions
from napari_esure.measurement.sums import VolumeSums
from napari_esure.measurement.table import Table, make_rows
from napari_esure.measurement.variance import measure_plane_correlations


class Traversal:
    """The way through a stack: by time point, then by channel, and then through the planes of a volume.

    Attributes
    ----------
    depth_axis : int or None
        The axis of the grid along which regions are volumes, if they are.
    """

    def __init__(self, raw: Stack, regions: Regions, meters: Sequence[Meter]) -> None:
        self._raw = raw
        self._whole = replace(meters[0].analysis.channel, part=None)
        self._footprints = Footprints(regions, self._whole.plane_shape)
        self._planes = get_acquisition(raw).planes
        # A channel whose noise changes between planes has several meters, which are next to each other.
        by_position = itertools.groupby(meters, lambda meter: meter.analysis.channel.position)
        self._meters_by_channel = [list(group) for _, group in by_position]

        stack_axes = [axis for axis, letter in enumerate(raw.axes) if letter in GRID_AXES]
        varying = [number for number, axis in enumerate(stack_axes) if axis in regions.varying_axes]
        self.depth_axis = next((axis for axis in varying if self._whole.grid_axes[axis] == "Z"), None)
        self._changing_axes = [axis for axis in varying if axis != self.depth_axis]

    def measure_planes(self) -> Iterator[tuple[float, Table | None]]:
        """Yield after each plane the fraction that is done, and any rows that it completes."""
        grid = self._whole.grid
        total_planes = math.prod(grid) * len(self._meters_by_channel)
        correlations = [self._measure_correlations(meters) for meters in self._meters_by_channel]
        done = 0
        for start in np.ndindex(*(grid if self.depth_axis is None else replace_coordinate(grid, self.depth_axis, 1))):
            if self._changing_axes:  # other regions begin
                self._footprints.forget()
            for meters, channel_correlations in zip(self._meters_by_channel, correlations, strict=True):
                volume = VolumeSums(channel_correlations)
                for index in self._list_volume(start):
                    meter, own_index = _find_meter(meters, index)
                    volume.add_plane(meter.sum_plane(own_index, self._footprints))
                    done += 1
                    yield done / total_planes, None
                if volume.total is not None:
                    place = self._describe_place(meter.analysis, start)
                    noise = max((each.analysis.noise[0] for each in meters), key=lambda model: model.sigma)
                    yield done / total_planes, make_rows(volume.total, place, noise)

    def _list_volume(self, start: Index) -> list[Index]:
        if self.depth_axis is None:
            return [start]
        return [replace_coordinate(start, self.depth_axis, z) for z in range(self._whole.grid[self.depth_axis])]

    def _measure_correlations(self, meters: Sequence[Meter]) -> list[float]:
        if self.depth_axis is None:
            return []
        return measure_plane_correlations(replace(meters[0].analysis.channel, part=None), self.depth_axis)

    def _describe_place(self, analysis: ChannelAnalysis, index: Index) -> dict[str, object]:
        """Return the columns that say which channel and which planes some rows are of."""
        channel = replace(analysis.channel, part=None)
        coordinates = {"t": 0}
        for axis, letter in enumerate(channel.grid_axes):
            if axis != self.depth_axis and channel.grid[axis] > 1:
                earlier = channel.grid_axes[:axis].count(letter)  # only Q can occur twice
                coordinates[f"{letter.lower()}{earlier or ''}"] = index[axis]

        time = coordinates["t"] * self._raw.scale.get("T", np.nan)
        if "time" in self._planes.values:
            key = zip(self._raw.axes, self._raw.shape, channel.key(index, WHOLE_PLANE), strict=True)
            logged_index = tuple(part for letter, size, part in key if letter not in "YXS" and size > 1)
            time = float(self._planes.values["time"][logged_index])
        return {"channel": channel.position, "channel_name": channel.name, **coordinates, "time": time}


def _find_meter(meters: Sequence[Meter], index: Index) -> tuple[Meter, Index]:
    """Return that of a channel's meters which has a plane of the stack, and the plane's index in its own grid."""
    for meter in meters:
        places = list(zip(meter.analysis.channel.ranges, index, strict=True))
        if all(position in planes for planes, position in places):
            return meter, tuple(planes.index(position) for planes, position in places)
    raise AssertionError(f"No analysis covers the plane {index}.")
