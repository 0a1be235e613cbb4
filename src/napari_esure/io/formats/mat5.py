"""Parse the numeric arrays in a MATLAB file of version 5, as MathWorks' "MAT-File Format" defines it.

After its header, a file is a series of data elements, one for each variable. An element is a tag, which gives a type
and a size, and then the data. An array's data are elements again: its flags, its shape, its name, and its contents.

SciPy (as of 1.17) cannot read this version safely or in full:

- `loadmat` crashes the interpreter if an array's storage type is damaged, and allocates whatever size a cell array
  claims. Here such a file gives an InputError, or the array is not listed.
- `loadmat` gives either the type that values are stored as, or their MATLAB class without the imaginary parts.
- `whosmat` does not say whether an array is complex, and does not list the arrays within cells and structures.
"""

import itertools
import math
import struct
import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from napari_esure.data.array_types import Array
from napari_esure.errors import InputError
from napari_esure.io.binary import check_length, read_bytes_at, read_fields_at
from napari_esure.io.limits import check_claim, check_fits

# The layout of a file.
HEADER_SIZE = 128  # bytes
LITTLE_ENDIAN_MARK = b"IM"  # the header ends with this, or with "MI" in a big-endian file
TAG_SIZE = 8  # bytes: an element's type and its size, as two 32-bit integers
# In bytes. An element with up to 4 bytes of data has a tag of two 16-bit integers, so that tag and data fit in 8 bytes.
SMALL_TAG_SIZE = 4
ALIGNMENT = 8  # bytes; the elements within an array are padded to a multiple of this

# The codes for the type of an element, of which 8, 10 and 11 are reserved. Numbers may be stored in a smaller type than
# their array's class.
STORAGE_TYPES = {1: "i1", 2: "u1", 3: "i2", 4: "u2", 5: "i4", 6: "u4", 7: "f4", 9: "f8", 12: "i8", 13: "u8"}
COMPRESSED_TYPE = 15  # an element that holds another, deflated

# The codes for the class of an array. Cells, structures and objects hold other arrays.
CELL_CLASS = 1
STRUCT_CLASS = 2
OBJECT_CLASS = 3
NUMERIC_CLASSES = {6: "f8", 7: "f4", 8: "i1", 9: "u1", 10: "i2", 11: "u2", 12: "i4", 13: "u4", 14: "i8", 15: "u8"}

# The bits of an array's flags.
CLASS_MASK = 0xFF
LOGICAL_FLAG = 0x200
COMPLEX_FLAG = 0x800


@dataclass(frozen=True)
class Matrix:
    """A numeric array.

    Attributes
    ----------
    name
        How MATLAB refers to it, such as ``data.frames{2}``.
    shape, dtype
        Its shape and type in MATLAB.
    parts
        Its real values and, if it is complex, its imaginary ones. They are flat, and of the stored type.
    """

    name: str
    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    parts: list[Array]


class Address(NamedTuple):
    """The way to find a matrix again.

    Attributes
    ----------
    byte_order
        The file's byte order: "<" for little-endian, or ">" for big-endian.
    position
        The byte at which its variable starts.
    number
        Which of the variable's matrices it is, from 0. Only cells, structures and objects have several.
    """

    byte_order: str
    position: int
    number: int


class _Element(NamedTuple):
    """A data element within an array."""

    type_code: int
    data: memoryview


def find_matrices(path: Path) -> Iterator[tuple[Address, Matrix]]:
    """Yield every numeric array of a file that has more than one value, with its address."""
    mark = read_bytes_at(path, HEADER_SIZE - len(LITTLE_ENDIAN_MARK), len(LITTLE_ENDIAN_MARK))
    byte_order = "<" if mark == LITTLE_ENDIAN_MARK else ">"
    position = HEADER_SIZE
    while position < path.stat().st_size:
        for number, matrix in enumerate(_read_variable(path, byte_order, position)):
            yield Address(byte_order, position, number), matrix
        _, size = read_fields_at(path, position, f"{byte_order}II")
        position += TAG_SIZE + size


def read_matrix(path: Path, address: Address) -> Array:
    """Read the values of the matrix at an address, with the shape and type that it has in MATLAB."""
    matrix = list(_read_variable(path, address.byte_order, address.position))[address.number]
    values = matrix.parts[0].astype(matrix.dtype)
    if matrix.dtype.kind == "c":
        values.imag = matrix.parts[1]
    return values.reshape(matrix.shape, order="F")


def _read_variable(path: Path, byte_order: str, position: int) -> Iterator[Matrix]:
    """Read the variable that starts at a byte of the file, and return the matrices in it."""
    type_code, size = read_fields_at(path, position, f"{byte_order}II")
    check_length(path, position + TAG_SIZE + size)
    check_fits(path.name, [size], 1)
    data = read_bytes_at(path, position + TAG_SIZE, size)
    if type_code == COMPRESSED_TYPE:
        # The inner tag is inflated first, so that the size that it states is checked before any memory is taken.
        stream = zlib.decompressobj()
        _, size = struct.unpack(f"{byte_order}II", stream.decompress(data, TAG_SIZE))
        check_claim([path], [size], 1)
        check_fits(path.name, [size], 1)
        # The limit is a little more than `size`, so that zlib goes on to test the checksum, and excess data show up.
        data = stream.decompress(stream.unconsumed_tail, size + TAG_SIZE)
        if len(data) != size:
            raise InputError(f"{path} is damaged: the variable at byte {position} is not of the size that it states.")
    return _parse_array(path, byte_order, memoryview(data), name=None)


