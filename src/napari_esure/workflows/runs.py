"""What `denoise`, `train` and `apply` do with files."""

import itertools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from napari_esure.analysis.merging import drop_axis
from napari_esure.analysis.result import ChannelAnalysis
from napari_esure.data.stack import Stack
from napari_esure.denoiser import Denoiser
from napari_esure.errors import InputError
from napari_esure.events import Notice, T, Task
from napari_esure.io import registry, writing
from napari_esure.io.guard import Guard, Output
from napari_esure.io.inputs import has_region
from napari_esure.motion.tracking import axis_for_shifts
from napari_esure.noise import family
from napari_esure.quality.assessment import combine_errors
from napari_esure.quality.error import ErrorEstimate
from napari_esure.quality.residuals import true_rmse
from napari_esure.results.outcome import Outcome
from napari_esure.results.restoration import Restoration
from napari_esure.settings import Settings, as_options
from napari_esure.training.fit import Fit, TrainingSource
from napari_esure.workflows.apply_options import ApplyOptions
from napari_esure.workflows.cluster import Cluster
from napari_esure.workflows.folder import MODEL_NAME, Folder, Opened
from napari_esure.workflows.journal import contents, digest, key_of, stamp
from napari_esure.workflows.outputs import OutputPaths, Outputs
from napari_esure.workflows.recipe import Known
from napari_esure.workflows.report import write_report
from napari_esure.workflows.sources import ReadOptions, other_members

MAX_TRAINING_FILES = 200  # each still gives training a few hundred pixels square
MAX_ASSESSED_FILES = 12  # which share the pixels that the error is estimated on


@dataclass(frozen=True)
class RunSummary:
    """One file has an `outcome`, and a batch only an `error`."""

    denoiser: Denoiser
    outputs: Sequence[Path]
    job: str
    error: ErrorEstimate | None = None
    outcome: Outcome | None = None
    true_rmse: float | None = None


