"""Make the result of one file of a batch, unless an earlier run has made it already.

A `Recipe` holds what all files of the batch share. It is small enough to send to the workers of a cluster. It finds
earlier results in the output folder's journal (`journal.py`), and asks a `Guard` for each new name, so that no input
and no other result is overwritten.

The error of a batch is estimated on a few of its files, which share one sample of pixels. A file's `effort` is its
fraction of that sample, and is 0 for all other files.
"""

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
from napari_esure.workflows.journal import Journal, hash_inputs, make_key
from napari_esure.workflows.sources import ReadOptions


@dataclass(frozen=True)
class BatchItem:
    """One image of a batch.

    Attributes
    ----------
    file : Path
        The file that opens it.
    pair : Path or None
        The file of its second exposure.
    stem : str
        The name of its result without a suffix. It is used if the input's format cannot hold the result.
    inputs : tuple of Path
        All files of the image and of its second exposure.
    pixels : int
        The number of its pixels.
    """

    file: Path
    pair: Path | None
    stem: str
    inputs: tuple[Path, ...]
    pixels: int

    def choose_name(self, like: Stack, dtype: np.dtype[Any]) -> str:
        """Return the file name of the result: the input's, if its format can hold the result, and else a TIFF's.

        `like` is any stack with the result's shape and metadata, and `dtype` is the result's type.
        """
        names = [self.file.name]
        if not registry.find_writer(self.file):  # a format that is only read, such as a microscope maker's
            names.append(f"{self.stem}.ome.tif")
        names.append(f"{self.stem}.tif")
        return next(name for name in names if not writing.explain_unsupported(Path(name), like, dtype))


class WrittenResult(NamedTuple):
    """A result on disk.

    Attributes
    ----------
    path : Path
        Its file.
    job : str
        What was done to it, such as "denoised".
    was_there : bool
        Whether an earlier run made it.
    assessments : sequence of Assessment
        The measurements of each of its channels, if it takes part in the estimate of the batch's error.
    """

    path: Path
    job: str
    was_there: bool = False
    assessments: Sequence[Assessment] = ()


class PendingResult(NamedTuple):
    """A result of any kind that is yet to be computed.

    Attributes
    ----------
    like : Stack
        A stack with the result's shape and metadata. With `dtype`, it decides which formats can hold the result.
    dtype : numpy.dtype
        The type in which the result is written.
    job : str
        What is done to it, such as "reconstructed".
    write : callable
        A task that computes the result into the file that it is given.
    """

    like: Stack
    dtype: np.dtype[Any]
    job: str
    write: Callable[[Output], Task[Any]]


class TrainedFile(NamedTuple):
    """What is known of a file that was trained on, so that it need not be opened, hashed or analysed again.

    Attributes
    ----------
    restoration : Restoration or None
        The model, ready for the file; None if training's analysis of it does not serve for restoring.
    checksum : str
        The checksum of the file's contents.
    effort : float
        The fraction of the batch's error estimate that is made on it.
    """

    restoration: Restoration | None
    checksum: str
    effort: float = 0.0


class PreparedFile(NamedTuple):
    """A file whose noise has been measured, and whose result has been granted a name."""

    restoration: Restoration
    output: Output
    effort: float  # the fraction of the batch's error estimate that is made on it


@dataclass(frozen=True)
class Recipe:
    """All that the files of a batch share.

    Attributes
    ----------
    folder : Path
        Where the results go.
    read_options : ReadOptions
        How the inputs are read.
    apply_options : ApplyOptions
        How the results are made.
    key : str
        A checksum of those options and of the model, which stands for them in the journal.
    pixels : int
        The number of pixels in all files together.
    """

    folder: Path
    read_options: ReadOptions
    apply_options: ApplyOptions
    key: str
    pixels: int = 0

    def restore(
        self, denoiser: Denoiser, item: BatchItem, guard: Guard, trained: TrainedFile | None = None
    ) -> Task[WrittenResult]:
        """Restore one file, by `prepare` and `write`."""
        prepared = yield from self.prepare(denoiser, item, guard, trained)
        if isinstance(prepared, WrittenResult):
            return prepared
        return (yield from self.write(prepared))

    def prepare(
        self, denoiser: Denoiser, item: BatchItem, guard: Guard, trained: TrainedFile | None
    ) -> Task[WrittenResult | PreparedFile]:
        """Analyse a file and claim the name of its result; or return that result, if it is there already."""
        key = self._make_key(item, hash_inputs(item.inputs) if trained is None else trained.checksum)
        written = self._find_written(key, guard)
        if written is not None:
            return written

        if trained is None or trained.restoration is None:
            stack = self.read_options.open(item.file)
            pair = self.read_options.open_companion(item.pair, stack)
            restoration = yield from self.apply_options.prepare(denoiser, stack, pair)
        else:
            restoration = trained.restoration
            for analysis in restoration.analyses:
                yield from analysis.announce()

        dtype = self.apply_options.output.choose_dtype(restoration.stack, restoration.dtype)
        output = self._claim(item.choose_name(restoration.stack, dtype), key, restoration.job, guard)
        effort = 0.0 if trained is None else trained.effort
        return PreparedFile(replace(restoration, batch_pixels=self.pixels), output, effort)

    def write(self, prepared: PreparedFile, computed: Array | None = None) -> Task[WrittenResult]:
        """Write a result, whose pixels may have been `computed` already."""
        restoration, output, effort = prepared
        outcome = yield from self.apply_options.write_result(restoration, output, effort=effort, computed=computed)
        return WrittenResult(output.path, restoration.job, assessments=outcome.assessments if effort else ())

    def write_custom(
        self, prepare: Callable[[Stack], Task[PendingResult]], item: BatchItem, guard: Guard
    ) -> Task[WrittenResult]:
        """Write a result of another kind, such as a reconstruction, which `prepare` sets up from the input."""
        key = self._make_key(item, hash_inputs(item.inputs))
        written = self._find_written(key, guard)
        if written is not None:
            return written
        pending = yield from prepare(self.read_options.open(item.file))
        output = self._claim(item.choose_name(pending.like, pending.dtype), key, pending.job, guard)
        yield from pending.write(output)
        return WrittenResult(output.path, pending.job)

    @functools.cached_property
    def _journal(self) -> Journal:
        return Journal(self.folder)

    def _make_key(self, item: BatchItem, checksum: str) -> str:
        return make_key({"batch": self.key, "input": item.file.name, "contents": checksum})

    def _find_written(self, key: str, guard: Guard) -> WrittenResult | None:
        """Return the result that an earlier run made, or None if there is none or results are to be overwritten."""
        entry = None if guard.overwrite else self._journal.find(key)
        if entry is None:
            return None
        return WrittenResult(self.folder / entry["name"], entry["job"], was_there=True)

    def _claim(self, name: str, key: str, job: str, guard: Guard) -> Output:
        """Claim the output of this name, and arrange that the journal records it once it is written."""
        path = self.folder / name
        if path.exists() and not guard.overwrite:
            raise OutputExistsError(
                f"{path} exists, but not from today's input, this model and these options. Use --overwrite."
            )
        return self._journal.note_when_written(guard.claim(path), key, {"job": job})
