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

from napari_esure.analysis.result import ChannelAnalysis
from napari_esure.data.channel import Index, list_alpha_channels
from napari_esure.data.stack import Box, Stack
from napari_esure.denoiser import Denoiser
from napari_esure.errors import InputError
from napari_esure.events import Event, Notice, Progress, Task, run_task
from napari_esure.inference.pipeline import restore, store
from napari_esure.inference.predictor import Predictor
from napari_esure.io import registry, writing
from napari_esure.io.common import import_optional
from napari_esure.io.guard import Guard, Output, remove_abandoned
from napari_esure.results.restoration import Restoration
from napari_esure.workflows.apply_options import ApplyOptions
from napari_esure.workflows.folder import Folder
from napari_esure.workflows.recipe import BatchItem, Recipe, Written
from napari_esure.workflows.sources import ReadOptions

PLANES_A_TASK = 16  # a judgement; or as many as a context holds, so that no task does more reading than restoring


class Cluster:
    """Tasks hold paths, not pixels, and write the same thing however often they run, so a worker may be lost."""

    def __init__(self, address: str, model: Path, fingerprint: str, device: str) -> None:
        self.address = address
        self._model = model.resolve(), fingerprint, device

    @contextmanager
    def _client(self) -> Iterator[Any]:
        try:
            client = import_optional("distributed").Client(self.address, timeout=10, set_as_default=False)
        except (OSError, ValueError) as error:
            raise InputError(f"No Dask scheduler answers at {self.address} ({error}).") from error
        with client:
            yield client

    def restore_folder(self, folder: Folder, denoiser: Denoiser) -> Task[None]:
        recipe = folder.recipe(denoiser)
        how = replace(recipe.how, calibration=recipe.how.calibration.map(Path.absolute))
        recipe = replace(recipe, folder=folder.path.absolute(), how=how)

        def collect(future: Any) -> Task[None]:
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
        yield from folder.conclude()

    def restore_zarr(
        self, restoration: Restoration, output: Output, reading: ReadOptions, how: ApplyOptions
    ) -> Task[None]:
        stack, source = restoration.result(), restoration.stack.files[0]
        if output.path.suffix.lower() != ".zarr" or list_alpha_channels(stack):
            raise InputError("One image is spread over a cluster only into an .ome.zarr, and only without alpha.")
        dtype = how.output.choose_dtype(stack, stack.dtype)
        placeholder = Stack(np.broadcast_to(0, (1, 1)), "YX")  # workers open the input themselves
        with (
            output.whole_or_absent() as temporary,
            registry.module("ome_zarr").create(temporary, stack, dtype, stack.extras["record"]),
            self._client() as client,
        ):
            files = source, reading, temporary.resolve(), dtype
            delivery = restoration.passes, restoration.strength
            submit = functools.partial(client.submit, _chunks, self._model, files, delivery, pure=False)
            tasks = []
            for analysis in restoration.analyses:  # sent once, since its corrections may be as large as a plane
                detached = replace(analysis, channel=replace(analysis.channel, stack=placeholder), second_exposure=None)
                sent = client.submit(pickle.loads, pickle.dumps(detached), pure=False)
                tasks += [submit(sent, indices, box) for indices, box in _shares(analysis)]
            yield from _awaiting(client, tasks, _raise_failure)


def _awaiting(client: Any, futures: Sequence[Any], collect: Callable[[Any], Iterable[Event]]) -> Task[None]:
    for count, future in enumerate(import_optional("distributed").as_completed(futures, loop=client.loop), 1):
        yield from collect(future)
        yield Progress("Restoring on the cluster", count / len(futures))


def _raise_failure(future: Any) -> Iterable[Event]:
    if (error := future.exception()) is not None:
        raise InputError(f"A worker failed: {error}") from error
    return ()


def _shares(analysis: ChannelAnalysis) -> Iterator[tuple[list[Index], Box]]:
    """Whole chunks of the output, so that no two workers write the same one."""
    channel, side = analysis.channel, registry.module("ome_zarr").CHUNK
    indices, count = (
        list(analysis.context.in_order(channel.grid)),
        max(analysis.context.planes_read(channel), PLANES_A_TASK),
    )
    rows, columns = ([slice(at, min(at + side, n)) for at in range(0, n, side)] for n in channel.plane_shape)
    for y, x, start in itertools.product(rows, columns, range(0, len(indices), count)):
        yield indices[start : start + count], (y, x)


@functools.lru_cache(1)
def _loaded(path: Path, fingerprint: str, device: str) -> Denoiser:
    if (denoiser := Denoiser.load(path, device=device)).fingerprint != fingerprint:
        raise InputError(f"{path} has been replaced since the run began.")
    return denoiser


def _file(model: Any, recipe: Recipe, overwrite: bool, task: BatchItem) -> tuple[Written, list[Event]]:
    events: list[Event] = []
    guard = Guard([model[0], *task.inputs, *recipe.how.inputs], overwrite)
    written = run_task(recipe.follow(_loaded(*model), task, guard), events.append)
    return written, [event for event in events if isinstance(event, Notice)]


def _chunks(
    model: Any, files: Any, delivery: Any, analysis: ChannelAnalysis, indices: Sequence[Index], box: Box
) -> None:
    source, reading, output, dtype = files
    channel = replace(analysis.channel, stack=reading.open(source))
    predictor = Predictor(_loaded(*model).model, replace(analysis, channel=channel), *delivery)
    target = writing.CastingWriter(
        registry.module("ome_zarr").reopen(output, channel.stack), dtype, channel.stack.extras.get("nodata")
    )
    for part, delivered in filter(None, restore([predictor], indices, box)):
        store(part, delivered.result, target)
