"""Doing several jobs at once, each on its share of the cores.

That is quicker than giving all of them to one job after another, since reading, NumPy and small tensors use only one.
"""

import itertools
import threading
from collections import deque
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import AbstractContextManager, nullcontext

import numpy as np
import torch

from napari_esure.events import T

MAX_WORKERS = 4  # a judgement; each holds a tile's features, which take up to a gigabyte
LARGEST_KEPT_BLOCK = 31 * 2**20  # bytes; glibc learns from blocks of up to 32 MiB
_ACCELERATOR, _THREAD = threading.Lock(), threading.local()


def parallel_map(
    jobs: Iterable[Callable[[], T]], device: torch.device, stop: threading.Event | None = None
) -> Generator[T, None, None]:
    """Their results, in order. At the end `stop` is set, jobs that have not begun are dropped, and the others awaited.

    MPS allows only one thread at a time, and a lane has only its share, so those get no lanes.
    """
    most = 1 if device.type == "mps" or hasattr(_THREAD, "is_lane") else min(MAX_WORKERS, torch.get_num_threads())
    first = [*itertools.islice(remaining := iter(jobs), most)]
    if len(first) < 2:
        yield from (job() for job in itertools.chain(first, remaining))
        return
    _keep_freed_memory()
    pool, waiting = ThreadPoolExecutor(len(first)), deque[Future[T]]()
    try:
        _share_threads(pool, len(first))
        for job in itertools.chain(first, remaining):
            waiting.append(pool.submit(job))
            if len(waiting) == 2 * len(first):
                yield waiting.popleft().result()
        while waiting:
            yield waiting.popleft().result()
    finally:
        if stop is not None:
            stop.set()
        pool.shutdown(cancel_futures=True)


def lock_device(device: torch.device) -> AbstractContextManager[object]:
    """Lanes take turns on a GPU: its memory is the tighter, and nothing else may run while a graph is captured."""
    return nullcontext() if device.type == "cpu" else _ACCELERATOR


def _keep_freed_memory() -> None:
    """Have glibc reuse the memory of freed tensors. Faulting in new pages would take a tenth of the time.

    It keeps twice the largest block that it has ever unmapped (see M_MMAP_THRESHOLD in mallopt(3)).
    """
    np.empty(LARGEST_KEPT_BLOCK, np.uint8)


def _share_threads(pool: ThreadPoolExecutor, lanes: int) -> None:
    """torch keeps a count for each thread, and gives a new one the count that was last set by any."""
    threads, all_started = torch.get_num_threads(), threading.Barrier(lanes)

    def take_share() -> None:
        torch.get_num_threads()  # so that torch sets this thread up now, and not over what follows
        torch.set_num_threads(threads // lanes)
        _THREAD.is_lane = True
        all_started.wait()

    try:
        wait([pool.submit(take_share) for _ in range(lanes)])
    finally:
        all_started.abort()
        torch.set_num_threads(threads)
