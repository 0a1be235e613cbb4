"""How the results of a run are made and written."""

import math
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np

from napari_esure.analysis.auxiliary import AuxiliaryInputs
from napari_esure.analysis.calibration import Calibration, CalibrationImages
from napari_esure.analysis.merging import merge_if_asked
from napari_esure.data.array_types import Array
from napari_esure.data.stack import Stack
from napari_esure.denoiser import Denoiser
from napari_esure.events import Notice, Task
from napari_esure.io import writing
from napari_esure.io.guard import Output
from napari_esure.io.inputs import Region
from napari_esure.io.reading import open_stack
from napari_esure.quality.verdict import MIN_COUNTS
from napari_esure.results.options import OutputOptions
from napari_esure.results.outcome import Outcome, restore_and_assess
from napari_esure.results.restoration import Restoration
from napari_esure.settings import NoiseSettings, as_options, option_words
from napari_esure.workflows.journal import contents

MAX_KEPT = 30_000_000  # values, 120 MB; a result this small is kept, so that it is computed only once


@dataclass(frozen=True)
class ApplyOptions:
    """`as_in_training` treats second exposures and repeats as the model's training did, as `denoise` does."""

    noise: NoiseSettings = field(default_factory=NoiseSettings)
    calibration: CalibrationImages[Path] = field(default_factory=CalibrationImages)
    noise_region: Region | None = None
    output: OutputOptions = field(default_factory=OutputOptions)
    as_in_training: bool = False

    @property
    def inputs(self) -> tuple[Path, ...]:
        return tuple(file for path in self.calibration.given().values() for file in open_stack(path).files)

    def calibration_options(self) -> list[str]:
        """Return the command-line options that calibrate the noise, with checksums in place of their files."""
        checksums = self.calibration.map(lambda path: contents(open_stack(path).files))
        return option_words({**checksums.given(), "noise_region": self.noise_region})

    def options(self) -> list[str]:
        """Return the command-line options that give it."""
        return [*as_options(self.noise), *self.calibration_options(), *self.output.as_options()]

    def open_calibration(self, stack: Stack) -> Calibration:
        return self.calibration.open_for(stack, self.noise_region)

    def prepare(self, denoiser: Denoiser, stack: Stack, pair: Stack | None = None) -> Task[Restoration]:
        auxiliary = AuxiliaryInputs(calibration=self.open_calibration(stack))
        if self.as_in_training:
            settings = denoiser.description.settings
            stack, auxiliary = yield from merge_if_asked(stack, settings, pair, auxiliary.calibration)
        return (yield from denoiser.prepare(stack, self.noise, auxiliary, self.output.passes, self.output.strength))

    def write_result(
        self,
        restoration: Restoration,
        output: Output,
        residual: Output | None = None,
        effort: float = 1.0,
        computed: Array | None = None,
    ) -> Task[Outcome]:
        """Write a result and any residual, and assess it at some `effort`. Its pixels may be `computed` already."""
        dtype = self.output.choose_dtype(restoration.stack, restoration.dtype)
        if dtype.kind in "iu" and any(0 < analysis.noise[0].sigma < MIN_COUNTS for analysis in restoration.analyses):
            text = f"with noise of under {MIN_COUNTS} counts, rounding to integers spoils the result. Use float32."
            yield Notice(f"{output.path.name}: {text}", True)

        def store(_: Restoration) -> Task[Stack]:
            result = restoration.result()
            kept = computed
            with ExitStack() as files:
                removed = None
                if residual is not None:
                    removed = files.enter_context(
                        writing.create_output(residual, restoration.residual(result), result.dtype)
                    )
                if kept is None and math.prod(result.shape) > MAX_KEPT:
                    yield from restoration.write(
                        files.enter_context(writing.create_output(output, result, dtype)), removed
                    )
                    return result
                if kept is None:
                    kept = np.empty(result.shape, result.dtype)
                    yield from restoration.write(kept, removed)
                result = replace(result, data=kept)
                yield from writing.save_stack(output, result, dtype)
                return result

        return replace((yield from restore_and_assess(restoration, store, effort)), is_rounded=dtype.kind in "iu")
