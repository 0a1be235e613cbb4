"""A trained model, as users hold it."""

from __future__ import annotations

import copy
from collections.abc import Sequence
from dataclasses import dataclass, replace
from os import PathLike
from pathlib import Path
from typing import Any, Unpack

import numpy as np
import torch

from napari_esure.analysis.auxiliary import NO_AUXILIARY_INPUTS, AuxiliaryInputs
from napari_esure.analysis.calibration import CalibrationImages
from napari_esure.analysis.pipeline import analyse_stack
from napari_esure.analysis.remarks import SIGMA_TOLERANCE
from napari_esure.analysis.result import ChannelAnalysis
from napari_esure.analysis.splitting import has_own_noises
from napari_esure.data.encodings import ENCODINGS, Colour, Encoding
from napari_esure.data.stack import Stack
from napari_esure.errors import InputError
from napari_esure.events import Notice, Task
from napari_esure.io.guard import Guard, Output
from napari_esure.io.inputs import Image, as_stack, reading_notices
from napari_esure.keywords import NoiseKeywords
from napari_esure.networks import model_file
from napari_esure.networks.devices import choose_device, default_torch_state
from napari_esure.networks.model import Model
from napari_esure.networks.model_file import SavedModel
from napari_esure.networks.model_header import Description, TrainingNoise
from napari_esure.networks.optimism import NO_OPTIMISM, Optimism
from napari_esure.noise.estimation.overrides import agree
from napari_esure.notebook import run, wrap_like
from napari_esure.optimisation.costs import estimate_cpu_seconds
from napari_esure.quality.assessment import combine_errors
from napari_esure.quality.error import ErrorEstimate
from napari_esure.results.options import OutputOptions
from napari_esure.results.outcome import restore_and_assess
from napari_esure.results.restoration import Restoration, choose_passes
from napari_esure.settings import METHODS, NoiseSettings

SAME_NOISE = 0.05  # sigmas this close count as the same
SAME_DATA = 1e-5  # allows for a copy in float32


