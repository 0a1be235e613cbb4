"""Files in, files out: what the command line and the Apply widget do with paths."""

from __future__ import annotations

import contextlib
import itertools
import os
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias

import numpy as np

from napari_esure.analysis.survey import NO_AUXILIARY, Auxiliary
from napari_esure.data.stack import Stack
from napari_esure.errors import InputError, cause
from napari_esure.events import Notice, Progress, T, Work
from napari_esure.io import formats, writing
from napari_esure.io.guard import Guard, Output, Taken, remove_abandoned
from napari_esure.io.inputs import as_companion, noise_recording, reading_notices
from napari_esure.io.reading import image_files, is_folder, open_stack
from napari_esure.settings import NoiseSettings
from napari_esure.workflows.journal import Journal, contents, key_of

if TYPE_CHECKING:
    from napari_esure.denoiser import Denoiser
    from napari_esure.inference.restoration import Restoration

MODEL_NAME = "model.safetensors"
Opener: TypeAlias = Callable[[Path], Work[tuple[Stack, Auxiliary]]]


@dataclass(frozen=True)
class Reading:
    axes: str | None = None
    image: str | None = None
    as_stack: bool = False

    def open(self, path: Path) -> Stack:
        return open_stack(path, axes=self.axes, image=self.image)

    def companion(self, path: Path | None, like: Stack, role: str) -> Stack | None:
        """In a file of several images, the one that is chosen for the input."""
        other = None if path is None else open_stack(path)
        if path is not None and other is not None and other.images:
            other = open_stack(path, image=self.image)
        return as_companion(other, like, role)

    def expand(self, inputs: Sequence[Path]) -> list[Path]:
        """A folder stands for its image files, unless it is read as one stack."""
        for path in inputs:
            if not path.exists():
                raise InputError(f"{path} does not exist.")
        lists = [image_files(path) if is_folder(path) and not self.as_stack else [path] for path in inputs]
        return list(dict.fromkeys(path for paths in lists for path in paths))

    def is_batch(self, inputs: Sequence[Path]) -> bool:
        return len(inputs) > 1 or (is_folder(inputs[0]) and not self.as_stack)


@dataclass(frozen=True)
class Applying:
    """How results are made and written."""

    noise: NoiseSettings = field(default_factory=NoiseSettings)
    noise_from: Path | None = None
    noise_region: tuple[int, int, int, int] | None = None
    passes: int | None = None
    same_dtype: bool = False

    def dtype(self, stack: Stack, result: np.dtype[Any]) -> np.dtype[Any]:
        """A despeckled complex image is an intensity, whatever the input's type was."""
        stored = stack.extras.get("dtype", stack.dtype)
        return stored if self.same_dtype and (stored.kind == "c") == (result.kind == "c") else result

    @property
    def inputs(self) -> tuple[Path, ...]:
        return () if self.noise_from is None else open_stack(self.noise_from).files

    def recording(self, stack: Stack) -> Stack | None:
        return noise_recording(stack, self.noise_from, self.noise_region)

    def prepare(self, denoiser: Denoiser, stack: Stack, auxiliary: Auxiliary = NO_AUXILIARY) -> Work[Restoration]:
        return denoiser.prepare(stack, self.noise, replace(auxiliary, recording=self.recording(stack)), self.passes)


def write_result(
    denoiser: Denoiser, restoration: Restoration, output: Output, how: Applying, computed: Stack | None = None
) -> Work[None]:
    dtype = how.dtype(restoration.stack, restoration.dtype)
    if dtype.kind in "iu" and any(0 < survey.noise[0].sigma < 2 for survey in restoration.surveys):
        yield Notice(
            f"{output.path.name}: with noise of under two counts, rounding to integers spoils the result. Use float32.",
            True,
        )
    with writing.created(output, restoration.stack, dtype, denoiser.record(restoration)) as target:
        yield from restoration.write(target) if computed is None else writing.copying(computed, target)


class Written(NamedTuple):
    path: Path
    job: str
    was_there: bool = False


@dataclass(frozen=True)
class Task:
    """One image of a batch. `inputs` are its files and its second exposure's; `stem` names a TIFF of its result."""

    file: Path
    stem: str
    inputs: tuple[Path, ...]

    def name(self, like: Stack, dtype: np.dtype[Any]) -> str:
        """The input's, if its format can hold the result."""
        tiffs = [self.stem + suffix for suffix in (".ome.tif", ".tif")]
        names = [self.file.name, *tiffs[self.file.suffix.lower() in writing.WRITTEN :]]
        return next(name for name in names if not writing.obstacle(Path(name), like, dtype))


