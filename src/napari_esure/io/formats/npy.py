"""Read and write NumPy's own NPY files. They hold no axis names and no calibration, so the axes are guessed.

In writing, `like` is the stack whose shape the file is to have.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
from numpy.lib import format as npy

from napari_esure.data.array_types import Writable
from napari_esure.data.stack import Stack
from napari_esure.io.common import Entry
from napari_esure.io.raw import RawArray


def list_entries(path: Path) -> list[Entry]:
    """List the one array of an NPY file."""
    data = _open_array(path)
    return [Entry("", data.shape, lambda: Stack.from_array(data, name=path.name))]


@contextmanager
def create(path: Path, like: Stack, dtype: np.dtype[Any], record: str) -> Iterator[Writable]:
    """Create a file with the shape of `like`, and yield its array to be filled.

    The format has no room for `record`, the text that says how the result was made.
    """
    npy.open_memmap(path, "w+", dtype, like.shape)  # only to write the header, and to give the file its length
    yield _open_array(path).allocate()


def _open_array(path: Path) -> RawArray:
    """Read the header, and return the pixels that follow it without loading them."""
    with path.open("rb") as file:
        version = npy.read_magic(file)
        read_header = npy.read_array_header_1_0 if version == (1, 0) else npy.read_array_header_2_0
        shape, is_fortran, dtype = read_header(file)
        return RawArray(path, file.tell(), shape, dtype, "F" if is_fortran else "C")
