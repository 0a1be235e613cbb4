"""Share a setting of the whole process, such as a limit on threads, among the threads and nested calls that need it."""

import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager


class SharedContext:
    """A context that several threads may be inside at once: the first that comes enters it, and the last leaves it.

    Parameters
    ----------
    make_context : callable
        It returns a context manager that changes the setting, and changes it back.
    """

    def __init__(self, make_context: Callable[[], AbstractContextManager[object]]) -> None:
        self._make_context = make_context
        self._lock = threading.RLock()  # the garbage collector may close a generator that is inside, at any moment
        self._users = 0  # how many ``with`` blocks are running
        self._entered = ExitStack()

    @contextmanager
    def __call__(self) -> Iterator[None]:
        with self._lock:
            if self._users == 0:
                self._entered.enter_context(self._make_context())
            self._users += 1
        try:
            yield
        finally:
            with self._lock:
                self._users -= 1
                if self._users == 0:
                    self._entered.close()
