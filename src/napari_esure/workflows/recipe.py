"""Make the result of one image of a batch, unless an earlier run has made it already.

A `Recipe` holds what all images of the batch share. It is small enough to send to the workers of a cluster. It finds
earlier results in the output folder's journal (`journal.py`), and asks a `Guard` for each new name, so that no input
and no other result is overwritten.

The error of a batch is estimated on a few of its images, which share one sample of pixels. An image's `effort` is its
fraction of that sample, and is 0 for all other images.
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
from napari_esure.io.guard import Guard, Output, OutputExistsError
from napari_esure.quality.assessment import Assessment
from napari_esure.results.restoration import Restoration
from napari_esure.workflows.apply_options import ApplyOptions
from napari_esure.workflows.destinations import BatchItem
from napari_esure.workflows.journal import Journal, make_key
from napari_esure.workflows.sources import ReadOptions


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
    assessments : sequence of Assessment
        The measurements of each of its channels, if it takes part in the estimate of the batch's error.
    """

    item: BatchItem
    key: str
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

    item: BatchItem
    key: str  # that of its result in the journal
    restoration: Restoration
    output: Output
    effort: float  # the fraction of the batch's error estimate that is made on it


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

        if trained is None or trained.restoration is None:
            stack = self._open(item)
            pair = None
            if item.image.pair is not None:
                pair = self.read_options.open_companion(item.image.pair.file, stack, position=item.image.pair.position)
            restoration = yield from self.apply_options.prepare(denoiser, stack, pair)
        else:
            restoration = trained.restoration
            for analysis in restoration.analyses:
                yield from analysis.announce()

        dtype = self.apply_options.output.choose_dtype(restoration.stack, restoration.dtype)
        output = self._claim(item, key, restoration.stack, dtype, restoration.job, guard)
        effort = 0.0 if trained is None else trained.effort
        return PreparedFile(item, key, replace(restoration, batch_pixels=self.pixels), output, effort)

    def write(self, prepared: PreparedFile, computed: Array | None = None) -> Task[WrittenResult]:
        """Write a result, whose pixels may have been `computed` already."""
        item, key, restoration, output, effort = prepared
        outcome = yield from self.apply_options.write_result(restoration, output, effort=effort, computed=computed)
        written = self._describe(item, key, output.path, restoration.job)
        return written._replace(assessments=outcome.assessments if effort else ())

    def write_custom(
        self, prepare: Callable[[Stack], Task[PendingResult]], item: BatchItem, guard: Guard
    ) -> Task[WrittenResult]:
        """Write a result of another kind, such as a reconstruction, which `prepare` sets up from the input."""
        key = self.make_key(item, item.image.hash_contents())
        written = self._find_written(item, key, guard)
        if written is not None:
            return written
        pending = yield from prepare(self._open(item))
        output = self._claim(item, key, pending.like, pending.dtype, pending.job, guard)
        yield from pending.write(output)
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
