"""Keep arrays that were costly to compute: in memory while they are few, and else in a temporary file."""

import os
import tempfile
import threading
import weakref
from collections.abc import Callable, Hashable, Sequence
from typing import Generic, TypeVar

import numpy as np

from napari_esure.data.array_types import Array

MAX_MEMO_BYTES = 2**26  # that are held in memory; reading from a file that the system caches is hardly slower

K = TypeVar("K", bound=Hashable)


class ArrayMemo(Generic[K]):
    """The results of a function that gives several arrays for each key. Any thread may ask for them."""

    def __init__(self, compute: Callable[[K], Sequence[Array]]) -> None:
        self._compute = compute
        self._file = tempfile.SpooledTemporaryFile(MAX_MEMO_BYTES)  # noqa: SIM115 - it is closed with this object
        weakref.finalize(self, self._file.close)
        self._offsets: dict[K, list[int]] = {}
        self._lock = threading.Lock()

    def get(self, key: K, numbers: slice = slice(None)) -> list[Array]:
        """Return some of the arrays of a key, or by default all. They are computed only the first time."""
        with self._lock:
            if key not in self._offsets:
                self._offsets[key] = [self._append(array) for array in self._compute(key)]
            return [self._load(offset) for offset in self._offsets[key][numbers]]

    def _append(self, array: Array) -> int:
        offset = self._file.seek(0, os.SEEK_END)
        np.save(self._file, array)
        return offset

    def _load(self, offset: int) -> Array:
        self._file.seek(offset)
        return np.asarray(np.load(self._file))
