"""What `denoise`, `train` and `apply` do. Each returns its answer as fields and as text."""

from __future__ import annotations

import itertools
import math
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np

from napari_esure.analysis.merging import merging, without_axis
from napari_esure.analysis.survey import Auxiliary
from napari_esure.cli.console import say, show
from napari_esure.cli.options import ReadingOptions, ResultOptions
from napari_esure.data.stack import Stack
from napari_esure.denoiser import Denoiser
from napari_esure.errors import InputError
from napari_esure.events import Work
from napari_esure.inference.error import ErrorEstimate, assess
from napari_esure.inference.residuals import check_residual, true_rmse
from napari_esure.inference.restoration import FEWEST_PASSES, Restoration
from napari_esure.io import formats, writing
from napari_esure.io.guard import Guard, Output
from napari_esure.io.inputs import has_region, reading_notices
from napari_esure.io.reading import is_folder
from napari_esure.networks.model_file import METHODS
from napari_esure.settings import NoiseSettings, Settings
from napari_esure.training.fit import Fit, Source
from napari_esure.workflows.batch import MODEL_NAME, Applying, Folder, Reading, write_result
from napari_esure.workflows.journal import contents, digest, key_of
from napari_esure.workflows.report import write_report

Answer: TypeAlias = tuple[dict[str, Any], str]
MOST_TRAINING_FILES = 200  # each still gives training a few hundred pixels square
MOST_ASSESSED_FILES = 12
MOST_KEPT = 30_000_000  # values