@dataclass(frozen=True)
class Denoiser:
    """A trained model, made by `train` or `Denoiser.load`.

    Attributes
    ----------
    description
        How it was trained: ``settings``, ``method``, ``steps``, ``seconds``, ``history`` and the noise that it saw.

    Examples
    --------
    >>> import tempfile, numpy as np, napari_esure as ne
    >>> first, second = np.random.default_rng(0).normal(100, 10, (2, 64, 64))
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     ne.train(first, steps=2).save(f"{folder}/model.safetensors")
    ...     denoiser = Denoiser.load(f"{folder}/model.safetensors")
    >>> bool(denoiser.apply(second).std() < 3)
    True
    >>> denoiser.apply_lazily(second).data[:2, :3].shape
    (2, 3)
    >>> error = denoiser.estimate_error(second)
    >>> error is None or error.low < error.value < error.high
    True
    """

    model: Model
    description: Description
    trained_on: tuple[Path, ...] = ()  # the files that training read, if it was in this process
    saved: SavedModel | None = None

    def __repr__(self) -> str:
        about = self.description
        training = f"{METHODS[about.method]}, {about.steps} steps"
        return f"<Denoiser for {self.encoding.name} images ({training}) on {self.device}>"

    @classmethod
    @default_torch_state()
    def load(cls, path: str | PathLike[str], *, device: str = "auto") -> Denoiser:
        """Open a model file of any release. Nothing in it is executed.

        Parameters
        ----------
        path : path
        device : str, optional
            ``"auto"``, ``"cpu"``, ``"mps"``, ``"cuda"`` or ``"cuda:N"``.

        Returns
        -------
        denoiser : Denoiser
        """
        model, description, saved = model_file.load(Path(path))
        return cls(model.to(choose_device(device)), description, saved=saved)

    def save(self, path: str | PathLike[str]) -> None:
        """Write one safetensors file at `path`. An existing file is replaced, unless training read it."""
        self.write(Guard(self.trained_on, overwrite=True).claim(Path(path)))

    @default_torch_state()
    def apply(
        self,
        image: Image,
        *,
        axes: str | None = None,
        noise_from: Image | None = None,
        dark: Image | None = None,
        noise_map: Image | None = None,
        passes: int | None = None,
        strength: float = 1.0,
        shifts: str | PathLike[str] | None = None,
        progress: bool = True,
        **settings: Unpack[NoiseKeywords],
    ) -> Any:
        """Restore an image, which may be brighter or noisier than the training data but is of their kind.

        Parameters
        ----------
        image, axes, noise_from, dark, noise_map, passes, strength, shifts, progress
            As for `denoise`.
        **settings
            Fields of `NoiseSettings`. By default the noise is measured on the image.

        Returns
        -------
        restored : ndarray or DataArray
            As from `denoise`.
        """
        stack = as_stack(image, axes)
        calibration = CalibrationImages(noise_from, dark, noise_map)
        output = OutputOptions(passes=passes, strength=strength)
        preparing = self.prepare_as_told(stack, NoiseSettings(**settings), calibration, output)
        restoration = run(preparing, progress=progress)
        result = run(compute_result(restoration, shifts, effort=0), progress=progress)
        return wrap_like(image, stack, result)

    @default_torch_state()
    def apply_lazily(
        self,
        image: Image,
        *,
        axes: str | None = None,
        noise_from: Image | None = None,
        dark: Image | None = None,
        noise_map: Image | None = None,
        passes: int | None = None,
        strength: float = 1.0,
        progress: bool = True,
        **settings: Unpack[NoiseKeywords],
    ) -> Stack:
        """As `apply`, for a result larger than memory.

        Returns
        -------
        restored : Stack
            With the image's calibration. It is computed where it is read, or as `write_stack` saves it.
        """
        stack = as_stack(image, axes)
        calibration = CalibrationImages(noise_from, dark, noise_map)
        output = OutputOptions(passes=passes, strength=strength)
        preparing = self.prepare_as_told(stack, NoiseSettings(**settings), calibration, output)
        restoration = run(preparing, progress=progress)
        return restoration.result()

    @default_torch_state()
    def estimate_error(
        self,
        image: Image,
        *,
        axes: str | None = None,
        noise_from: Image | None = None,
        dark: Image | None = None,
        noise_map: Image | None = None,
        passes: int | None = None,
        strength: float = 1.0,
        progress: bool = True,
        **settings: Unpack[NoiseKeywords],
    ) -> ErrorEstimate | None:
        """The error of what `apply` returns, given the same parameters. It holds if the noise model does.

        Returns
        -------
        error : ErrorEstimate or None
            The RMSE (``value``) and its 95% interval (``low``, ``high``); None where no useful estimate exists.
        """
        stack = as_stack(image, axes)
        calibration = CalibrationImages(noise_from, dark, noise_map)
        output = OutputOptions(passes=passes, strength=strength)
        preparing = self.prepare_as_told(stack, NoiseSettings(**settings), calibration, output)
        restoration = run(preparing, progress=progress)
        assessments = run(restoration.assess(), progress=progress)
        return combine_errors(assessments, strength)

    @property
    def inputs(self) -> tuple[Path, ...]:
        if self.saved is None:
            return self.trained_on
        return (*self.trained_on, self.saved.path)

    @property
    def device(self) -> torch.device:
        return next(self.model.parameters()).device

    @property
    def encoding(self) -> Encoding:
        return ENCODINGS[self.description.calibrations[0].encoding]

    @property
    def fingerprint(self) -> str:
        return model_file.fingerprint(self.model, self.description)

    def write(self, output: Output) -> Denoiser:
        """Save it, and return the same model with a note of its file, which the records of its results name."""
        content = model_file.encode(self.model, self.description)
        output.write_bytes(content)
        return replace(self, saved=SavedModel(output.path.absolute(), model_file.sha256_of(content)))

    def on_device(self, name: str, pixels: int, passes: int | None, has_context: bool = False) -> Denoiser:
        """Return the same model on a device, which for "auto" suits restoring so many pixels."""
        seconds = estimate_cpu_seconds(
            self.model.network, has_context, pixels * (passes or choose_passes(max(pixels, 1)))
        )
        device = choose_device(name, seconds)
        return self if device == self.device else replace(self, model=copy.deepcopy(self.model).to(device))

    def on_device_for(self, name: str, stacks: Sequence[Stack], passes: int | None = None) -> Denoiser:
        """Return the same model on a device, which for "auto" suits restoring these stacks."""
        has_context = any(max(stack.size("T"), stack.size("Z")) > 1 for stack in stacks)
        return self.on_device(name, sum(stack.pixels for stack in stacks), passes, has_context)

    def restoration(
        self,
        analyses: Sequence[ChannelAnalysis],
        passes: int | None,
        strength: float,
        optimism: Optimism,
        other_inputs: Sequence[Path] = (),
    ) -> Restoration:
        """Set the model to work on the channels of a stack whose noise has been measured."""
        return Restoration(
            self.model,
            self.description,
            analyses,
            passes=passes or choose_passes(analyses[0].channel.stack.pixels),
            optimism=optimism,
            inputs=(*self.inputs, *other_inputs),
            strength=strength,
            saved_model=self.saved,
        )

    def prepare_as_told(
        self, stack: Stack, settings: NoiseSettings, calibration: CalibrationImages[Image], output: OutputOptions
    ) -> Task[Restoration]:
        """Open the calibration images that a public function was given, and `prepare` the stack with them."""
        auxiliary = AuxiliaryInputs(calibration=calibration.open_for(stack))
        return self.prepare(stack, settings, auxiliary, output.passes, output.strength)

    def prepare(
        self,
        stack: Stack,
        settings: NoiseSettings | None = None,
        auxiliary: AuxiliaryInputs = NO_AUXILIARY_INPUTS,
        passes: int | None = None,
        strength: float = 1.0,
    ) -> Task[Restoration]:
        """Measure a stack's noise, ready to restore it."""
        yield from reading_notices(stack)
        trained, settings = self.description.settings, settings or NoiseSettings()
        told = auxiliary.calibration.noise is not None or settings.has_parameters
        settings = trained.for_other_data(settings)
        if not (auxiliary.repeats or trained.merge):
            auxiliary = replace(auxiliary, repeats=trained.repeats, for_training=False)
        analyses = yield from analyse_stack(stack, settings, auxiliary, joint=self.encoding == Colour())
        for analysis in analyses:
            yield from analysis.announce()
            if analysis.channel.encoding.components != self.model.components:
                raise InputError(
                    f"The model was trained on {self.encoding.name} images, but {stack.name} is "
                    f"{analysis.channel.encoding.name}. Train a model on it."
                )
            if self.encoding == Colour() and not has_own_noises(analysis.channel) and not trained.blind:
                if not analysis.is_noisy:
                    raise InputError(
                        f"A colour of {stack.name} is empty, which an RGB model cannot restore. Train a model on it."
                    )
                yield Notice(
                    f"The colours of {stack.name} share their noise, which this model leaves in. Train on it.", True
                )
        if not told:
            analyses = yield from adopt_training_noise(analyses, self.description.calibrations)
        is_seen = _is_training_data(analyses[0], self.description.calibrations[0])
        optimism = self.description.optimism if is_seen else NO_OPTIMISM
        return self.restoration(analyses, passes, strength, optimism, auxiliary.calibration.inputs)


