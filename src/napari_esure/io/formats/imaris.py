"""Read Imaris files (.ims) of version 5.5 and later, as Bitplane's ImarisWriter lays them out.

They are HDF5 files. The group DataSet holds a volume for each time point and channel, which is padded to whole chunks,
and the group DataSetInfo holds the metadata. A file's further images are in DataSet1 and DataSetInfo1, and so on; that
number, or "" for the first image, is called the suffix here. It is not the suffix of the file's name.
"""

import re
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from napari_esure.data.acquisition import Acquisition, with_acquisition
from napari_esure.data.array_types import Array, Key, Sliceable
from napari_esure.data.extras import Extras
from napari_esure.data.lazy import stack_lazily
from napari_esure.data.stack import Stack
from napari_esure.errors import InputError
from napari_esure.io.colours import from_bytes
from napari_esure.io.common import Entry, drop_singletons
from napari_esure.io.formats.hdf5_datasets import as_text, open_dataset
from napari_esure.io.formats.hdf5_sources import open_hdf5
from napari_esure.io.formats.imaris_acquisition import read_optics, read_plane_log, read_times
from napari_esure.io.units import split_calibration

FULL_RESOLUTION = "ResolutionLevel 0"  # the group that is read; the other levels are downsampled copies
UNNAMED_CHANNEL = "(name not specified)"  # what Imaris writes for a channel without a name
# In µm. ImarisWriter gives this size to an image with no stated extent, so it may not be a real calibration.
DEFAULT_VOXEL_SIZE = 1.0


def list_entries(path: Path) -> list[Entry]:
    """List the images of an Imaris file."""
    with open_hdf5(path) as file:
        suffixes = [name.removeprefix("DataSet") for name in file if re.fullmatch(r"DataSet\d*", name)]
        suffixes.sort(key=len)  # so that 10 comes after 9
        shapes = {suffix: _read_shape(path, file, suffix) for suffix in suffixes}
    return [
        Entry("", tuple(size for size in shape if size > 1), partial(_load, path, suffix, shape))
        for suffix, shape in shapes.items()
    ]


def _read_attributes(group: Any) -> dict[str, str]:
    """Return the attributes of a group, which may be None. Imaris stores each as an array of single characters."""
    if group is None:
        return {}
    attributes = {}
    for name, value in group.attrs.items():
        text = as_text(value.tobytes() if isinstance(value, np.ndarray) else value)
        attributes[name] = text.strip("\0 ")
    return attributes


def _read_shape(path: Path, file: Any, suffix: str) -> tuple[int, ...]:
    """Return an image's shape as TCZYX, without the padding to whole chunks."""
    time_points = file.get(f"DataSet{suffix}/{FULL_RESOLUTION}", {})
    first_volume = time_points.get("TimePoint 0/Channel 0")
    if first_volume is None:
        raise InputError(f"{path} is incomplete, or links to a file that is missing: it has no first volume.")
    volume = _read_attributes(first_volume)
    image = _read_attributes(file.get(f"DataSetInfo{suffix}/Image"))
    channel_count = max(len(time_points.get(name, ())) for name in time_points)
    volume_shape = [int(volume.get(f"ImageSize{axis}") or image[axis]) for axis in "ZYX"]
    return len(time_points), channel_count, *volume_shape


def _load(path: Path, suffix: str, shape: tuple[int, ...]) -> Stack:
    time_count, channel_count = shape[:2]
    with open_hdf5(path) as file:
        pixels, files = _open_volumes(path, file, suffix, shape)
        info = file.get(f"DataSetInfo{suffix}", {})
        image = _read_attributes(info.get("Image"))
        time_info = _read_attributes(info.get("TimeInfo"))
        channels = [_read_attributes(info.get(f"Channel {index}")) for index in range(channel_count)]

    # Steps that do not convert to micrometres or seconds are kept with their own units, in `other_steps`.
    scale, other_steps = split_calibration(_read_voxel_size(image, shape))
    seconds = read_times(time_info, time_count)
    if seconds is not None and len(seconds) > 1:
        scale["T"] = float(np.median(np.diff(seconds)))

    extras: Extras = {
        "steps": other_steps,
        "colours": tuple(_read_colour(channel) for channel in channels),
        # A step that equals its entry here is not trusted as a calibration.
        "default_steps": dict.fromkeys("XYZ", DEFAULT_VOXEL_SIZE),
    }
    names = tuple(channel.get("Name", "").replace(UNNAMED_CHANNEL, "") for channel in channels)
    data, axes = drop_singletons(pixels, "TCZYX")
    stack = Stack(data, axes, scale, channels=names, name=path.name, extras=extras, files=files)
    optics = [read_optics(image, channel) for channel in channels]
    return with_acquisition(stack, Acquisition(optics, read_plane_log(image, seconds, shape)))


def _open_volumes(path: Path, file: Any, suffix: str, shape: tuple[int, ...]) -> tuple[Sliceable, tuple[Path, ...]]:
    """Return all of an image's volumes as one lazy array of this TCZYX `shape`, and the files that hold them."""
    volume_shape = shape[2:]
    volumes = []
    files: list[Path] = []
    for time, channel in np.ndindex(shape[:2]):
        route = (f"DataSet{suffix}", FULL_RESOLUTION, f"TimePoint {time}", f"Channel {channel}", "Data")
        dataset = file.get("/".join(route))
        if dataset is None or np.less(dataset.shape, volume_shape).any():
            raise InputError(f"{path} is incomplete: it lacks some or all of TimePoint {time}, Channel {channel}.")
        volume, volume_files = open_dataset(path, file, route)
        volumes.append(volume)
        files += volume_files

    def read_volume(number: int, key: Key) -> Array:
        # Open ends and negative indices are resolved against the true shape, or they would reach into the padding.
        resolved = [range(size)[part] for size, part in zip(volume_shape, key, strict=True)]
        parts = [slice(part.start, part.stop, part.step) if isinstance(part, range) else part for part in resolved]
        return volumes[number][tuple(parts)]

    dtype = np.result_type(*{volume.dtype for volume in volumes})
    return stack_lazily(shape[:2], volume_shape, dtype, read_volume), tuple(dict.fromkeys(files))


def _read_voxel_size(image: dict[str, str], shape: tuple[int, ...]) -> dict[str, tuple[float, str]]:
    """Return the step and its unit along X, Y and Z, which Imaris numbers 0, 1 and 2."""
    sizes = dict(zip("TCZYX", shape, strict=True))
    unit = image.get("Unit", "um")
    return {axis: (_read_extent(image, number) / sizes[axis], unit) for number, axis in enumerate("XYZ")}


def _read_extent(image: dict[str, str], axis_number: int) -> float:
    """Return the distance between the outer faces of the outermost voxels along an axis, or 0 if it is not stated."""
    with suppress(KeyError, ValueError):
        return abs(float(image[f"ExtMax{axis_number}"]) - float(image[f"ExtMin{axis_number}"]))
    return 0.0


def _read_colour(channel: dict[str, str]) -> str | None:
    """Return a channel's "#rrggbb", or None if it is shown through a lookup table or states no colour."""
    with suppress(KeyError, ValueError):
        if channel.get("ColorMode", "BaseColor") == "BaseColor":
            fractions = channel["Color"].split()  # red, green and blue, each from 0 to 1
            return from_bytes(round(255 * float(fraction)) for fraction in fractions)
    return None