class Run:
    def __init__(
        self,
        inputs: Sequence[Path],
        reading: ReadingOptions,
        overwrite: bool,
        pair: Path | None = None,
        reference: Path | None = None,
        noise_from: Path | None = None,
        noise_region: tuple[int, int, int, int] | None = None,
        start_from: Path | None = None,
    ) -> None:
        self.reading = Reading(**vars(reading))
        self.files, self.is_batch = self.reading.expand(inputs), self.reading.is_batch(inputs)
        self.pairs, self.references = self._matched(pair, "--pair"), self._matched(reference, "--reference")
        self.how = Applying(noise_from=noise_from, noise_region=noise_region)
        named = [*self.files, *self.pairs.values(), *self.references.values(), *filter(None, [start_from])]
        self.guard = Guard([*named, *self.how.inputs], overwrite)
        self._start_from = start_from
        self._start = time.perf_counter()

    def train(self, path: Path, settings: Settings) -> Answer:
        sources = list(self._sources(self.files).values())
        output = self.guard.claim(path)
        denoiser = self._fit(self._new_fit(sources, settings), output, path)
        return self._answer(denoiser, [path], "trained")

    def denoise(self, path: Path, settings: Settings, result: ResultOptions, save_model: Path | None) -> Answer:
        self._set_result(result, settings.after_merging())
        if self.is_batch:
            return self._denoise_folder(path, settings, save_model)
        (source,) = self._sources(self.files).values()
        like = source.stack
        if settings.merge and settings.repeats and like.axes.count(settings.repeats) == 1:
            like = without_axis(like, like.axes.index(settings.repeats))
        outputs = self._claim_results(path, result, like, like.dtype.kind == "c" and settings.kind != "speckle")
        kept = None if save_model is None else self.guard.claim(save_model)
        fit, beside = self._new_fit([source], settings), path.with_name(f"{formats.stem(path)}.safetensors")
        denoiser = self._fit(fit, kept, beside)
        with self._saving_if_interrupted(None if kept else fit, None, beside):
            return self._deliver(denoiser, fit.restoration(passes=result.passes), outputs, source.reference)

    def apply(
        self, model: Path, path: Path, noise: NoiseSettings, result: ResultOptions, device: str, scheduler: str | None
    ) -> Answer:
        self._set_result(result, noise)
        denoiser = Denoiser.load(model, device="cpu" if scheduler else device)
        self.guard.protect([model])
        cluster = None
        if scheduler:
            from napari_esure.workflows.cluster import Cluster

            cluster = Cluster(scheduler, model, denoiser.fingerprint, device)
        if self.is_batch:
            folder = self._folder(path)
            show(cluster.restore_folder(folder, denoiser, self.how) if cluster else folder.restore(denoiser, self.how))
            show(folder.concluding())
            return self._answer(denoiser, folder.outputs, folder.job)
        stack = self._source(self.files[0]).stack
        outputs = self._claim_results(path, result, stack, denoiser.encoding.result_dtype(False).kind == "c")
        show(reading_notices(stack))
        if cluster is None:
            return self._deliver(denoiser, show(self.how.prepare(denoiser, stack)), outputs)
        if len(outputs) > 1:
            raise InputError("A report, residual or error map is not made on a cluster; run those locally.")
        job = show(cluster.restore_zarr(denoiser, self.files[0], outputs["result"], self.reading, self.how))
        return self._answer(denoiser, [path], job)

    def _folder(self, path: Path) -> Folder:
        folder = Folder(path, self.reading, self.how, self.guard)
        show(folder.listing(self.files, self.pairs, [*self.references.values()]))
        return folder

    def _denoise_folder(self, path: Path, settings: Settings, save_model: Path | None) -> Answer:
        folder, fit = self._folder(path), None
        if save_model is not None and save_model.resolve() == (path / MODEL_NAME).resolve():
            save_model = None
        companions = contents([*self.how.inputs, *filter(None, [self._start_from])])
        training = key_of(
            replace(settings, device="auto"), self.reading, self.how.noise_region, companions, bool(self.pairs)
        )
        if earlier := folder.earlier_model(training):
            denoiser = Denoiser.load(earlier, device=settings.device)
            say(f"Going on with {earlier}.")
            if save_model is not None and not (save_model.is_file() and digest(save_model) == digest(earlier)):
                self.guard.claim(save_model).write_bytes(earlier.read_bytes())
        else:
            folder.check_free()
            tasks = {task.file: task for task in folder.tasks}
            sources = self._sources([*tasks] or self.files)
            kept = None if save_model is None else self.guard.claim(save_model)
            trained_on = {file.name: contents(tasks[file].inputs) for file in sources}
            fit = self._new_fit([*sources.values()], settings)
            denoiser = self._fit(fit, kept, path / MODEL_NAME)
            folder.keep_model(denoiser, training, trained_on)

        def open_input(file: Path) -> Work[tuple[Stack, Auxiliary]]:
            source = self._source(file)
            auxiliary = Auxiliary(source.pair, settings.repeats)
            return (
                ((yield from merging(source.stack, settings, auxiliary)), Auxiliary())
                if settings.merge
                else (source.stack, auxiliary)
            )

        how = replace(self.how, noise_from=None, noise_region=None) if settings.merge else self.how
        show(folder.restore(denoiser, how, open_input))
        show(folder.concluding())
        if fit is None:
            return self._answer(denoiser, folder.outputs, folder.job)
        numbers = _evenly(range(len(fit.surveys)), MOST_ASSESSED_FILES)
        predictors = [p for number in numbers for p in fit.restoration(number, self.how.passes).predictors()]
        return self._answer(
            denoiser, folder.outputs, folder.job, show(assess(predictors, denoiser.description.optimism))
        )

    def _new_fit(self, sources: list[Source], settings: Settings) -> Fit:
        start = None if self._start_from is None else Denoiser.load(self._start_from, device=settings.device)
        fitting = (
            s.stack for s in sources if self.how.noise_region is None or has_region(s.stack, self.how.noise_region)
        )
        return Fit(
            sources, settings, self.how.recording(next(fitting, sources[0].stack)), start, skips_failures=self.is_batch
        )

    def _fit(self, fit: Fit, output: Output | None, beside: Path) -> Denoiser:
        with self._saving_if_interrupted(fit, output, beside):
            denoiser = show(fit.run())
        if output is not None:
            denoiser.write(output)
        return denoiser

    @contextmanager
    def _saving_if_interrupted(self, fit: Fit | None, output: Output | None, beside: Path) -> Iterator[None]:
        try:
            yield
        except KeyboardInterrupt:
            if fit is not None and (denoiser := fit.trained) is not None:
                names = (beside.with_name(f"{beside.stem}.interrupted{n or ''}.safetensors") for n in itertools.count())
                output = output or self.guard.claim(next(name for name in names if not name.exists()), overwrite=False)
                denoiser.write(output)
                say(f"The best model so far is saved as {output.path}")
            raise

    def _deliver(
        self, denoiser: Denoiser, restoration: Restoration, outputs: dict[str, Output], reference: Stack | None = None
    ) -> Answer:
        result, kept = restoration.result(), None
        is_read_again = restoration.passes > FEWEST_PASSES or reference or outputs.keys() & {"report", "residual"}
        if is_read_again and math.prod(result.shape) <= MOST_KEPT:  # so that it is computed only once
            result = kept = replace(result, data=show(restoration.to_array()))
        show(write_result(denoiser, restoration, outputs["result"], self.how, kept))
        quality = show(restoration.assess(kept))
        if quality and self.how.dtype(restoration.stack, restoration.dtype).kind in "iu":
            quality = quality.after_rounding()
        fields, text = self._answer(denoiser, [outputs["result"].path], restoration.job, quality)
        if reference is not None and reference.shape == result.shape:
            fields["true_rmse"] = true_rmse(restoration.surveys, result, reference)
            text += f"\nTrue error: RMSE {fields['true_rmse']:.3g}"
        for name, stack in (("residual", restoration.residual(result)), ("error_map", restoration.error_map())):
            if name in outputs:
                show(writing.saving(outputs[name], stack))
        if "residual" in outputs:
            checks = ((survey.title, check_residual(survey, result)) for survey in restoration.surveys)
            text += "".join(f"\n{title}: {check}" for title, check in checks if check)
        if "report" in outputs:
            write_report(outputs["report"], denoiser, restoration, result, quality)
        return fields, text

    def _answer(
        self, denoiser: Denoiser, outputs: list[Path], job: str, quality: ErrorEstimate | None = None
    ) -> Answer:
        about, device = denoiser.description, next(denoiser.model.parameters()).device.type
        error = quality and {name: getattr(quality, name) for name in ("value", "low", "high")}
        fields = {"job": job, "method": about.method, "device": device, "steps": about.steps}
        fields |= {"seconds": time.perf_counter() - self._start, "training_seconds": about.seconds}
        fields |= {
            "estimated_rmse": error,
            "estimated_psnr": quality and quality.psnr,
            "outputs": list(map(str, outputs)),
        }
        where = outputs[0] if len(outputs) == 1 else f"{len(outputs)} files in {outputs[0].parent}"
        text = f"{where}: {job} ({METHODS[about.method]}, {about.steps} steps; {fields['seconds']:.0f} s on {device})"
        if quality or (job != "trained" and not self.is_batch):
            text += f"\nEstimated error: {quality or 'no useful estimate exists for these data'}"
        return fields, text

    def _matched(self, given: Path | None, option: str) -> dict[Path, Path]:
        """Each input's companion: by name, or by order if no name is shared."""
        if given is None:
            return {}
        others = self.reading.expand([given])
        by_name = {other.name: other for other in others}
        if is_folder(given) and not self.reading.as_stack and any(file.name in by_name for file in self.files):
            return {file: given / file.name for file in self.files}  # one that is missing fails alone
        if len(others) != len(self.files):
            raise InputError(
                f"{option} gives {len(others)} files for {len(self.files)} inputs, and their names differ."
            )
        return dict(zip(self.files, others, strict=True))

    def _source(self, file: Path) -> Source:
        stack = self.reading.open(file)
        pair = self.reading.companion(self.pairs.get(file), stack, "second exposure")
        source = Source(stack, pair, self.reading.companion(self.references.get(file), stack, "reference"))
        self.guard.protect(source.inputs)
        return source

    def _sources(self, files: Sequence[Path]) -> dict[Path, Source]:
        sources: dict[Path, Source] = {}
        failure, covered = None, set[Path]()
        for file in _evenly(files, MOST_TRAINING_FILES):
            try:
                if file.resolve() not in covered:
                    sources[file] = self._source(file)
                    covered |= {member.resolve() for member in sources[file].stack.files}
            except InputError as error:
                failure = error
                if self.is_batch:
                    say(f"Warning: not training on {file.name}: {error}")
        if not sources and failure:
            raise failure
        return sources

    def _set_result(self, result: ResultOptions, noise: NoiseSettings) -> None:
        if self.is_batch and (result.report or result.residual or result.error_map):
            raise InputError("A report, residual or error map describes one input; give a single file.")
        self.how = replace(self.how, noise=noise, passes=result.passes, same_dtype=result.dtype == "same")

    def _claim_results(self, path: Path, extra: ResultOptions, like: Stack, keeps_phase: bool) -> dict[str, Output]:
        paths = {"result": path, "residual": extra.residual, "error_map": extra.error_map, "report": extra.report}
        outputs = {name: self.guard.claim(path) for name, path in paths.items() if path is not None}
        dtype, real = np.dtype(np.complex64 if keeps_phase else np.float32), np.dtype(np.float32)
        for name, held in (("result", self.how.dtype(like, dtype)), ("residual", dtype), ("error_map", real)):
            if name in outputs:
                writing.check_format(outputs[name].path, like, held)
        return outputs


def _evenly(items: Sequence[Any], most: int) -> list[Any]:
    return list(items[:: math.ceil(len(items) / most)])
