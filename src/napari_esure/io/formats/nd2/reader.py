"""Open a Nikon ND2 file through the nd2 library, with its calibration, channels and acquisition.

The file is a sequence of frames, each of which holds all channels of one plane. The frames were taken in nested loops,
such as over time (T), stage points (P) and depth (Z), and each loop becomes an axis. Frames are read only when needed.
"""

import math
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from napari_esure.data.acquisition import Acquisition, with_acquisition
from napari_esure.data.array_types import Array, Key, Sliceable
from napari_esure.data.lazy import stack_lazily
from napari_esure.data.stack import Stack
from napari_esure.errors import InputError
from napari_esure.io.colours import with_colours
from napari_esure.io.common import Entry, import_optional, to_stack_axes
from napari_esure.io.formats.nd2.acquisition import MILLISECONDS_PER_SECOND, read_optics, read_plane_log
from napari_esure.io.formats.nd2.chunks import ChunkMap, count_stored_frames, read_chunk_map, read_chunk_numbers
from napari_esure.io.handles import Handle
from napari_esure.io.limits import check_fits
from napari_esure.io.scans import as_planes

FRAME_AXES = ("C", "Y", "X", "S")  # the axes within one frame; S is red, green and blue
# The library maps the file, and the pages that were read stay in memory until it is closed. So the file is closed and
# opened again once in this many frames. The value is empirical: a smaller one holds less memory, and spends more time
# in reopening.
FRAMES_PER_REOPENING = 64


class _Phase(NamedTuple):
    """A part of a time series that has one interval: the library's settings for it, and its number of time points."""

    settings: Any
    time_points: int


def list_entries(path: Path) -> list[Entry]:
    """List the one image of an ND2 file."""
    handle = Handle(partial(import_optional("nd2").ND2File, path.absolute()))
    chunks = read_chunk_map(path)
    try:
        with handle() as file:
            stack = _load(path, file, handle, chunks)
    finally:
        handle.close()
    return [Entry("", stack.shape, lambda: stack)]


def _load(path: Path, file: Any, handle: Handle, chunks: ChunkMap | None) -> Stack:
    """Describe the open `file` as a stack, whose pixels are read later through `handle`, which reopens the file.

    `chunks` gives the position of each of the file's chunks. It is None for a legacy file, whose map is not read.
    """
    loops = {axis: size for axis, size in file.sizes.items() if axis not in FRAME_AXES}
    _check_complete(path, file.attributes, math.prod(loops.values()), chunks)
    pixels = _open_frames(path, file, handle, loops)

    channels = file.metadata.channels or []
    scale = _read_voxel_size(file, channels)
    phases = _list_phases(file) if "T" in loops else []
    if phases:
        scale["T"] = _read_interval_ms(file, loops, phases[0]) / MILLISECONDS_PER_SECOND
    remarks = []
    if len({phase.settings.periodMs for phase in phases}) > 1:
        remarks.append(f"The phases of {path.name} have different intervals; that of the first is used.")

    stack = Stack(
        pixels,
        axes=to_stack_axes([*loops, *FRAME_AXES]),
        scale=scale,
        channels=tuple(channel.channel.name for channel in channels),
        name=path.name,
        remarks=tuple(remarks),
    )
    # `as_planes` drops the axes of length 1, and gives a line scan another axis as its Y.
    stack = with_colours(as_planes(stack), (channel.channel.color.as_hex() for channel in channels))
    plane_log = read_plane_log(file, loops, partial(read_chunk_numbers, path, chunks or {}))
    return with_acquisition(stack, Acquisition([read_optics(channel) for channel in channels], plane_log))


def _check_complete(path: Path, attributes: Any, expected: int, chunks: ChunkMap | None) -> None:
    """Refuse a file whose frames were not all acquired, or run past its end. The library would give zeros for them.

    For a legacy file `chunks` is None, and the header's own count of frames is trusted.
    """
    if chunks is None:
        found = attributes.sequenceCount
    else:
        is_compressed = attributes.compressionType == "lossless"  # the size of a frame is then not known
        frame_size = 0 if is_compressed else attributes.heightPx * attributes.widthBytes
        found = count_stored_frames(path, chunks, expected, frame_size)
    if found < expected:
        raise InputError(f"{path} is incomplete: it has {found} of its {expected} frames.")


def _open_frames(path: Path, file: Any, handle: Handle, loops: dict[str, int]) -> Sliceable:
    """Return a lazy array with an axis for each loop, and then `FRAME_AXES`."""
    frame_shape = tuple(file.sizes.get(axis, 1) for axis in FRAME_AXES)
    if file.attributes.compressionType == "lossless":
        check_fits(f"Each frame of {path.name}", frame_shape, file.dtype.itemsize)

    def read_frame(number: int, key: Key) -> Array:
        with handle() as open_file:
            if (number + 1) % FRAMES_PER_REOPENING == 0:
                open_file.close()
                open_file.open()
            pixels: Array = open_file.read_frame(number).reshape(frame_shape)[key].copy()
        return pixels

    return stack_lazily(tuple(loops.values()), frame_shape, file.dtype, read_frame)


def _read_voxel_size(file: Any, channels: list[Any]) -> dict[str, float]:
    """Return the step in micrometres along those of X, Y and Z that the file marks as calibrated."""
    if not channels:
        return {}
    axes = zip("XYZ", file.voxel_size(), channels[0].volume.axesCalibrated, strict=True)
    return {axis: size for axis, size, is_calibrated in axes if is_calibrated}


def _list_phases(file: Any) -> list[_Phase]:
    for loop in file.experiment:
        if loop.type == "TimeLoop":
            return [_Phase(loop.parameters, loop.count)]
        if loop.type == "NETimeLoop":  # a time series that is not equidistant
            return [_Phase(period, period.count) for period in loop.parameters.periods]
    return []


def _read_interval_ms(file: Any, loops: dict[str, int], phase: _Phase) -> float:
    """Return the milliseconds between the time points of the first phase, or 0 if they are not known.

    With "no delay" the set period is 0. The file then has the measured average, or at least the frames' times.
    """
    settings = phase.settings
    if settings.periodMs > 0:
        return float(settings.periodMs)
    if settings.periodDiff and settings.periodDiff.avg > 0:
        return float(settings.periodDiff.avg)

    inner_loop_sizes = list(loops.values())[list(loops).index("T") + 1 :]
    last_frame = (phase.time_points - 1) * math.prod(inner_loop_sizes)
    with suppress(IndexError, AttributeError):  # no times were kept, or they are in a legacy file's own form
        first_time = file.frame_metadata(0).channels[0].time.relativeTimeMs
        last_time = file.frame_metadata(last_frame).channels[0].time.relativeTimeMs
        return float(last_time - first_time) / max(phase.time_points - 1, 1)
    return 0.0
