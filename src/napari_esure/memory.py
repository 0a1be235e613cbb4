"""Have glibc, the C library of Linux, reuse the memory of freed tensors while a long job runs.

By default it hands large blocks back to the system at once. Each new tensor then loses time to page faults, which can
take a sixth of the time that restoring takes. The parameters are those of mallopt(3). Other systems are left alone.
"""

import ctypes
import platform
from collections.abc import Iterator
from contextlib import contextmanager

from napari_esure.shared_context import SharedContext

# The numbers by which malloc.h names the parameters.
M_TRIM_THRESHOLD = -1
M_TOP_PAD = -2
M_MMAP_THRESHOLD = -3

# Sizes in bytes.
MAX_REUSED_BLOCK = 32 * 2**20  # the highest to which glibc would raise this by itself, so it can stay afterwards
MAX_FREE_AT_TOP = 2 * MAX_REUSED_BLOCK  # which glibc would raise along with it
THREAD_HEAP = 64 * 2**20  # a thread's memory comes in heaps of this size; with as much padding, an empty one is kept
DEFAULT_TOP_PAD = 128 * 2**10  # glibc's own, which is put back afterwards


@contextmanager
def _keep_freed_memory() -> Iterator[None]:
    if platform.libc_ver()[0] != "glibc":
        yield
        return
    glibc = ctypes.CDLL(None)
    glibc.mallopt(M_MMAP_THRESHOLD, MAX_REUSED_BLOCK)
    glibc.mallopt(M_TRIM_THRESHOLD, MAX_FREE_AT_TOP)
    glibc.mallopt(M_TOP_PAD, THREAD_HEAP)
    try:
        yield
    finally:
        glibc.mallopt(M_TOP_PAD, DEFAULT_TOP_PAD)
        glibc.malloc_trim(0)


# Within a block of ``with reuse_freed_memory():`` freed memory is kept, and at its end it goes back to the system.
reuse_freed_memory = SharedContext(_keep_freed_memory)
