"""What the commands `denoise`, `train` and `apply` do with files.

A run has one input, or a batch of them whose results go into a folder (`folder.py`). Every name that it writes is first
claimed from a `Guard`, which refuses inputs and, unless asked to overwrite, existing files. Names are claimed before
the work, so that a mistake costs no training. The methods are tasks: generators that yield progress and notices.

A `Fit` is a training, with the analysis of its inputs. A `Restoration` is a trained model that is set up for one stack.
A batch can go on after an interruption, since a journal in its folder records what each file there was made from.
"""

import itertools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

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
from napari_esure.motion.tracking import require_shift_axis
from napari_esure.noise import get_family
from napari_esure.quality.assessment import combine_errors
from napari_esure.quality.error import ErrorEstimate
from napari_esure.quality.reference import measure_true_rmse
from napari_esure.results.outcome import Outcome
from napari_esure.results.restoration import Restoration
from napari_esure.settings import Settings, as_options
from napari_esure.training.fit import Fit, TrainingSource
from napari_esure.workflows.apply_options import ApplyOptions
from napari_esure.workflows.cluster import Cluster
from napari_esure.workflows.folder import MODEL_NAME, Folder, OpenedInput
from napari_esure.workflows.journal import hash_file, hash_inputs, make_key, read_stamp
from napari_esure.workflows.outputs import OutputPaths, Outputs
from napari_esure.workflows.recipe import TrainedFile
from napari_esure.workflows.report import write_report
from napari_esure.workflows.sources import ReadOptions, list_other_members

# The files of a batch that are trained on. They share a fixed number of training pixels, and with this many files each
# still gives a square of a few hundred pixels a side.
MAX_TRAINING_FILES = 200
# The files of a batch on which its error is estimated. They share a fixed number of pixels too. This is a judgement:
# more files represent the batch better, but each has its overhead.
MAX_ASSESSED_FILES = 12


@dataclass(frozen=True)
class RunSummary:
    """What a run has done, for the front end to show.

    Attributes
    ----------
    denoiser : Denoiser
        The model that was trained or applied.
    outputs : sequence of Path
        The results, or for `train` the model's file.
    job : str
        What was done, such as "denoised" or "trained".
    error : ErrorEstimate or None
        The estimated error of the results together, if there is one.
    outcome : Outcome or None
        The result with its verdicts. A batch has none.
    true_rmse : float or None
        The error against a clean reference, if one was given for a single input.
    """

    denoiser: Denoiser
    outputs: Sequence[Path]
    job: str
    error: ErrorEstimate | None = None
    outcome: Outcome | None = None
    true_rmse: float | None = None


class _UnsavedTraining(NamedTuple):
    """A training whose model is not on disk yet. If it has no `output`, it is rescued beside `rescue_beside`."""

    fit: Fit
    output: Output | None
    rescue_beside: Path


