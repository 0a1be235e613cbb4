"""Limit BLAS, the library behind NumPy's matrix products, to one thread.

The products of the noise analysis are too small to gain from more threads. After each product, BLAS's idle threads
would spin on the cores that torch and the other files of a batch need.
"""

import functools
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from threadpoolctl import ThreadpoolController


class _SharedLimit:
    """A context manager for the limit, which several threads may be inside at once.

    The limit holds for the whole process, so the first thread that enters sets it, and the last that leaves lifts it.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._users = 0  # how many ``with`` blocks are running under the limit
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


# Code in a block of ``with one_blas_thread():`` runs under the limit.
one_blas_thread = _SharedLimit()
