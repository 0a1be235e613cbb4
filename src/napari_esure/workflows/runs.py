"""What the commands `denoise`, `train` and `apply` do with files.

A run has one input, or a batch of them whose results go into a folder (`folder.py`). Every name that it writes is first
claimed from a `Guard`, which refuses inputs and, unless asked to overwrite, existing files. Names are claimed before
the work, so that a mistake costs no training. The methods are tasks: generators that yield progress and notices.

A `Fit` is a training, with the analysis of its inputs. A `Restoration` is a trained model that is set up for one stack.
A batch can go on after an interruption, since a journal in its folder records what each file there was made from.
"""

import itertools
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
from napari_esure.quality.error import ErrorEstimate
from napari_esure.quality.reference import measure_true_rmse
from napari_esure.results.outcome import Outcome
from napari_esure.results.restoration import Restoration
from napari_esure.settings import Settings, as_options
from napari_esure.training.fit import Fit, TrainingSource
from napari_esure.workflows.apply_options import ApplyOptions
from napari_esure.workflows.cluster import Cluster
from napari_esure.workflows.destinations import BatchItem
from napari_esure.workflows.folder import MODEL_NAME, Folder, is_batch, list_ignored_folders
from napari_esure.workflows.input_set import FailedInput, InputImage, InputSet, OpenedInput
from napari_esure.workflows.journal import hash_file, make_key, read_stamp
from napari_esure.workflows.outputs import OutputPaths, Outputs
from napari_esure.workflows.recipe import TrainedFile
from napari_esure.workflows.report import write_report
from napari_esure.workflows.sources import ReadOptions
from napari_esure.workflows.summary.table import BatchSummary

