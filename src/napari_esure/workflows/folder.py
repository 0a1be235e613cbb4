"""Many files into one folder: going on after an interruption, and past a file that fails."""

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
from napari_esure.errors import InputError, cause
from napari_esure.events import Event, Notice, Progress, Task, map_steps
from napari_esure.io import registry
from napari_esure.io.guard import Guard, OutputExistsError, remove_abandoned
from napari_esure.io.reading import is_folder
from napari_esure.results.restoration import choose_passes
from napari_esure.workflows.apply_options import ApplyOptions
from napari_esure.workflows.journal import Journal, contents, key_of, stamp
from napari_esure.workflows.recipe import BatchItem, Known, Recipe, Written
from napari_esure.workflows.small_files import SMALL_PIXELS, Attempt, restore_small_files
from napari_esure.workflows.sources import ReadOptions, other_members

MODEL_NAME = "model.safetensors"


class Opened(NamedTuple):
    """An image and any second exposure, with the `stamp` that their files had."""

    stack: Stack
    pair: Stack | None
    stamp: object


class Folder:
    """A batch and its output folder, which other runs may be using too."""

    def __init__(self, path: Path, reading: ReadOptions, how: ApplyOptions, guard: Guard) -> None:
        self.path, self.reading, self.how, self.guard = path, reading, how, guard
        self.journal = Journal(path)
        self.tasks: list[BatchItem] = []
        self.written: list[Written] = []
        self.failures: dict[Path, str] = {}
        self.opened: dict[Path, Opened] = {}
        self._planned: list[Path] = []

    @property
    def job(self) -> str:
        return " or ".join(sorted({written.job for written in self.written})) or "restored"

    @property
    def outputs(self) -> list[Path]:
        return [written.path for written in self.written]

    @property
    def pixels(self) -> int:
        return sum(task.pixels for task in self.tasks)

    @property
    def passes(self) -> int:
        return self.how.output.passes or choose_passes(max(self.pixels, 1))

    def list_inputs(
        self,
        files: Sequence[Path],
        pairs: Mapping[Path, Path] = {},
        others: Sequence[Path] = (),
        keep: Collection[Path] = (),
    ) -> Task[None]:
        """Learn every input, before anything is written.

        `others` are further images that the run reads. The files to `keep` stay in `opened`, for training.
        """
        names = Counter(file.name.lower() for file in files)
        if len(names) < len(files):
            raise InputError(f"Two inputs are named {names.most_common(1)[0][0]}, so their results would collide.")
        stems = Counter(registry.stem(file).lower() for file in files)
        covered: set[Path] = set()
        for number, file in enumerate(files):
            yield Progress("Listing files", number / len(files))
            try:
                if file.resolve() not in covered:  # by a set of files that is listed already
                    stack = self.reading.open(file)
                    covered |= other_members(stack)
                    second = pairs[file].absolute() if file in pairs else None
                    pair = self.reading.companion(second, stack)
                    stem = registry.stem(file) if stems[registry.stem(file).lower()] == 1 else file.name
                    task = BatchItem(
                        file.absolute(), second, stem, stack.files + (pair.files if pair else ()), stack.pixels
                    )
                    self._planned.append(
                        self.path / task.name(stack, self.how.output.choose_dtype(stack, np.dtype(np.float32)))
                    )
                    self.tasks.append(task)
                    if file in keep:
                        self.opened[file] = Opened(stack, pair, stamp(task.inputs))
            except Exception as error:
                self.fail(file, error)
        members = (member for task in self.tasks for member in task.inputs)
        self._make([*files, *pairs.values(), *others, *members, *self.how.inputs])

    def _make(self, images: Sequence[Path]) -> None:
        path = self.path
        if registry.format_of(path) and not path.exists():
            raise InputError(
                f"Several inputs need a folder for their results, not {path}. To read them as one, use --as-stack."
            )
        if path.exists() and not is_folder(path):
            raise InputError(f"{path} is a file, but several inputs need a folder for their results.")
        self.guard.protect(images)
        self.guard.check_place(path)
        folders = {folder for file in images for folder in (file.parent, Path(os.path.realpath(file)).parent)}
        if path.exists() and any(map(path.samefile, filter(Path.exists, folders))):
            raise InputError(f"{path} holds inputs, and inputs are never replaced. Choose another folder.")
        try:
            self.journal.path.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise InputError(f"{path} cannot be written: {cause(error)}.") from error
        remove_abandoned(path)

    def check_free(self) -> None:
        """Before training, whose results could otherwise not be written."""
        for path in self._planned:
            if path.exists() and not self.guard.overwrite:
                raise InputError(
                    f"{path} exists, from a run with other settings or inputs. "
                    "Choose another folder, or use --overwrite."
                )

    def earlier_model(self, training: str) -> Path | None:
        """One from this `training` on some of these inputs. Other files may since have come, gone or changed."""
        tasks = {task.file.name: task for task in self.tasks}
        for entry in () if self.guard.overwrite else self.journal.starting_with(f"model-{training}"):
            if any(
                name in tasks and contents(tasks[name].inputs) == then for name, then in entry["trained_on"].items()
            ):
                return self.path / entry["name"]
        return None

    def keep_model(self, denoiser: Denoiser, training: str, trained_on: Mapping[str, str]) -> Denoiser:
        """Save the model under the first name that is no other batch's."""
        ours = {task.file.name for task in self.tasks}
        theirs = {
            entry["name"] for entry in self.journal.starting_with("model-") if ours.isdisjoint(entry["trained_on"])
        }
        key = f"model-{training}-{key_of(denoiser.fingerprint)}"
        numbered = (MODEL_NAME.replace(".", f".{number}.") for number in itertools.count(2))
        path = self.path / MODEL_NAME
        while True:
            with contextlib.suppress(OutputExistsError):
                output = self.guard.claim(path, self.guard.overwrite and path.exists() and path.name not in theirs)
                return denoiser.write(self.journal.note_when_written(output, key, {"trained_on": trained_on}))
            path = self.path / next(numbered)

    def recipe(self, denoiser: Denoiser) -> Recipe:
        command = "denoise" if self.how.as_in_training else "apply"
        options = [*self.reading.options(), *self.how.options()]
        key = key_of({"command": command, "model": denoiser.fingerprint, "options": options})
        return Recipe(
            self.path,
            self.reading,
            replace(self.how, output=replace(self.how.output, passes=self.passes)),
            key,
            self.pixels,
        )

    def restore(self, denoiser: Denoiser, known: Mapping[Path, Known] = {}) -> Task[None]:
        """Restore every file that is not there yet."""
        recipe = self.recipe(denoiser)

        def make(task: BatchItem, guard: Guard) -> Task[Written]:
            return recipe.follow(denoiser, task, guard, known.get(task.file))

        if all(task.pixels <= SMALL_PIXELS for task in self.tasks):
            return self._noting(restore_small_files(recipe, denoiser, self.tasks, self.guard, known))
        return self.complete(make, "Restoring")

    def complete(self, make: Callable[[BatchItem, Guard], Task[Written]], stage: str) -> Task[None]:
        """Go on past a file that fails, and name the failures at the end."""
        for number, task in enumerate(self.tasks):
            yield Progress(stage, number / len(self.tasks))
            try:
                as_part = functools.partial(_as_part, stage, number, len(self.tasks))
                self.written.append((yield from map_steps(make(task, self.guard), as_part)))
            except Exception as error:
                self.fail(task.file, error)
        yield from self.conclude()

    def _noting(self, attempts: Generator[Attempt, None, None]) -> Task[None]:
        """Take note of lots of files as they are finished, and name the failures at the end."""
        count = 0
        yield Progress("Restoring", 0)
        with contextlib.closing(attempts):
            for outcomes, notices in attempts:
                yield from notices
                for task, outcome in outcomes.items():
                    if isinstance(outcome, Exception):
                        self.fail(task.file, outcome)
                    else:
                        self.written.append(outcome)
                count += len(outcomes)
                yield Progress("Restoring", count / len(self.tasks))
        yield from self.conclude()

    def fail(self, file: Path, error: BaseException) -> None:
        self.failures[file] = str(error) if isinstance(error, InputError | FloatingPointError) else cause(error)

    def conclude(self) -> Task[None]:
        if count := sum(written.was_there for written in self.written):
            yield Notice(f"{count} of the results were there already.")
        if self.failures:
            listed = "".join(f"\n  {file.name}: {why}" for file, why in self.failures.items())
            raise InputError(f"{len(self.written)} results were written, but {len(self.failures)} failed:{listed}")


def _as_part(stage: str, number: int, count: int, work: Task[Written]) -> Event:
    if isinstance(event := next(work), Progress):
        return Progress(stage, (number + event.fraction * (event.stage == stage)) / count)
    return event
