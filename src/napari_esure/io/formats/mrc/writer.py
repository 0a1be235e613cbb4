"""Write a result as an MRC file of electron microscopy.

A result with the shape of an MRC input keeps that file's headers, and so its origin and any tilt angles. Any other
result gets a new header. The fields have the names that the MRC2014 standard gives them.

`like` is the stack whose shape, axes and calibration the file is to have. A `Source` holds the headers to start from,
which are either the input's or new.
"""

import json
import math
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from napari_esure.data.array_types import Array, Writable
from napari_esure.data.axes import order_ending_in
from napari_esure.data.stack import Stack
from napari_esure.io.common import TransposingWriter, import_optional
from napari_esure.io.formats.mrc.header import (
    BYTE_MODE,
    HEADER_SIZE,
    IMOD_STAMP,
    MICROMETRES_PER_ANGSTROM,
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

# These follow MRC2014.
FORMAT_VERSION = 20141  # for the field nversion: the standard's year, and then its revision
MAX_LABELS = 10  # lines of text in the header
LABEL_LENGTH = 80  # characters in each of those lines
UNDETERMINED_STATISTICS = (0, -1, -2, -1)  # impossible values of dmin, dmax, dmean and rms, which mark them as unknown

# The mode for each type that can be written. Signed and unsigned bytes share one, and IMOD's flag tells them apart.
MODES_BY_DTYPE = {np.dtype(code): mode for mode, code in MODES.items()} | {np.dtype(np.uint8): BYTE_MODE}
# In an extended header from the program SerialEM, each bit that is set in nreal says that every section has a certain
# item, such as its tilt angle. These are the items' sizes in bytes, from the lowest bit.
SERIALEM_ITEM_SIZES = (2, 6, 4, 2, 2, 4, 2, 4, 2, 4, 2)
STATISTICS_CHUNK_SIZE = 2**20  # values that are read at once for the header's statistics: 8 MB in double precision


def explain_unsupported(like: Stack, dtype: np.dtype[Any]) -> str | None:
    """Return why an MRC file cannot hold a result like this stack, or None if it can."""
    series_axes = [axis for axis in like.axes if axis not in "ZYX"]
    has_channels = "C" in like.axes or "S" in like.axes
    if len(series_axes) > 1 or has_channels or dtype not in MODES_BY_DTYPE:
        return f"MRC holds one series of images or volumes, of one channel, and the result is {like.axes} of {dtype}"
    return None


@contextmanager
def create(path: Path, like: Stack, dtype: np.dtype[Any], record: str) -> Iterator[Writable]:
    """Create a file like this stack, and yield its array to be filled. The header gets the pixels' statistics on exit.

    `record`, the text that says how the result was made, goes into the header's labels.
    """
    source, axis_order = _choose_source(like)
    data = bytearray(source.header)
    header = view_header(data, source.byte_order)
    imod = view_imod_fields(data, source.byte_order)
    _set_standard_fields(header, source.byte_order)
    _set_pixel_type(header, imod, dtype)
    _set_voxel_size(header, like)
    _set_extended_header_type(header, imod)
    _set_labels(header, record)
    path.write_bytes(data + source.extended_header)

    pixels_start = HEADER_SIZE + len(source.extended_header)
    pixel_count = math.prod(source.shape)
    stored_dtype = dtype.newbyteorder(source.byte_order)
    with path.open("r+b") as file:
        file.truncate(pixels_start + pixel_count * stored_dtype.itemsize)
    yield TransposingWriter(RawArray(path, pixels_start, source.shape, stored_dtype).allocate(), axis_order)

    statistics = _measure_statistics(RawArray(path, pixels_start, (pixel_count,), stored_dtype))
    header["dmin"], header["dmax"], header["dmean"], header["rms"] = statistics
    if stored_dtype == np.uint8 and header["dmax"] > np.iinfo(np.int8).max:
        header["nversion"] = 0  # MRC2014 has only signed bytes, so the file must not claim to follow it
    with path.open("r+b") as file:
        file.write(data)


def _choose_source(like: Stack) -> tuple[Source, list[int]]:
    """Return the input's headers if they fit the stack, or else new ones; and the order to store its axes in."""
    source: Source | None = like.extras.get("mrc")
    if source is not None:
        has_same_axes = sorted(source.axes) == sorted(like.axes)
        order = order_ending_in(source.axes if has_same_axes else "ZYX", like.axes)
        has_same_shape = source.shape == tuple(like.shape[index] for index in order)
        # If the user has renamed the axes, the header's axis order is only safe to keep where it is the usual one.
        if has_same_shape and (has_same_axes or source.axes.endswith("YX")):
            return source, order
    order = order_ending_in("ZYX", like.axes)
    shape = tuple(like.shape[index] for index in order)
    return _make_source(shape, has_depth="Z" in like.axes, previous=source), order


def _make_source(shape: tuple[int, ...], *, has_depth: bool, previous: Source | None) -> Source:
    """Make a header with no calibration. Only the origin is copied from the input's header, `previous`."""
    data = bytearray(HEADER_SIZE)
    header = view_header(data, "<")
    header["nx"] = header["mx"] = shape[-1]
    header["ny"] = header["my"] = shape[-2]
    header["nz"] = math.prod(shape[:-2])  # all the sections
    header["mz"] = shape[-3] if has_depth else 1  # the sections of one volume
    constants = import_optional("mrcfile").constants
    if len(shape) == 4:
        header["ispg"] = constants.VOLUME_STACK_SPACEGROUP
    elif has_depth:
        header["ispg"] = constants.VOLUME_SPACEGROUP
    else:
        header["ispg"] = constants.IMAGE_STACK_SPACEGROUP
    header["cellb"] = (90, 90, 90)  # the angles between the axes, in degrees
    if previous is not None:
        header["origin"] = view_header(previous.header, previous.byte_order)["origin"]
    return Source(bytes(data), extended_header=b"", byte_order="<", axes="", shape=shape)


def _set_standard_fields(header: Any, byte_order: ByteOrder) -> None:
    """Set the fields that MRC2014 requires, which are missing from a blank header and from those of older files."""
    header["nversion"] = FORMAT_VERSION
    header["map"] = import_optional("mrcfile").constants.MAP_ID
    header["machst"] = get_machine_stamp(byte_order)
    if read_axis_order(header) is None:
        header["mapc"] = 1  # columns run along X
        header["mapr"] = 2  # rows along Y
        header["maps"] = 3  # sections along Z


def _set_pixel_type(header: Any, imod: Any, dtype: np.dtype[Any]) -> None:
    header["mode"] = MODES_BY_DTYPE[dtype]
    if dtype.itemsize == 1:
        flags = imod["flags"] & ~SIGNED_BYTES_FLAG if imod["stamp"] == IMOD_STAMP else 0
        if dtype.kind == "i":
            flags |= SIGNED_BYTES_FLAG
        imod["stamp"] = IMOD_STAMP
        imod["flags"] = flags


def _set_voxel_size(header: Any, like: Stack) -> None:
    """Set the unit cell's length along each axis whose step differs from the header's."""
    stored_steps = read_voxel_size(header)
    for axis in "xyz":
        step = like.scale.get(axis.upper())
        if step and step != stored_steps.get(axis.upper()):
            voxel_count = max(int(header[f"m{axis}"]), 1)
            header[f"m{axis}"] = voxel_count
            # The field is in single precision, so the length is limited to what that can hold.
            header["cella"][axis] = min(step / MICROMETRES_PER_ANGSTROM * voxel_count, float(np.finfo(np.float32).max))


def _set_extended_header_type(header: Any, imod: Any) -> None:
    """Name the kind of extended header, as MRC2014 asks, if an older file left that to IMOD's nint and nreal."""
    if not header["nsymbt"] or header["exttyp"].item().isalnum():
        return
    nint = int(imod["nint"])
    nreal = int(imod["nreal"])
    serialem_size = sum(size for bit, size in enumerate(SERIALEM_ITEM_SIZES) if (nreal >> bit) & 1)
    if nint == 0 and nreal == 0:
        header["exttyp"] = b"CCP4"
    elif nint == serialem_size:
        header["exttyp"] = b"SERI"  # SerialEM's, in which nint is the bytes for each section
    else:
        header["exttyp"] = b"AGAR"  # Agard's, in which each section has nint integers and nreal floats


def _set_labels(header: Any, record: str) -> None:
    """Put the record into the labels, after as many of the input's labels as leave it room."""
    text = _to_printable_ascii(record)
    lines = [text[start : start + LABEL_LENGTH].encode() for start in range(0, len(text), LABEL_LENGTH)]
    new_labels = [line for line in lines if line.strip()][:MAX_LABELS]
    old_count = max(int(header["nlabl"]), 0)
    old_labels = [label for label in header["label"].tolist()[:old_count] if label.strip()]
    labels = old_labels[: MAX_LABELS - len(new_labels)] + new_labels
    header["label"] = labels + [b""] * (MAX_LABELS - len(labels))
    header["nlabl"] = len(labels)


def _to_printable_ascii(text: str) -> str:
    """Turn each run of white space into one space, and write other unprintable or non-ASCII characters as JSON does."""

    def escape(match: re.Match[str]) -> str:
        return json.dumps(match[0])[1:-1].replace("\x7f", " ")

    return re.sub("[^ -~]", escape, re.sub(r"\s+", " ", text))


def _measure_statistics(values: RawArray) -> tuple[float, float, float, float]:
    """Return the minimum, maximum, mean and standard deviation of a flat array, which is read a chunk at a time."""
    rows = []
    for start in range(0, values.shape[0], STATISTICS_CHUNK_SIZE):
        chunk: Array = values[start : start + STATISTICS_CHUNK_SIZE]
        if chunk.dtype.kind == "c" or not np.isfinite(chunk).all():
            return UNDETERMINED_STATISTICS
        chunk = chunk.astype(float)
        rows.append((chunk.size, chunk.min(), chunk.max(), chunk.mean(), chunk.var()))
    sizes, minima, maxima, means, variances = np.transpose(rows)
    mean = np.average(means, weights=sizes)
    variance = np.average(variances + (means - mean) ** 2, weights=sizes)  # within the chunks, plus between them
    return minima.min(), maxima.max(), mean, np.sqrt(variance)