class Run:
    def __init__(
        self,
        inputs: Sequence[Path],
        reading: ReadOptions,
        how: ApplyOptions,
        overwrite: bool,
        pair: Path | None = None,
        reference: Path | None = None,
        start_from: Path | None = None,
    ) -> None:
        self.reading, self.how, self.start_from = reading, how, start_from
        self.files, self.is_batch = [path.absolute() for path in reading.expand(inputs)], reading.is_batch(inputs)
        self.pairs = reading.matched(self.files, pair, "--pair")
        self.references = reading.matched(self.files, reference, "--reference")
        shared = [*how.inputs, *filter(None, [start_from])]
        self.guard = Guard([*self.files, *self.pairs.values(), *self.references.values(), *shared], overwrite)
        self._unsaved: tuple[Fit, Output | Path] | None = None  # and its output, or a name to save it beside

    def train(self, path: Path, settings: Settings) -> Task[RunSummary]:
        sources = yield from self._sources(self.files)
        _, denoiser = yield from self._training([*sources.values()], settings, path, path)
        return RunSummary(denoiser, [path], "trained")

    def denoise(self, paths: OutputPaths, settings: Settings, model: Path | None) -> Task[RunSummary]:
        """Train on the input and restore it. The model is saved too if `model` names a file."""
        if self.is_batch:
            folder = yield from self._folder(paths, trains=True)
            return (yield from self._denoise_folder(folder, settings, model))
        source = self._source(self.files[0])
        like = source.stack
        keeps_phase = settings.kind == "auto" or not family(settings.kind).traits.describes_intensity
        if settings.merge and settings.repeats and like.axes.count(settings.repeats) == 1:
            like = drop_axis(like, like.axes.index(settings.repeats))
        outputs = self._claim(paths, like, keeps_phase, settings.repeats)
        fit, denoiser = yield from self._training([source], settings, model, paths.result)
        restoration = self._restoration(denoiser, fit.analyses[0], self.how.output.passes)
        return (yield from self._deliver(denoiser, restoration, outputs, source.reference))

    def apply(self, model: Path, paths: OutputPaths, device: str, scheduler: str | None) -> Task[RunSummary]:
        denoiser = Denoiser.load(model, device="cpu")
        self.guard.protect([model])
        cluster = Cluster(scheduler, model, denoiser.fingerprint, device) if scheduler else None
        if self.is_batch:
            folder = yield from self._folder(paths)
            if cluster is None:
                denoiser = denoiser.on_device(device, folder.pixels, folder.passes)
            yield from cluster.restore_folder(folder, denoiser) if cluster else folder.restore(denoiser)
            return RunSummary(denoiser, folder.outputs, folder.job)
        stack = self._source(self.files[0]).stack
        outputs = self._claim(paths, stack, not denoiser.encoding.has_offset, denoiser.description.settings.repeats)
        if cluster and paths.has_extras:
            raise InputError(
                "A report, residual, error map or table of shifts is not made on a cluster; run those locally."
            )
        if cluster is None:
            denoiser = denoiser.on_device_for(device, [stack], self.how.output.passes)
        restoration = yield from self.how.prepare(denoiser, stack)
        if cluster is None:
            return (yield from self._deliver(denoiser, restoration, outputs))
        yield from cluster.restore_zarr(restoration, outputs.result, self.reading, self.how)
        return RunSummary(denoiser, [paths.result], restoration.job)

    def rescue(self) -> Path | None:
        """After an interruption: save the best model so far, if it is not saved yet."""
        if self._unsaved is None or (denoiser := self._unsaved[0].trained) is None:
            return None
        if isinstance(output := self._unsaved[1], Path):
            stem = output.with_name(registry.stem(output))
            names = (Path(f"{stem}.interrupted{number or ''}.safetensors") for number in itertools.count())
            output = self.guard.claim(next(name for name in names if not name.exists()), overwrite=False)
        denoiser.write(output)
        return output.path

    def _folder(self, paths: OutputPaths, trains: bool = False) -> Task[Folder]:
        if paths.has_extras:
            raise InputError(
                "A report, residual, error map or table of shifts describes one input; give a single file."
            )
        folder = Folder(paths.result, self.reading, self.how, self.guard)
        keep = set(_evenly(self.files, MAX_TRAINING_FILES) if trains else ())
        yield from folder.list_inputs(self.files, self.pairs, [*self.references.values()], keep)
        return folder

    def _denoise_folder(self, folder: Folder, settings: Settings, model: Path | None) -> Task[RunSummary]:
        usual = folder.path / MODEL_NAME
        model = None if model is None or model.resolve() == usual.resolve() else model
        training = self._training_key(settings)
        if earlier := folder.earlier_model(training):
            yield Notice(f"Going on with {earlier}.")
            if model is not None and not (model.is_file() and digest(model) == digest(earlier)):
                self.guard.claim(model).write_bytes(earlier.read_bytes())
            denoiser = Denoiser.load(earlier, device="cpu").on_device(settings.device, folder.pixels, folder.passes)
            yield from folder.restore(denoiser)
            return RunSummary(denoiser, folder.outputs, folder.job)
        folder.check_free()
        tasks = {task.file: task for task in folder.tasks}
        sources = yield from self._sources([*tasks] or self.files, folder.opened)
        stamps = {file: stamp(tasks[file].inputs) for file in sources}
        stamps |= {file: opened.stamp for file, opened in folder.opened.items()}
        checksums = {file: contents(tasks[file].inputs) for file in sources}
        fit, denoiser = yield from self._training([*sources.values()], settings, model, usual)
        denoiser = folder.keep_model(denoiser, training, {file.name: each for file, each in checksums.items()})
        self._unsaved = None

        files = {id(source): file for file, source in sources.items()}
        trained = {files[id(source)]: analyses for source, analyses in zip(fit.sources, fit.analyses, strict=True)}
        unchanged = [file for file in trained if stamp(tasks[file].inputs) == stamps[file]]
        assessed = _evenly(unchanged, MAX_ASSESSED_FILES)
        # Training took one file's region for all; and blind training looks for none of a detector's faults.
        is_surveyed = not (self.how.noise_region or settings.blind)
        known = {
            file: Known(
                self._restoration(denoiser, trained[file], folder.passes) if is_surveyed else None,
                checksums[file],
                effort=1 / len(assessed) if file in assessed else 0.0,
            )
            for file in unchanged
        }
        yield from folder.restore(denoiser, known)
        assessments = [each for written in folder.written for each in written.assessments]
        return RunSummary(denoiser, folder.outputs, folder.job, combine_errors(assessments, self.how.output.strength))

    def _training_key(self, settings: Settings) -> str:
        """Return what stands for a training in the journal. A batch may go on with another device."""
        options = as_options(replace(settings, device="auto"))
        options += self.reading.options()
        options += self.how.calibration_options()
        if self.start_from is not None:
            options += ["--start-from", digest(self.start_from)]
        return key_of({"command": "train", "options": options})

    def _restoration(self, denoiser: Denoiser, analyses: Sequence[ChannelAnalysis], passes: int | None) -> Restoration:
        """Set a model to work on an image that it has just been trained on."""
        return denoiser.restoration(analyses, passes, self.how.output.strength, denoiser.description.optimism)

    def _training(
        self, sources: list[TrainingSource], settings: Settings, model: Path | None, beside: Path
    ) -> Task[tuple[Fit, Denoiser]]:
        output = None if model is None else self.guard.claim(model)
        start = None if self.start_from is None else Denoiser.load(self.start_from, device="cpu")
        stacks, region = [source.stack for source in sources], self.how.noise_region
        recordings = self.how.open_calibration(
            max(stacks, key=lambda stack: region is None or has_region(stack, region))
        )
        fit = Fit(sources, settings, recordings, start, skips_failures=self.is_batch)
        self._unsaved = fit, output or beside
        denoiser = yield from fit.run()
        if output is not None:
            denoiser = denoiser.write(output)
            self._unsaved = None
        return fit, denoiser

    def _deliver(
        self, denoiser: Denoiser, restoration: Restoration, outputs: Outputs, reference: Stack | None = None
    ) -> Task[RunSummary]:
        outcome = yield from self.how.write_result(restoration, outputs.result, outputs.residual)
        if outputs.error_map is not None:
            yield from writing.save_stack(outputs.error_map, restoration.error_map())
        if outputs.shifts is not None:
            yield from restoration.write_shifts(outputs.shifts)
        if outputs.report is not None:
            write_report(outputs.report, outcome)
        truth = None
        if reference is not None and reference.shape == outcome.result.shape:
            truth = true_rmse(restoration.analyses, outcome.unregistered, reference)
        return RunSummary(denoiser, [outputs.result.path], restoration.job, outcome.error, outcome, truth)

    def _source(self, file: Path, opened: Opened | None = None) -> TrainingSource:
        stack = self.reading.open(file) if opened is None else opened.stack
        pair = self.reading.companion(self.pairs.get(file), stack) if opened is None else opened.pair
        source = TrainingSource(stack, pair, self.reading.companion(self.references.get(file), stack, "reference"))
        self.guard.protect(source.inputs)
        return source

    def _sources(self, files: Sequence[Path], opened: Mapping[Path, Opened] = {}) -> Task[dict[Path, TrainingSource]]:
        sources: dict[Path, TrainingSource] = {}
        files, covered = _evenly(files, MAX_TRAINING_FILES), set[Path]()
        for file in files:
            try:
                if file.resolve() not in covered:
                    sources[file] = self._source(file, opened.get(file))
                    covered |= other_members(sources[file].stack)
            except InputError as error:
                if not sources and file == files[-1]:
                    raise
                yield Notice(f"Not training on {file.name}: {error}", True)
        return sources

    def _claim(self, paths: OutputPaths, like: Stack, keeps_phase: bool, repeats: str | None) -> Outputs:
        """Claim and check the outputs before the work, so that a name or a format that will not do costs none."""
        outputs = paths.claim(self.guard)
        if outputs.shifts is not None:
            axis_for_shifts(like, repeats)
        real = np.dtype(np.float32)
        dtype = np.dtype(np.complex64) if keeps_phase and like.dtype.kind == "c" else real
        writing.check_format(outputs.result.path, like, self.how.output.choose_dtype(like, dtype))
        if outputs.residual is not None:
            writing.check_format(outputs.residual.path, like, dtype)
        if outputs.error_map is not None:
            writing.check_format(outputs.error_map.path, like, real)
        return outputs


def _evenly(items: Sequence[T], most: int) -> Sequence[T]:
    return items[:: max(math.ceil(len(items) / most), 1)]
