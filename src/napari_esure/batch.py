"""Files in, files out: what the command line and the Apply widget do with paths."""

from __future__ import annotations

import hashlib
import json
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from napari_esure.data.stack import Stack
from napari_esure.errors import InputError
from napari_esure.events import Notice, Progress, T, Work
from napari_esure.inputs import noise_recording, reading_notices
from napari_esure.io import formats, writing
from napari_esure.io.reading import image_files, is_folder, open_stack
from napari_esure.settings import NoiseSettings
from napari_esure.survey import NO_AIDS, Aids

if TYPE_CHECKING:
    from napari_esure.denoiser import Denoiser
    from napari_esure.restoration import Restoration

MODEL_NAME = "model.safetensors"
COMPANIONS = "companions"
JOURNAL_NAME = ".napari-esure.jsonl"


@dataclass(frozen=True)
class Reading:
    axes: str | None = None
    image: str | None = None
    as_stack: bool = False

    def open(self, path: Path) -> Stack:
        return open_stack(path, axes=self.axes, image=self.image)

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
    overwrite: bool = False

    def dtype(self, stack: Stack, result: np.dtype[Any]) -> np.dtype[Any]:
        """A despeckled complex image is an intensity, whatever the input's type was."""
        stored = stack.extras.get("dtype", stack.dtype)
        return stored if self.same_dtype and (stored.kind == "c") == (result.kind == "c") else result

    def recording(self, stack: Stack) -> Stack | None:
        return noise_recording(stack, self.noise_from, self.noise_region)

    def prepare(self, denoiser: Denoiser, stack: Stack, aids: Aids = NO_AIDS) -> Work[Restoration]:
        return denoiser.prepare(stack, self.noise, replace(aids, recording=self.recording(stack)), self.passes)


def write_result(
    denoiser: Denoiser, restoration: Restoration, path: Path, how: Applying, computed: Stack | None = None
) -> Work[None]:
    dtype = how.dtype(restoration.stack, restoration.dtype)
    if dtype.kind in "iu" and any(0 < survey.noise[0].sigma < 2 for survey in restoration.surveys):
        yield Notice(
            f"{path.name}: with noise of under two counts, rounding to integers spoils the result. Use float32.", True
        )
    with writing.created(path, restoration.stack, dtype, denoiser.record(restoration)) as target:
        yield from restoration.write(target) if computed is None else writing.copying(computed, target)


class Written(NamedTuple):
    path: Path
    job: str


def restore_into_folder(
    denoiser: Denoiser, stack: Stack, folder: Path, name: str, how: Applying, aids: Aids = NO_AIDS
) -> Work[Written]:
    """Under the input's name if its format can hold the result, and else as a TIFF with the stem `name`."""
    restoration = yield from how.prepare(denoiser, stack, aids)
    like, dtype = restoration.stack, how.dtype(stack, restoration.dtype)
    source = stack.files[0]
    candidates = [folder / (name + suffix) for suffix in (".ome.tif", ".tif")]
    candidates = [folder / source.name, *candidates[source.suffix.lower() in writing.WRITTEN :]]
    path = next(candidate for candidate in candidates if not writing.obstacle(candidate, like, dtype))
    writing.check_output(path, how.overwrite, stack.files)
    yield from write_result(denoiser, restoration, path, how)
    return Written(path, restoration.job)


