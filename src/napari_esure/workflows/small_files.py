"""Restore a batch of small files, which one at a time would leave most of the processor or the GPU idle.

The files are taken in chunks. Those of one chunk go through the network together, and several chunks are under way at
once, in worker threads. A `Recipe` holds the options that the files share, and prepares and writes each result.

Much of the time of a small file is spent in Python, which runs one thread at a time. So in a long batch on the
processor, all workers but one pass their chunks on to helper processes. A chunk's pixels are the same wherever it goes.
"""

import contextlib
import functools
import itertools
import logging
import math
import threading
from collections.abc import Generator, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import torch

from napari_esure.data.array_types import Array
from napari_esure.denoiser import Denoiser
from napari_esure.errors import InputError, describe_failure
from napari_esure.events import Event, Notice, T, Task, run_task
from napari_esure.inference.block_size import BlockSize
from napari_esure.io.guard import Guard
from napari_esure.memory import reuse_freed_memory
from napari_esure.networks.parallel import MAX_WORKERS, become_worker, count_allowed_workers, parallel_map
from napari_esure.results.restoration import Destination, write_together
from napari_esure.workflows.destinations import BatchItem
from napari_esure.workflows.head_start import MIN_FILES_FOR_HELPERS
from napari_esure.workflows.helpers import HelperLostError, Helpers
from napari_esure.workflows.recipe import PreparedFile, Recipe, TrainedFile, WrittenResult

logger = logging.getLogger(__name__)

MAX_SMALL_FILE_PIXELS = 2**22  # a judgement; a larger file has enough blocks of its own to keep the cores busy
MAX_FILES_PER_CHUNK = 16  # so that results keep coming, and an interruption loses little

LOST_HELPER_NOTICE = Notice(
    "A helper process has ended early, perhaps for lack of memory. The results that it finished are kept, and the "
    "others are made without it."
)


class FinishedChunk(NamedTuple):
    """The result or the error of each file of a chunk, and the notices for the user."""

    results: dict[BatchItem, WrittenResult | InputError]
    notices: list[Notice]


def restore_small_files(
    recipe: Recipe,
    denoiser: Denoiser,
    items: Sequence[BatchItem],
    guard: Guard,
    trained: Mapping[BatchItem, TrainedFile],
) -> Generator[FinishedChunk, None, None]:
    """Restore and write some files, and yield each chunk when it is finished, in order."""
    is_stopped = threading.Event()
    restorer = _ChunkRestorer(recipe, denoiser, guard, trained)
    # What training has learnt of a file comes with the open file, so it cannot be sent to a helper.
    sendable = {item for item in items if item not in trained}
    helpers_restorer = replace(restorer, trained={})
    helpers = Helpers(helpers_restorer.restore_as_worker, _count_helpers(denoiser, len(sendable)))

    def restore_chunk(chunk: Sequence[BatchItem]) -> FinishedChunk:
        try:
            finished = helpers.call((chunk, torch.get_num_threads())) if sendable.issuperset(chunk) else None
        except HelperLostError:
            finished = restorer.restore(chunk, is_stopped)
            return finished._replace(notices=[LOST_HELPER_NOTICE, *finished.notices])
        return restorer.restore(chunk, is_stopped) if finished is None else finished

    def stop() -> None:
        is_stopped.set()
        helpers.stop()

    # A chunk has at most as many pixels as the network takes in one go.
    max_pixels = BlockSize.for_device(denoiser.device, denoiser.model.network, has_context=False).pixels
    jobs = (functools.partial(restore_chunk, chunk) for chunk in _split_into_chunks(items, max_pixels))
    chunks = parallel_map(jobs, denoiser.device, stop)
    with reuse_freed_memory(), contextlib.closing(helpers), contextlib.closing(chunks):
        yield from chunks


def _count_helpers(denoiser: Denoiser, file_count: int) -> int:
    """Return how many helper processes are worth starting."""
    if denoiser.device.type != "cpu":  # each would take its own share of the GPU's memory
        return 0
    if logger.isEnabledFor(logging.DEBUG):  # a helper's log would be lost
        return 0
    if file_count < MIN_FILES_FOR_HELPERS:
        return 0
    return count_allowed_workers(denoiser.device) - 1


@dataclass(frozen=True)
class _ChunkRestorer:
    """All that the chunks of a batch share."""

    recipe: Recipe
    denoiser: Denoiser
    guard: Guard
    trained: Mapping[BatchItem, TrainedFile]

    def restore(self, chunk: Sequence[BatchItem], is_stopped: threading.Event) -> FinishedChunk:
        """Restore and write the files of a chunk."""
        runner = _TaskRunner(is_stopped)
        # Each file is then ready to be restored, or has a result from an earlier run, or has failed.
        states = {
            item: runner.run(self.recipe.prepare(self.denoiser, item, self.guard, self.trained.get(item)))
            for item in chunk
        }
        prepared = {item: state for item, state in states.items() if isinstance(state, PreparedFile)}
        computed = runner.run(_compute_together(prepared))
        if isinstance(computed, InputError):  # each is then restored alone, so that only the one at fault fails
            computed = {}
        results: dict[BatchItem, WrittenResult | InputError] = {}
        for item, state in states.items():
            if isinstance(state, PreparedFile):
                results[item] = runner.run(self.recipe.write(state, computed.get(item)))
            else:
                results[item] = state
        return FinishedChunk(results, runner.notices)

    def restore_as_worker(self, job: tuple[Sequence[BatchItem], int], is_stopped: threading.Event) -> FinishedChunk:
        """Restore a chunk in a helper, with as many of torch's threads as the worker that sent it has."""
        chunk, threads = job
        become_worker(threads)
        return self.restore(chunk, is_stopped)


class _TaskRunner:
    """A runner of tasks in a worker thread. It keeps their notices, and stops them once `is_stopped` is set."""

    def __init__(self, is_stopped: threading.Event) -> None:
        self.notices: list[Notice] = []
        self._is_stopped = is_stopped

    def run(self, task: Task[T]) -> T | InputError:
        """Return the result of a task, or the reason why it failed, as an error that any process can receive."""
        try:
            return run_task(task, self._listen)
        except Exception as error:
            return InputError(describe_failure(error))

    def _listen(self, event: Event) -> None:
        if self._is_stopped.is_set():
            raise InterruptedError
        if isinstance(event, Notice):
            self.notices.append(event)


def _compute_together(files: Mapping[BatchItem, PreparedFile]) -> Task[dict[BatchItem, Array]]:
    """Return the pixels of several results. Those with joined channels are left out, and are restored one by one."""
    files = {item: file for item, file in files.items() if file.restoration.is_by_channel}
    results = {item: np.empty(file.restoration.stack.shape, file.restoration.dtype) for item, file in files.items()}
    if files:
        yield from write_together([Destination(file.restoration, results[item]) for item, file in files.items()])
    return results


def _split_into_chunks(items: Sequence[BatchItem], max_pixels: int) -> Iterator[Sequence[BatchItem]]:
    """Yield chunks of consecutive files. They shrink towards the end, so that all workers finish at about one time.

    A chunk has at most `max_pixels`, unless it is a single file.
    """
    start = 0
    while start < len(items):
        max_files = min(math.ceil((len(items) - start) / MAX_WORKERS), MAX_FILES_PER_CHUNK)
        totals = itertools.accumulate(item.image.pixels for item in items[start : start + max_files])
        count = max(sum(total <= max_pixels for total in totals), 1)
        yield items[start : start + count]
        start += count
