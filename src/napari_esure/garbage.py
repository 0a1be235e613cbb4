"""Pause Python's cyclic garbage collector where a collection would do harm.

Importing torch sets off several collections, which take time and find nothing. And while a CUDA graph is recorded,
freeing an older graph would invalidate the recording.
"""

import gc
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def no_garbage_collection() -> Iterator[None]:
    """Disable the garbage collector within a block, and then put it back as it was."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
