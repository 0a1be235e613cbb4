"""The `Denoiser`: a trained model as users hold it, which they can save, load and apply to other images.

Applying it takes two steps. `Denoiser.prepare` analyses the noise of the new image, since the network is told the noise
level, and returns a `Restoration`. The restoration runs the network, either on the whole image at once, or lazily on
whichever part of the result is read. A method that returns a `Task` is a generator of progress events (see
`events.py`), and does nothing until it is run.

Here ``calibration`` means images that describe the detector, such as dark frames. ``description.calibrations`` is
something else: the noise that each channel had in training. σ is the standard deviation of the noise.
"""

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
from napari_esure.analysis.joint.pipeline import analyse_for_denoising
from napari_esure.analysis.joint.result import JointAnalysis
from napari_esure.analysis.remarks import SIGMA_TOLERANCE
from napari_esure.analysis.result import ChannelAnalysis
from napari_esure.analysis.splitting import has_independent_colour_noise
from napari_esure.data.encodings import ENCODINGS, Colour, Encoding
from napari_esure.data.stack import Stack
from napari_esure.errors import InputError
from napari_esure.events import Notice, Task
from napari_esure.io.guard import Guard, Output
from napari_esure.io.inputs import Image, announce_reading, as_stack
from napari_esure.keywords import NoiseKeywords
from napari_esure.networks import model_file
from napari_esure.networks.devices import choose_device, default_torch_state
from napari_esure.networks.model import Model
from napari_esure.networks.model_file import SavedModel
from napari_esure.networks.model_header import Description, TrainingNoise
from napari_esure.networks.optimism import NO_OPTIMISM, Optimism
from napari_esure.noise.estimation.overrides import models_agree
from napari_esure.notebook import run_with_bar, wrap_like
from napari_esure.optimisation.costs import estimate_cpu_seconds
from napari_esure.quality.assessment import combine_errors
from napari_esure.quality.error import ErrorEstimate
from napari_esure.results.joint import JointRestoration
from napari_esure.results.options import OutputOptions
from napari_esure.results.outcome import restore_and_assess
from napari_esure.results.restoration import Restoration, choose_passes
from napari_esure.settings import METHOD_NAMES, MIN_JOINED_CHANNELS, NoiseSettings

# An image is given the noise model from training if its own σ agrees with the σ in training within this fraction.
# These three values are judgements. With a wider tolerance, more images are treated alike, by a less exact model.
SAME_NOISE_TOLERANCE = 0.05
# A channel with fewer pixels than this has an uncertain σ, so the tolerance is widened for it.
SMALL_CHANNEL_PIXELS = 10_000
SMALL_CHANNEL_STANDARD_ERRORS = 2  # the tolerance is widened by this many standard errors of σ
# An image is taken to be the training image if its statistics agree within this relative tolerance.
SAME_DATA_TOLERANCE = 1e-5  # it allows for the rounding in a float32 copy


