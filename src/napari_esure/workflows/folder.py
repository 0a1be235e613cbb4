"""Process a batch of images into one output folder. An image is a file, or one position of a file that has several.

An image that fails does not stop the others: the failures are named at the end. A batch that was interrupted goes on
where it stopped, since the folder's journal (`journal.py`) records each result and the model. `input_set.py` finds the
images, `destinations.py` names their results, `recipe.py` does the work on each, and `gatherer.py` joins the positions
of a file again. `summary/` makes the table that says which images need a look.

A journal entry is found by a key, which is a checksum of what went into a file. A `training_key` stands for the options
of a training, and a model's `fingerprint` for the model itself.
"""

import contextlib
import functools
import itertools
import os
from collections import defaultdict
from collections.abc import Callable, Generator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from napari_esure.denoiser import Denoiser
from napari_esure.errors import InputError, describe_error, describe_failure
from napari_esure.events import Event, Notice, Progress, Task, map_steps
from napari_esure.io import registry
from napari_esure.io.guard import Guard, OutputExistsError, remove_abandoned
from napari_esure.io.path_set import PathSet
from napari_esure.io.reading import is_folder
from napari_esure.quality.error import ErrorEstimate
from napari_esure.results.restoration import choose_passes
from napari_esure.workflows.apply_options import ApplyOptions
from napari_esure.workflows.destinations import BatchItem, Namer, SharedResult
from napari_esure.workflows.gatherer import Gatherer
from napari_esure.workflows.input_set import FailedInput, InputSet, OpenedInput
from napari_esure.workflows.journal import Journal, make_key, read_stamp
from napari_esure.workflows.recipe import Recipe, TrainedFile, WrittenResult
from napari_esure.workflows.small_files import MAX_SMALL_FILE_PIXELS, FinishedChunk, restore_small_files
from napari_esure.workflows.sources import Address, ReadOptions
from napari_esure.workflows.summary.records import RecordStore, make_failure, make_source
from napari_esure.workflows.summary.table import BatchSummary, pool_errors
from napari_esure.workflows.summary.writing import write_summary

# The file in which `denoise` keeps its model in the output folder, so that it can go on after an interruption.
MODEL_NAME = "model.safetensors"


def is_file_name(output: Path) -> bool:
    """Tell whether the output that the user gave names a file of some format, and not a folder."""
    return registry.detect_format(output) is not None and not is_folder(output)


def is_batch(inputs: InputSet, output: Path, read_options: ReadOptions) -> bool:
    """Tell whether a run needs a `Folder`: it has several images, or was asked to put all of them into a folder."""
    return not inputs.is_one_image or (read_options.asks_for_all and not is_file_name(output))


def list_ignored_folders(output: Path, apply_options: ApplyOptions) -> list[Path]:
    """List the folders that hold no inputs, even if they lie among them: those of the results and the calibration.

    An output folder in which no batch has been begun is not among them. Any images in it are then inputs, and safe.
    """
    calibration = list(apply_options.calibration.given().values())
    return [output, *calibration] if Journal(output).path.exists() else calibration