@dataclass(frozen=True)
class Recipe:
    """All that the tasks of a batch share. `key` stands for it, and for the model, in the journal."""

    folder: Path
    reading: Reading
    how: Applying
    key: str

    def follow(self, denoiser: Denoiser, task: Task, guard: Guard, open_input: Opener | None = None) -> Work[Written]:
        journal, key = Journal(self.folder), key_of(self.key, contents(task.inputs))
        if not guard.overwrite and (done := journal.find(key)):
            return Written(self.folder / done["name"], done["job"], was_there=True)
        stack, auxiliary = (
            (yield from open_input(task.file)) if open_input else (self.reading.open(task.file), NO_AUXILIARY)
        )
        yield from reading_notices(stack)
        restoration = yield from self.how.prepare(denoiser, stack, auxiliary)
        path = self.folder / task.name(restoration.stack, self.how.dtype(stack, restoration.dtype))
        if path.exists() and not guard.overwrite:
            raise Taken(f"{path} exists, but not from today's input, this model and these options. Use --overwrite.")
        output = journal.noting(guard.claim(path), key, job=restoration.job)
        yield from write_result(denoiser, restoration, output, self.how)
        return Written(path, restoration.job)


class Folder:
    """A batch and its output folder, which other runs may be using too."""

    def __init__(self, path: Path, reading: Reading, how: Applying, guard: Guard) -> None:
        self.path, self.reading, self.how, self.guard = path, reading, how, guard
        self.journal = Journal(path)
        self.tasks: list[Task] = []
        self.written: list[Written] = []
        self.failures: dict[Path, str] = {}
        self._planned: dict[Path, Path] = {}

    @property
    def job(self) -> str:
        return " or ".join(sorted({written.job for written in self.written})) or "restored"

    @property
    def outputs(self) -> list[Path]:
        return [written.path for written in self.written]

    def listing(
        self, files: Sequence[Path], pairs: Mapping[Path, Path] = {}, others: Sequence[Path] = ()
    ) -> Work[None]:
        """Learn every input, before anything is written. `others` are further images that the run reads."""
        names = Counter(file.name.lower() for file in files)
        if len(names) < len(files):
            raise InputError(f"Two inputs are named {names.most_common(1)[0][0]}, so their results would collide.")
        stems, covered = Counter(formats.stem(file).lower() for file in files), set[Path]()
        for number, file in enumerate(files):
            yield Progress("Listing files", number / len(files))
            try:
                if file.resolve() not in covered:  # by a set of files that is listed already
                    stack = self.reading.open(file)
                    covered |= {member.resolve() for member in stack.files}
                    pair = self.reading.companion(pairs.get(file), stack, "second exposure")
                    stem = formats.stem(file) if stems[formats.stem(file).lower()] == 1 else file.name
                    self.tasks.append(Task(file, stem, (*stack.files, *(pair.files if pair else ()))))
                    dtype = self.how.dtype(stack, np.dtype(np.float32))
                    self._planned[file] = self.path / self.tasks[-1].name(stack, dtype)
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
        for path in self._planned.values():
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

    def keep_model(self, denoiser: Denoiser, training: str, trained_on: Mapping[str, str]) -> None:
        """Under the first name that is no other batch's."""
        ours = {task.file.name for task in self.tasks}
        theirs = {
            entry["name"] for entry in self.journal.starting_with("model-") if ours.isdisjoint(entry["trained_on"])
        }
        for number in itertools.count(1):
            path = self.path / (MODEL_NAME if number == 1 else MODEL_NAME.replace(".", f".{number}."))
            with contextlib.suppress(Taken):
                output = self.guard.claim(path, self.guard.overwrite and path.exists() and path.name not in theirs)
                key = f"model-{training}-{denoiser.fingerprint}"
                return denoiser.write(self.journal.noting(output, key, trained_on=trained_on))

    def recipe(self, denoiser: Denoiser, how: Applying, *more: object) -> Recipe:
        key = key_of(denoiser.fingerprint, self.reading, replace(how, noise_from=None), contents(how.inputs), *more)
        return Recipe(self.path, self.reading, how, key)

    def restore(self, denoiser: Denoiser, how: Applying, open_input: Opener | None = None) -> Work[None]:
        """Go on past a file that fails, and keep its cause in `failures`."""
        recipe = self.recipe(denoiser, how, open_input is None)
        for number, task in enumerate(self.tasks):
            yield Progress("Restoring", number / len(self.tasks))
            try:
                work = recipe.follow(denoiser, task, self.guard, open_input)
                self.written.append((yield from _as_part(work, number, len(self.tasks))))
            except Exception as error:
                self.fail(task.file, error)

    def fail(self, file: Path, error: BaseException) -> None:
        self.failures[file] = str(error) if isinstance(error, InputError | FloatingPointError) else cause(error)

    def concluding(self) -> Work[None]:
        if count := sum(written.was_there for written in self.written):
            yield Notice(f"{count} of the results were there already.")
        if self.failures:
            listed = "".join(f"\n  {file.name}: {why}" for file, why in self.failures.items())
            raise InputError(f"{len(self.written)} results were written, but {len(self.failures)} failed:{listed}")


def _as_part(work: Work[T], number: int, count: int) -> Work[T]:
    try:
        while True:
            event = next(work)
            if isinstance(event, Progress):
                event = Progress("Restoring", (number + event.fraction * (event.stage == "Restoring")) / count)
            yield event
    except StopIteration as end:
        result: T = end.value
        return result
    finally:
        work.close()
