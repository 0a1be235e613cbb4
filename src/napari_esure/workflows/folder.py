"""Process a batch of files into one output folder.

A file that fails does not stop the others: the failures are named at the end. A batch that was interrupted goes on
where it stopped, since the folder's journal (`journal.py`) records each result and the model. `recipe.py` does the work
on each file.

A journal entry is found by a key, which is a checksum of what went into a file. A `training_key` stands for the options
of a training, and a model's `fingerprint` for the model itself.
"""

import contextlib
import functools
import itertools
import os
from collections import Counter
from collections.abc import Callable, Collection, Generator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from napari_esure.data.stack import Stack
from napari_esure.denoiser import Denoiser
from napari_esure.errors import InputError, describe_error
from napari_esure.events import Event, Notice, Progress, Task, map_steps
from napari_esure.io import registry
from napari_esure.io.guard import Guard, OutputExistsError, remove_abandoned
from napari_esure.io.reading import is_folder
from napari_esure.results.restoration import choose_passes
from napari_esure.workflows.apply_options import ApplyOptions
from napari_esure.workflows.journal import Journal, hash_inputs, make_key, read_stamp
from napari_esure.workflows.recipe import BatchItem, Recipe, TrainedFile, WrittenResult
from napari_esure.workflows.small_files import MAX_SMALL_FILE_PIXELS, FinishedChunk, restore_small_files
from napari_esure.workflows.sources import ReadOptions, list_other_members

# The file in which `denoise` keeps its model in the output folder, so that it can go on after an interruption.
MODEL_NAME = "model.safetensors"


class OpenedInput(NamedTuple):
    """An image and any second exposure, with the stamp (sizes and dates) that their files had when they were opened."""

    stack: Stack
    pair: Stack | None
    stamp: object


