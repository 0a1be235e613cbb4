"""Make the result of one image of a batch, unless an earlier run has made it already.

A `Recipe` holds what all images of the batch share. It is small enough to send to the workers of a cluster. It finds
earlier results in the output folder's journal (`journal.py`), and asks a `Guard` for each new name, so that no input
and no other result is overwritten.

Each result is assessed on a small sample. What the batch's summary shows of it is kept before the result takes its
name, so that no interruption can leave a result without its row.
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
from napari_esure.events import Task, record_warnings
from napari_esure.io.guard import Guard, Output, OutputExistsError
from napari_esure.quality.assessment import choose_batch_effort
from napari_esure.results.restoration import Restoration
from napari_esure.workflows.apply_options import ApplyOptions
from napari_esure.workflows.destinations import BatchItem
from napari_esure.workflows.held_output import hold_back
from napari_esure.workflows.journal import Journal, make_key
from napari_esure.workflows.sources import ReadOptions
from napari_esure.workflows.summary.describing import describe_outcome, describe_warnings
from napari_esure.workflows.summary.figures import ResultFigures
from napari_esure.workflows.summary.records import RecordStore, make_source


class WrittenResult(NamedTuple):
    """The result of one image.

    Attributes
    ----------
    item : BatchItem
        The image. If the result shares its file with others, the item's `address_in_result` finds it there.
    key : str
        The checksum of all that went into the result, by which the journal knows it.
    path : Path
        Its file. A shared file exists only once the last of its positions is done.
    job : str
        What was done to it, such as "denoised".
    was_there : bool
        Whether an earlier run made it.
    """

    item: BatchItem
    key: str
    path: Path
    job: str
    was_there: bool = False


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
    warnings : sequence of str
        Those that training's analysis of it gave.
    """

    restoration: Restoration | None
    checksum: str
    warnings: Sequence[str] = ()


class PreparedFile(NamedTuple):
    """A file whose noise has been measured, and whose result has been granted a name."""

    item: BatchItem
    key: str  # that of its result in the journal
    restoration: Restoration
    output: Output
    warnings: Sequence[str]  # those that its analysis gave