class Folder:
    """A batch and its output folder, which other runs may be using too. `list_inputs` must run first.

    Parameters
    ----------
    output : Path
        The output folder, which is made if it does not exist; or the file for the positions of a single input.
    read_options : ReadOptions
        How the inputs are read.
    apply_options : ApplyOptions
        How the results are made.
    guard : Guard
        It grants each name that is written, and protects the inputs.

    Attributes
    ----------
    path : Path
        The output folder, or the folder of the file that was given. `locate` names a further file in it.
    items : list of BatchItem
        The images that could be opened.
    written : list of WrittenResult
        The results so far, one for each image.
    failures : dict
        The reason for each image or file that has failed so far, by its name.
    opened : dict
        The images that were kept open for training, by their addresses.
    stamps : dict
        The sizes and dates that the files of those images had when they were opened.
    summary : BatchSummary or None
        The table of the folder's images, once the batch has ended.
    """

    def __init__(self, output: Path, read_options: ReadOptions, apply_options: ApplyOptions, guard: Guard) -> None:
        self._given_name = output.name if is_file_name(output) else None
        self.path = output if self._given_name is None else output.parent
        self.read_options = read_options
        self.apply_options = apply_options
        self.guard = guard
        self.journal = Journal(self.path)
        self.items: list[BatchItem] = []
        self.written: list[WrittenResult] = []
        self.failures: dict[str, str] = {}
        self.opened: dict[Address, OpenedInput] = {}
        self.stamps: dict[Address, object] = {}
        self.summary: BatchSummary | None = None
        self._failed_addresses: dict[str, Address] = {}
        self._planned_outputs: list[Path] = []
        self._own_results = PathSet()  # the planned outputs that hold one image each
        self._incomplete: set[SharedResult] = set()  # those whose inputs have positions that could not be opened
        self._gatherers: dict[SharedResult, Gatherer] = {}

    @property
    def job(self) -> str:
        """What was done to the files, as a word for messages, such as "denoised"."""
        return " or ".join(sorted({written.job for written in self.written})) or "restored"

    @property
    def outputs(self) -> list[Path]:
        """The files of the results so far."""
        return list(dict.fromkeys(written.path for written in self.written))

    @property
    def error(self) -> ErrorEstimate | None:
        """The estimated error of this run's results together, once the batch has ended and if there is one."""
        keys = {written.key for written in self.written}
        rows = [] if self.summary is None else self.summary.rows
        return pool_errors(row.channel for row in rows if row.channel is not None and row.record.key in keys)

    @property
    def subfolders(self) -> set[Path]:
        """The output folder, and those below it that get results."""
        return {self.path, *(path.parent for path in self._planned_outputs)}

    @property
    def pixels(self) -> int:
        """The number of pixels in all images together."""
        return sum(item.image.pixels for item in self.items)

    @property
    def passes(self) -> int:
        """How many flips and transposes are averaged: as many as were asked for, or as the whole batch can afford."""
        return self.apply_options.output.passes or choose_passes(max(self.pixels, 1))

    def locate(self, name: str) -> Path:
        """Return the path for a file on the batch as a whole, such as its model.

        It lies in the output folder. If a file was given instead, it lies beside that, as in "a.tif.model.safetensors".
        """
        return self.path / (name if self._given_name is None else f"{self._given_name}.{name}")

    def list_inputs(
        self, inputs: InputSet | Sequence[Path], others: Sequence[Path] = (), max_open: int = 0
    ) -> Task[None]:
        """Open every image to learn its size and its files, and only then make the output folder.

        Parameters
        ----------
        inputs : InputSet or sequence of Path
            The images of the batch, or the files and folders that hold them.
        others : sequence of Path
            Further images that the run reads, and which must not be overwritten.
        max_open : int
            If there are no more images than this, they stay in `opened`, for training.
        """
        if not isinstance(inputs, InputSet):
            inputs = InputSet(inputs, self.read_options, ignored=list_ignored_folders(self.path, self.apply_options))
        self._check_output(inputs)
        namer = Namer(inputs.files.values(), self._given_name)
        for number, file in enumerate(inputs.files):
            for _ in self._add_file(inputs, file, namer, max_open):
                yield Progress("Listing files", number / len(inputs.files))
        yield from inputs.announce()

        item_files = {file for item in self.items for file in item.image.inputs}
        self._protect([*inputs.all_files, *others, *item_files, *self.apply_options.inputs])
        if not self.items:
            self._raise_failures()
        self._create()

    def check_names_are_free(self) -> None:
        """Raise an InputError if a result could not be written, so that no training is wasted."""
        for path in self._planned_outputs:
            if path.exists() and not self.guard.overwrite:
                raise InputError(
                    f"{path} exists, from a run with other settings or inputs. "
                    "Choose another output, or use --overwrite."
                )

    def find_earlier_model(self, training_key: str) -> Path | None:
        """Return the file of a model that an earlier run of this batch left in the folder, or None.

        The model must have been trained with the same options, and at least one of its training files must be among
        the inputs, unchanged. Other files may have come, gone or changed. With `overwrite`, no model is reused.
        """
        if self.guard.overwrite:
            return None
        images = {item.image.name: item.image for item in self.items}
        for entry in self.journal.find_all(f"model-{training_key}"):
            for name, checksum in entry["trained_on"].items():
                if name in images and images[name].hash_contents() == checksum:
                    return self.path / entry["name"]
        return None

    def keep_model(self, denoiser: Denoiser, training_key: str, trained_on: Mapping[str, str]) -> Denoiser:
        """Save the model in the folder, under the first name that is free. Another batch's model is never replaced.

        `trained_on` gives the checksum of each training file by its name, for `find_earlier_model`.
        """
        own_names = {item.image.name for item in self.items}
        models_of_others = {
            entry["name"] for entry in self.journal.find_all("model-") if own_names.isdisjoint(entry["trained_on"])
        }
        key = f"model-{training_key}-{make_key(denoiser.fingerprint)}"
        numbered_names = (MODEL_NAME.replace(".", f".{number}.") for number in itertools.count(2))
        path = self.locate(MODEL_NAME)
        while True:
            # Another run may take the name at any moment, so writing is attempted, and a refusal is caught.
            with contextlib.suppress(OutputExistsError):
                may_replace = self.guard.overwrite and path.exists() and path.name not in models_of_others
                output = self.guard.claim(path, overwrite=may_replace)
                return denoiser.write(self.journal.note_when_written(output, key, {"trained_on": trained_on}))
            path = self.locate(next(numbered_names))

    def make_recipe(self, denoiser: Denoiser) -> Recipe:
        """Return all that restoring one file of this batch needs, besides the model."""
        command = "denoise" if self.apply_options.as_in_training else "apply"
        options = [*self.read_options.as_options(), *self.apply_options.as_options()]
        key = make_key({"command": command, "model": denoiser.fingerprint, "options": options})
        output_options = replace(self.apply_options.output, passes=self.passes)
        apply_options = replace(self.apply_options, output=output_options)
        return Recipe(self.path, self.read_options, apply_options, key, self.pixels)

    def restore(self, denoiser: Denoiser, trained: Mapping[BatchItem, TrainedFile] = {}) -> Task[None]:
        """Restore every image whose result is not there yet.

        `trained` holds, for the images that were trained on, the checksums and analyses that need not be made again.
        """
        recipe = self.make_recipe(denoiser)

        def restore_item(item: BatchItem, guard: Guard) -> Task[WrittenResult]:
            return recipe.restore(denoiser, item, guard, trained.get(item))

        if all(item.image.pixels <= MAX_SMALL_FILE_PIXELS for item in self.items):
            items = yield from self.start(recipe)
            chunks = restore_small_files(recipe, denoiser, items, self.guard, trained)
            yield from self._collect_chunks(chunks, len(items))
        else:
            yield from self.process_each(recipe, restore_item, "Restoring")

    def process_each(
        self, recipe: Recipe, process: Callable[[BatchItem, Guard], Task[WrittenResult]], stage: str
    ) -> Task[None]:
        """Process the images one by one, and name the failures at the end. `stage` labels the progress."""
        items = yield from self.start(recipe)
        for number, item in enumerate(items):
            yield Progress(stage, number / len(items))
            result: WrittenResult | Exception
            try:
                advance = functools.partial(_advance_within_batch, stage, number, len(items))
                result = yield from map_steps(process(item, self.guard), advance)
            except Exception as error:
                result = error
            yield from self.collect(item, result)
        yield from self.conclude()

    def start(self, recipe: Recipe) -> Task[list[BatchItem]]:
        """Claim the results that positions share, and return the items to work on. Each then goes to `collect`."""
        groups = defaultdict(list)
        for item in self.items:
            if item.shared is not None:
                groups[item.shared].append(item)
        for number, (shared, items) in enumerate(groups.items()):
            yield Progress("Looking for earlier results", number / len(groups))
            gatherer = Gatherer(shared, items, recipe, has_all_positions=shared not in self._incomplete)
            try:
                if gatherer.start(self.guard):
                    self._gatherers[shared] = gatherer
                self.written += gatherer.written
            except Exception as error:
                self._note_failure(str(items[0].image.relative), items[0].image.address, error)
        return [item for item in self.items if item.shared is None or item.shared in self._gatherers]

    def collect(self, item: BatchItem, result: WrittenResult | BaseException) -> Task[None]:
        """Take note of an image's result or error. After the last position of a file, write their shared result."""
        written = None
        if isinstance(result, BaseException):
            self._note_failure(item.image.name, item.image.address, result)
        else:
            written = result
        if item.shared is not None:
            gatherer = self._gatherers[item.shared]
            try:
                yield from gatherer.add(item, written)
                self.written += gatherer.written
            except Exception as error:
                self._note_failure(str(item.image.relative), item.image.address, error)
        elif written is not None:
            self.written.append(written)

    def remove_abandoned(self) -> None:
        """Remove the temporary files that a killed run, or a lost worker of this one, has left among the results."""
        for folder in (self.journal.path, *self.subfolders):
            remove_abandoned(folder)

    def conclude(self) -> Task[None]:
        """Say how many results were there already, write the summary, and raise an InputError on any failures."""
        earlier_count = sum(written.was_there for written in self.written)
        if earlier_count:
            yield Notice(f"{earlier_count} of the results were there already.")
        self.summary = yield from self._summarise()
        if self.failures:  # the front end then shows only the error
            yield Notice(str(self.summary))
        self._raise_failures()

    def _summarise(self) -> Task[BatchSummary]:
        """Write the table of all results in the folder; or of this run's alone, if the user named a file for them."""
        store = RecordStore(self.journal)
        sources = {
            written.key: make_source(written.item.image.name, written.item.image.address, self.read_options)
            for written in self.written
        }
        failures = [
            make_failure(make_source(name, self._failed_addresses[name], self.read_options), reason)
            for name, reason in self.failures.items()
        ]
        if self._given_name is None:
            tried = {name for item in self.items for name in (item.image.name, str(item.image.relative))}
            store.keep_failures(failures, tried)
            collect = functools.partial(store.list_all, sources, failures)
        else:
            collect = functools.partial(store.list_own, sources, failures, {path.name for path in self.outputs})
        return write_summary(self.journal, self.guard, self.locate, collect)

    def _note_failure(self, name: str, address: Address, error: BaseException) -> None:
        """Keep the reason why an image or a file failed, for `conclude`."""
        self._failed_addresses[name] = address
        self.failures[name] = describe_failure(error)

    def _raise_failures(self) -> None:
        if self.failures:
            listed = "".join(f"\n  {name}: {reason}" for name, reason in self.failures.items())
            raise InputError(f"{len(self.written)} results were written, but {len(self.failures)} failed:{listed}")

    def _add_file(self, inputs: InputSet, file: Path, namer: Namer, max_open: int) -> Generator[None, None, None]:
        """Add the images of a file to `items`, and plan their results. Pause after each image."""
        own_paths: dict[BatchItem, Path] = {}  # where the results go if they cannot share a file
        shared = None
        failure_count = len(self.failures)
        for opened in inputs.open_each(file):
            yield
            if isinstance(opened, FailedInput):
                self._note_failure(opened.name, opened.address, opened.error)
                continue
            item = namer.name_alone(opened.image)
            dtype = self.apply_options.output.choose_dtype(opened.stack, np.dtype(np.float32))
            try:
                own_path = self.path / item.choose_name(opened.stack, dtype)
            except InputError as error:
                self._note_failure(item.image.name, item.image.address, error)
                continue
            if not own_paths:
                shared = namer.find_shared(opened.image)
            if shared is not None and not shared.can_hold(opened.stack, dtype):
                shared = None
            own_paths[item] = own_path
            self._keep_open(opened, has_room=len(self.items) + len(own_paths) <= max_open)

        if shared is None:
            for item, own_path in own_paths.items():
                self._plan_own_result(item, own_path)
            return
        self.items += [replace(item, shared=shared) for item in own_paths]
        self._planned_outputs.append(self.path / shared.name)
        if len(self.failures) > failure_count:
            self._incomplete.add(shared)

    def _plan_own_result(self, item: BatchItem, path: Path) -> None:
        """Add an image whose result is a file of its own, unless an earlier image's result has that name.

        The guard would refuse the name too, but only if the same process restored both images.
        """
        if self._own_results.covers(path):
            self._note_failure(item.image.name, item.image.address, InputError(f"{path} is named for two outputs."))
            self.opened.pop(item.image.address, None)
            return
        self._own_results.add(path, is_container=False)
        self._planned_outputs.append(path)
        self.items.append(item)

    def _keep_open(self, opened: OpenedInput, *, has_room: bool) -> None:
        if has_room:
            self.opened[opened.image.address] = opened
            self.stamps[opened.image.address] = read_stamp(opened.image.contents)
        else:  # training takes only some of the images, and opens those again
            self.opened.clear()
            self.stamps.clear()

    def _check_output(self, inputs: InputSet) -> None:
        """Raise an InputError if the output is a file where a folder is needed, or a file in no folder."""
        output = self.path / (self._given_name or "")
        if self._given_name is not None and not inputs.has_many_files:
            if not self.path.is_dir():
                raise InputError(f"The folder {self.path} does not exist.")
        elif output.exists() and not is_folder(output):
            raise InputError(f"{output} is a file, but several inputs need a folder for their results.")
        elif self._given_name is not None:
            raise InputError(
                f"Several inputs need a folder for their results, not {output}. To read them as one, use --as-stack."
            )

    def _protect(self, inputs: Sequence[Path]) -> None:
        """Protect the inputs, and check that no folder for results holds any. A given file may lie beside them."""
        self.guard.protect(inputs)
        if self._given_name is not None:
            self.guard.check_not_input(self.path / self._given_name)
            return
        # An input that is a link lies in two folders.
        input_folders = PathSet()
        for folder in {file.parent for file in inputs} | {Path(os.path.realpath(file)).parent for file in inputs}:
            input_folders.add(folder, is_container=False)
        for folder in sorted(self.subfolders):
            self.guard.check_not_input(folder)
            if folder.exists() and input_folders.covers(folder):
                raise InputError(f"{folder} holds inputs, and inputs are never replaced. Choose another folder.")

    def _create(self) -> None:
        """Make the output folder, its journal and its subfolders."""
        try:
            for folder in (self.journal.path, *self.subfolders):
                folder.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise InputError(f"{self.path} cannot be written: {describe_error(error)}.") from error
        self.remove_abandoned()

    def _collect_chunks(self, chunks: Generator[FinishedChunk, None, None], count: int) -> Task[None]:
        """Take note of groups of small images as they are finished, and name the failures at the end."""
        done = 0
        yield Progress("Restoring", 0)
        with contextlib.closing(chunks):
            for chunk in chunks:
                yield from chunk.notices
                for item, result in chunk.results.items():
                    yield from self.collect(item, result)
                done += len(chunk.results)
                yield Progress("Restoring", done / count)
        self.remove_abandoned()
        yield from self.conclude()


def _advance_within_batch(stage: str, number: int, count: int, task: Task[WrittenResult]) -> Event:
    """Take a step of the work on file `number` of `count`, and turn its progress into that of the batch.

    Only the main `stage` moves the bar, so that it does not start again for each of the file's other stages.
    """
    event = next(task)
    if not isinstance(event, Progress):
        return event
    fraction_of_file = event.fraction if event.stage == stage else 0.0
    return Progress(stage, (number + fraction_of_file) / count)
