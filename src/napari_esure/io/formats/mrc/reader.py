"""Open an MRC file of electron microscopy as an image, a series of images, a volume or a series of volumes.

The pixels are nz sections of ny rows of nx columns. What the sections are follows from the header's space group (ispg),
from its number of sections in one volume (mz), and from the file's suffix.
"""

import math
from pathlib import Path
from typing import Any

import numpy as np

from napari_esure.data.stack import Stack
from napari_esure.errors import InputError
from napari_esure.io.binary import read_bytes_at
from napari_esure.io.common import Entry, import_optional
from napari_esure.io.formats.mrc.header import (
    BYTE_MODE,
    HALF_BYTES_FLAG,
    HEADER_SIZE,
    IMOD_STAMP,
    MODES,
    SIGNED_BYTES_FLAG,
    ByteOrder,
    Source,
    get_machine_stamp,
    read_axis_order,
    read_voxel_size,
    view_header,
    view_imod_fields,
)
from napari_esure.io.raw import RawArray
from napari_esure.io.records import with_stated_record

BYTE_ORDERS: tuple[ByteOrder, ...] = ("<", ">")  # little-endian is first, and so wins a tie
# The axis along the sections of a file with such a suffix, whatever its header says. IMOD's tilt series are read as
# time (T), and RELION's particles as unrelated images (Q).
SERIES_AXES_BY_SUFFIX = {".st": "T", ".mrcs": "Q"}


def list_entries(path: Path) -> list[Entry]:
    """List the one image of an MRC file."""
    import_optional("mrcfile")  # so that its absence is reported before any fault of the file
    data = read_bytes_at(path, 0, HEADER_SIZE)
    byte_order = _guess_byte_order(data)
    header = view_header(data, byte_order)
    dtype = _read_dtype(path, header, view_imod_fields(data, byte_order)).newbyteorder(byte_order)
    shape, axes = _read_shape_and_axes(path, header)
    extended_size = int(header["nsymbt"])
    pixels = RawArray(path, HEADER_SIZE + extended_size, shape, dtype)
    source = Source(data, read_bytes_at(path, HEADER_SIZE, extended_size), byte_order, axes, shape)
    stack = Stack(pixels, axes, read_voxel_size(header), name=path.name, guessed="T" in axes, extras={"mrc": source})
    stack = with_stated_record(stack, header["label"].tobytes().decode("latin-1"))
    return [Entry("", shape, lambda: stack)]


def _guess_byte_order(data: bytes) -> ByteOrder:
    """Choose the byte order in which the header is most plausible.

    A known mode counts most, then a matching machine stamp, and then the smaller image. The stamp alone would not do,
    since old files have none, and some programs write the wrong one.
    """

    def rank(byte_order: ByteOrder) -> tuple[bool, bool, int]:
        header = view_header(data, byte_order)
        is_mode_unknown = int(header["mode"]) not in MODES
        is_stamp_wrong = header["machst"][0] != get_machine_stamp(byte_order)[0]
        size = math.prod(int(header[key].astype(np.uint32)) for key in ("nx", "ny", "nz"))
        return is_mode_unknown, is_stamp_wrong, size

    return min(BYTE_ORDERS, key=rank)


def _read_dtype(path: Path, header: Any, imod: Any) -> np.dtype[Any]:
    """Return the pixels' type.

    8-bit pixels are unsigned if IMOD's flags say so. In a file without those flags, they are unsigned if the header's
    maximum is too large for a signed byte.
    """
    mode = int(header["mode"])
    if mode not in MODES:
        raise InputError(f"{path} is not an MRC file of a mode that can be read ({', '.join(map(str, MODES))}).")
    if mode != BYTE_MODE:
        return np.dtype(MODES[mode])

    if imod["stamp"] == IMOD_STAMP:
        if imod["flags"] & HALF_BYTES_FLAG:
            raise InputError(f"{path} packs two pixels into each byte, which cannot be read.")
        is_unsigned = not imod["flags"] & SIGNED_BYTES_FLAG
    else:
        is_unsigned = header["dmax"] > np.iinfo(np.int8).max
    return np.dtype(np.uint8 if is_unsigned else np.int8)


def _read_shape_and_axes(path: Path, header: Any) -> tuple[tuple[int, ...], str]:
    """Return the shape and the letters of the axes. A series of volumes lies along Q, an axis of no stated kind."""
    nz = int(header["nz"])
    ny = int(header["ny"])
    nx = int(header["nx"])
    mz = int(header["mz"])
    ispg = int(header["ispg"])
    mrcfile = import_optional("mrcfile")
    is_volume_stack = mrcfile.utils.spacegroup_is_volume_stack(ispg)
    if min(nz, ny, nx) < 0 or (is_volume_stack and (mz < 1 or nz % mz)):
        raise InputError(f"{path} is damaged: its header has nx {nx}, ny {ny}, nz {nz}, mz {mz} and ispg {ispg}.")
    volume_axes = read_axis_order(header) or "ZYX"
    if is_volume_stack:
        return (nz // mz, mz, ny, nx), "Q" + volume_axes

    # Older programs give a volume the space group of a stack of images too, but with an mz of more than 1.
    is_image_stack = ispg == mrcfile.constants.IMAGE_STACK_SPACEGROUP and (mz == 1 or nz == 1)
    if path.suffix.lower() in SERIES_AXES_BY_SUFFIX:
        series_axis = SERIES_AXES_BY_SUFFIX[path.suffix.lower()]
    elif is_image_stack:
        series_axis = "T"
    else:
        return (nz, ny, nx), volume_axes

    plane_axes = volume_axes[1:] if volume_axes[0] == "Z" else "YX"
    if nz > 1:
        return (nz, ny, nx), series_axis + plane_axes
    return (ny, nx), plane_axes
