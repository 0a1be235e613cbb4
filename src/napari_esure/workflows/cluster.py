"""Restoring on a Dask cluster whose workers see the same files as this process."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from napari_esure.analysis.survey import Survey
from napari_esure.data.channel import Box, Index, alpha_of
from napari_esure.data.stack import Stack
from napari_esure.denoiser import Denoiser
from napari_esure.errors import InputError
from napari_esure.events import Event, Notice, Progress, Work, finish
from napari_esure.inference.predictor import Predictor
from napari_esure.io import ome_zarr, writing
from napari_esure.io.common import optional
from napari_esure.io.guard import Guard, Output, remove_abandoned
from napari_esure.workflows.batch import Applying, Folder, Reading, Recipe, Task, Written

PLANES_A_TASK = 16


class Cluster:
    """Tasks hold paths, not pixels, and write the same thing however often they run, so a worker may be lost."""

    def __init__(self, address: str, model: Path, fingerprint: str, device: str) -> None:
        self.address = address
        self._model = model.resolve(), fingerprint, device

    @contextmanager
    def _client(self) -> Iterator[Any]:
        try:
            client = optional("distributed").Client(self.address, timeout=10, set_as_default=False)
        except (OSError, ValueError) as error:
            raise InputError(f"No Dask scheduler answers at {self.address} ({error}).") from error
        with client:
            yield client

    def restore_folder(self, folder: Folder, denoiser: Denoiser, how: Applying) -> Work[None]:
        how = replace(how, noise_from=how.noise_from and how.noise_from.absolute())
        recipe = replace(folder.recipe(denoiser, how, True), folder=folder.path.absolute())
        with self._client() as client:
            files = {}
            for task in folder.tasks:
                placed = replace(task, file=task.file.absolute(), inputs=tuple(map(Path.absolute, task.inputs)))
                files[client.submit(_file, self._model, recipe, placed, folder.guard.overwrite, pure=False)] = task.file
            yield Progress("Restoring on the cluster", 0)
            for count, future in enumerate(optional("distributed").as_completed(files, loop=client.loop), 1):
                if (error := future.exception()) is not None:
                    folder.fail(files[future], error)
                else:
                    written, notices = future.result()
                    folder.written.append(written)
                    yield from notices
                yield Progress("Restoring on the cluster", count / len(files))
        remove_abandoned(folder.path)

    def restore_zarr(
        self, denoiser: Denoiser, source: Path, output: Output, reading: Reading, how: Applying
    ) -> Work[str]:
        """Returns the job that was done."""
        stack = reading.open(source)
        if output.path.suffix.lower() != ".zarr" or alpha_of(stack):
            raise InputError("One image is spread over a cluster only into an .ome.zarr, and only without alpha.")
        restoration = yield from how.prepare(denoiser, stack)
        dtype, record = how.dtype(stack, restoration.dtype), denoiser.record(restoration)
        placeholder = Stack(np.broadcast_to(0, (1, 1)), "YX")  # workers open the input themselves
        with output.whole_or_absent() as temporary, self._client() as client:
            writing.check_format(output.path, stack, dtype)
            with ome_zarr.create(temporary, stack, dtype, record):
                tasks = [
                    client.submit(
                        _chunks,
                        self._model,
                        (source.absolute(), reading, temporary.resolve(), dtype),
                        replace(survey, channel=replace(survey.channel, stack=placeholder)),
                        restoration.passes,
                        indices,
                        box,
                        pure=False,
                    )
                    for survey in restoration.surveys
                    for indices, box in _shares(survey)
                ]
                yield Progress("Restoring on the cluster", 0)
                for count, task in enumerate(optional("distributed").as_completed(tasks, loop=client.loop), 1):
                    if (error := task.exception()) is not None:
                        raise InputError(f"A worker failed: {error}") from error
                    yield Progress("Restoring on the cluster", count / len(tasks))
        return restoration.job


def _shares(survey: Survey) -> Iterator[tuple[list[Index], Box]]:
    """Whole chunks of the output, so that no two workers write the same one."""
    channel, side = survey.channel, ome_zarr.CHUNK
    indices = list(np.ndindex(*channel.grid))
    rows, columns = ([slice(at, min(at + side, n)) for at in range(0, n, side)] for n in channel.plane_shape)
    for y, x, start in itertools.product(rows, columns, range(0, len(indices), PLANES_A_TASK)):
        yield indices[start : start + PLANES_A_TASK], (y, x)


@functools.lru_cache(1)
def _loaded(path: Path, fingerprint: str, device: str) -> Denoiser:
    if (denoiser := Denoiser.load(path, device=device)).fingerprint != fingerprint:
        raise InputError(f"{path} has been replaced since the run began.")
    return denoiser


def _file(model: Any, recipe: Recipe, task: Task, overwrite: bool) -> tuple[Written, list[Event]]:
    events: list[Event] = []
    guard = Guard([model[0], *task.inputs, *recipe.how.inputs], overwrite)
    written = finish(recipe.follow(_loaded(*model), task, guard), events.append)
    return written, [event for event in events if isinstance(event, Notice)]


def _chunks(model: Any, files: Any, survey: Survey, passes: int, indices: Sequence[Index], box: Box) -> None:
    source, reading, output, dtype = files
    channel = replace(survey.channel, stack=reading.open(source))
    predictor = Predictor(_loaded(*model).model, replace(survey, channel=channel), passes)
    target = writing.Converting(ome_zarr.reopen(output, channel.stack), dtype, channel.stack.extras.get("nodata"))
    for index in indices:
        target[channel.key(index, box)] = predictor.stored(index, box)
