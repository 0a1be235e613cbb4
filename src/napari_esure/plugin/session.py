"""The background work of napari's Denoise widget: one training, and all that follows from it.

A session trains a model on snapshots of some layers. It can then train further, restore the layers, save the model,
and give the command line that does the same. Its long methods are tasks: generators that run in the worker thread, and
yield events for the widget to show. A snapshot is an image's layers as they were when the work began.
"""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING

from napari_esure.analysis.calibration import CalibrationImages
from napari_esure.errors import InputError
from napari_esure.events import CurvePoint, Notice
from napari_esure.garbage import no_garbage_collection
from napari_esure.io.guard import Guard
from napari_esure.io.inputs import as_companion
from napari_esure.plugin import commands, work
from napari_esure.plugin.preview import Preview
from napari_esure.plugin.snapshot import Snapshot
from napari_esure.plugin.work import WidgetTask
from napari_esure.settings import Settings, as_options, to_option_words

if TYPE_CHECKING:
    from napari_esure.denoiser import Denoiser
    from napari_esure.training.fit import Fit


@dataclass
class Session:
    """One model's training on some layers, with the choices that it began with.

    Attributes
    ----------
    sources : list of Snapshot
        The noisy images. One model is trained on all of them.
    settings : Settings
        The options of the noise analysis and of training.
    axes : str or None
        The axes that the user typed, if any.
    pair : Snapshot or None
        A second exposure of the same scene.
    calibration : CalibrationImages
        A recording of the noise alone, dark frames and a noise map, where they are given.
    start_from : Path or None
        A model file whose weights are trained further.
    fit : Fit or None
        The state of the analysis and the training. It is None until `train` has begun.
    """

    sources: list[Snapshot]
    settings: Settings
    axes: str | None = None
    pair: Snapshot | None = None
    calibration: CalibrationImages[Snapshot] = field(default_factory=CalibrationImages)
    start_from: Path | None = None
    fit: Fit | None = field(default=None, init=False)
    _has_run_to_end: bool = field(default=False, init=False)  # false if the latest training was stopped

    @property
    def denoiser(self) -> Denoiser | None:
        """The best model so far, or None until training has got past the starting weights."""
        return None if self.fit is None else self.fit.trained

    def train(self, preview: Preview | None) -> WidgetTask:
        """Train the model, or train it further, and then restore the images.

        The preview is rendered again at each point of the training curve, and whenever the user moves the view.
        """
        if self.fit is None:
            self.fit = self._make_fit()
        self._has_run_to_end = False
        previewed_key = None
        device = None
        for event in self.fit.run():
            yield event
            if self.denoiser is not None:
                work.just_trained.denoiser = self.denoiser
            if self.fit.denoiser is None:  # the noise is still being measured, and no device is chosen yet
                continue
            if device is None:
                device = self.fit.device
                yield Notice(f"Device: {device}.")
            has_new_weights = isinstance(event, CurvePoint) and event.step > 0
            if preview is not None and (preview.key != previewed_key or has_new_weights):
                previewed_key = preview.key
                yield from preview.render(self.fit.make_restoration(passes=1), previewed_key)
        self._has_run_to_end = True
        yield from self.restore()

    def restore(self) -> WidgetTask:
        """Restore each image with the best model so far."""
        assert self.fit is not None
        if not self._has_run_to_end:
            # The estimated error reads too low on pixels that were trained on, by an amount called the optimism. A
            # training that runs to its end measures that itself, but one that was stopped has not.
            self.fit.measure_optimism()
        for index in reversed(range(len(self.sources))):  # the first image comes last, so that it stays in view
            yield from work.restore_layer(self.fit.make_restoration(index), self.sources[index])

    def save_model(self, path: Path) -> WidgetTask:
        """Write the best model so far to a file."""
        if self.denoiser is None:
            raise InputError("Training has not got past the starting weights, so there is no model to save yet.")
        guard = Guard(self.denoiser.inputs, overwrite=True)  # the dialog has asked about replacing the file
        self.denoiser.write(guard.claim(path))
        yield Notice(f"Saved {path}.")

    def to_command(self, strength: float = 1.0) -> str:
        """Return the command line that repeats this run, quoted for the platform's shell."""
        words = commands.begin_command("denoise", self.sources, self.axes, "denoised")
        if strength < 1:
            words += ["--strength", f"{strength:g}"]
        if self.pair is not None:
            words += ["--pair", str(self._choose_path(self.pair))]
        words += to_option_words(self.calibration.map(self._choose_path).given())
        if self.start_from is not None:
            words += ["--start-from", str(self.start_from)]

        settings = self.settings
        if self.denoiser is not None and self.denoiser.description.steps:
            # A run that was timed, stopped or continued is repeated by the number of steps that it took.
            settings = replace(settings, steps=self.denoiser.description.steps, time=None)
        words += as_options(settings)
        return commands.quote(words)

    def _choose_path(self, snapshot: Snapshot) -> Path:
        return commands.choose_path(snapshot, self.axes)

    def _make_fit(self) -> Fit:
        # Importing torch would set off several garbage collections, each of which goes over all of napari's objects.
        with no_garbage_collection():
            from napari_esure.denoiser import Denoiser
            from napari_esure.training.fit import Fit, TrainingSource

        stacks = [source.to_stack(self.axes) for source in self.sources]
        pair_stack = None if self.pair is None else self.pair.to_stack()
        second_exposure = as_companion(pair_stack, stacks[0], "second exposure")
        starting_model = None if self.start_from is None else Denoiser.load(self.start_from)
        calibration = self.calibration.map(lambda snapshot: snapshot.to_stack()).open_for(stacks[0])
        sources = [TrainingSource(stack, second_exposure) for stack in stacks]
        return Fit(sources, self.settings, calibration, starting_model)
