"""Uncompressed pixels at an offset in a file."""

from __future__ import annotations

import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import numpy as np

from napari_esure.data.array_types import Array
from napari_esure.io.binary import check_length


@dataclass(frozen=True)
class RawArray:
    """The file is mapped anew for each access, so the pages that were touched do not stay in memory."""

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
        return np.array(self._mapped("r")[key], self.dtype.newbyteorder("="))

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        return np.asarray(self[...], dtype)

    def __setitem__(self, key: Any, block: Array) -> None:
        self._mapped("r+")[key] = block

    def allocated(self) -> RawArray:
        """Claim the space now: a full disk is an error for a write, but a crash for a mapping."""
        zeros = memoryview(bytes(min(self.nbytes, 2**24)))
        with self.path.open("r+b") as file:
            file.seek(self.offset)
            for done in range(0, self.nbytes, len(zeros)):
                file.write(zeros[: self.nbytes - done])
        return self

    def _mapped(self, mode: Literal["r", "r+"]) -> Array:
        return np.memmap(self.path, self.dtype, mode, self.offset, self.shape, self.order)
