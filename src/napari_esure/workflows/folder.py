"""Many files into one folder: going on after an interruption, and past a file that fails."""

import contextlib
import functools
import itertools
import os
import threading
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from napari_esure.data.stack import Stack
from napari_esure.denoiser import Denoiser
from napari_esure.errors import InputError, cause
from napari_esure.events import Event, Notice, Progress, Work, finish, relayed
from napari_esure.inference.restoration import Restoration, passes_for
from napari_esure.io import formats, writing
from napari_esure.io.guard import Guard, Output, Taken, remove_abandoned
from napari_esure.io.reading import is_folder
from napari_esure.networks.lanes import in_lanes
from napari_esure.workflows.applying import Applying
from napari_esure.workflows.journal import Journal, contents, key_of
from napari_esure.workflows.sources import Reading, other_members

MODEL_NAME = "model.safetensors"
SMALL_PIXELS = 2**22  # a judgement; in a larger file the tiles keep the cores busy


class Written(NamedTuple):
    path: Path
    job: str
    was_there: bool = False


class Pending(NamedTuple):
    """A result that is yet to be computed, and written."""

    like: Stack
    dtype: np.dtype[Any]
    job: str
    write: Callable[[Output], Work[Any]]


@dataclass(frozen=True)
class Task:
    """One image of a batch. `inputs` are its files and its second exposure's; `stem` names a TIFF of its result."""

    file: Path
    pair: Path | None
    stem: str
    inputs: tuple[Path, ...]
    pixels: int

    def name(self, like: Stack, dtype: np.dtype[Any]) -> str:
        """The input's, if its format can hold the result."""
        tiffs = [self.stem + suffix for suffix in (".ome.tif", ".tif")]
        names = [self.file.name, *tiffs[bool(formats.writer_of(self.file)) :]]
        return next(name for name in names if not writing.obstacle(Path(name), like, dtype))


@dataclass(frozen=True)
class Recipe:
    """All that the tasks of a batch share. `key` stands for it, and for the model, in the journal."""

    folder: Path
    reading: Reading
    how: Applying
    key: str

    def follow(self, denoiser: Denoiser, task: Task, guard: Guard, known: Restoration | None = None) -> Work[Written]:
        """A file that was trained on is `known`, and is not surveyed again."""

        def prepare(stack: Stack) -> Work[Pending]:
            for survey in known.surveys if known else ():
                yield from survey.telling()
            pair = self.reading.companion(task.pair, stack)
            restoration = known or (yield from self.how.prepare(denoiser, stack, pair))
            write = functools.partial(self.how.restoring, restoration)
            return Pending(restoration.stack, self.how.dtype(stack, restoration.dtype), restoration.job, write)

        return self.making(prepare, task, guard)

    def making(self, prepare: Callable[[Stack], Work[Pending]], task: Task, guard: Guard) -> Work[Written]:
        """Write a task's result, unless the journal shows that it is there."""
        journal = Journal(self.folder)
        key = key_of({"batch": self.key, "input": task.file.name, "contents": contents(task.inputs)})
        if not guard.overwrite and (done := journal.find(key)):
            return Written(self.folder / done["name"], done["job"], was_there=True)
        pending = yield from prepare(self.reading.open(task.file))
        path = self.folder / task.name(pending.like, pending.dtype)
        if path.exists() and not guard.overwrite:
            raise Taken(f"{path} exists, but not from today's input, this model and these options. Use --overwrite.")
        yield from pending.write(journal.noting(guard.claim(path), key, {"job": pending.job}))
        return Written(path, pending.job)


