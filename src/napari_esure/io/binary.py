"""Reading a file's own structures, whose offsets and sizes are believed only as far as the file goes."""

import struct
from pathlib import Path
from typing import Any

from napari_esure.errors import InputError


def check_length(path: Path, needed: int) -> None:
    if (size := path.stat().st_size) < needed:
        raise InputError(f"{path} is cut short: it has {size} bytes of at least {needed}.")


def bytes_at(path: Path, offset: int, size: int) -> bytes:
    if offset < 0 or size < 0:
        raise InputError(f"{path} is damaged: it gives a part of {size} bytes at byte {offset}.")
    check_length(path, offset + size)
    with path.open("rb") as file:
        file.seek(offset)
        return file.read(size)


def fields_at(path: Path, offset: int, layout: str) -> tuple[Any, ...]:
    return struct.unpack(layout, bytes_at(path, offset, struct.calcsize(layout)))


def starts_with(path: Path, magic: bytes) -> bool:
    """Also true of a file that ends within the magic number."""
    with path.open("rb") as file:
        return magic.startswith(file.read(len(magic)))
