"""The background work of the Denoise widget: one training, and all that follows from it."""

from __future__ import annotations

import os
import shlex
import subprocess
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING

from napari_esure.analysis.calibration import CalibrationImages
from napari_esure.errors import InputError
from napari_esure.events import CurvePoint, Notice
from napari_esure.garbage import no_garbage_collection
from napari_esure.io import registry
from napari_esure.io.guard import Guard
from napari_esure.io.inputs import as_companion
from napari_esure.io.reading import is_folder, open_stack
from napari_esure.plugin import work
from napari_esure.plugin.layers import Snapshot
from napari_esure.plugin.preview import Preview
from napari_esure.plugin.work import Job
from napari_esure.settings import Settings, as_options, option_words

if TYPE_CHECKING:
    from napari_esure.denoiser import Denoiser
    from napari_esure.training.fit import Fit


@dataclass
class Session:
    sources: list[Snapshot]
    settings: Settings
    axes: str | None = None
    pair: Snapshot | None = None
    calibration: CalibrationImages[Snapshot] = field(default_factory=CalibrationImages)
    start_from: Path | None = None
    fit: Fit | None = field(default=None, init=False)
    _runs: list[bool] = field(default_factory=list, init=False)  # whether each ran to its end

    @property
    def denoiser(self) -> Denoiser | None:
        return None if self.fit is None else self.fit.trained

    def train(self, preview: Preview | None) -> Job:
        self.fit = self.fit or self._new_fit()
        self._runs.append(False)
        shown = None
        device = None
        for event in self.fit.run():
            yield event
            if self.denoiser is not None:
                work.just_trained.denoiser = self.denoiser
            if self.fit.denoiser is None:
                continue
            if device is None:  # it is chosen once the noise has been measured
                device = self.fit.device
                yield Notice(f"Device: {device}.")
            if preview is not None and (preview.key != shown or (isinstance(event, CurvePoint) and event.step)):
                shown = preview.key
                yield from preview.render(self.fit.restoration(passes=1), shown)
        self._runs[-1] = True
        yield from self.restore()

    def restore(self) -> Job:
        assert self.fit is not None
        if not self._runs[-1]:
            self.fit.measure_optimism()
        for number, source in reversed(list(enumerate(self.sources))):  # the first is shown last
            yield from work.restore_layer(self.fit.restoration(number), source)

    def save_model(self, path: Path) -> Job:
        if self.denoiser is None:
            raise InputError("Training has not got past the starting weights, so there is no model to save yet.")
        self.denoiser.write(Guard(self.denoiser.inputs, overwrite=True).claim(path))  # the dialog has asked
        yield Notice(f"Saved {path}.")

    def file_of(self, snapshot: Snapshot) -> Path | None:
        """Unless it holds more, such as other channels; or has its axes in another order than those that were typed."""
        with suppress(InputError):
            shapes = [each.shape for each in (snapshot.stack(), open_stack(snapshot.file))] if snapshot.file else []
            if shapes and (shapes[0] == shapes[1] or (not self.axes and sorted(shapes[0]) == sorted(shapes[1]))):
                return snapshot.file
        return None

    def command(self, strength: float = 1.0) -> str:
        """A layer without a file appears under its name, which the user is to save it as."""

        def file(snapshot: Snapshot) -> Path:
            return (self.file_of(snapshot) or Path(f"{snapshot.name}.tif")).absolute()

        settings, first = self.settings, file(self.sources[0])
        if self.denoiser is not None and self.denoiser.description.steps:
            settings = replace(settings, steps=self.denoiser.description.steps, time=None)
        output = first.with_name(f"{registry.stem(first)}_denoised" + ".tif" * (len(self.sources) == 1))
        words = ["napari-esure", "denoise", *(str(file(source)) for source in self.sources), "-o", str(output)]
        if is_folder(first):
            words.append("--as-stack")
        if self.axes:
            is_composite = len(self.sources[0].parts) > 1
            words += ["--axes", self.sources[0].stack(self.axes).axes if is_composite else self.axes]
        words += ["--strength", f"{strength:g}"] * (strength < 1)
        if self.pair is not None:
            words += ["--pair", str(file(self.pair))]
        words += option_words(self.calibration.map(file).given())
        words += ["--start-from", str(self.start_from)] if self.start_from else []
        return (subprocess.list2cmdline if os.name == "nt" else shlex.join)([*words, *as_options(settings)])

    def _new_fit(self) -> Fit:
        with no_garbage_collection():  # importing torch sets off several, each over all of napari's objects
            from napari_esure.denoiser import Denoiser
            from napari_esure.training.fit import Fit, TrainingSource

        stacks = [source.stack(self.axes) for source in self.sources]
        pair = as_companion(self.pair and self.pair.stack(), stacks[0], "second exposure")
        start = None if self.start_from is None else Denoiser.load(self.start_from)
        recordings = self.calibration.map(lambda snapshot: snapshot.stack()).open_for(stacks[0])
        return Fit([TrainingSource(stack, pair) for stack in stacks], self.settings, recordings, start)
