"""Nikon ND2."""

import math
import struct
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from napari_esure.data.acquisition import Acquisition, with_acquisition
from napari_esure.data.array_types import Array, Key
from napari_esure.data.lazy import stack_lazily
from napari_esure.data.stack import Stack
from napari_esure.errors import InputError
from napari_esure.io.binary import bytes_at, fields_at, starts_with
from napari_esure.io.colours import with_colours
from napari_esure.io.common import Entry, import_optional, known_axes
from napari_esure.io.formats.nd2.acquisition import read_optics, read_planes
from napari_esure.io.handles import Handle
from napari_esure.io.limits import check_fits
from napari_esure.io.scans import as_planes

# As in the source of nd2. A file ends with a signature, and the position of the map of its chunks.
MAGIC, SIGNATURE = b"\xda\xce\xbe\x0a", b"ND2 CHUNK MAP SIGNATURE 0000001!"
LEGACY_MAGIC, LEGACY_SIGNATURE = b"\0\0\0\x0c", b"LABORATORY IMAGING ND BOX MAP 00"
TRAILER = struct.Struct("<32sQ")
CHUNK_HEADER = struct.Struct("<4xIQ")  # the lengths of its name and of its data
MAP_ENTRY = struct.Struct("<Q8x")  # after the chunk's name, which ends with "!": its position
FRAME = b"ImageDataSeq|"  # the name of a frame's chunk, before its number
FRAME_HEADER = 4096  # bytes of a frame's chunk before its pixels


def entries(path: Path) -> list[Entry]:
    handle = Handle(partial(import_optional("nd2").ND2File, path.absolute()))
    chunks = _map_chunks(path)
    try:
        with handle() as file:
            stack = _load(path, file, handle, chunks)
    finally:
        handle.close()
    return [Entry("", stack.shape, lambda: stack)]


def _load(path: Path, file: Any, handle: Handle, chunks: dict[bytes, int] | None) -> Stack:
    loops = {axis: size for axis, size in file.sizes.items() if axis not in tuple("CYXS")}
    frame = tuple(file.sizes.get(axis, 1) for axis in "CYXS")
    _check_frames(path, file.attributes, math.prod(loops.values()), chunks)
    if file.attributes.compressionType == "lossless":
        check_fits(f"Each frame of {path.name}", frame, file.dtype.itemsize)

    def read(number: int, key: Key) -> Array:
        with handle() as file:
            if number % 64 == 63:  # the library maps the file, and pages that were read would stay in memory
                file.close()
                file.open()
            pixels: Array = file.read_frame(number).reshape(frame)[key].copy()
        return pixels

    channels = file.metadata.channels or []
    calibrated = channels[0].volume.axesCalibrated if channels else (False,) * 3
    scale = {axis: size for axis, size, known in zip("XYZ", file.voxel_size(), calibrated, strict=True) if known}
    phases = _phases(file) if "T" in loops else []
    if phases:
        scale["T"] = _interval_ms(file, loops, *phases[0]) / 1000
    uneven = len({phase.periodMs for phase, _ in phases}) > 1
    stack = Stack(
        stack_lazily(tuple(loops.values()), frame, file.dtype, read),
        known_axes([*loops, *"CYXS"]),
        scale,
        tuple(channel.channel.name for channel in channels),
        path.name,
        remarks=(f"The phases of {path.name} have different intervals; that of the first is used.",) * uneven,
    )
    stack = with_colours(as_planes(stack), (each.channel.color.as_hex() for each in channels))
    planes = read_planes(file, loops, partial(_read_numbers, path, chunks or {}))
    return with_acquisition(stack, Acquisition([read_optics(channel) for channel in channels], planes))


def _phases(file: Any) -> list[tuple[Any, int]]:
    """The settings of each phase of the time series, and its number of time points."""
    for loop in file.experiment:
        if loop.type == "TimeLoop":
            return [(loop.parameters, loop.count)]
        if loop.type == "NETimeLoop":
            return [(period, period.count) for period in loop.parameters.periods]
    return []


def _interval_ms(file: Any, loops: dict[str, int], phase: Any, count: int) -> float:
    """With "no delay" the set period is 0. The file then has the measured average, or at least the frames' times."""
    for period in (phase.periodMs, phase.periodDiff.avg if phase.periodDiff else 0):
        if period > 0:
            return float(period)
    frames = math.prod(list(loops.values())[list(loops).index("T") + 1 :])  # of one time point
    with suppress(IndexError, AttributeError):  # no times were kept, or they are in a legacy file's own form
        first, last = (file.frame_metadata(t * frames).channels[0].time.relativeTimeMs for t in (0, count - 1))
        return float(last - first) / max(count - 1, 1)
    return 0.0


def _map_chunks(path: Path) -> dict[bytes, int] | None:
    """Read the position of each chunk by its name, which the library does not expose. A legacy file gives None."""
    modern = starts_with(path, MAGIC)
    if not modern and not starts_with(path, LEGACY_MAGIC):
        return None  # the library says what it is not
    signature, position = fields_at(path, max(path.stat().st_size - TRAILER.size, 0), TRAILER.format)
    if signature != (SIGNATURE if modern else LEGACY_SIGNATURE):
        raise InputError(f"{path} is cut short or still being written: it lacks the map that ends an ND2 file.")
    if not modern:
        return None
    listing = _read_chunk(path, position)
    chunks = {}
    at = 0
    while not listing.startswith(SIGNATURE, at):
        end = listing.index(b"!", at)
        chunks[listing[at:end]] = MAP_ENTRY.unpack_from(listing, end + 1)[0]
        at = end + 1 + MAP_ENTRY.size
    return chunks


def _read_chunk(path: Path, position: int) -> bytes:
    name_length, length = fields_at(path, position, CHUNK_HEADER.format)
    return bytes_at(path, position + CHUNK_HEADER.size + name_length, length)


def _read_numbers(path: Path, chunks: dict[bytes, int], name: bytes) -> Array:
    data = _read_chunk(path, chunks[name]) if name in chunks else b""
    return np.frombuffer(data, "<f8", len(data) // 8)


def _check_frames(path: Path, attributes: Any, expected: int, chunks: dict[bytes, int] | None) -> None:
    """The library gives zeros for a frame that was never acquired, or that runs past the file's end."""
    found = attributes.sequenceCount
    if chunks is not None:
        positions = {int(name.removeprefix(FRAME)): at for name, at in chunks.items() if name.startswith(FRAME)}
        size = 0 if attributes.compressionType == "lossless" else attributes.heightPx * attributes.widthBytes
        last = path.stat().st_size - FRAME_HEADER - size
        found = sum(number < expected and position <= last for number, position in positions.items())
    if found < expected:
        raise InputError(f"{path} is incomplete: it has {found} of its {expected} frames.")
