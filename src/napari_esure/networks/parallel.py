"""Running several jobs at once in worker threads, each of which has a fraction of torch's threads.

That is quicker than giving all the cores to one job after another, since reading, NumPy and work on small tensors use
only one core. A stack is restored in this way, several pieces at a time. Threads that share a GPU take turns at the
network by means of `lock_device`.
"""

import itertools
import threading
from collections import deque
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import AbstractContextManager, nullcontext

import torch

from napari_esure.events import T

# This bounds the memory. On the processor, a worker that restores a tile of the largest size holds about a gigabyte of
# the network's features (`CPU_TILE_BYTES` in `inference/block_size.py`).
MAX_WORKERS = 4
PENDING_JOBS_PER_WORKER = 2  # one that runs and one that waits, so that no worker idles and few results pile up

_GPU_LOCK = threading.Lock()
_THIS_THREAD = threading.local()  # has the attribute `is_worker` in a worker thread


def parallel_map(
    jobs: Iterable[Callable[[], T]], device: torch.device, stop: Callable[[], None] | None = None
) -> Generator[T, None, None]:
    """Run some jobs in worker threads, and yield their results in order.

    When the generator ends or is closed, jobs that have not begun are dropped, and the others are awaited. If there is
    only one job, or only one worker is allowed, the jobs run in the calling thread and `stop` is never called.

    Parameters
    ----------
    jobs : iterable of callables
        They take no arguments, and are drawn only a little ahead of the results.
    device : torch.device
        The device that the jobs use. MPS allows only one worker.
    stop : callable, optional
        It is called before the workers are awaited, so that it can tell long jobs to give up.
    """
    remaining = iter(jobs)
    first_jobs = list(itertools.islice(remaining, count_allowed_workers(device)))
    workers = len(first_jobs)
    jobs = itertools.chain(first_jobs, remaining)
    if workers < 2:
        for job in jobs:
            yield job()
        return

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
            stop()
        pool.shutdown(cancel_futures=True)


def lock_device(device: torch.device) -> AbstractContextManager[object]:
    """Return the lock that all GPUs of this process share, or for the processor a context that does nothing.

    Restoring holds it while the network runs, so that only one batch's features are in the GPU's memory at a time.
    Training holds it while a CUDA graph is captured, so that no thread restores meanwhile. Other work on the GPU, such
    as reading a block or an ordinary training step, does not take it.
    """
    return nullcontext() if device.type == "cpu" else _GPU_LOCK


def count_allowed_workers(device: torch.device) -> int:
    """Return how many jobs `parallel_map` would run at once, if it were called from this thread with enough."""
    # MPS allows only one thread at a time, and a worker thread has no cores to spare for workers of its own.
    if device.type == "mps" or hasattr(_THIS_THREAD, "is_worker"):
        return 1
    return min(MAX_WORKERS, torch.get_num_threads())


def become_worker(threads: int) -> None:
    """Give the calling thread so many of torch's threads, and keep it from starting workers of its own."""
    # The first time that a thread uses torch, torch resets that thread's number to the one last set by any thread.
    # Asking for the number counts as a use, so the reset happens here and cannot undo the next line later.
    torch.get_num_threads()
    torch.set_num_threads(threads)
    _THIS_THREAD.is_worker = True


def _divide_torch_threads(pool: ThreadPoolExecutor, workers: int) -> None:
    """Start the pool's workers, and give each an equal part of torch's threads.

    torch keeps a number of compute threads for each Python thread. A new Python thread inherits the number that was
    last set, by whichever thread. So the caller's number is set again at the end.
    """
    threads = torch.get_num_threads()
    all_started = threading.Barrier(workers)  # keeps one worker from taking two of the calls below

    def set_up_worker() -> None:
        become_worker(threads // workers)
        all_started.wait()

    try:
        wait([pool.submit(set_up_worker) for _ in range(workers)])
    finally:
        all_started.abort()
        torch.set_num_threads(threads)
