"""Refusing a file by the size that its header gives, before any of its pixels are read.

`check_fits` refuses pixels that must be decoded at once and would not fit in memory. `check_claim` refuses a header
that claims far more pixels than the file could hold, as a damaged one may. Without it, the program would search such
an image for valid pixels almost without end.
"""

import math
import stat
from collections.abc import Iterable, Sequence
from pathlib import Path

import psutil

from napari_esure.errors import InputError

GIB = 2**30  # bytes

# For `check_fits`
MAX_READ_WHOLE = 4 * GIB  # bytes that may be decoded at once, however much memory is free; a judgement
DEFAULT_REMEDY = "Save it as tiled or uncompressed TIFF, OME-Zarr, HDF5 or NPY."  # these can be read in parts

# For `check_claim`
MAX_COMPRESSION = 2000  # the image's size over its files' size; twice what deflate reaches on a constant image
MAX_UNCHECKED_BYTES = 2**26  # an image up to this size always passes, as it can be searched within seconds
# A plane or chunk counts as at least this many bytes, because reading even a tiny one takes about as long as searching
# this many bytes for valid pixels.
MIN_PIECE_BYTES = 2**14


def check_fits(what: str, shape: Sequence[int], itemsize: int, remedy: str = DEFAULT_REMEDY) -> None:
    """Raise an InputError if an array needs more than `MAX_READ_WHOLE`, or more than half of the free memory.

    Parameters
    ----------
    what : str
        The subject of the error message, such as the file's name.
    shape : sequence of int
        The shape of the array that has to be decoded at once.
    itemsize : int
        The bytes in each of its values.
    remedy : str
        The sentence of advice that ends the message.
    """
    needed_bytes = math.prod(map(int, shape)) * itemsize
    # Half of the free memory is left for the rest of the work, which is a judgement.
    max_bytes = min(MAX_READ_WHOLE, psutil.virtual_memory().available // 2)
    if needed_bytes > max_bytes:
        raise InputError(
            f"{what} can only be read whole, and needs {needed_bytes / GIB:.1f} GiB; the limit here is "
            f"{max_bytes / GIB:.1f} GiB. {remedy}"
        )


def check_claim(files: Iterable[Path], shape: Sequence[int], itemsize: int, pieces: int = 1) -> None:
    """Raise an InputError if an image is far larger than its files could hold, or has far more planes or chunks.

    Parameters
    ----------
    files : iterable of Path
        The files or folders that hold the pixels. The message names the first.
    shape : sequence of int
        The shape that the header claims.
    itemsize : int
        The bytes in each value.
    pieces : int
        The number of planes or chunks that the header claims.
    """
    files = list(files)
    claimed_bytes = max(math.prod(map(int, shape)) * itemsize, pieces * MIN_PIECE_BYTES)
    if claimed_bytes <= MAX_UNCHECKED_BYTES:
        return
    stored_bytes = 0
    for file in files:
        members = file.rglob("*") if file.is_dir() else [file]
        for member in members:
            status = member.stat()
            if stat.S_ISREG(status.st_mode):
                stored_bytes += status.st_size
            if stored_bytes * MAX_COMPRESSION >= claimed_bytes:
                return  # without listing the rest of a large folder
    raise InputError(
        f"{files[0]} claims a size of {' × '.join(map(str, shape))}, but has only {stored_bytes} bytes. That is past "
        f"the limit of {MAX_COMPRESSION} times a file's size, so it is damaged or nearly empty."
    )
