"""The sizes past which a file is refused, before its pixels are read."""

import math
from collections.abc import Iterable, Sequence
from pathlib import Path

import psutil

from napari_esure.errors import InputError

MAX_READ_WHOLE = 4 * 2**30  # bytes
MAX_COMPRESSION = 2000  # twice what deflate reaches on an image of one value
ALWAYS_BELIEVED = 2**26  # bytes; this much is searched for a measurement within seconds
MIN_PIECE = 2**14  # bytes; visiting a plane or a chunk, however small, takes as long as searching this much
REMEDY = "Save it as tiled or uncompressed TIFF, OME-Zarr, HDF5 or NPY."


def check_fits(what: str, shape: Sequence[int], itemsize: int, remedy: str = REMEDY) -> None:
    size, limit = math.prod(map(int, shape)) * itemsize, min(MAX_READ_WHOLE, psutil.virtual_memory().available // 2)
    if size > limit:
        raise InputError(
            f"{what} can only be read whole, and needs {size / 2**30:.1f} GiB; the limit here is "
            f"{limit / 2**30:.1f} GiB. {remedy}"
        )


def check_claim(files: Iterable[Path], shape: Sequence[int], itemsize: int, pieces: int = 1) -> None:
    """Refuse an image that is far larger than its files could hold, or has far more planes or chunks."""
    claimed, stored, files = max(math.prod(map(int, shape)) * itemsize, pieces * MIN_PIECE), 0, list(files)
    if claimed <= ALWAYS_BELIEVED:
        return
    for part in (part for file in files for part in (file.rglob("*") if file.is_dir() else [file])):
        stored += part.stat().st_size * part.is_file()
        if stored * MAX_COMPRESSION >= claimed:
            return
    raise InputError(
        f"{files[0]} claims a size of {' × '.join(map(str, shape))}, but has only {stored} bytes. That is past the "
        f"limit of {MAX_COMPRESSION} times a file's size, so it is damaged or nearly empty."
    )
