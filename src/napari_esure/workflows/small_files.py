"""Restoring small files in lots. The files of a lot share the device's batches, and lots are under way side by side."""

import contextlib
import functools
import math
import threading
from collections.abc import Generator, Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from napari_esure.data.array_types import Array
from napari_esure.denoiser import Denoiser
from napari_esure.events import Event, Notice, T, Task, run_task
from napari_esure.inference.block_size import BlockSize
from napari_esure.io.guard import Guard
from napari_esure.networks.parallel import MAX_WORKERS, parallel_map
from napari_esure.results.restoration import write_together
from napari_esure.workflows.recipe import BatchItem, Claimed, Known, Recipe, Written

SMALL_PIXELS = 2**22  # a judgement; a larger file's own blocks keep the cores busy
MAX_LOT_FILES = 16  # so that results keep coming, and an interruption loses little


class Attempt(NamedTuple):
    """What became of each file of a lot, and what there is to tell."""

    outcomes: dict[BatchItem, Written | Exception]
    notices: list[Notice]


def restore_small_files(
    recipe: Recipe, denoiser: Denoiser, tasks: Sequence[BatchItem], guard: Guard, known: Mapping[Path, Known]
) -> Generator[Attempt, None, None]:
    """Yield each lot as it is finished, in order."""
    is_stopped = threading.Event()

    def attempt(lot: Sequence[BatchItem]) -> Attempt:
        notices: list[Notice] = []

        def listen(event: Event) -> None:
            if is_stopped.is_set():
                raise InterruptedError
            if isinstance(event, Notice):
                notices.append(event)

        def run(work: Task[T]) -> T | Exception:
            try:
                return run_task(work, listen)
            except Exception as error:
                return error

        begun = {task: run(recipe.begin(denoiser, task, guard, known.get(task.file))) for task in lot}
        computed = run(_compute({task: each for task, each in begun.items() if isinstance(each, Claimed)}))
        if isinstance(computed, Exception):  # each is then restored alone, so that only the one at fault fails
            computed = {}
        outcomes = {
            task: run(recipe.complete(each, computed.get(task))) if isinstance(each, Claimed) else each
            for task, each in begun.items()
        }
        return Attempt(outcomes, notices)

    pixels = BlockSize.for_device(denoiser.device, denoiser.model.network, has_context=False).pixels
    jobs = (functools.partial(attempt, lot) for lot in _in_lots(tasks, pixels))
    with contextlib.closing(parallel_map(jobs, denoiser.device, is_stopped)) as attempts:
        yield from attempts


def _compute(claims: Mapping[BatchItem, Claimed]) -> Task[dict[BatchItem, Array]]:
    """Return the pixels of several results."""
    results = {task: np.empty(each.restoration.stack.shape, each.restoration.dtype) for task, each in claims.items()}
    if claims:
        yield from write_together([(each.restoration, results[task], None) for task, each in claims.items()])
    return results


def _in_lots(tasks: Sequence[BatchItem], pixels: int) -> Iterator[list[BatchItem]]:
    """Gather files up to so many pixels, in enough lots for every lane."""
    max_files = min(math.ceil(len(tasks) / MAX_WORKERS), MAX_LOT_FILES)
    lot: list[BatchItem] = []
    for task in tasks:
        if lot and (len(lot) == max_files or task.pixels + sum(each.pixels for each in lot) > pixels):
            yield lot
            lot = []
        lot.append(task)
    if lot:
        yield lot
