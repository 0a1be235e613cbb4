"""Restoring on a Dask cluster whose workers see the same files as this process."""

import functools
import itertools
import pickle
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from napari_esure.analysis.survey import Survey
from napari_esure.data.channel import Index, alpha_of
from napari_esure.data.stack import Box, Stack
from napari_esure.denoiser import Denoiser
from napari_esure.errors import InputError
from napari_esure.events import Event, Notice, Progress, Work, finish
from napari_esure.inference.pipeline import restore, store
from napari_esure.inference.predictor import Predictor
from napari_esure.inference.restoration import Restoration
from napari_esure.io import formats, writing
from napari_esure.io.common import optional
from napari_esure.io.guard import Guard, Output, remove_abandoned
from napari_esure.workflows.applying import Applying
from napari_esure.workflows.folder import Folder
from napari_esure.workflows.recipe import Recipe, Task, Written
from napari_esure.workflows.sources import Reading

PLANES_A_TASK = 16  # a judgement; or as many as a context holds, so that no task does more reading than restoring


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

    def restore_folder(self, folder: Folder, denoiser: Denoiser) -> Work[None]:
        recipe = folder.recipe(denoiser)
        how = replace(recipe.how, calibration=recipe.how.calibration.map(Path.absolute))
        recipe = replace(recipe, folder=folder.path.absolute(), how=how)

        def collect(future: Any) -> Work[None]:
            if (error := future.exception()) is not None:
                return folder.fail(files[future], error)
            written, notices = future.result()
            folder.written.append(written)
            yield from notices

        with self._client() as client:
            submit = functools.partial(client.submit, _file, self._model, recipe, folder.guard.overwrite, pure=False)
            files = {submit(task): task.file for task in folder.tasks}
            yield from _awaiting(client, [*files], collect)
        remove_abandoned(folder.path)
        yield from folder.concluding()

    def restore_zarr(self, restoration: Restoration, output: Output, reading: Reading, how: Applying) -> Work[None]:
        stack, source = restoration.result(), restoration.stack.files[0]
        if output.path.suffix.lower() != ".zarr" or alpha_of(stack):
            raise InputError("One image is spread over a cluster only into an .ome.zarr, and only without alpha.")
        dtype = how.output.choose_dtype(stack, stack.dtype)
        placeholder = Stack(np.broadcast_to(0, (1, 1)), "YX")  # workers open the input themselves
        with (
            output.whole_or_absent() as temporary,
            formats.module("ome_zarr").create(temporary, stack, dtype, stack.extras["record"]),
            self._client() as client,
        ):
            files = source, reading, temporary.resolve(), dtype
            delivery = restoration.passes, restoration.strength
            submit = functools.partial(client.submit, _chunks, self._model, files, delivery, pure=False)
            tasks = []
            for survey in restoration.surveys:  # sent once, since its corrections may be as large as a plane
                detached = replace(survey, channel=replace(survey.channel, stack=placeholder), partner=None)
                sent = client.submit(pickle.loads, pickle.dumps(detached), pure=False)
                tasks += [submit(sent, indices, box) for indices, box in _shares(survey)]
            yield from _awaiting(client, tasks, _raise_failure)


def _awaiting(client: Any, futures: Sequence[Any], collect: Callable[[Any], Iterable[Event]]) -> Work[None]:
    for count, future in enumerate(optional("distributed").as_completed(futures, loop=client.loop), 1):
        yield from collect(future)
        yield Progress("Restoring on the cluster", count / len(futures))


def _raise_failure(future: Any) -> Iterable[Event]:
    if (error := future.exception()) is not None:
        raise InputError(f"A worker failed: {error}") from error
    return ()


def _shares(survey: Survey) -> Iterator[tuple[list[Index], Box]]:
    """Whole chunks of the output, so that no two workers write the same one."""
    channel, side = survey.channel, formats.module("ome_zarr").CHUNK
    indices, count = (
        list(survey.context.in_order(channel.grid)),
        max(survey.context.planes_read(channel), PLANES_A_TASK),
    )
    rows, columns = ([slice(at, min(at + side, n)) for at in range(0, n, side)] for n in channel.plane_shape)
    for y, x, start in itertools.product(rows, columns, range(0, len(indices), count)):
        yield indices[start : start + count], (y, x)


@functools.lru_cache(1)
def _loaded(path: Path, fingerprint: str, device: str) -> Denoiser:
    if (denoiser := Denoiser.load(path, device=device)).fingerprint != fingerprint:
        raise InputError(f"{path} has been replaced since the run began.")
    return denoiser


def _file(model: Any, recipe: Recipe, overwrite: bool, task: Task) -> tuple[Written, list[Event]]:
    events: list[Event] = []
    guard = Guard([model[0], *task.inputs, *recipe.how.inputs], overwrite)
    written = finish(recipe.follow(_loaded(*model), task, guard), events.append)
    return written, [event for event in events if isinstance(event, Notice)]


def _chunks(model: Any, files: Any, delivery: Any, survey: Survey, indices: Sequence[Index], box: Box) -> None:
    source, reading, output, dtype = files
    channel = replace(survey.channel, stack=reading.open(source))
    predictor = Predictor(_loaded(*model).model, replace(survey, channel=channel), *delivery)
    target = writing.Converting(
        formats.module("ome_zarr").reopen(output, channel.stack), dtype, channel.stack.extras.get("nodata")
    )
    for part, delivered in filter(None, restore([predictor], indices, box)):
        store(part, delivered.result, target)
