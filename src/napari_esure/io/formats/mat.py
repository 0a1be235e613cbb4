"""MATLAB files.

SciPy reads version 4, and h5py version 7.3. Version 5 is read here, by MathWorks' "MAT-File Format", because SciPy
(as of 1.17) cannot do it safely or in full:

- `loadmat` crashes the interpreter if an array's storage type is damaged, and allocates whatever size a cell array
  claims. Here both are an InputError, or no image.
- `loadmat` gives either the type that values are stored as, or their MATLAB class without the imaginary parts.
- `whosmat` does not say whether an array is complex, and does not list the arrays within cells and structures.
"""

import itertools
import math
import struct
import zlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import scipy.io

from napari_esure.data.array_types import Array
from napari_esure.data.stack import Stack
from napari_esure.errors import InputError
from napari_esure.io.binary import bytes_at, check_length, fields_at, starts_with
from napari_esure.io.common import Entry, read_whole
from napari_esure.io.formats import hdf5
from napari_esure.io.formats.hdf5_sources import SUPERBLOCK
from napari_esure.io.limits import check_claim, check_fits

HEADER, TAG = 128, 8  # bytes; the header ends with the version and the byte order
USER_BLOCK = 512  # bytes before the HDF5 part of a file of version 7.3
# The format's codes for the types of data elements
STORAGE_TYPES = {1: "i1", 2: "u1", 3: "i2", 4: "u2", 5: "i4", 6: "u4", 7: "f4", 9: "f8", 12: "i8", 13: "u8"}
COMPRESSED = 15  # the type of an element that holds another, deflated
CELL, STRUCT, OBJECT = 1, 2, 3  # the format's codes for classes that hold other arrays
# and for those that hold numbers
NUMERIC_CLASSES = {6: "f8", 7: "f4", 8: "i1", 9: "u1", 10: "i2", 11: "u2", 12: "i4", 13: "u4", 14: "i8", 15: "u8"}
COMPLEX, LOGICAL = 0x800, 0x200  # among the array flags, whose lowest byte is the class


@dataclass(frozen=True)
class _Matrix:
    name: str
    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    parts: list[Array]  # real and perhaps imaginary, as they are stored


def entries(path: Path) -> list[Entry]:
    if starts_with(path, b"MATLAB"):
        check_length(path, HEADER)
    with path.open("rb") as file:
        version = scipy.io.matlab.matfile_version(file)[0]
    if version == 2:
        check_length(path, USER_BLOCK + SUPERBLOCK)
        return hdf5.entries(path)
    return hdf5.ranked(_version_5(path) if version else _version_4(path))


def _entry(path: Path, matrix: _Matrix, load: Callable[[Path, Any], Array], part: Any) -> tuple[Entry, np.dtype[Any]]:
    return Entry(matrix.name, matrix.shape, partial(_load, path, matrix.shape, matrix.dtype, load, part)), matrix.dtype


def _load(path: Path, shape: tuple[int, ...], dtype: Any, load: Callable[[Path, Any], Array], part: Any) -> Stack:
    check_fits(path.name, shape, dtype.itemsize)
    return hdf5.matlab_stack(read_whole(load, path, part, shape, dtype), path)


def _version_4(path: Path) -> Iterator[tuple[Entry, np.dtype[Any]]]:
    with path.open("rb") as file:
        variables = scipy.io.whosmat(file)
    for name, shape, kind in variables:
        if kind == "double" and math.prod(shape) > 1:
            check_claim([path], shape, 8)
            check_fits(path.name, shape, 8)
            yield _entry(path, _Matrix(name, shape, _doubles(path, name).dtype, []), _doubles, name)


def _doubles(path: Path, name: str) -> Array:
    """Version 4 has no other numeric class."""
    with path.open("rb") as file:
        values = scipy.io.loadmat(file, variable_names=[name])[name]
    return np.asarray(values, np.result_type(values, float))


