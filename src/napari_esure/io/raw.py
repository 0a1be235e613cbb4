"""Reading and writing uncompressed pixels that lie in one run of bytes in a file.

NPY, MRC, NIfTI and uncompressed TIFF all store their pixels like this, after a header.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import numpy as np

from napari_esure.data.array_types import Array
from napari_esure.io.binary import check_length

ALLOCATION_CHUNK_BYTES = 2**24  # zeros are written this much at a time, so that a file of any size needs little memory


@dataclass(frozen=True)
class RawArray:
    """An array in a file, which can be sliced and assigned to. A file that is too short for it is refused.

    The file is memory-mapped anew for each access, so the parts that were touched do not stay in memory.

    Attributes
    ----------
    path : Path
        The file.
    offset : int
        The position of the first pixel in the file, in bytes.
    shape : tuple of int
        The shape of the array.
    dtype : numpy.dtype
        The stored type, with the file's byte order. Slices are returned in the machine's byte order.
    order : {"C", "F"}
        The layout in the file, as NumPy names it.
    """

    path: Path
    offset: int
    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    order: Literal["C", "F"] = "C"

    def __post_init__(self) -> None:
        check_length(self.path, self.offset + self.nbytes)

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def __getitem__(self, key: Any) -> Array:
        return np.array(self._map("r")[key], self.dtype.newbyteorder("="))

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        return np.asarray(self[...], dtype)

    def __setitem__(self, key: Any, block: Array) -> None:
        self._map("r+")[key] = block

    def allocate(self) -> RawArray:
        """Fill the array with zeros, so that its disk space is claimed now, and return it.

        A full disk raises an error in an ordinary write, but crashes the process in a write to a memory map.
        """
        zeros = memoryview(bytes(min(self.nbytes, ALLOCATION_CHUNK_BYTES)))
        with self.path.open("r+b") as file:
            file.seek(self.offset)
            for written in range(0, self.nbytes, len(zeros)):
                file.write(zeros[: self.nbytes - written])
        return self

    def _map(self, mode: Literal["r", "r+"]) -> Array:
        # Given a Path and not text, NumPy would resolve its links, which takes longer than reading a small window.
        return np.memmap(str(self.path), self.dtype, mode, self.offset, self.shape, self.order)
