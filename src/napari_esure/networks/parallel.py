"""Running several jobs at once in worker threads, each of which has a fraction of torch's threads.

That is quicker than giving all the cores to one job after another, since reading, NumPy and small tensors use only one.
Restoring uses it to work on several blocks of a stack at a time.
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

MAX_WORKERS = 4  # threads; it bounds the memory, since each holds a tile's features, which take up to a gigabyte
PENDING_JOBS_PER_WORKER = 2  # one that runs and one that waits, so that no worker idles and few results pile up
MALLOC_HINT_BYTES = 31 * 2**20  # just under 32 MiB, the largest block from which glibc adapts its thresholds

_GPU_LOCK = threading.Lock()
_THIS_THREAD = threading.local()  # has the attribute `is_worker` in a worker thread


def parallel_map(
    jobs: Iterable[Callable[[], T]], device: torch.device, stop: threading.Event | None = None
) -> Generator[T, None, None]:
    """Run some jobs in worker threads, and yield their results in order.

    When the generator ends or is closed, jobs that have not begun are dropped, and the others are awaited.

    Parameters
    ----------
    jobs : iterable of callables
        They take no arguments, and are drawn only a little ahead of the results.
    device : torch.device
        The device that the jobs use.
    stop : threading.Event, optional
        It is set before the workers are awaited, so that a long job can watch it and give up.
    """
    remaining = iter(jobs)
    first_jobs = list(itertools.islice(remaining, _count_allowed_workers(device)))
    workers = len(first_jobs)
    jobs = itertools.chain(first_jobs, remaining)
    if workers < 2:
        for job in jobs:
            yield job()
        return

    _keep_freed_memory()
    pool = ThreadPoolExecutor(workers)
    pending: deque[Future[T]] = deque()
    try:
        _divide_torch_threads(pool, workers)
        for job in jobs:
            pending.append(pool.submit(job))
            if len(pending) == PENDING_JOBS_PER_WORKER * workers:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        if stop is not None:
            stop.set()
        pool.shutdown(cancel_futures=True)


def lock_device(device: torch.device) -> AbstractContextManager[object]:
    """Return a context that lets one thread at a time use a GPU. On the processor it does nothing.

    A GPU has less memory to spare, and nothing else may run on it while a CUDA graph is captured.
    """
    return nullcontext() if device.type == "cpu" else _GPU_LOCK


def _count_allowed_workers(device: torch.device) -> int:
    # MPS allows only one thread at a time, and a worker thread has no cores to spare for workers of its own.
    if device.type == "mps" or hasattr(_THIS_THREAD, "is_worker"):
        return 1
    return min(MAX_WORKERS, torch.get_num_threads())


def _keep_freed_memory() -> None:
    """Have glibc reuse the memory of freed tensors. Faulting in new pages would take a tenth of the time.

    It keeps twice the largest block that it has ever unmapped (see M_MMAP_THRESHOLD in mallopt(3)), so allocating and
    freeing one large block is enough.
    """
    np.empty(MALLOC_HINT_BYTES, np.uint8)


def _divide_torch_threads(pool: ThreadPoolExecutor, workers: int) -> None:
    """Start the pool's workers, and give each an equal part of torch's threads.

    torch keeps a count for each thread, and gives a new thread the count that was last set by any. So the caller's
    count is set again at the end.
    """
    threads = torch.get_num_threads()
    all_started = threading.Barrier(workers)  # keeps one worker from taking two of the calls below

    def set_up_worker() -> None:
        torch.get_num_threads()  # so that torch sets this thread up now, and not over what follows
        torch.set_num_threads(threads // workers)
        _THIS_THREAD.is_worker = True
        all_started.wait()

    try:
        wait([pool.submit(set_up_worker) for _ in range(workers)])
    finally:
        all_started.abort()
        torch.set_num_threads(threads)
