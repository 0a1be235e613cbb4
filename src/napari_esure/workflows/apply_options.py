"""The options with which a run applies a model to its files, and the writing of one result under them.

A `Restoration` is a model that is set up for one stack. An `Output` is a file that a guard has allowed to be written.
"""

import functools
import math
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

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
from napari_esure.quality.verdict import MIN_SIGMA_FOR_INTEGERS
from napari_esure.results.options import OutputOptions
from napari_esure.results.outcome import Outcome, restore_and_assess
from napari_esure.results.restoration import Restoration
from napari_esure.settings import NoiseSettings, as_options, to_option_words
from napari_esure.workflows.journal import hash_inputs

# A result of up to this many values (120 MB of float32) stays in memory, so that assessing it does not restore again.
MAX_IN_MEMORY_VALUES = 30_000_000


@dataclass(frozen=True)
class ApplyOptions:
    """How a model is applied to each file of a run.

    Attributes
    ----------
    noise : NoiseSettings
        What the user has said about the noise.
    calibration : CalibrationImages
        The files of any images that calibrate the noise, such as dark frames.
    noise_region : Region or None
        A part of the image in which the noise is to be measured.
    output : OutputOptions
        The passes, the strength and the type of the result.
    as_in_training : bool
        Whether second exposures and repeats are used, and merged if the model's settings say so, as they were in its
        training. The commands that train set this, and `apply` does not.
    """

    noise: NoiseSettings = field(default_factory=NoiseSettings)
    calibration: CalibrationImages[Path] = field(default_factory=CalibrationImages)
    noise_region: Region | None = None
    output: OutputOptions = field(default_factory=OutputOptions)
    as_in_training: bool = False

    @property
    def inputs(self) -> tuple[Path, ...]:
        """All files of the calibration images."""
        return tuple(file for path in self.calibration.given().values() for file in open_stack(path).files)

    def calibration_as_options(self) -> list[str]:
        """Return the command-line options that calibrate the noise, with checksums in place of their files."""
        checksums = self.calibration.map(lambda path: hash_inputs(open_stack(path).files))
        return to_option_words({**checksums.given(), "noise_region": self.noise_region})

    def as_options(self) -> list[str]:
        """Return the command-line options that ask for the same."""
        return [*as_options(self.noise), *self.calibration_as_options(), *self.output.as_options()]

    def open_calibration(self, stack: Stack) -> Calibration:
        """Open the calibration images for a stack, and cut any noise region out of it."""
        return self.calibration.open_for(stack, self.noise_region)

    def prepare(self, denoiser: Denoiser, stack: Stack, pair: Stack | None = None) -> Task[Restoration]:
        """Analyse the noise of a stack, and set the model up for it.

        `pair` is a second exposure of the same scene. It is used only if `as_in_training` is set.
        """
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
        """Write a result and any residual, and assess it.

        Parameters
        ----------
        restoration : Restoration
            The model, set up for the input.
        output : Output
            The file for the result.
        residual : Output, optional
            The file for what was removed from the input.
        effort : float
            The fraction of the usual sample of pixels on which the error is estimated. With 0 none is estimated.
        computed : ndarray, optional
            The result's pixels, if they have been computed already. A residual is made only while the pixels are
            computed, so do not give both.
        """
        dtype = self.output.choose_dtype(restoration.stack, restoration.dtype)
        is_rounded = dtype.kind in "iu"
        has_faint_noise = any(0 < each.noise[0].sigma < MIN_SIGMA_FOR_INTEGERS for each in restoration.analyses)
        if is_rounded and has_faint_noise:
            yield Notice(
                f"{output.path.name}: with noise of under {MIN_SIGMA_FOR_INTEGERS} counts, "
                "rounding to integers spoils the result. Use float32.",
                warning=True,
            )
        store = functools.partial(_write_files, output=output, residual=residual, dtype=dtype, computed=computed)
        outcome = yield from restore_and_assess(restoration, store, effort)
        return replace(outcome, is_rounded=is_rounded)


def _write_files(
    restoration: Restoration, output: Output, residual: Output | None, dtype: np.dtype[Any], computed: Array | None
) -> Task[Stack]:
    """Write a result and any residual in one pass. Return the result: in memory if it is small, and else lazy."""
    result = restoration.result()
    with ExitStack() as files:
        residual_target = None
        if residual is not None:
            like_residual = restoration.residual(result)  # lazy; only its shape and its metadata are used
            residual_target = files.enter_context(writing.create_output(residual, like_residual, result.dtype))
        if computed is None and math.prod(result.shape) > MAX_IN_MEMORY_VALUES:
            result_target = files.enter_context(writing.create_output(output, result, dtype))
            yield from restoration.write(result_target, residual_target)
            return result
        if computed is None:
            computed = np.empty(result.shape, result.dtype)
            yield from restoration.write(computed, residual_target)
        result = replace(result, data=computed)
        yield from writing.save_stack(output, result, dtype)
        return result