@dataclass(frozen=True)
class Denoiser:
    """A trained model, made by `train` or `Denoiser.load`.

    Attributes
    ----------
    model
        The torch module.
    description
        How it was trained: ``settings``, ``method``, ``steps``, ``seconds``, ``history`` and the noise that it saw.
    trained_on
        The files that training read, if the training ran in this process. Saving the model never replaces them.
    saved
        The path and the checksum of the model's file, if it has one.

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
    trained_on: tuple[Path, ...] = ()
    saved: SavedModel | None = None

    def __repr__(self) -> str:
        training = f"{METHOD_NAMES[self.description.method]}, {self.description.steps} steps"
        return f"<Denoiser for {self.encoding.name} images ({training}) on {self.device}>"

    @classmethod
    @default_torch_state()
    def load(cls, path: str | PathLike[str], *, device: str = "auto") -> Denoiser:
        """Open a model file of any release. Nothing in it is executed.

        Parameters
        ----------
        path : path
            The model's safetensors file.
        device : str, optional
            ``"auto"``, ``"cpu"``, ``"mps"``, ``"cuda"`` or ``"cuda:N"``.

        Returns
        -------
        denoiser : Denoiser
            The model, on that device.
        """
        model, description, saved = model_file.load(Path(path))
        return cls(model.to(choose_device(device)), description, saved=saved)

    def save(self, path: str | PathLike[str]) -> None:
        """Write one safetensors file at `path`. An existing file is replaced, unless it holds training data."""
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
        """Restore an image, which may be brighter or noisier than the training data but must be of the same kind.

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
        preparation = self.open_and_prepare(stack, NoiseSettings(**settings), calibration, output)
        restoration = run_with_bar(preparation, progress=progress)
        # An effort of 0 skips the estimate of the error, which is not returned.
        result = run_with_bar(compute_result(restoration, shifts, effort=0), progress=progress)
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
        """Restore an image as `apply` does, for a result that is larger than memory.

        Returns
        -------
        restored : Stack
            It has the image's axes and scale. Its pixels are computed only when they are read, or saved by
            `write_stack`.
        """
        stack = as_stack(image, axes)
        calibration = CalibrationImages(noise_from, dark, noise_map)
        output = OutputOptions(passes=passes, strength=strength)
        preparation = self.open_and_prepare(stack, NoiseSettings(**settings), calibration, output)
        restoration = run_with_bar(preparation, progress=progress)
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
        """Estimate the error of what `apply` returns, given the same parameters.

        The estimate is valid only if the noise model fits the image.

        Returns
        -------
        error : ErrorEstimate or None
            The RMSE (``value``) and its 95% interval (``low``, ``high``); None where no useful estimate exists.
        """
        stack = as_stack(image, axes)
        calibration = CalibrationImages(noise_from, dark, noise_map)
        output = OutputOptions(passes=passes, strength=strength)
        preparation = self.open_and_prepare(stack, NoiseSettings(**settings), calibration, output)
        restoration = run_with_bar(preparation, progress=progress)
        assessments = run_with_bar(restoration.assess(), progress=progress)
        return combine_errors(assessments, strength)

    @property
    def inputs(self) -> tuple[Path, ...]:
        """The files that the model comes from, which no result may replace."""
        if self.saved is None:
            return self.trained_on
        return (*self.trained_on, self.saved.path)

    @property
    def device(self) -> torch.device:
        """The device that holds the weights."""
        return next(self.model.parameters()).device

    @property
    def encoding(self) -> Encoding:
        """The kind of pixel that the model was trained on, such as grey, RGB or complex."""
        return ENCODINGS[self.description.calibrations[0].encoding]

    @property
    def fingerprint(self) -> str:
        """A checksum of the model, which is the same before saving and after loading."""
        return model_file.compute_fingerprint(self.model, self.description)

    def write(self, output: Output) -> Denoiser:
        """Save the model, and return a copy whose `saved` names the file, for the metadata of its results."""
        content = model_file.encode(self.model, self.description)
        output.write_bytes(content)
        return replace(self, saved=SavedModel(output.path.absolute(), model_file.compute_sha256(content)))

    def to_device(self, name: str, pixels: int, passes: int | None, has_context: bool = False) -> Denoiser:
        """Return the same model on the named device.

        For "auto", the device is chosen by the size of the job: `pixels` to restore, in `passes` orientations (None for
        the default number), and with neighbouring planes as input if `has_context`.
        """
        passes = passes or choose_passes(max(pixels, 1))
        cpu_seconds = estimate_cpu_seconds(self.model.network, has_context, pixels * passes)
        device = choose_device(name, cpu_seconds)
        if device == self.device:
            return self
        return replace(self, model=copy.deepcopy(self.model).to(device))

    def to_device_for(self, name: str, stacks: Sequence[Stack], passes: int | None = None) -> Denoiser:
        """Return the same model on the named device. For "auto", the size of these stacks decides the device."""
        has_context = any(max(stack.size("T"), stack.size("Z")) > 1 for stack in stacks)
        return self.to_device(name, sum(stack.pixels for stack in stacks), passes, has_context)

    def restoration(
        self,
        analyses: Sequence[ChannelAnalysis],
        passes: int | None,
        strength: float,
        optimism: Optimism,
        other_inputs: Sequence[Path] = (),
    ) -> Restoration:
        """Return a restoration by this model, for channels whose noise has been analysed already.

        `optimism` is the amount by which the error estimate is too low on these data, if the model was trained on them.
        `other_inputs` are further files that the result must not replace. `passes` and `strength` are as for `denoise`.
        """
        kind: type[Restoration] = JointRestoration if isinstance(analyses[0], JointAnalysis) else Restoration
        return kind(
            self.model,
            self.description,
            analyses,
            passes=passes or choose_passes(analyses[0].channel.stack.pixels),
            optimism=optimism,
            inputs=(*self.inputs, *other_inputs),
            strength=strength,
            saved_model=self.saved,
        )

    def open_and_prepare(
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
        """Analyse a stack's noise, check that the model suits it, and return a restoration that is ready to run.

        Parameters
        ----------
        stack : Stack
            The image to restore.
        settings : NoiseSettings, optional
            What the user says of this stack's noise. What is left unsaid is taken from the settings of the training.
        auxiliary : AuxiliaryInputs, optional
            Calibration images, and any axis of repeated exposures.
        passes, strength
            As for `denoise`.
        """
        yield from announce_reading(stack)
        training_settings = self.description.settings
        settings = settings or NoiseSettings()
        is_noise_given = auxiliary.calibration.noise is not None or settings.has_parameters
        is_joint_remembered = settings.joint == "auto" and training_settings.joint != "none"
        settings = training_settings.for_other_data(settings)
        if is_joint_remembered and stack.size(settings.joint) < MIN_JOINED_CHANNELS:
            settings = replace(settings, joint="auto")  # so that a model never mixes a few stains unasked
        if not (auxiliary.repeats or training_settings.merge):
            # An axis that held repeated exposures in training is taken to hold them here too, if it can.
            auxiliary = replace(auxiliary, repeats=training_settings.repeats, for_training=False)

        # Red, green and blue are analysed as one channel only for a model that was trained on them together.
        analyses = yield from analyse_for_denoising(stack, settings, auxiliary, joins_colours=self.encoding == Colour())
        for analysis in analyses:
            yield from analysis.announce()
            yield from self._check_suits(analysis, stack.name)
        if not is_noise_given:
            analyses = yield from adopt_training_noise(analyses, self.description.calibrations)

        # The error estimate is too low on pixels that the model was fitted to. That bias is its optimism, and is
        # corrected only for the training data.
        is_training_data = _is_training_data(analyses[0], self.description.calibrations[0])
        optimism = self.description.optimism if is_training_data else NO_OPTIMISM
        return self.restoration(analyses, passes, strength, optimism, auxiliary.calibration.inputs)

    def _check_suits(self, analysis: ChannelAnalysis, name: str) -> Task[None]:
        """Raise an error if the model cannot restore a channel of the named stack, and warn if it would do so badly."""
        if analysis.channel.encoding.components != self.model.components:
            raise InputError(
                f"The model was trained on {self.encoding.name} images, but {name} is "
                f"{analysis.channel.encoding.name}. Train a model on it."
            )
        if (
            self.encoding == Colour()
            and not has_independent_colour_noise(analysis.channel)
            and not self.description.settings.blind
        ):
            if not analysis.is_noisy:
                raise InputError(
                    f"A colour of {name} is empty, which an RGB model cannot restore. Train a model on it."
                )
            yield Notice(
                f"The colours of {name} share their noise, which this model leaves in. Train on it.", warning=True
            )


def compute_result(restoration: Restoration, shifts: str | PathLike[str] | None, effort: float = 1.0) -> Task[Stack]:
    """Run a restoration for the library, and return the result in memory.

    A movie's motion is written to `shifts`, if that is given. The result's quality is assessed only for the sake of
    warnings, and `effort` scales the work that is spent on the assessment. At 0, the error is not estimated.
    """
    if shifts is not None:
        guard = Guard([*restoration.stack.inputs, *restoration.inputs], overwrite=True)
        yield from restoration.write_shifts(guard.claim(Path(shifts)))
    outcome = yield from restore_and_assess(restoration, effort=effort)
    return outcome.result


def _is_training_data(analysis: ChannelAnalysis, training: TrainingNoise) -> bool:
    """Return whether a channel is the very one that the model was trained on.

    Its typical brightness (`level`) and its σ, estimated from the median absolute deviation (MAD) of wavelet
    coefficients, serve as a fingerprint. They depend on every sampled pixel, but not on a second exposure or on any
    setting.
    """
    now = analysis.measured[0]
    in_training = training.measured[0]
    return np.allclose(
        (now.level, now.sigma_mad), (in_training.level, in_training.sigma_mad), rtol=SAME_DATA_TOLERANCE, atol=0
    )


def adopt_training_noise(
    analyses: Sequence[ChannelAnalysis], calibrations: Sequence[TrainingNoise]
) -> Task[list[ChannelAnalysis]]:
    """Give the noise model from training to each channel whose own noise agrees with that model.

    Images from one experiment are then treated alike, whatever the scatter of their noise estimates. Any other channel
    keeps its own noise model, with a notice if the difference is large.

    Parameters
    ----------
    analyses : sequence of ChannelAnalysis
        The channels to restore.
    calibrations : sequence of TrainingNoise
        The noise of each channel in training. The last one also stands for any further channels.
    """
    adapted = []
    for number, analysis in enumerate(analyses):
        training = calibrations[min(number, len(calibrations) - 1)]
        if _has_training_noise(analysis, training):
            models = zip(training.noise, analysis.noise, strict=True)
            analysis = replace(analysis, noise=tuple(trained.with_level(own.level) for trained, own in models))
        elif analysis.is_noisy and not models_agree(training.measured[0], analysis.measured[0], SIGMA_TOLERANCE):
            yield Notice(
                f"{analysis.title} has {analysis.noise[0]}, where training had {training.noise[0]}; "
                "the model adapts to it."
            )
        adapted.append(analysis)
    return adapted


def _has_training_noise(analysis: ChannelAnalysis, training: TrainingNoise) -> bool:
    """Return whether a channel is the training data itself, or has noise that was measured to be nearly the same."""
    # Gaussian and Poisson-Gaussian noise count as one family here.
    is_same_family = training.noise[0].shares_batch_with(analysis.noise[0])
    if is_same_family and _is_training_data(analysis, training) and analysis.is_noisy:
        return True
    tolerance = SAME_NOISE_TOLERANCE
    if analysis.channel.pixels < SMALL_CHANNEL_PIXELS:
        tolerance += SMALL_CHANNEL_STANDARD_ERRORS * analysis.measured[0].uncertainty
    models = zip(training.measured, analysis.measured, strict=False)
    return all(models_agree(trained, own, tolerance) for trained, own in models)
