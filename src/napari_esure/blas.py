"""Keeping NumPy's matrix products to one thread.

Those of the analysis are too small to gain from more. After each, the other threads would spin on the cores that torch
and the other files of a batch need, which took a quarter of a folder's time.
"""

import functools
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from threadpoolctl import ThreadpoolController


class _SharedLimit:
    """The limit is the whole process's, so the first thread that needs it sets it, and the last one lifts it."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._users = 0
        self._limit = ExitStack()

    @functools.cached_property
    def _libraries(self) -> ThreadpoolController:
        # Lifting a limit resets all of a controller's libraries, so torch's OpenMP must not be among them.
        return ThreadpoolController().select(user_api="blas")

    @contextmanager
    def __call__(self) -> Iterator[None]:
        with self._lock:
            if self._users == 0:
                self._limit.enter_context(self._libraries.limit(limits=1))
            self._users += 1
        try:
            yield
        finally:
            with self._lock:
                self._users -= 1
                if self._users == 0:
                    self._limit.close()


one_blas_thread = _SharedLimit()