class Folder:
    """An output folder, with a journal of what is finished so that an interrupted batch can go on."""

    def __init__(self, path: Path, files: Sequence[Path], overwrite: bool, protected: Sequence[Path] = ()) -> None:
        self.path, self.files, self.overwrite = path, list(files), overwrite
        self.model_path = path / MODEL_NAME
        inputs = set(files)
        self._companions = repr([(file.name, file.stat().st_size) for file in protected if file not in inputs])
        self.outputs: list[Path] = []
        self.failures: dict[Path, str] = {}
        self._jobs: set[str] = set()
        names = [file.name.lower() for file in files]
        if len(set(names)) < len(names):
            raise InputError(f"Two inputs are named {max(names, key=names.count)}, so their results would collide.")
        if formats.format_of(path) and not path.exists():
            raise InputError(
                f"Several inputs need a folder for their results, not {path}. To read them as one, use --as-stack."
            )
        if path.exists() and not is_folder(path):
            raise InputError(f"{path} is a file, but several inputs need a folder for their results.")
        images = [file for file in (*files, *protected) if formats.format_of(file)]
        if any(path.resolve() in (file.parent.resolve(), file.resolve().parent) for file in images):
            raise InputError(f"{path} holds inputs, and inputs are never replaced. Choose another folder.")
        try:
            path.mkdir(parents=True, exist_ok=True)
            (path / JOURNAL_NAME).touch()
        except OSError as error:
            raise InputError(f"{path} cannot be written: {error.strerror}.") from error
        self.tidy()

    @property
    def job(self) -> str:
        return " or ".join(sorted(filter(None, self._jobs))) or "restored"

    def tidy(self) -> None:
        """Remove what a killed process left unfinished."""
        for leftover in self.path.glob(f".*{writing.PARTIAL}"):
            writing.remove(leftover)

    def begin(self) -> None:
        """Note what the model that is about to be trained depends on, besides the inputs and settings."""
        self._note(COMPANIONS, self._companions)

    def has_same_companions(self) -> bool:
        return self._journal().get(COMPANIONS) == self._companions

    def _journal(self) -> dict[str, str]:
        lines = (self.path / JOURNAL_NAME).read_text("utf-8").splitlines()
        return dict(json.loads(line) for line in lines if line.endswith('"]'))  # a kill may cut the last line short

    def _note(self, key: str, value: str) -> None:
        with (self.path / JOURNAL_NAME).open("a", encoding="utf-8") as journal:
            journal.write("\n" + json.dumps([key, value]))

    def check_free(self) -> None:
        """Before training, whose results could otherwise not be written."""
        for file in self.files:
            if (self.path / file.name).exists() and not self.overwrite:
                raise InputError(f"{self.path / file.name} exists. Choose another folder, or use --overwrite.")

    def pending(self, denoiser: Denoiser, reading: Reading, how: Applying) -> Work[list[tuple[Path, str, str]]]:
        """Each file that is left, with the stem for a TIFF of its result, and its signature in the journal."""
        weights = b"".join(weight.cpu().numpy().tobytes() for weight in denoiser.model.state_dict().values())
        run = hashlib.sha256(weights + repr((reading, replace(how, overwrite=False))).encode()).hexdigest()[:16]
        done = self._journal()
        stems = Counter(formats.stem(file).lower() for file in self.files)
        left, covered = [], set()
        for number, file in enumerate(self.files):
            yield Progress("Listing files", number / len(self.files))
            if file.resolve() in covered:
                continue
            try:
                covered |= {member.resolve() for member in reading.open(file).files}
                signature = f"{run} {file.name} {file.stat().st_size} {file.stat().st_mtime_ns}"
            except InputError as error:
                self.failures[file] = str(error)
                continue
            if not self.overwrite and signature in done and (self.path / done[signature]).exists():
                self.outputs.append(self.path / done[signature])
                self._jobs.add(done.get(f"{signature} job", ""))
            else:
                left.append(
                    (file, formats.stem(file) if stems[formats.stem(file).lower()] == 1 else file.name, signature)
                )
        if self.outputs:
            yield Notice(f"{len(self.outputs)} of the results are there already; {len(left)} are left.")
        return left

    def finished(self, signature: str, written: Written) -> None:
        self.outputs.append(written.path)
        self._jobs.add(written.job)
        self._note(f"{signature} job", written.job)
        self._note(signature, written.path.name)

    def restore(
        self,
        denoiser: Denoiser,
        reading: Reading,
        how: Applying,
        open_input: Callable[[Path], Work[tuple[Stack, Aids]]] | None = None,
    ) -> Work[None]:
        """Go on past a file that fails, and keep its cause in `failures`."""
        left = yield from self.pending(denoiser, reading, how)
        for number, (file, name, signature) in enumerate(left):
            try:
                stack, aids = (yield from open_input(file)) if open_input else (reading.open(file), NO_AIDS)
                yield from reading_notices(stack)
                work = restore_into_folder(denoiser, stack, self.path, name, how, aids)
                self.finished(signature, (yield from _as_part(work, number, len(left))))
            except (InputError, FloatingPointError) as error:
                self.failures[file] = str(error)

    def raise_failures(self) -> None:
        if self.failures:
            listed = "".join(f"\n  {file.name}: {cause}" for file, cause in self.failures.items())
            raise InputError(f"{len(self.outputs)} results were written, but {len(self.failures)} failed:{listed}")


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