def _split_elements(byte_order: str, data: memoryview) -> Iterator[_Element]:
    offset = 0
    while offset + TAG_SIZE <= len(data):
        type_code, size = struct.unpack_from(f"{byte_order}II", data, offset)
        # A small element has its size in the upper half of the first integer, and its data in place of the second.
        small_size, small_type_code = divmod(type_code, 2**16)
        if small_size:
            start = offset + SMALL_TAG_SIZE
            yield _Element(small_type_code, data[start : start + small_size])
            offset += TAG_SIZE
        else:
            start = offset + TAG_SIZE
            yield _Element(type_code, data[start : start + size])
            padding = -size % ALIGNMENT
            offset = start + size + padding


def _parse_array(path: Path, byte_order: str, data: memoryview, name: str | None) -> Iterator[Matrix]:
    """Yield an array if it is numeric, or else the numeric arrays within it. Scalars are left out.

    `name` is None for a variable, whose name is read from its data. An array within another stores no name, so the
    caller passes the one that it is to have.
    """
    elements = _split_elements(byte_order, data)
    try:
        flags_element = next(elements)
        shape_element = next(elements)
        name_element = next(elements)
    except StopIteration:  # such as an empty cell
        return
    (flags,) = struct.unpack_from(f"{byte_order}I", flags_element.data)
    array_class = flags & CLASS_MASK
    if array_class not in (CELL_CLASS, STRUCT_CLASS, OBJECT_CLASS, *NUMERIC_CLASSES):
        return
    shape = tuple(np.frombuffer(shape_element.data, f"{byte_order}u4").tolist())
    name = name or str(name_element.data, "utf-8", "replace")
    if not name:  # a nameless variable holds MATLAB's internal data for its objects
        return

    if array_class in NUMERIC_CLASSES:
        if math.prod(shape) > 1:
            yield _parse_numeric(path, byte_order, elements, name, shape, flags)
        return

    member_names: Iterator[str]
    if array_class == CELL_CLASS:
        member_names = (f"{name}{{{number}}}" for number in itertools.count(1))
    else:
        if array_class == OBJECT_CLASS:
            next(elements, None)  # the name of its class, after which it is like a structure
        fields = _parse_field_names(byte_order, elements)
        member_names = _name_struct_members(name, fields, is_array=math.prod(shape) > 1)
    for element, member_name in zip(elements, member_names, strict=False):
        yield from _parse_array(path, byte_order, element.data, member_name)


def _parse_numeric(
    path: Path, byte_order: str, elements: Iterator[_Element], name: str, shape: tuple[int, ...], flags: int
) -> Matrix:
    """Make a matrix from the elements that hold its real values and any imaginary ones."""
    parts = []
    for type_code, data in elements:
        if type_code not in STORAGE_TYPES:
            raise InputError(f"{path} is damaged: {name} is stored as type {type_code}, which is not numeric.")
        parts.append(np.frombuffer(data, byte_order + STORAGE_TYPES[type_code]))

    is_complex = bool(flags & COMPLEX_FLAG)
    count = math.prod(shape)
    expected_sizes = [count, count] if is_complex else [count]
    if [part.size for part in parts] != expected_sizes:
        raise InputError(f"{path} is damaged: {name} does not hold the {count} values it claims.")

    dtype: np.dtype[Any] = np.dtype(bool if flags & LOGICAL_FLAG else NUMERIC_CLASSES[flags & CLASS_MASK])
    if is_complex:
        dtype = np.result_type(dtype, np.complex64)
    return Matrix(name, shape, dtype, parts)


def _parse_field_names(byte_order: str, elements: Iterator[_Element]) -> list[str]:
    """Take a structure's next two elements: the length to which its fields' names are padded, and those names."""
    length_element, names_element = itertools.islice(elements, 2)
    if not len(names_element.data):
        return []
    (length,) = struct.unpack(f"{byte_order}I", length_element.data)
    padded_names = np.frombuffer(names_element.data, f"S{length}").tolist()
    return [name.split(b"\0")[0].decode(errors="replace") for name in padded_names]


def _name_struct_members(name: str, fields: list[str], *, is_array: bool) -> Iterator[str]:
    """Yield names in the order of storage, without end: ``s(1).a``, ``s(1).b``, ``s(2).a``, and so on."""
    if not fields:
        return
    for number in itertools.count(1):
        owner = f"{name}({number})" if is_array else name
        for field in fields:
            yield f"{owner}.{field}"