class Folder:
    """A batch and its output folder, which other runs may be using too."""

    def __init__(self, path: Path, reading: Reading, how: Applying, guard: Guard) -> None:
        self.path, self.reading, self.how, self.guard = path, reading, how, guard
        self.journal = Journal(path)
        self.tasks: list[Task] = []
        self.written: list[Written] = []
        self.failures: dict[Path, str] = {}
        self._planned: list[Path] = []

    @property
    def job(self) -> str:
        return " or ".join(sorted({written.job for written in self.written})) or "restored"

    @property
    def outputs(self) -> list[Path]:
        return [written.path for written in self.written]

    @property
    def passes(self) -> int:
        return self.how.passes or passes_for(max(sum(task.pixels for task in self.tasks), 1))

    def listing(
        self, files: Sequence[Path], pairs: Mapping[Path, Path] = {}, others: Sequence[Path] = ()
    ) -> Work[None]:
        """Learn every input, before anything is written. `others` are further images that the run reads."""
        names = Counter(file.name.lower() for file in files)
        if len(names) < len(files):
            raise InputError(f"Two inputs are named {names.most_common(1)[0][0]}, so their results would collide.")
        stems = Counter(formats.stem(file).lower() for file in files)
        covered: set[Path] = set()
        for number, file in enumerate(files):
            yield Progress("Listing files", number / len(files))
            try:
                if file.resolve() not in covered:  # by a set of files that is listed already
                    stack = self.reading.open(file)
                    covered |= other_members(stack)
                    second = pairs[file].absolute() if file in pairs else None
                    pair = self.reading.companion(second, stack)
                    stem = formats.stem(file) if stems[formats.stem(file).lower()] == 1 else file.name
                    task = Task(file.absolute(), second, stem, stack.files + (pair.files if pair else ()), stack.pixels)
                    self._planned.append(self.path / task.name(stack, self.how.dtype(stack, np.dtype(np.float32))))
                    self.tasks.append(task)
            except Exception as error:
                self.fail(file, error)
        members = (member for task in self.tasks for member in task.inputs)
        self._make([*files, *pairs.values(), *others, *members, *self.how.inputs])

    def _make(self, images: Sequence[Path]) -> None:
        path = self.path
        if formats.format_of(path) and not path.exists():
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
            with contextlib.suppress(Taken):
                output = self.guard.claim(path, self.guard.overwrite and path.exists() and path.name not in theirs)
                return denoiser.write(self.journal.noting(output, key, {"trained_on": trained_on}))
            path = self.path / next(numbered)

    def recipe(self, denoiser: Denoiser) -> Recipe:
        command = "denoise" if self.how.as_in_training else "apply"
        options = [*self.reading.options(), *self.how.options()]
        key = key_of({"command": command, "model": denoiser.fingerprint, "options": options})
        return Recipe(self.path, self.reading, replace(self.how, passes=self.passes), key)

    def restore(self, denoiser: Denoiser, known: Mapping[Path, Restoration] = {}) -> Work[None]:
        recipe = self.recipe(denoiser)

        def make(task: Task, guard: Guard) -> Work[Written]:
            return recipe.follow(denoiser, task, guard, known.get(task.file))

        if all(task.pixels <= SMALL_PIXELS for task in self.tasks):
            return self._side_by_side(make, "Restoring", denoiser.device)
        return self.complete(make, "Restoring")

    def complete(self, make: Callable[[Task, Guard], Work[Written]], stage: str) -> Work[None]:
        """Go on past a file that fails, and name the failures at the end."""
        for number, task in enumerate(self.tasks):
            yield Progress(stage, number / len(self.tasks))
            try:
                as_part = functools.partial(_as_part, stage, number, len(self.tasks))
                self.written.append((yield from relayed(make(task, self.guard), as_part)))
            except Exception as error:
                self.fail(task.file, error)
        yield from self.concluding()

    def _side_by_side(
        self, make: Callable[[Task, Guard], Work[Written]], stage: str, device: torch.device
    ) -> Work[None]:
        """As `complete`, with several files under way at once."""
        is_stopped = threading.Event()

        def attempt(task: Task) -> tuple[Task, list[Event], Written | Exception]:
            events: list[Event] = []

            def listen(event: Event) -> None:
                if is_stopped.is_set():
                    raise InterruptedError
                events.append(event)

            try:
                return task, events, finish(make(task, self.guard), listen)
            except Exception as error:
                return task, events, error

        yield Progress(stage, 0)
        jobs = (functools.partial(attempt, task) for task in self.tasks)
        with contextlib.closing(in_lanes(jobs, device, is_stopped)) as attempts:
            for number, (task, events, outcome) in enumerate(attempts, 1):
                yield from (event for event in events if isinstance(event, Notice))
                if isinstance(outcome, Exception):
                    self.fail(task.file, outcome)
                else:
                    self.written.append(outcome)
                yield Progress(stage, number / len(self.tasks))
        yield from self.concluding()

    def fail(self, file: Path, error: BaseException) -> None:
        self.failures[file] = str(error) if isinstance(error, InputError | FloatingPointError) else cause(error)

    def concluding(self) -> Work[None]:
        if count := sum(written.was_there for written in self.written):
            yield Notice(f"{count} of the results were there already.")
        if self.failures:
            listed = "".join(f"\n  {file.name}: {why}" for file, why in self.failures.items())
            raise InputError(f"{len(self.written)} results were written, but {len(self.failures)} failed:{listed}")


def _as_part(stage: str, number: int, count: int, work: Work[Written]) -> Event:
    if isinstance(event := next(work), Progress):
        return Progress(stage, (number + event.fraction * (event.stage == stage)) / count)
    return event
