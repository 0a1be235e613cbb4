"""Apply a model on a Dask cluster whose workers see the same files as this process.

A batch is shared out image by image. One large image is shared out by the chunks of its OME-Zarr result. Dask's tasks
hold paths and not pixels, and write the same thing however often they run, so losing a worker does no harm.

"Task" in the prose here means one of Dask's. The type `Task` is the package's own: a generator of progress events.
"""

import functools
import itertools
import pickle
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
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
from napari_esure.io.guard import Guard, Output
from napari_esure.results.restoration import Restoration
from napari_esure.workflows.apply_options import ApplyOptions
from napari_esure.workflows.destinations import BatchItem
from napari_esure.workflows.folder import Folder
from napari_esure.workflows.recipe import Recipe, WrittenResult
from napari_esure.workflows.sources import ReadOptions

MIN_PLANES_PER_TASK = 16  # a judgement; fewer share the work out more evenly, but each task has its overhead
CONNECTION_TIMEOUT = 10  # seconds to wait for the scheduler


@dataclass(frozen=True)
class _ModelFile:
    """Where a worker finds the model, the fingerprint that it must have, and the device to load it on."""

    path: Path
    fingerprint: str
    device: str


@dataclass(frozen=True)
class _ZarrJob:
    """What all tasks share when one image, `source`, is restored into the OME-Zarr folder `output`."""

    model: _ModelFile
    source: Path
    read_options: ReadOptions
    output: Path
    dtype: np.dtype[Any]
    passes: int
    strength: float


class Cluster:
    """A Dask scheduler, and the model that its workers are to apply.

    Parameters
    ----------
    address : str
        The scheduler's address.
    model : Path
        The model's file.
    fingerprint : str
        A checksum of the model, by which a worker notices that the file has been replaced.
    device : str
        The device that each worker uses.
    """

    def __init__(self, address: str, model: Path, fingerprint: str, device: str) -> None:
        self.address = address
        self._model = _ModelFile(model.resolve(), fingerprint, device)

    def restore_folder(self, folder: Folder, denoiser: Denoiser) -> Task[None]:
        """Restore the images of a batch, each as one task. Failures are named at the end.

        The workers write the positions of a file as parts, and this process gathers them.
        """
        recipe = folder.make_recipe(denoiser)
        sent_recipe = _with_absolute_paths(recipe)
        items: dict[Any, BatchItem] = {}  # by their futures

        def collect(future: Any) -> Task[None]:
            result = future.exception()
            if result is None:
                result, notices = future.result()
                yield from notices
            yield from folder.collect(items[future], result)

        with self._connect() as client:
            for item in (yield from folder.start(recipe)):
                future = client.submit(
                    _restore_file, self._model, sent_recipe, folder.guard.overwrite, item, pure=False
                )
                items[future] = item
            yield from _wait_for(client, list(items), collect)
        folder.remove_abandoned()
        yield from folder.conclude()

    def restore_zarr(
        self, restoration: Restoration, output: Output, read_options: ReadOptions, apply_options: ApplyOptions
    ) -> Task[None]:
        """Restore one image into an OME-Zarr, whose chunks the workers write side by side."""
        result = restoration.result()
        if output.path.suffix.lower() != ".zarr" or list_alpha_channels(result):
            raise InputError("One image is spread over a cluster only into an .ome.zarr, and only without alpha.")
        dtype = apply_options.output.choose_dtype(result, result.dtype)
        with (
            output.write_atomically() as temporary,
            registry.import_format("ome_zarr").create(temporary, result, dtype, result.extras["record"]),
            self._connect() as client,
        ):
            job = _ZarrJob(
                model=self._model,
                source=restoration.stack.files[0],
                read_options=read_options,
                output=temporary.resolve(),
                dtype=dtype,
                passes=restoration.passes,
                strength=restoration.strength,
            )
            futures = []
            for analysis in restoration.analyses:
                # The analysis is sent once for all of its tasks, since it may hold maps as large as a plane, such as
                # each pixel's offset.
                sent = client.submit(pickle.loads, pickle.dumps(_without_pixels(analysis)), pure=False)
                for indices, box in _divide_into_tasks(analysis):
                    futures.append(client.submit(_restore_chunks, job, sent, indices, box, pure=False))
            yield from _wait_for(client, futures, _raise_failure)

    @contextmanager
    def _connect(self) -> Iterator[Any]:
        try:
            distributed = import_optional("distributed")
            client = distributed.Client(self.address, timeout=CONNECTION_TIMEOUT, set_as_default=False)
        except (OSError, ValueError) as error:
            raise InputError(f"No Dask scheduler answers at {self.address} ({error}).") from error
        with client:
            yield client


