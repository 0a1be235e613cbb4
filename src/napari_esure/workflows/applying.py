"""How the results of a run are made and written."""

import math
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np

from napari_esure.analysis.merging import merged_if_asked
from napari_esure.analysis.survey import Auxiliary
from napari_esure.data.stack import Stack
from napari_esure.denoiser import Denoiser
from napari_esure.events import Notice, Work
from napari_esure.inference.outcome import Outcome, restoring
from napari_esure.inference.restoration import Restoration
from napari_esure.io import writing
from napari_esure.io.guard import Output
from napari_esure.io.inputs import Region, noise_recording
from napari_esure.io.reading import open_stack
from napari_esure.settings import NoiseSettings

MOST_KEPT = 30_000_000  # values, 120 MB; a result this small is kept, so that it is computed only once
FEWEST_COUNTS = 2  # of noise; with less, the 0.29 that rounding adds is as large as the error that is left


@dataclass(frozen=True)
class Applying:
    """`as_in_training` treats second exposures and repeats as the model's training did, as `denoise` does."""

    noise: NoiseSettings = field(default_factory=NoiseSettings)
    noise_from: Path | None = None
    noise_region: Region | None = None
    passes: int | None = None
    same_dtype: bool = False
    as_in_training: bool = False

    @property
    def inputs(self) -> tuple[Path, ...]:
        return () if self.noise_from is None else open_stack(self.noise_from).files

    def dtype(self, stack: Stack, result: np.dtype[Any]) -> np.dtype[Any]:
        """A despeckled complex image is an intensity, whatever the input's type was."""
        stored = stack.extras.get("dtype", stack.dtype)
        return stored if self.same_dtype and (stored.kind == "c") == (result.kind == "c") else result

    def recording(self, stack: Stack) -> Stack | None:
        return noise_recording(stack, self.noise_from, self.noise_region)

    def prepare(self, denoiser: Denoiser, stack: Stack, pair: Stack | None = None) -> Work[Restoration]:
        auxiliary = Auxiliary(recording=self.recording(stack))
        if self.as_in_training:
            settings = denoiser.description.settings
            stack, auxiliary = yield from merged_if_asked(stack, settings, pair, auxiliary.recording)
        return (yield from denoiser.prepare(stack, self.noise, auxiliary, self.passes))

    def restoring(self, restoration: Restoration, output: Output) -> Work[Outcome]:
        dtype = self.dtype(restoration.stack, restoration.dtype)
        if dtype.kind in "iu" and any(0 < survey.noise[0].sigma < FEWEST_COUNTS for survey in restoration.surveys):
            text = f"with noise of under {FEWEST_COUNTS} counts, rounding to integers spoils the result. Use float32."
            yield Notice(f"{output.path.name}: {text}", True)

        def store(result: Stack) -> Work[Stack]:
            result = (yield from writing.in_memory(result)) if math.prod(result.shape) <= MOST_KEPT else result
            yield from writing.saving(output, result, dtype)
            return result

        outcome = yield from restoring(restoration, store)
        return (
            replace(outcome, error=outcome.error.after_rounding()) if outcome.error and dtype.kind in "iu" else outcome
        )