def compute_result(restoration: Restoration, shifts: str | PathLike[str] | None, effort: float = 1.0) -> Task[Stack]:
    """Return the result in memory, for the library. Its assessment, at this `effort`, serves only for warnings."""
    if shifts is not None:
        guard = Guard([*restoration.stack.inputs, *restoration.inputs], overwrite=True)
        yield from restoration.write_shifts(guard.claim(Path(shifts)))
    return (yield from restore_and_assess(restoration, effort=effort)).result


def _is_training_data(analysis: ChannelAnalysis, training: TrainingNoise) -> bool:
    """These two figures depend on every sampled pixel, and on no second exposure or figure that was given."""
    now, then = ((model.level, model.sigma_mad) for model in (analysis.measured[0], training.measured[0]))
    return np.allclose(now, then, SAME_DATA, 0)


def adopt_training_noise(
    analyses: Sequence[ChannelAnalysis], calibrations: Sequence[TrainingNoise]
) -> Task[list[ChannelAnalysis]]:
    """Data with the training's noise get the training's noise model, so that like images are treated alike."""
    adapted = []
    for number, analysis in enumerate(analyses):
        tolerance = SAME_NOISE + 2 * analysis.measured[0].uncertainty * (analysis.channel.pixels < 10_000)
        expected = calibrations[min(number, len(calibrations) - 1)]
        pairs = zip(expected.measured, analysis.measured, strict=False)
        is_same = expected.noise[0].shares_batch_with(analysis.noise[0]) and _is_training_data(analysis, expected)
        if (is_same and analysis.is_noisy) or all(agree(a, b, tolerance) for a, b in pairs):
            both = zip(expected.noise, analysis.noise, strict=True)
            analysis = replace(analysis, noise=tuple(model.near(own.level) for model, own in both))
        elif analysis.is_noisy and not agree(expected.measured[0], analysis.measured[0], SIGMA_TOLERANCE):
            yield Notice(
                f"{analysis.title} has {analysis.noise[0]}, where training had {expected.noise[0]}; the model adapts to it."
            )
        adapted.append(analysis)
    return adapted
