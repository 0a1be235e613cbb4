"""Keeping only a few files open, for the libraries that hold a file open while its pixels are read.

A folder may have more files than a process may open, and a stack reads from them long after it was made. So a reader
keeps a `Handle` in place of the library's file object, and the file is opened again whenever it is needed.
"""

from __future__ import annotations

import threading
import weakref
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

MAX_OPEN_FILES = 16  # far under the 256 that macOS allows a process

_lock = threading.RLock()  # these libraries are not thread-safe, and napari reads a layer while a worker does
# A finalizer for each file that was opened, with the oldest at the left. The first call of a finalizer closes its file,
# and later calls do nothing.
_closers: deque[weakref.finalize[[], Handle]] = deque()


class Handle:
    """A file that is opened on demand, by ``with handle() as file``.

    It stays open until `MAX_OPEN_FILES` other files have been opened, or the handle is closed or garbage-collected.

    Parameters
    ----------
    open_file : callable
        Opens the file, and returns an object with a ``close`` method.
    """

    def __init__(self, open_file: Callable[[], Any]) -> None:
        self._open_file = open_file
        self._file: Any = None
        self._closer: weakref.finalize[[], Handle] | None = None

    @contextmanager
    def __call__(self) -> Iterator[Any]:
        """Yield the open file. No other thread can use any handle meanwhile."""
        with _lock:
            if self._closer is None or not self._closer.alive:
                while len(_closers) >= MAX_OPEN_FILES:
                    close_oldest = _closers.popleft()
                    close_oldest()
                self._file = self._open_file()
                self._closer = weakref.finalize(self, self._file.close)
                _closers.append(self._closer)
            yield self._file

    def close(self) -> None:
        """Close the file if it is open. The next use opens it again."""
        with _lock:
            if self._closer is not None:
                self._closer()
