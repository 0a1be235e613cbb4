"""For libraries that keep their file open: a folder may have more members than a process may open."""

from __future__ import annotations

import threading
import weakref
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

MAX_OPEN = 16  # far under the 256 that macOS allows a process

_lock = threading.RLock()  # these libraries are not thread-safe, and napari reads a layer while a worker does
_recent: deque[weakref.finalize[[], Handle]] = deque()


class Handle:
    """A file that is opened when it is used, and closed once others have been, or when it is dropped."""

    def __init__(self, open_file: Callable[[], Any]) -> None:
        self._open_file = open_file
        self._file: Any = None
        self._closer: weakref.finalize[[], Handle] | None = None

    @contextmanager
    def __call__(self) -> Iterator[Any]:
        with _lock:
            if self._closer is None or not self._closer.alive:
                while len(_recent) >= MAX_OPEN:
                    _recent.popleft()()
                self._file = self._open_file()
                self._closer = weakref.finalize(self, self._file.close)
                _recent.append(self._closer)
            yield self._file

    def close(self) -> None:
        with _lock:
            if self._closer is not None:
                self._closer()
