"""Reading bytes and fields at given positions in a file, for the formats whose headers are parsed here.

The offsets and sizes come from the file itself, which may be damaged. Each is therefore checked against the file's
length, so that a bad one gives a clear InputError, and not a short read or a huge allocation.
"""

import struct
from pathlib import Path
from typing import Any

from napari_esure.errors import InputError


def check_length(path: Path, needed: int) -> None:
    """Raise an InputError if the file has fewer than `needed` bytes."""
    size = path.stat().st_size
    if size < needed:
        raise InputError(f"{path} is cut short: it has {size} bytes of at least {needed}.")


def read_bytes_at(path: Path, offset: int, size: int) -> bytes:
    """Read exactly `size` bytes, starting `offset` bytes into the file."""
    if offset < 0 or size < 0:
        raise InputError(f"{path} is damaged: it gives a part of {size} bytes at byte {offset}.")
    check_length(path, offset + size)
    with path.open("rb") as file:
        file.seek(offset)
        return file.read(size)


def read_fields_at(path: Path, offset: int, layout: str) -> tuple[Any, ...]:
    """Read the fields that start `offset` bytes into the file. `layout` is a format string of `struct`."""
    return struct.unpack(layout, read_bytes_at(path, offset, struct.calcsize(layout)))


def starts_with(path: Path, magic: bytes) -> bool:
    """Tell whether the file begins with a format's magic number.

    A file that ends within the magic number counts too, so that it can be reported as cut short.
    """
    with path.open("rb") as file:
        return magic.startswith(file.read(len(magic)))