# The images of a batch that are trained on. They share a fixed number of training pixels, and with this many each still
# gives a square of a few hundred pixels a side.
MAX_TRAINING_IMAGES = 200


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
    table : BatchSummary or None
        For a batch, the figures and flags of each image.
    """

    denoiser: Denoiser
    outputs: Sequence[Path]
    job: str
    error: ErrorEstimate | None = None
    outcome: Outcome | None = None
    true_rmse: float | None = None
    table: BatchSummary | None = None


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
        self._paths = inputs
        self._pair = pair
        self._reference = reference
        protected = list(apply_options.inputs)
        if start_from is not None:
            protected.append(start_from)
        self.guard = Guard(protected, overwrite)
        self._unsaved: _UnsavedTraining | None = None

    def train(self, path: Path, settings: Settings) -> Task[RunSummary]:
        """Train on the inputs, and save the model at `path`."""
        inputs = self._find_inputs(path)
        if inputs.is_one_image:
            sources = [self._make_source(inputs, inputs.open_first())]
        else:
            images = yield from _list_training_images(inputs)
            sources = list((yield from self._open_sources(inputs, images)).values())
        yield from inputs.announce()
        _, denoiser = yield from self._fit(sources, settings, path, rescue_beside=path)
        return RunSummary(denoiser, [path], "trained")

    def denoise(self, paths: OutputPaths, settings: Settings, model: Path | None) -> Task[RunSummary]:
        """Train on the inputs and restore them. The model is saved too if `model` names a file."""
        inputs = self._find_inputs(paths.result)
        if is_batch(inputs, paths.result, self.read_options):
            folder = yield from self._open_folder(inputs, paths, max_open=MAX_TRAINING_IMAGES)
            return (yield from self._denoise_folder(inputs, folder, settings, model))
        yield from inputs.announce()
        source = self._make_source(inputs, inputs.open_first())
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
        inputs = self._find_inputs(paths.result)
        if is_batch(inputs, paths.result, self.read_options):
            return (yield from self._apply_to_folder(inputs, denoiser, paths, device, cluster))
        return (yield from self._apply_to_file(inputs, denoiser, paths, device, cluster))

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

    def _find_inputs(self, output: Path) -> InputSet:
        """Find the input files, other than in the folder `output`, and protect them from being written."""
        ignored = list_ignored_folders(output, self.apply_options)
        inputs = InputSet(self._paths, self.read_options, self._pair, self._reference, ignored)
        self.guard.protect(inputs.all_files)
        return inputs

    def _apply_to_file(
        self, inputs: InputSet, denoiser: Denoiser, paths: OutputPaths, device: str, cluster: Cluster | None
    ) -> Task[RunSummary]:
        yield from inputs.announce()
        stack = self._make_source(inputs, inputs.open_first()).stack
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
        if not restoration.is_by_channel:
            yield Notice(f"{stack.name}: joined channels are restored here, and not on the cluster (see --joint).")
            return (yield from self._write_outputs(denoiser, restoration, outputs))
        yield from cluster.restore_zarr(restoration, outputs.result, self.read_options, self.apply_options)
        return RunSummary(denoiser, [paths.result], restoration.job)

    def _apply_to_folder(
        self, inputs: InputSet, denoiser: Denoiser, paths: OutputPaths, device: str, cluster: Cluster | None
    ) -> Task[RunSummary]:
        folder = yield from self._open_folder(inputs, paths)
        if cluster is None:
            denoiser = denoiser.to_device(device, folder.pixels, folder.passes)
            yield from folder.restore(denoiser)
        else:
            yield from cluster.restore_folder(folder, denoiser)
        return RunSummary(denoiser, folder.outputs, folder.job, folder.error, table=folder.summary)

    def _open_folder(self, inputs: InputSet, paths: OutputPaths, max_open: int = 0) -> Task[Folder]:
        if paths.has_extras:
            raise InputError(
                "A report, residual, error map or table of shifts describes one input; "
                "give a single file, and a single image in it."
            )
        folder = Folder(paths.result, self.read_options, self.apply_options, self.guard)
        yield from folder.list_inputs(inputs, max_open=max_open)
        return folder

    def _denoise_folder(
        self, inputs: InputSet, folder: Folder, settings: Settings, model: Path | None
    ) -> Task[RunSummary]:
        """Train on a batch and restore it. If an interrupted run has left its model in the folder, that is used."""
        if model is not None and model.resolve() == folder.locate(MODEL_NAME).resolve():
            model = None  # the folder keeps the model there anyway
        training_key = self._make_training_key(settings, folder)
        earlier_model = folder.find_earlier_model(training_key)
        if earlier_model is not None:
            return (yield from self._resume_folder(folder, earlier_model, settings.device, copy_to=model))

        folder.check_names_are_free()
        denoiser, trained = yield from self._train_on_folder(inputs, folder, settings, model, training_key)
        yield from folder.restore(denoiser, trained)
        return RunSummary(denoiser, folder.outputs, folder.job, folder.error, table=folder.summary)

    def _resume_folder(self, folder: Folder, model: Path, device: str, copy_to: Path | None) -> Task[RunSummary]:
        yield Notice(f"Going on with {model}.")
        if copy_to is not None:
            is_copied = copy_to.is_file() and hash_file(copy_to) == hash_file(model)
            if not is_copied:
                self.guard.claim(copy_to).write_bytes(model.read_bytes())
        denoiser = Denoiser.load(model, device="cpu").to_device(device, folder.pixels, folder.passes)
        yield from folder.restore(denoiser)
        return RunSummary(denoiser, folder.outputs, folder.job, folder.error, table=folder.summary)

    def _train_on_folder(
        self, inputs: InputSet, folder: Folder, settings: Settings, model: Path | None, training_key: str
    ) -> Task[tuple[Denoiser, dict[BatchItem, TrainedFile]]]:
        """Train a model and keep it in the folder.

        Return the model, and for each training image the checksum and the analysis that restoring can reuse.
        """
        items = {item.image: item for item in _pick_evenly(folder.items, MAX_TRAINING_IMAGES)}
        # A stamp is a file's size and dates, which show later whether it has changed during training.
        stamps = {image: folder.stamps.get(image.address) or read_stamp(image.contents) for image in items}
        sources = yield from self._open_sources(inputs, {image: folder.opened.get(image.address) for image in items})
        checksums = {image: image.hash_contents() for image in sources}

        fit, denoiser = yield from self._fit(
            list(sources.values()), settings, model, rescue_beside=folder.locate(MODEL_NAME)
        )
        trained_on = {image.name: checksum for image, checksum in checksums.items()}
        denoiser = folder.keep_model(denoiser, training_key, trained_on)
        self._unsaved = None

        # Training may have skipped some sources, and a file may have changed meanwhile.
        image_by_id = {id(source): image for image, source in sources.items()}
        analyses = {image_by_id[id(source)]: each for source, each in zip(fit.sources, fit.analyses, strict=True)}
        unchanged = [image for image in analyses if read_stamp(image.contents) == stamps[image]]
        # In two cases training's analysis does not serve for restoring. Training measures the noise region of one file
        # for all. And blind training, which adds its own noise to low-noise images, looks for no faults of a detector.
        can_reuse_analyses = not (self.apply_options.noise_region or settings.blind)
        trained = {}
        for image in unchanged:
            restoration = None
            if can_reuse_analyses:
                restoration = self._make_restoration(denoiser, analyses[image], folder.passes)
            trained[items[image]] = TrainedFile(restoration, checksums[image], fit.warnings[sources[image].stack])
        return denoiser, trained

    def _make_training_key(self, settings: Settings, folder: Folder) -> str:
        """Return the checksum that stands for a training's options in the folder's journal.

        The device is left out, so that an interrupted batch may go on with another one.
        """
        options = as_options(replace(settings, device="auto"))
        options += self.read_options.as_options()
        options += self.apply_options.calibration_as_options()
        if self.start_from is not None:
            options += ["--start-from", hash_file(self.start_from)]
        model_name = folder.locate(MODEL_NAME).name
        if model_name != MODEL_NAME:  # each result that the user names has a model of its own beside it
            options.append(model_name)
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
        fit = Fit(sources, settings, calibration, start, skips_failures=len(sources) > 1)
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

    def _make_source(self, inputs: InputSet, opened: OpenedInput) -> TrainingSource:
        """Join an image with its second exposure and its reference, and protect all their files from being written."""
        source = TrainingSource(opened.stack, opened.pair, inputs.open_reference(opened))
        self.guard.protect(source.inputs)
        return source

    def _open_sources(
        self, inputs: InputSet, images: Mapping[InputImage, OpenedInput | None]
    ) -> Task[dict[InputImage, TrainingSource]]:
        """Open the images to train on, if they are not open yet. One that fails gets a warning, unless all do."""
        sources = {}
        for number, (image, opened) in enumerate(images.items(), start=1):
            try:
                sources[image] = self._make_source(inputs, opened or inputs.open(image.address))
            except InputError as error:
                if not sources and number == len(images):
                    raise
                yield Notice(f"Not training on {image.name}: {error}", warning=True)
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


def _list_training_images(inputs: InputSet) -> Task[dict[InputImage, OpenedInput | None]]:
    """Return the images to train on, evenly spread over the files and their positions. Some are open already."""
    images: dict[InputImage, OpenedInput | None] = {}
    failures = []
    for file in _pick_evenly(list(inputs.files), MAX_TRAINING_IMAGES):
        for opened in inputs.open_each(file):
            if isinstance(opened, FailedInput):
                failures.append(opened)
            else:
                images[opened.image] = opened if len(images) < MAX_TRAINING_IMAGES else None
    last_error = None if images else failures.pop().error
    for name, _, error in failures:
        yield Notice(f"Not training on {name}: {error}", warning=True)
    if last_error is not None:
        raise last_error
    return {image: images[image] for image in _pick_evenly(list(images), MAX_TRAINING_IMAGES)}


def _pick_evenly(items: Sequence[T], max_count: int) -> list[T]:
    """Return at most `max_count` of the items, evenly spaced from the first to the last.

    A whole number as the stride could pick the same field of every well.
    """
    indices = np.linspace(0, len(items) - 1, min(len(items), max_count))
    return [items[round(index)] for index in indices]