class Run:
    """One command, on some input files.

    Parameters
    ----------
    inputs : sequence of Path
        Files, or folders of them.
    read_options : ReadOptions
        How the inputs are read.
    apply_options : ApplyOptions
        How the results are made.
    overwrite : bool
        Whether existing results may be replaced. Inputs never are.
    pair : Path, optional
        A second exposure of the input, or a folder with one for each.
    reference : Path, optional
        A clean image of the input, or a folder with one for each, to measure the true error.
    start_from : Path, optional
        A model from whose weights training starts.
    """

    def __init__(
        self,
        inputs: Sequence[Path],
        read_options: ReadOptions,
        apply_options: ApplyOptions,
        overwrite: bool,
        pair: Path | None = None,
        reference: Path | None = None,
        start_from: Path | None = None,
    ) -> None:
        self.read_options = read_options
        self.apply_options = apply_options
        self.start_from = start_from
        self.files = [path.absolute() for path in read_options.expand(inputs)]
        self.is_batch = read_options.is_batch(inputs)
        self.pairs = read_options.match_companions(self.files, pair, "--pair")
        self.references = read_options.match_companions(self.files, reference, "--reference")
        protected = [*self.files, *self.pairs.values(), *self.references.values(), *apply_options.inputs]
        if start_from is not None:
            protected.append(start_from)
        self.guard = Guard(protected, overwrite)
        self._unsaved: _UnsavedTraining | None = None

    def train(self, path: Path, settings: Settings) -> Task[RunSummary]:
        """Train on the inputs, and save the model at `path`."""
        sources = yield from self._open_sources(self.files)
        _, denoiser = yield from self._fit(list(sources.values()), settings, path, rescue_beside=path)
        return RunSummary(denoiser, [path], "trained")

    def denoise(self, paths: OutputPaths, settings: Settings, model: Path | None) -> Task[RunSummary]:
        """Train on the inputs and restore them. The model is saved too if `model` names a file."""
        if self.is_batch:
            folder = yield from self._open_folder(paths, for_training=True)
            return (yield from self._denoise_folder(folder, settings, model))
        source = self._open_source(self.files[0])
        # To check the outputs' formats before training, the result's shape and type are foreseen. Merging repeated
        # exposures drops their axis, and despeckling turns complex values into real intensities.
        like_result = source.stack
        if settings.merge and settings.repeats and like_result.axes.count(settings.repeats) == 1:
            like_result = drop_axis(like_result, like_result.axes.index(settings.repeats))
        keeps_phase = settings.kind == "auto" or not get_family(settings.kind).traits.describes_intensity
        outputs = self._claim_outputs(paths, like_result, keeps_phase=keeps_phase, repeats=settings.repeats)
        fit, denoiser = yield from self._fit([source], settings, model, rescue_beside=paths.result)
        restoration = self._make_restoration(denoiser, fit.analyses[0], self.apply_options.output.passes)
        return (yield from self._write_outputs(denoiser, restoration, outputs, source.reference))

    def apply(self, model: Path, paths: OutputPaths, device: str, scheduler: str | None) -> Task[RunSummary]:
        """Restore the inputs with a saved model: here, or on the Dask cluster whose `scheduler` has this address."""
        denoiser = Denoiser.load(model, device="cpu")  # the device is chosen once the size of the work is known
        self.guard.protect([model])
        cluster = Cluster(scheduler, model, denoiser.fingerprint, device) if scheduler else None
        if self.is_batch:
            return (yield from self._apply_to_folder(denoiser, paths, device, cluster))
        return (yield from self._apply_to_file(denoiser, paths, device, cluster))

    def rescue(self) -> Path | None:
        """Save the best model so far after an interruption, and return its path; or None if nothing is unsaved."""
        if self._unsaved is None:
            return None
        denoiser = self._unsaved.fit.trained
        if denoiser is None:
            return None
        output = self._unsaved.output
        if output is None:
            beside = self._unsaved.rescue_beside
            stem = beside.with_name(registry.strip_suffix(beside))
            paths = (Path(f"{stem}.interrupted{number or ''}.safetensors") for number in itertools.count())
            free_path = next(path for path in paths if not path.exists())
            output = self.guard.claim(free_path, overwrite=False)
        denoiser.write(output)
        return output.path

    def _apply_to_file(
        self, denoiser: Denoiser, paths: OutputPaths, device: str, cluster: Cluster | None
    ) -> Task[RunSummary]:
        stack = self._open_source(self.files[0]).stack
        outputs = self._claim_outputs(
            paths, stack, keeps_phase=not denoiser.encoding.is_real, repeats=denoiser.description.settings.repeats
        )
        if cluster is None:
            denoiser = denoiser.to_device_for(device, [stack], self.apply_options.output.passes)
            restoration = yield from self.apply_options.prepare(denoiser, stack)
            return (yield from self._write_outputs(denoiser, restoration, outputs))

        if paths.has_extras:
            raise InputError(
                "A report, residual, error map or table of shifts is not made on a cluster; run those locally."
            )
        restoration = yield from self.apply_options.prepare(denoiser, stack)
        yield from cluster.restore_zarr(restoration, outputs.result, self.read_options, self.apply_options)
        return RunSummary(denoiser, [paths.result], restoration.job)

    def _apply_to_folder(
        self, denoiser: Denoiser, paths: OutputPaths, device: str, cluster: Cluster | None
    ) -> Task[RunSummary]:
        folder = yield from self._open_folder(paths, for_training=False)
        if cluster is None:
            denoiser = denoiser.to_device(device, folder.pixels, folder.passes)
            yield from folder.restore(denoiser)
        else:
            yield from cluster.restore_folder(folder, denoiser)
        return RunSummary(denoiser, folder.outputs, folder.job)

    def _open_folder(self, paths: OutputPaths, *, for_training: bool) -> Task[Folder]:
        if paths.has_extras:
            raise InputError(
                "A report, residual, error map or table of shifts describes one input; give a single file."
            )
        folder = Folder(paths.result, self.read_options, self.apply_options, self.guard)
        keep_open = set(_pick_evenly(self.files, MAX_TRAINING_FILES) if for_training else ())
        yield from folder.list_inputs(self.files, self.pairs, list(self.references.values()), keep_open)
        return folder

    def _denoise_folder(self, folder: Folder, settings: Settings, model: Path | None) -> Task[RunSummary]:
        """Train on a batch and restore it. If an interrupted run has left its model in the folder, that is used."""
        if model is not None and model.resolve() == (folder.path / MODEL_NAME).resolve():
            model = None  # the folder keeps the model there anyway
        training_key = self._make_training_key(settings)
        earlier_model = folder.find_earlier_model(training_key)
        if earlier_model is not None:
            return (yield from self._resume_folder(folder, earlier_model, settings.device, copy_to=model))

        folder.check_names_are_free()
        denoiser, trained = yield from self._train_on_folder(folder, settings, model, training_key)
        yield from folder.restore(denoiser, trained)
        assessments = [assessment for written in folder.written for assessment in written.assessments]
        error = combine_errors(assessments, self.apply_options.output.strength)
        return RunSummary(denoiser, folder.outputs, folder.job, error)

    def _resume_folder(self, folder: Folder, model: Path, device: str, copy_to: Path | None) -> Task[RunSummary]:
        yield Notice(f"Going on with {model}.")
        if copy_to is not None:
            is_copied = copy_to.is_file() and hash_file(copy_to) == hash_file(model)
            if not is_copied:
                self.guard.claim(copy_to).write_bytes(model.read_bytes())
        denoiser = Denoiser.load(model, device="cpu").to_device(device, folder.pixels, folder.passes)
        yield from folder.restore(denoiser)
        return RunSummary(denoiser, folder.outputs, folder.job)

    def _train_on_folder(
        self, folder: Folder, settings: Settings, model: Path | None, training_key: str
    ) -> Task[tuple[Denoiser, dict[Path, TrainedFile]]]:
        """Train a model and keep it in the folder.

        Return the model, and for each training file the checksum and the analysis that restoring can reuse.
        """
        inputs = {item.file: item.inputs for item in folder.items}
        # If no file could be listed, opening them again raises the error.
        sources = yield from self._open_sources(list(inputs) or self.files, folder.opened)
        # A stamp is a file's size and dates, which show later whether it has changed during training.
        stamps = {file: read_stamp(inputs[file]) for file in sources}
        stamps |= {file: opened.stamp for file, opened in folder.opened.items()}
        checksums = {file: hash_inputs(inputs[file]) for file in sources}

        fit, denoiser = yield from self._fit(
            list(sources.values()), settings, model, rescue_beside=folder.path / MODEL_NAME
        )
        trained_on = {file.name: checksum for file, checksum in checksums.items()}
        denoiser = folder.keep_model(denoiser, training_key, trained_on)
        self._unsaved = None

        # Training may have skipped some sources, and a file may have changed meanwhile.
        file_by_id = {id(source): file for file, source in sources.items()}
        analyses = {file_by_id[id(source)]: each for source, each in zip(fit.sources, fit.analyses, strict=True)}
        unchanged = [file for file in analyses if read_stamp(inputs[file]) == stamps[file]]
        assessed = _pick_evenly(unchanged, MAX_ASSESSED_FILES)
        # In two cases training's analysis does not serve for restoring. Training measures the noise region of one file
        # for all. And blind training, which adds its own noise to low-noise images, looks for no faults of a detector.
        can_reuse_analyses = not (self.apply_options.noise_region or settings.blind)
        trained = {}
        for file in unchanged:
            restoration = None
            if can_reuse_analyses:
                restoration = self._make_restoration(denoiser, analyses[file], folder.passes)
            effort = 1 / len(assessed) if file in assessed else 0.0
            trained[file] = TrainedFile(restoration, checksums[file], effort)
        return denoiser, trained

    def _make_training_key(self, settings: Settings) -> str:
        """Return the checksum that stands for a training's options in the folder's journal.

        The device is left out, so that an interrupted batch may go on with another one.
        """
        options = as_options(replace(settings, device="auto"))
        options += self.read_options.as_options()
        options += self.apply_options.calibration_as_options()
        if self.start_from is not None:
            options += ["--start-from", hash_file(self.start_from)]
        return make_key({"command": "train", "options": options})

    def _make_restoration(
        self, denoiser: Denoiser, analyses: Sequence[ChannelAnalysis], passes: int | None
    ) -> Restoration:
        """Set a model up for an image that it has just been trained on.

        The estimated error reads too low on such an image. The model's `optimism` says by how much, and is added back.
        """
        return denoiser.restoration(analyses, passes, self.apply_options.output.strength, denoiser.description.optimism)

    def _fit(
        self, sources: list[TrainingSource], settings: Settings, model: Path | None, rescue_beside: Path
    ) -> Task[tuple[Fit, Denoiser]]:
        """Train a model, and save it if `model` names a file.

        Without that file, `rescue` saves an interrupted training beside the path `rescue_beside`.
        """
        output = None if model is None else self.guard.claim(model)
        start = None if self.start_from is None else Denoiser.load(self.start_from, device="cpu")
        calibration = self.apply_options.open_calibration(self._choose_calibration_stack(sources))
        fit = Fit(sources, settings, calibration, start, skips_failures=self.is_batch)
        self._unsaved = _UnsavedTraining(fit, output, rescue_beside)
        denoiser = yield from fit.run()
        if output is not None:
            denoiser = denoiser.write(output)
            self._unsaved = None
        return fit, denoiser

    def _choose_calibration_stack(self, sources: Sequence[TrainingSource]) -> Stack:
        """Return the first stack that holds the noise region, or else the very first."""
        region = self.apply_options.noise_region
        for source in sources:
            if region is None or has_region(source.stack, region):
                return source.stack
        return sources[0].stack

    def _write_outputs(
        self, denoiser: Denoiser, restoration: Restoration, outputs: Outputs, reference: Stack | None = None
    ) -> Task[RunSummary]:
        """Write the result of a single input, and each extra file that was asked for."""
        outcome = yield from self.apply_options.write_result(restoration, outputs.result, outputs.residual)
        if outputs.error_map is not None:
            yield from writing.save_stack(outputs.error_map, restoration.error_map())
        if outputs.shifts is not None:
            yield from restoration.write_shifts(outputs.shifts)
        if outputs.report is not None:
            write_report(outputs.report, outcome)
        true_rmse = None
        if reference is not None and reference.shape == outcome.result.shape:
            true_rmse = measure_true_rmse(restoration.analyses, outcome.unregistered, reference)
        return RunSummary(denoiser, [outputs.result.path], restoration.job, outcome.error, outcome, true_rmse)

    def _open_source(self, file: Path, opened: OpenedInput | None = None) -> TrainingSource:
        """Open a file with its second exposure and its reference, and protect all their files from being written.

        `opened` holds the image and its second exposure, if they are open already.
        """
        if opened is None:
            stack = self.read_options.open(file)
            pair = self.read_options.open_companion(self.pairs.get(file), stack)
        else:
            stack = opened.stack
            pair = opened.pair
        reference = self.read_options.open_companion(self.references.get(file), stack, "reference")
        source = TrainingSource(stack, pair, reference)
        self.guard.protect(source.inputs)
        return source

    def _open_sources(
        self, files: Sequence[Path], opened: Mapping[Path, OpenedInput] = {}
    ) -> Task[dict[Path, TrainingSource]]:
        """Open the files to train on. One that fails gets a warning, unless none can be opened."""
        files = _pick_evenly(files, MAX_TRAINING_FILES)
        sources: dict[Path, TrainingSource] = {}
        members: set[Path] = set()  # an image may be stored in several files, which are then no inputs of their own
        for file in files:
            if file.resolve() in members:
                continue
            try:
                sources[file] = self._open_source(file, opened.get(file))
                members |= list_other_members(sources[file].stack)
            except InputError as error:
                if not sources and file == files[-1]:
                    raise
                yield Notice(f"Not training on {file.name}: {error}", warning=True)
        return sources

    def _claim_outputs(self, paths: OutputPaths, like: Stack, *, keeps_phase: bool, repeats: str | None) -> Outputs:
        """Claim the outputs' names, and check that their formats can hold the result.

        `like` is a stack with the result's shape and metadata. `keeps_phase` says whether a complex input gives a
        complex result. `repeats` is the axis of repeated exposures, if there is one.
        """
        outputs = paths.claim(self.guard)
        if outputs.shifts is not None:
            require_shift_axis(like, repeats)  # raises an InputError if there is none
        real = np.dtype(np.float32)
        dtype = np.dtype(np.complex64) if keeps_phase and like.dtype.kind == "c" else real
        writing.check_format(outputs.result.path, like, self.apply_options.output.choose_dtype(like, dtype))
        if outputs.residual is not None:
            writing.check_format(outputs.residual.path, like, dtype)
        if outputs.error_map is not None:
            writing.check_format(outputs.error_map.path, like, real)
        return outputs


def _pick_evenly(items: Sequence[T], max_count: int) -> Sequence[T]:
    """Return at most `max_count` of the items, evenly spaced."""
    stride = max(math.ceil(len(items) / max_count), 1)
    return items[::stride]
