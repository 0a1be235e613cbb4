"""The background work of the Train widget: one training, and all that follows from it."""

from __future__ import annotations

import os
import shlex
import subprocess
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from napari_esure.data.stack import Stack
from napari_esure.errors import InputError
from napari_esure.events import CurvePoint, Notice
from napari_esure.garbage import no_garbage_collection
from napari_esure.io import formats, writing
from napari_esure.io.guard import Guard, Output
from napari_esure.io.inputs import as_companion
from napari_esure.plugin import work
from napari_esure.plugin.layers import Snapshot
from napari_esure.plugin.preview import Preview
from napari_esure.plugin.work import Job
from napari_esure.settings import Settings, as_options

if TYPE_CHECKING:
    from napari_esure.denoiser import Denoiser
    from napari_esure.inference.error import ErrorEstimate
    from napari_esure.inference.restoration import Restoration
    from napari_esure.training.fit import Fit


@dataclass(frozen=True)
class Verdict:
    text: str


@dataclass(frozen=True)
class Outcome:
    restoration: Restoration
    result: Stack
    quality: ErrorEstimate | None


@dataclass
class Session:
    sources: list[Snapshot]
    settings: Settings
    axes: str | None = None
    pair: Snapshot | None = None
    recording: Snapshot | None = None
    start_from: Path | None = None
    fit: Fit | None = field(default=None, init=False)
    outcome: Outcome | None = field(default=None, init=False)
    _runs: list[bool] = field(default_factory=list, init=False)  # whether each ran to its end

    @property
    def denoiser(self) -> Denoiser | None:
        return None if self.fit is None else self.fit.trained

    def training(self, preview: Preview | None) -> Job:
        self.fit = self.fit or self._new_fit()
        yield Notice(f"Device: {self.fit.device}.")
        self._runs.append(False)
        shown = None
        for event in self.fit.run():
            yield event
            if self.denoiser is not None:
                work.just_trained[:] = [self.denoiser]
            if self.fit.denoiser is None:
                continue
            if preview is not None and (preview.key != shown or (isinstance(event, CurvePoint) and event.step)):
                shown = preview.key
                yield preview.render(self.fit.restoration(passes=1), shown)
        self._runs[-1] = True
        yield from self.restoring()

    def restoring(self) -> Job:
        assert self.fit is not None
        assert self.denoiser is not None
        if not self._runs[-1]:
            self.fit.measure_optimism()
        lines: list[str] = []
        for number, source in reversed(list(enumerate(self.sources))):  # the first is shown last
            restoration = self.fit.restoration(number)
            result = yield from work.restoring(self.denoiser, restoration, source)
            self.outcome = Outcome(restoration, result, (yield from restoration.assess(result)))
            error = self.outcome.quality or "no useful estimate exists for these data"
            lines.insert(0, f"{source.name}: {restoration.job}. Estimated error: {error}.")
            yield Verdict("\n".join(lines))

    def showing(self, residual: bool) -> Job:
        """The residual, or else the error map."""
        from napari_esure.inference.residuals import check_residual

        assert self.outcome is not None
        restoration, result, source = self.outcome.restoration, self.outcome.result, self.sources[0]
        lazy = restoration.residual(result) if residual else restoration.error_map()
        stack = yield from work.computed(lazy, lazy.dtype, partial(writing.copying, lazy), source.is_lazy)
        yield replace(
            work.shown_like(source, stack, "residual" if residual else "error", linked=False), is_result=False
        )
        if residual and (check := check_residual(restoration.surveys[0], result)):
            yield Notice(str(check), not check.passed)

    def reporting(self, path: Path) -> Job:
        from napari_esure.workflows.report import write_report

        assert self.denoiser is not None
        assert self.outcome is not None
        write_report(
            self._claim(path), self.denoiser, self.outcome.restoration, self.outcome.result, self.outcome.quality
        )
        yield Notice(f"Saved {path}.")

    def saving(self, path: Path) -> Job:
        if self.denoiser is None:
            raise InputError("Training has not got past the starting weights, so there is no model to save yet.")
        self.denoiser.write(self._claim(path))
        yield Notice(f"Saved {path}.")

    def command(self) -> str:
        """A layer without a file appears under its name, which the user is to save it as."""

        def file(snapshot: Snapshot) -> Path:
            return (snapshot.file or Path(f"{snapshot.name}.tif")).absolute()

        settings, first = self.settings, file(self.sources[0])
        if self._runs != [True] and self.denoiser is not None and self.denoiser.description.steps:
            settings = replace(settings, steps=self.denoiser.description.steps, time=None)
        output = first.with_name(f"{formats.stem(first)}_denoised" + ".tif" * (len(self.sources) == 1))
        words = ["napari-esure", "denoise", *(str(file(source)) for source in self.sources), "-o", str(output)]
        words += ["--axes", self.axes] if self.axes else []
        for option, snapshot in (("--pair", self.pair), ("--noise-from", self.recording)):
            words += [option, str(file(snapshot))] if snapshot else []
        words += ["--start-from", str(self.start_from)] if self.start_from else []
        return (subprocess.list2cmdline if os.name == "nt" else shlex.join)([*words, *as_options(settings)])

    def _claim(self, path: Path) -> Output:
        """The dialog has asked about replacing it."""
        assert self.denoiser is not None
        return Guard(self.denoiser.inputs, overwrite=True).claim(path)

    def _new_fit(self) -> Fit:
        with no_garbage_collection():  # importing torch sets off several, each over all of napari's objects
            from napari_esure.training.fit import Fit, Source

        stacks = [source.stack(self.axes) for source in self.sources]
        pair = as_companion(self.pair and self.pair.stack(), stacks[0], "second exposure")
        start = None if self.start_from is None else work.loaded(self.start_from)
        recording = None if self.recording is None else self.recording.stack()
        return Fit([Source(stack, pair) for stack in stacks], self.settings, recording, start)