def _with_absolute_paths(recipe: Recipe) -> Recipe:
    """Return a batch's shared options with absolute paths, since a worker may have another working directory."""
    options = replace(recipe.apply_options, calibration=recipe.apply_options.calibration.map(Path.absolute))
    return replace(recipe, folder=recipe.folder.absolute(), apply_options=options)


def _without_pixels(analysis: ChannelAnalysis) -> ChannelAnalysis:
    """Return an analysis that holds no image, and so can be sent. Each worker opens the input itself."""
    placeholder = Stack(np.broadcast_to(0, (1, 1)), "YX")
    return replace(analysis, channel=replace(analysis.channel, stack=placeholder), second_exposure=None)


def _wait_for(client: Any, futures: Sequence[Any], collect: Callable[[Any], Iterable[Event]]) -> Task[None]:
    """Pass each future to `collect` as it finishes, and yield its events and the progress."""
    finished = import_optional("distributed").as_completed(futures, loop=client.loop)
    for count, future in enumerate(finished, start=1):
        yield from collect(future)
        yield Progress("Restoring on the cluster", count / len(futures))


def _raise_failure(future: Any) -> Iterable[Event]:
    error = future.exception()
    if error is not None:
        raise InputError(f"A worker failed: {error}") from error
    return ()


def _divide_into_tasks(analysis: ChannelAnalysis) -> Iterator[tuple[list[Index], Box]]:
    """Yield the planes and the box of each task. They are whole chunks of the output, so no two workers share one."""
    channel = analysis.channel
    chunk_side = registry.import_format("ome_zarr").CHUNK_SIDE
    indices = list(analysis.context.iterate_planes(channel.grid))
    # Restoring a plane may need its neighbours, so a task reads more planes than it restores. It restores at least as
    # many as a single plane needs, so that reading the extra ones does not dominate.
    planes_per_task = max(analysis.context.count_planes_read(channel), MIN_PLANES_PER_TASK)
    height, width = channel.plane_shape
    row_ranges = [slice(top, min(top + chunk_side, height)) for top in range(0, height, chunk_side)]
    column_ranges = [slice(left, min(left + chunk_side, width)) for left in range(0, width, chunk_side)]
    for rows, columns in itertools.product(row_ranges, column_ranges):
        for start in range(0, len(indices), planes_per_task):
            yield indices[start : start + planes_per_task], (rows, columns)


# The functions below run on the workers.


@functools.lru_cache(maxsize=1)
def _load_model(model: _ModelFile) -> Denoiser:
    denoiser = Denoiser.load(model.path, device=model.device)
    if denoiser.fingerprint != model.fingerprint:
        raise InputError(f"{model.path} has been replaced since the run began.")
    return denoiser


def _restore_file(
    model: _ModelFile, recipe: Recipe, overwrite: bool, item: BatchItem
) -> tuple[WrittenResult, list[Event]]:
    """Restore one file of a batch, and return its result and the notices for the user."""
    events: list[Event] = []
    guard = Guard([model.path, *item.image.inputs, *recipe.apply_options.inputs], overwrite)
    written = run_task(recipe.restore(_load_model(model), item, guard), events.append)
    return written, [event for event in events if isinstance(event, Notice)]


def _restore_chunks(job: _ZarrJob, analysis: ChannelAnalysis, indices: Sequence[Index], box: Box) -> None:
    """Restore one box of some planes into the OME-Zarr."""
    stack = job.read_options.open(job.source)
    analysis = replace(analysis, channel=replace(analysis.channel, stack=stack))
    predictor = Predictor(_load_model(job.model).model, analysis, job.passes, job.strength)
    zarr_array = registry.import_format("ome_zarr").reopen(job.output, stack)
    target = writing.CastingWriter(zarr_array, job.dtype, stack.extras.get("nodata"))
    for restored in restore([predictor], indices, box):
        if restored is not None:  # None says that memory ran out, and that the work begins again with smaller blocks
            part, output = restored
            store(part, output.result, target)
