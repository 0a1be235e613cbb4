"""What `denoise`, `train` and `apply` do. Each returns its answer as fields and as text."""

from __future__ import annotations

import functools
import itertools
import math
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np

from napari_esure.batch import Applying, Folder, Reading, write_result
from napari_esure.cli.console import say, show
from napari_esure.cli.options import ReadingOptions, ResultOptions
from napari_esure.data.stack import Stack
from napari_esure.denoiser import Denoiser
from napari_esure.errors import InputError
from napari_esure.events import Work
from napari_esure.fitting import Fit, Source
from napari_esure.inputs import as_companion, reading_notices
from napari_esure.io import formats, writing
from napari_esure.io.reading import open_stack
from napari_esure.merging import merging, without_axis
from napari_esure.quality import Quality, assess
from napari_esure.report import METHODS, write_report
from napari_esure.residuals import check_residual, true_rmse
from napari_esure.restoration import FEWEST_PASSES, Restoration
from napari_esure.settings import NoiseSettings, Settings
from napari_esure.survey import Aids

Answer: TypeAlias = tuple[dict[str, Any], str]
MOST_TRAINING_FILES = 200  # formats that keep their file open must stay under the system's limit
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
        self.how = Applying(noise_from=noise_from, noise_region=noise_region, overwrite=overwrite)
        self.protected = [
            *self.files,
            *self.pairs.values(),
            *self.references.values(),
            *filter(None, [noise_from, start_from]),
        ]
        self._start_from = start_from
        self._outputs: set[Path] = set()
        self._start = time.perf_counter()

    def train(self, output: Path, settings: Settings) -> Answer:
        sources = self._sources()
        self._claim(output)
        denoiser = self._fit(self._new_fit(sources, settings), output, output)
        return self._answer(denoiser, [output], "trained")

    def denoise(self, output: Path, settings: Settings, result: ResultOptions, save_model: Path | None) -> Answer:
        self._set_result(result, settings.after_merging())
        if self.is_batch:
            return self._denoise_folder(output, settings, save_model)
        (source,) = self._sources()
        like = source.stack
        if settings.merge and settings.repeats and like.axes.count(settings.repeats) == 1:
            like = without_axis(like, like.axes.index(settings.repeats))
        self._claim_results(output, result, like, like.dtype.kind == "c" and settings.kind != "speckle")
        self._claim(save_model)
        fit, beside = self._new_fit([source], settings), output.with_name(f"{formats.stem(output)}.safetensors")
        denoiser = self._fit(fit, save_model, beside)
        with _saving_if_interrupted(fit, save_model, beside):
            restoration = fit.restoration(passes=result.passes)
            return self._deliver(denoiser, restoration, output, result, fit.sources[0].reference)

    def apply(
        self, model: Path, output: Path, noise: NoiseSettings, result: ResultOptions, device: str, scheduler: str | None
    ) -> Answer:
        self._set_result(result, noise)
        denoiser = Denoiser.load(model, device="cpu" if scheduler else device)
        self.protected.append(model)
        cluster = None
        if scheduler:
            from napari_esure.cluster import Cluster

            cluster = Cluster(scheduler, model, device)
        if self.is_batch:
            folder = Folder(output, self.files, self.how.overwrite, self.protected)
            work = folder.restore if cluster is None else functools.partial(cluster.restore_folder, folder)
            show(work(denoiser, self.reading, self.how))
            folder.raise_failures()
            return self._answer(denoiser, folder.outputs, folder.job)
        stack = self._sources()[0].stack
        self._claim_results(output, result, stack, denoiser.model.components == 2)
        show(reading_notices(stack))
        if cluster is None:
            return self._deliver(denoiser, show(self.how.prepare(denoiser, stack)), output, result)
        if result.report or result.residual or result.error_map:
            raise InputError("A report, residual or error map is not made on a cluster; run those locally.")
        job = show(cluster.restore_zarr(denoiser, self.files[0], output, self.reading, self.how))
        return self._answer(denoiser, [output], job)

    def _denoise_folder(self, output: Path, settings: Settings, save_model: Path | None) -> Answer:
        folder, fit = Folder(output, self.files, self.how.overwrite, self.protected), None
        if folder.model_path.exists() and not self.how.overwrite:
            denoiser = Denoiser.load(folder.model_path, device=settings.device)
            if (
                replace(denoiser.description.settings, device=settings.device) != settings
                or not folder.has_same_companions()
            ):
                raise InputError(
                    f"{output} holds a run with other settings. Choose another folder, or use --overwrite."
                )
            say(f"Going on with {folder.model_path}.")
            if save_model is not None and not save_model.exists():
                denoiser.save(save_model)
        else:
            folder.check_free()
            folder.begin()
            self._claim(save_model)
            fit = self._new_fit(self._sources(), settings)
            denoiser = self._fit(fit, save_model, folder.model_path)
            denoiser.save(folder.model_path)

        def open_input(file: Path) -> Work[tuple[Stack, Aids]]:
            source = self._source(file)
            aids = Aids(source.pair, settings.repeats)
            return (
                ((yield from merging(source.stack, settings, aids)), Aids()) if settings.merge else (source.stack, aids)
            )

        how = replace(self.how, noise_from=None, noise_region=None) if settings.merge else self.how
        show(folder.restore(denoiser, self.reading, how, open_input))
        folder.raise_failures()
        if fit is None:
            return self._answer(denoiser, folder.outputs, folder.job)
        numbers = _evenly(range(len(fit.surveys)), MOST_ASSESSED_FILES)
        predictors = [p for number in numbers for p in fit.restoration(number, self.how.passes).predictors()]
        return self._answer(
            denoiser, folder.outputs, folder.job, show(assess(predictors, denoiser.description.optimism))
        )

    def _new_fit(self, sources: list[Source], settings: Settings) -> Fit:
        start = None if self._start_from is None else Denoiser.load(self._start_from)
        return Fit(sources, settings, self.how.recording(sources[0].stack), start, skips_failures=self.is_batch)

    def _fit(self, fit: Fit, save_to: Path | None, beside: Path) -> Denoiser:
        with _saving_if_interrupted(fit, save_to, beside):
            denoiser = show(fit.run())
        if save_to is not None:
            denoiser.save(save_to)
        return denoiser

    def _deliver(
        self,
        denoiser: Denoiser,
        restoration: Restoration,
        output: Path,
        extra: ResultOptions,
        reference: Stack | None = None,
    ) -> Answer:
        result, kept = restoration.result(), None
        is_read_again = restoration.passes > FEWEST_PASSES or reference or extra.report or extra.residual
        if is_read_again and math.prod(result.shape) <= MOST_KEPT:  # so that it is computed only once
            result = kept = replace(result, data=show(restoration.to_array()))
        show(write_result(denoiser, restoration, output, self.how, kept))
        quality = show(restoration.assess(kept))
        if quality and self.how.dtype(restoration.stack, restoration.dtype).kind in "iu":
            quality = quality.after_rounding()
        fields, text = self._answer(denoiser, [output], restoration.job, quality)
        if reference is not None and reference.shape == result.shape:
            fields["true_rmse"] = true_rmse(restoration.surveys, result, reference)
            text += f"\nTrue error: RMSE {fields['true_rmse']:.3g}"
        for path, stack in ((extra.residual, restoration.residual(result)), (extra.error_map, restoration.error_map())):
            if path is not None:
                writing.write_stack(path, stack)
        if extra.residual:
            checks = ((survey.title, check_residual(survey, result)) for survey in restoration.surveys)
            text += "".join(f"\n{title}: {check}" for title, check in checks if check)
        if extra.report:
            write_report(extra.report, denoiser, restoration, result, quality)
        return fields, text

    def _answer(self, denoiser: Denoiser, outputs: list[Path], job: str, quality: Quality | None = None) -> Answer:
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
        """Each input's companion: by name, or else by order."""
        if given is None:
            return {}
        others = self.reading.expand([given])
        by_name = {other.name: other for other in others}
        if all(file.name in by_name for file in self.files):
            return {file: by_name[file.name] for file in self.files}
        if len(others) != len(self.files):
            raise InputError(
                f"{option} gives {len(others)} files for {len(self.files)} inputs, and their names differ."
            )
        return dict(zip(self.files, others, strict=True))

    def _source(self, file: Path) -> Source:
        stack = self.reading.open(file)
        self.protected += stack.files

        def companion(paths: dict[Path, Path], role: str) -> Stack | None:
            other = open_stack(paths[file]) if file in paths else None
            if other is not None and other.images:
                other = open_stack(paths[file], image=self.reading.image)
            return as_companion(other, stack, role)

        return Source(stack, companion(self.pairs, "second exposure"), companion(self.references, "reference"))

    def _sources(self) -> list[Source]:
        sources: list[Source] = []
        failure = None
        for file in _evenly(self.files, MOST_TRAINING_FILES):
            try:
                if not any(file.resolve() in source.stack.files[1:] for source in sources):
                    sources.append(self._source(file))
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

    def _claim(self, path: Path | None) -> None:
        if path is not None:
            writing.check_output(path, self.how.overwrite, self.protected)
            if path.resolve() in self._outputs:
                raise InputError(f"{path} is named for two outputs.")
            self._outputs.add(path.resolve())

    def _claim_results(self, output: Path, extra: ResultOptions, like: Stack, keeps_phase: bool) -> None:
        dtype, real = np.dtype(np.complex64 if keeps_phase else np.float32), np.dtype(np.float32)
        for path, held in ((output, self.how.dtype(like, dtype)), (extra.residual, dtype), (extra.error_map, real)):
            self._claim(path)
            if path is not None:
                writing.check_format(path, like, held)
        self._claim(extra.report)


@contextmanager
def _saving_if_interrupted(fit: Fit, save_to: Path | None, beside: Path) -> Iterator[None]:
    try:
        yield
    except KeyboardInterrupt:
        # Before the first check the best weights are still the starting ones.
        if fit.denoiser is not None and any(point.step for point in fit.denoiser.description.history):
            names = (beside.with_name(f"{beside.stem}.interrupted{n or ''}.safetensors") for n in itertools.count())
            path = save_to or next(name for name in names if not name.exists())
            fit.denoiser.save(path)
            say(f"The best model so far is saved as {path}")
        raise


def _evenly(items: Sequence[Any], most: int) -> list[Any]:
    return list(items[:: math.ceil(len(items) / most)])