class Folder:
    """A batch and its output folder, which other runs may be using too. `list_inputs` must run first.

    Parameters
    ----------
    path : Path
        The output folder. It is made if it does not exist.
    read_options : ReadOptions
        How the inputs are read.
    apply_options : ApplyOptions
        How the results are made.
    guard : Guard
        It grants each name that is written, and protects the inputs.

    Attributes
    ----------
    items : list of BatchItem
        The images that could be opened.
    written : list of WrittenResult
        The results so far.
    failures : dict
        The reason for each file that has failed so far.
    opened : dict
        The images that were kept open for training, by their files.
    """

    def __init__(self, path: Path, read_options: ReadOptions, apply_options: ApplyOptions, guard: Guard) -> None:
        self.path = path
        self.read_options = read_options
        self.apply_options = apply_options
        self.guard = guard
        self.journal = Journal(path)
        self.items: list[BatchItem] = []
        self.written: list[WrittenResult] = []
        self.failures: dict[Path, str] = {}
        self.opened: dict[Path, OpenedInput] = {}
        self._planned_outputs: list[Path] = []

    @property
    def job(self) -> str:
        """What was done to the files, as a word for messages, such as "denoised"."""
        return " or ".join(sorted({written.job for written in self.written})) or "restored"

    @property
    def outputs(self) -> list[Path]:
        """The files of the results so far."""
        return [written.path for written in self.written]

    @property
    def pixels(self) -> int:
        """The number of pixels in all images together."""
        return sum(item.pixels for item in self.items)

    @property
    def passes(self) -> int:
        """How many flips and transposes are averaged: as many as were asked for, or as the whole batch can afford."""
        return self.apply_options.output.passes or choose_passes(max(self.pixels, 1))

    def list_inputs(
        self,
        files: Sequence[Path],
        pairs: Mapping[Path, Path] = {},
        others: Sequence[Path] = (),
        keep_open: Collection[Path] = (),
    ) -> Task[None]:
        """Open every input to learn its size and its files, and only then make the output folder.

        Parameters
        ----------
        files : sequence of Path
            The images of the batch.
        pairs : mapping
            The file of the second exposure, for each image that has one.
        others : sequence of Path
            Further images that the run reads, and which must not be overwritten.
        keep_open : collection of Path
            The files that are to stay in `opened`, for training.
        """
        name_counts = Counter(file.name.lower() for file in files)
        if len(name_counts) < len(files):
            [(name, _)] = name_counts.most_common(1)
            raise InputError(f"Two inputs are named {name}, so their results would collide.")

        stem_counts = Counter(registry.strip_suffix(file).lower() for file in files)
        members: set[Path] = set()  # an image may be stored in several files, which are then no inputs of their own
        for number, file in enumerate(files):
            yield Progress("Listing files", number / len(files))
            try:
                if file.resolve() in members:
                    continue
                stack = self.read_options.open(file)
                members |= list_other_members(stack)
                stem = registry.strip_suffix(file)
                if stem_counts[stem.lower()] > 1:  # a.czi and a.nd2 cannot both become a.ome.tif
                    stem = file.name
                self._add_item(file, stack, pairs.get(file), stem, keep_open=file in keep_open)
            except Exception as error:
                self.note_failure(file, error)

        item_files = [file for item in self.items for file in item.inputs]
        self._create([*files, *pairs.values(), *others, *item_files, *self.apply_options.inputs])

    def check_names_are_free(self) -> None:
        """Raise an InputError if a result could not be written, so that no training is wasted."""
        for path in self._planned_outputs:
            if path.exists() and not self.guard.overwrite:
                raise InputError(
                    f"{path} exists, from a run with other settings or inputs. "
                    "Choose another folder, or use --overwrite."
                )

    def find_earlier_model(self, training_key: str) -> Path | None:
        """Return the file of a model that an earlier run of this batch left in the folder, or None.

        The model must have been trained with the same options, and at least one of its training files must be among
        the inputs, unchanged. Other files may have come, gone or changed. With `overwrite`, no model is reused.
        """
        if self.guard.overwrite:
            return None
        items = {item.file.name: item for item in self.items}
        for entry in self.journal.find_all(f"model-{training_key}"):
            for name, checksum in entry["trained_on"].items():
                if name in items and hash_inputs(items[name].inputs) == checksum:
                    return self.path / entry["name"]
        return None

    def keep_model(self, denoiser: Denoiser, training_key: str, trained_on: Mapping[str, str]) -> Denoiser:
        """Save the model in the folder, under the first name that is free. Another batch's model is never replaced.

        `trained_on` gives the checksum of each training file by its name, for `find_earlier_model`.
        """
        own_names = {item.file.name for item in self.items}
        models_of_others = {
            entry["name"] for entry in self.journal.find_all("model-") if own_names.isdisjoint(entry["trained_on"])
        }
        key = f"model-{training_key}-{make_key(denoiser.fingerprint)}"
        numbered_names = (MODEL_NAME.replace(".", f".{number}.") for number in itertools.count(2))
        path = self.path / MODEL_NAME
        while True:
            # Another run may take the name at any moment, so writing is attempted, and a refusal is caught.
            with contextlib.suppress(OutputExistsError):
                may_replace = self.guard.overwrite and path.exists() and path.name not in models_of_others
                output = self.guard.claim(path, overwrite=may_replace)
                return denoiser.write(self.journal.note_when_written(output, key, {"trained_on": trained_on}))
            path = self.path / next(numbered_names)

    def make_recipe(self, denoiser: Denoiser) -> Recipe:
        """Return all that restoring one file of this batch needs, besides the model."""
        command = "denoise" if self.apply_options.as_in_training else "apply"
        options = [*self.read_options.as_options(), *self.apply_options.as_options()]
        key = make_key({"command": command, "model": denoiser.fingerprint, "options": options})
        output_options = replace(self.apply_options.output, passes=self.passes)
        apply_options = replace(self.apply_options, output=output_options)
        return Recipe(self.path, self.read_options, apply_options, key, self.pixels)

    def restore(self, denoiser: Denoiser, trained: Mapping[Path, TrainedFile] = {}) -> Task[None]:
        """Restore every file whose result is not there yet.

        `trained` holds, for the files that were trained on, the checksums and analyses that need not be made again.
        """
        recipe = self.make_recipe(denoiser)
        if all(item.pixels <= MAX_SMALL_FILE_PIXELS for item in self.items):
            return self._collect_chunks(restore_small_files(recipe, denoiser, self.items, self.guard, trained))

        def restore_item(item: BatchItem, guard: Guard) -> Task[WrittenResult]:
            return recipe.restore(denoiser, item, guard, trained.get(item.file))

        return self.process_each(restore_item, "Restoring")

    def process_each(self, process: Callable[[BatchItem, Guard], Task[WrittenResult]], stage: str) -> Task[None]:
        """Process the files one by one, and name the failures at the end. `stage` labels the progress."""
        for number, item in enumerate(self.items):
            yield Progress(stage, number / len(self.items))
            try:
                advance = functools.partial(_advance_within_batch, stage, number, len(self.items))
                written = yield from map_steps(process(item, self.guard), advance)
                self.written.append(written)
            except Exception as error:
                self.note_failure(item.file, error)
        yield from self.conclude()

    def note_failure(self, file: Path, error: BaseException) -> None:
        """Keep the reason why a file failed, for `conclude`."""
        self.failures[file] = (
            str(error) if isinstance(error, InputError | FloatingPointError) else describe_error(error)
        )

    def conclude(self) -> Task[None]:
        """Say how many results were there already, and raise an InputError that lists any failures."""
        earlier_count = sum(written.was_there for written in self.written)
        if earlier_count:
            yield Notice(f"{earlier_count} of the results were there already.")
        if self.failures:
            listed = "".join(f"\n  {file.name}: {reason}" for file, reason in self.failures.items())
            raise InputError(f"{len(self.written)} results were written, but {len(self.failures)} failed:{listed}")

    def _add_item(self, file: Path, stack: Stack, pair_file: Path | None, stem: str, *, keep_open: bool) -> None:
        if pair_file is not None:
            pair_file = pair_file.absolute()
        pair = self.read_options.open_companion(pair_file, stack)
        inputs = stack.files if pair is None else stack.files + pair.files
        item = BatchItem(file.absolute(), pair_file, stem, inputs, stack.pixels)
        dtype = self.apply_options.output.choose_dtype(stack, np.dtype(np.float32))
        self._planned_outputs.append(self.path / item.choose_name(stack, dtype))
        self.items.append(item)
        if keep_open:
            self.opened[file] = OpenedInput(stack, pair, read_stamp(inputs))

    def _create(self, inputs: Sequence[Path]) -> None:
        """Make the folder and its journal, after checking that it holds none of the `inputs`."""
        path = self.path
        if registry.detect_format(path) and not path.exists():
            raise InputError(
                f"Several inputs need a folder for their results, not {path}. To read them as one, use --as-stack."
            )
        if path.exists() and not is_folder(path):
            raise InputError(f"{path} is a file, but several inputs need a folder for their results.")
        self.guard.protect(inputs)
        self.guard.check_not_input(path)
        # An input that is a link lies in two folders.
        input_folders = {file.parent for file in inputs} | {Path(os.path.realpath(file)).parent for file in inputs}
        if path.exists() and any(folder.exists() and path.samefile(folder) for folder in input_folders):
            raise InputError(f"{path} holds inputs, and inputs are never replaced. Choose another folder.")
        try:
            self.journal.path.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise InputError(f"{path} cannot be written: {describe_error(error)}.") from error
        remove_abandoned(path)

    def _collect_chunks(self, chunks: Generator[FinishedChunk, None, None]) -> Task[None]:
        """Take note of groups of small files as they are finished, and name the failures at the end."""
        done = 0
        yield Progress("Restoring", 0)
        with contextlib.closing(chunks):
            for chunk in chunks:
                yield from chunk.notices
                for item, result in chunk.results.items():
                    if isinstance(result, Exception):
                        self.note_failure(item.file, result)
                    else:
                        self.written.append(result)
                done += len(chunk.results)
                yield Progress("Restoring", done / len(self.items))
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
