"""The header of an MRC file, as both the reader and the writer need it.

A file is a main header, an optional extended header, and then the pixels: nz sections of ny rows of nx columns. The
fields have the names that the MRC2014 standard gives them. The program IMOD adds some of its own in the spare bytes.
"""

from dataclasses import dataclass
from typing import Any, Literal, TypeAlias

import numpy as np

from napari_esure.io.common import import_optional

ByteOrder: TypeAlias = Literal["<", ">"]

MICROMETRES_PER_ANGSTROM = 1e-4  # the header gives lengths in ångströms

# These follow MRC2014.
HEADER_SIZE = 1024  # bytes of the main header
MODES = {0: "i1", 1: "i2", 2: "f4", 4: "c8", 6: "u2", 12: "f2"}  # NumPy's type for each value of the field "mode"
BYTE_MODE = 0  # signed bytes by the standard, but many programs write unsigned ones

# These follow IMOD. Its fields nint and nreal say what the extended header holds for each section: so many integers and
# so many floats or, in a file from the program SerialEM, so many bytes and a bit for each kind of item among them. The
# field "flags" is valid only if the field "stamp" holds `IMOD_STAMP`.
IMOD_FIELDS = np.dtype(
    {"names": ["nint", "nreal", "stamp", "flags"], "formats": ["i2", "i2", "i4", "i4"], "offsets": [128, 130, 152, 156]}
)
IMOD_STAMP = 1146047817  # "IMOD" as a little-endian integer
SIGNED_BYTES_FLAG = 1  # without it, bytes are unsigned
HALF_BYTES_FLAG = 16  # two pixels of 4 bits are packed into each byte


@dataclass(frozen=True)
class Source:
    """The headers that the writer starts from.

    The reader keeps those of its file in ``stack.extras["mrc"]``, so that a result takes them over. If there are none,
    or they do not fit the result, the writer makes new ones.

    Attributes
    ----------
    header, extended_header
        The bytes of the main header, and of the extended header.
    byte_order
        The byte order of the header and the pixels.
    axes, shape
        The letters and lengths of the image's axes, as it was read. `axes` is empty for a header that the writer made.
    """

    header: bytes
    extended_header: bytes
    byte_order: ByteOrder
    axes: str
    shape: tuple[int, ...]


def view_header(data: bytearray | bytes, byte_order: ByteOrder) -> Any:
    """Return the standard's fields as a structured scalar array that views `data`.

    Assigning to a field changes a `bytearray`. A view of `bytes` is read-only.
    """
    return np.ndarray((), import_optional("mrcfile").dtypes.HEADER_DTYPE.newbyteorder(byte_order), data)


def view_imod_fields(data: bytearray | bytes, byte_order: ByteOrder) -> Any:
    """Return IMOD's fields as a view of `data`, as `view_header` does for the standard's."""
    return np.ndarray((), IMOD_FIELDS.newbyteorder(byte_order), data)


def get_machine_stamp(byte_order: ByteOrder) -> bytearray:
    """Return the bytes by which a header states its byte order."""
    return import_optional("mrcfile").utils.machine_stamp_from_byte_order(byte_order)


def read_axis_order(header: Any) -> str | None:
    """Return the letters of the axes along sections, rows and columns, such as "ZYX", or None if they are invalid."""
    numbers = [int(header[key]) for key in ("maps", "mapr", "mapc")]
    if sorted(numbers) != [1, 2, 3]:
        return None
    return "".join("XYZ"[number - 1] for number in numbers)


def read_voxel_size(header: Any) -> dict[str, float]:
    """Return the step in micrometres along X, Y and Z: the unit cell's length, over its voxels (mx, my or mz)."""
    steps = {}
    for axis in "xyz":
        voxel_count = int(header[f"m{axis}"])
        if voxel_count > 0:
            steps[axis.upper()] = float(header["cella"][axis]) / voxel_count * MICROMETRES_PER_ANGSTROM
    return steps
