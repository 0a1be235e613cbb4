"""NumPy's own format, which holds no axes and no calibration."""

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


def _raw(path: Path) -> RawArray:
    with path.open("rb") as file:
        read_header = npy.read_array_header_1_0 if npy.read_magic(file) == (1, 0) else npy.read_array_header_2_0
        shape, is_fortran, dtype = read_header(file)
        return RawArray(path, file.tell(), shape, dtype, "F" if is_fortran else "C")


def entries(path: Path) -> list[Entry]:
    data = _raw(path)
    return [Entry("", data.shape, lambda: Stack.of(data, name=path.name))]


@contextmanager
def create(path: Path, like: Stack, dtype: np.dtype[Any], record: str) -> Iterator[Writable]:
    npy.open_memmap(path, "w+", dtype, like.shape)
    yield _raw(path).allocated()