def _version_5(path: Path) -> Iterator[tuple[Entry, np.dtype[Any]]]:
    order, position = "<" if bytes_at(path, HEADER - 2, 2) == b"IM" else ">", HEADER
    while position < path.stat().st_size:
        for number, matrix in enumerate(_variable(path, order, position)):
            yield _entry(path, matrix, _pixels, (order, position, number))
        position += TAG + fields_at(path, position, f"{order}4xI")[0]


def _pixels(path: Path, part: tuple[str, int, int]) -> Array:
    order, position, number = part
    matrix = list(_variable(path, order, position))[number]
    values = matrix.parts[0].astype(matrix.dtype)
    if matrix.dtype.kind == "c":
        values.imag = matrix.parts[1]
    return values.reshape(matrix.shape, order="F")


def _variable(path: Path, order: str, position: int) -> Iterator[_Matrix]:
    kind, size = fields_at(path, position, f"{order}II")
    check_length(path, position + TAG + size)
    check_fits(path.name, [size], 1)
    data = bytes_at(path, position + TAG, size)
    if kind == COMPRESSED:
        stream = zlib.decompressobj()
        (size,) = struct.unpack(f"{order}4xI", stream.decompress(data, TAG))
        check_claim([path], [size], 1)
        check_fits(path.name, [size], 1)
        data = stream.decompress(stream.unconsumed_tail, size + TAG)  # with room to reach the checksum
        if len(data) != size:
            raise InputError(f"{path} is damaged: the variable at byte {position} is not of the size that it states.")
    return _matrices(path, order, memoryview(data), None)


def _elements(order: str, data: memoryview) -> Iterator[tuple[int, memoryview]]:
    at = 0
    while at + TAG <= len(data):
        kind, size = struct.unpack_from(f"{order}II", data, at)
        if kind >> 16:  # up to 4 bytes are kept within the tag
            yield kind & 0xFFFF, data[at + 4 : at + 4 + (kind >> 16)]
            at += TAG
        else:
            yield kind, data[at + TAG : at + TAG + size]
            at += TAG + size + -size % 8


def _matrices(path: Path, order: str, data: memoryview, name: str | None) -> Iterator[_Matrix]:
    """The numeric arrays within an array, except scalars. Only a variable has a name of its own."""
    elements = _elements(order, data)
    head = [content for _, content in itertools.islice(elements, 3)]
    flags = struct.unpack_from(f"{order}I", head[0])[0] if len(head) == 3 else 0
    if (kind := flags & 0xFF) not in (CELL, STRUCT, OBJECT, *NUMERIC_CLASSES):
        return
    shape = tuple(np.frombuffer(head[1], f"{order}u4").tolist())
    if not (name := name or str(head[2], "utf-8", "replace")):
        return  # the workspace of MATLAB's own objects
    if kind in NUMERIC_CLASSES:
        if math.prod(shape) > 1:
            parts = []
            for stored, content in elements:
                if stored not in STORAGE_TYPES:
                    raise InputError(f"{path} is damaged: {name} is stored as type {stored}, which is not numeric.")
                parts.append(np.frombuffer(content, order + STORAGE_TYPES[stored]))
            if [part.size for part in parts] != [math.prod(shape)] * (2 if flags & COMPLEX else 1):
                raise InputError(f"{path} is damaged: {name} does not hold the {math.prod(shape)} values it claims.")
            dtype = np.dtype(bool if flags & LOGICAL else NUMERIC_CLASSES[kind])
            yield _Matrix(name, shape, np.result_type(dtype, np.complex64) if flags & COMPLEX else dtype, parts)
        return
    names = (f"{name}{{{number}}}" for number in itertools.count(1))
    if kind != CELL:
        *_, (_, width), (_, text) = itertools.islice(elements, 3 if kind == OBJECT else 2)
        fields = np.frombuffer(text, f"S{struct.unpack(f'{order}I', width)[0]}").tolist() if len(text) else []
        fields = [field.split(b"\0")[0].decode(errors="replace") for field in fields]
        members = (f"{name}({number})" if math.prod(shape) > 1 else name for number in itertools.count(1))
        names = (f"{member}.{field}" for member in (members if fields else ()) for field in fields)
    for (_, content), inner in zip(elements, names, strict=False):
        yield from _matrices(path, order, content, inner)