@dataclass(frozen=True)
class Recipe:
    """All that the images of a batch share.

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
        The number of pixels in all images together.
    """

    folder: Path
    read_options: ReadOptions
    apply_options: ApplyOptions
    key: str
    pixels: int = 0

    def restore(
        self, denoiser: Denoiser, item: BatchItem, guard: Guard, trained: TrainedFile | None = None
    ) -> Task[WrittenResult]:
        """Restore one image, by `prepare` and `write`."""
        prepared = yield from self.prepare(denoiser, item, guard, trained)
        if isinstance(prepared, WrittenResult):
            return prepared
        return (yield from self.write(prepared))

    def prepare(
        self, denoiser: Denoiser, item: BatchItem, guard: Guard, trained: TrainedFile | None
    ) -> Task[WrittenResult | PreparedFile]:
        """Analyse an image and claim the name of its result; or return that result, if it is there already."""
        key = self.make_key(item, item.image.hash_contents() if trained is None else trained.checksum)
        written = self._find_written(item, key, guard)
        if written is not None:
            return written

        warnings: list[str] = []
        if trained is None or trained.restoration is None:
            stack = self._open(item)
            pair = None
            if item.image.pair is not None:
                pair = self.read_options.open_companion(item.image.pair.file, stack, position=item.image.pair.position)
            restoration = yield from record_warnings(self.apply_options.prepare(denoiser, stack, pair), warnings)
        else:
            restoration = trained.restoration
            warnings += trained.warnings
            for analysis in restoration.analyses:
                yield from analysis.announce()

        dtype = self.apply_options.output.choose_dtype(restoration.stack, restoration.dtype)
        output = self._claim(item, key, restoration.stack, dtype, restoration.job, guard)
        return PreparedFile(item, key, replace(restoration, batch_pixels=self.pixels), output, warnings)

    def write(self, prepared: PreparedFile, computed: Array | None = None) -> Task[WrittenResult]:
        """Write a result, whose pixels may have been `computed` already."""
        item, key, restoration, output, earlier_warnings = prepared
        warnings = list(earlier_warnings)
        effort = choose_batch_effort(restoration.stack.pixels)
        with hold_back(output) as held:
            writing = self.apply_options.write_result(restoration, held, effort=effort, computed=computed)
            outcome = yield from record_warnings(writing, warnings)
            self._keep_figures(item, key, describe_outcome(outcome, warnings))
        return self._describe(item, key, output.path, restoration.job)

    def write_custom(
        self, prepare: Callable[[Stack], Task[PendingResult]], item: BatchItem, guard: Guard
    ) -> Task[WrittenResult]:
        """Write a result of another kind, such as a reconstruction, which `prepare` sets up from the input."""
        key = self.make_key(item, item.image.hash_contents())
        written = self._find_written(item, key, guard)
        if written is not None:
            return written
        warnings: list[str] = []
        pending = yield from record_warnings(prepare(self._open(item)), warnings)
        output = self._claim(item, key, pending.like, pending.dtype, pending.job, guard)
        with hold_back(output) as held:
            yield from record_warnings(pending.write(held), warnings)
            self._keep_figures(item, key, describe_warnings(warnings))
        return self._describe(item, key, output.path, pending.job)

    @functools.cached_property
    def journal(self) -> Journal:
        """The journal of the output folder."""
        return Journal(self.folder)

    def make_key(self, item: BatchItem, checksum: str) -> str:
        """Return the journal's key for the result of an image, whose contents have this checksum."""
        facts = {"batch": self.key, "input": str(item.image.relative), "contents": checksum}
        position = item.image.address.position
        if position is not None:  # the user may have named the result, and may make several in one folder
            facts |= {"position": position.name, "result": item.shared.name if item.shared else item.names[0]}
        return make_key(facts)

    def claim_result(self, name: str, guard: Guard) -> Output:
        """Claim the name of a result that the journal does not know."""
        path = self.folder / name
        if path.exists() and not guard.overwrite:
            raise OutputExistsError(
                f"{path} exists, but not from today's input, this model and these options. Use --overwrite."
            )
        return guard.claim(path)

    def _open(self, item: BatchItem) -> Stack:
        """Open an image. It need not tell of its file's other images, since the batch has taken or named them."""
        return replace(self.read_options.open(*item.image.address), images=())

    def _keep_figures(self, item: BatchItem, key: str, figures: ResultFigures) -> None:
        source = make_source(item.image.name, item.image.address, self.read_options)
        RecordStore(self.journal).keep_result(key, source, item.address_in_result, figures)

    def _describe(self, item: BatchItem, key: str, written: Path, job: str) -> WrittenResult:
        """Describe an image's result, which was `written` to a file of its own, or to a part of a shared one."""
        return WrittenResult(item, key, written if item.shared is None else self.folder / item.shared.name, job)

    def _find_written(self, item: BatchItem, key: str, guard: Guard) -> WrittenResult | None:
        """Return the result that an earlier run made, or None if there is none or results are to be overwritten."""
        entry = None if guard.overwrite else self.journal.find(key)
        if entry is None:
            return None
        return self._describe(item, key, self.folder / entry["name"], entry["job"])._replace(was_there=True)

    def _claim(self, item: BatchItem, key: str, like: Stack, dtype: np.dtype[Any], job: str, guard: Guard) -> Output:
        """Claim the output for a result like this stack, and arrange that the journal records it once it is written."""
        if item.shared is None:
            output = self.claim_result(item.choose_name(like, dtype), guard)
        else:  # the journal's folder holds nothing of the user's
            output = Guard(overwrite=True).claim(self.folder / item.name_part(key))
        return self.journal.note_when_written(output, key, {"job": job})
