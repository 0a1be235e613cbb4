"""Making the result of one file of a batch, unless the journal shows that it is there."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from napari_esure.data.array_types import Array
from napari_esure.data.stack import Stack
from napari_esure.denoiser import Denoiser
from napari_esure.events import Task
from napari_esure.io import registry, writing
from napari_esure.io.guard import Guard, Output, OutputExistsError
from napari_esure.quality.assessment import Assessment
from napari_esure.results.restoration import Restoration
from napari_esure.workflows.apply_options import ApplyOptions
from napari_esure.workflows.journal import Journal, contents, key_of
from napari_esure.workflows.sources import ReadOptions


@dataclass(frozen=True)
class BatchItem:
    """One image of a batch. `inputs` are its files and its second exposure's; `stem` names a TIFF of its result."""

    file: Path
    pair: Path | None
    stem: str
    inputs: tuple[Path, ...]
    pixels: int

    def name(self, like: Stack, dtype: np.dtype[Any]) -> str:
        """Return the input's name, if its format can hold the result."""
        tiffs = [self.stem + suffix for suffix in (".ome.tif", ".tif")]
        names = [self.file.name, *tiffs[bool(registry.writer_of(self.file)) :]]
        return next(name for name in names if not writing.explain_unsupported(Path(name), like, dtype))


class Written(NamedTuple):
    """A result on disk. It has `assessments` only if it takes part in the estimate of the batch's error."""

    path: Path
    job: str
    was_there: bool = False
    assessments: Sequence[Assessment] = ()


class Pending(NamedTuple):
    """A result that is yet to be computed, and written."""

    like: Stack
    dtype: np.dtype[Any]
    job: str
    write: Callable[[Output], Task[Any]]


class Known(NamedTuple):
    """A file that was trained on, and so is not opened, hashed or surveyed again.

    Its `effort` is its share in the estimate of the batch's error.
    """

    restoration: Restoration | None  # None if training's survey of it does not serve for restoring
    checksum: str
    effort: float = 0.0


class Claimed(NamedTuple):
    """A file whose noise has been measured, and whose result has been granted its name."""

    restoration: Restoration
    output: Output
    effort: float


@dataclass(frozen=True)
class Recipe:
    """All that the tasks of a batch share. `key` stands for it, and for the model, in the journal."""

    folder: Path
    reading: ReadOptions
    how: ApplyOptions
    key: str
    pixels: int = 0  # of all the tasks

    def follow(self, denoiser: Denoiser, task: BatchItem, guard: Guard, known: Known | None = None) -> Task[Written]:
        """Restore one file."""
        begun = yield from self.begin(denoiser, task, guard, known)
        return begun if isinstance(begun, Written) else (yield from self.complete(begun))

    def begin(self, denoiser: Denoiser, task: BatchItem, guard: Guard, known: Known | None) -> Task[Written | Claimed]:
        """Do all that comes before restoring a file, or find that its result is there."""
        key = self._key_of(task, contents(task.inputs) if known is None else known.checksum)
        if written := self._find(key, guard):
            return written
        if known is None or known.restoration is None:
            stack = self.reading.open(task.file)
            restoration = yield from self.how.prepare(denoiser, stack, self.reading.companion(task.pair, stack))
        else:
            restoration = known.restoration
            for analysis in restoration.analyses:
                yield from analysis.announce()
        name = task.name(restoration.stack, self.how.output.choose_dtype(restoration.stack, restoration.dtype))
        output = self._claim(name, key, restoration.job, guard)
        return Claimed(replace(restoration, batch_pixels=self.pixels), output, 0.0 if known is None else known.effort)

    def complete(self, claimed: Claimed, computed: Array | None = None) -> Task[Written]:
        """Write a result, whose pixels may be `computed` already."""
        restoration, output, effort = claimed
        outcome = yield from self.how.write_result(restoration, output, effort=effort, computed=computed)
        return Written(output.path, restoration.job, assessments=outcome.assessments if effort else ())

    def write_custom(self, prepare: Callable[[Stack], Task[Pending]], task: BatchItem, guard: Guard) -> Task[Written]:
        """Write a result of another kind, such as a reconstruction."""
        key = self._key_of(task, contents(task.inputs))
        if written := self._find(key, guard):
            return written
        pending = yield from prepare(self.reading.open(task.file))
        output = self._claim(task.name(pending.like, pending.dtype), key, pending.job, guard)
        yield from pending.write(output)
        return Written(output.path, pending.job)

    @functools.cached_property
    def _journal(self) -> Journal:
        return Journal(self.folder)

    def _key_of(self, task: BatchItem, checksum: str) -> str:
        return key_of({"batch": self.key, "input": task.file.name, "contents": checksum})

    def _find(self, key: str, guard: Guard) -> Written | None:
        entry = None if guard.overwrite else self._journal.find(key)
        return None if entry is None else Written(self.folder / entry["name"], entry["job"], was_there=True)

    def _claim(self, name: str, key: str, job: str, guard: Guard) -> Output:
        path = self.folder / name
        if path.exists() and not guard.overwrite:
            raise OutputExistsError(
                f"{path} exists, but not from today's input, this model and these options. Use --overwrite."
            )
        return self._journal.note_when_written(guard.claim(path), key, {"job": job})
