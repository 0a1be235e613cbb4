"""Estimate the noise of an image without training a network. This is the public function `estimate_noise`.

There are two estimates. `measure_mad` gives the classical one at once: the standard deviation σ from the median
absolute deviation (MAD) of wavelet coefficients. `measure_noise` runs the full analysis of `pipeline`, and reports it.
"""

from dataclasses import dataclass, field
from typing import Any, Unpack

from napari_esure.analysis.auxiliary import NO_AUXILIARY_INPUTS, AuxiliaryInputs
from napari_esure.analysis.calibration import Calibration
from napari_esure.analysis.pipeline import analyse_stack
from napari_esure.analysis.result import ChannelAnalysis
from napari_esure.analysis.sample import Sample
from napari_esure.data.array_types import Array
from napari_esure.data.channel import separate_channels
from napari_esure.data.planes import make_outlier_map, make_value_map
from napari_esure.data.stack import Stack
from napari_esure.events import Task, run_task
from napari_esure.io.inputs import Image, announce_reading, as_companion, as_stack
from napari_esure.keywords import NoiseKeywords
from napari_esure.noise.estimation.mad import sigma_mad
from napari_esure.noise.model import NoiseModel
from napari_esure.settings import NoiseSettings


@dataclass(frozen=True)
class MadEstimate:
    """Each channel's name and wavelet MAD σ, which need no torch and so can be shown at once."""

    names: tuple[str, ...]
    sigmas: tuple[float, ...]

    def __str__(self) -> str:
        phrases = [
            f"{sigma:.3g} in {name}" if name else f"{sigma:.3g}"
            for name, sigma in zip(self.names, self.sigmas, strict=True)
        ]
        return f"Wavelet MAD σ = {', '.join(phrases)}."


def measure_mad(stack: Stack) -> MadEstimate:
    """Measure the wavelet MAD σ in a sample of each channel, as it was recorded."""
    channels = separate_channels(stack)
    sigmas = []
    for channel in channels:
        planes = [plane for window in Sample.from_channel(channel).windows for plane in window]
        sigmas.append(sigma_mad(planes) if planes else 0.0)
    return MadEstimate(tuple(channel.name for channel in channels), tuple(sigmas))


@dataclass(frozen=True)
class NoiseEstimate:
    """What `estimate_noise` found.

    Attributes
    ----------
    channels : tuple of NoiseModel
        The noise model of each channel. Red, green and blue have one each, and so does each run of planes whose noise
        differs from the rest.
    names : tuple of str
        The name of the channel, colour or run of planes that each model describes.
    advice : str
        A sentence on which training method suits the data.
    findings : tuple of tuples of str
        For each channel, what was found besides its noise model: outliers, patterns, a ripple, a map of sigma.
    """

    channels: tuple[NoiseModel, ...]
    names: tuple[str, ...]
    advice: str
    findings: tuple[tuple[str, ...], ...] = ()
    _analyses: tuple[ChannelAnalysis, ...] = field(default=(), repr=False, compare=False)

    def __str__(self) -> str:
        lines = []
        for name, model, findings in zip(self.names, self.channels, self.findings, strict=True):
            heading = f"{name}: {model}" if name else f"{model}"
            lines.append("; ".join([heading, f"wavelet MAD σ = {model.sigma_mad:.3g}", *findings]))
        return "\n".join([*lines, self.advice])

    def __repr__(self) -> str:
        return str(self)

    def sigma_map(self) -> Stack:
        """Return σ at each pixel, for a channel's mean brightness, as a stack that is computed where it is read."""
        analyses = self._analyses
        return make_value_map(
            [analysis.channel for analysis in analyses], lambda number, index, box: analyses[number].sigmas(box)
        )

    def outliers(self) -> Stack:
        """Return a stack that is 1 at the hot, dead and struck pixels and 0 elsewhere, computed where it is read."""
        return make_outlier_map([analysis.channel for analysis in self._analyses])

    def shifts(self) -> Array | None:
        """Return a movie's motion in pixels, along Y and X for each plane, or None if there is none."""
        motion = self._analyses[0].motion
        return motion.shifts if motion else None

    def as_json(self) -> dict[str, Any]:
        """Return the estimate as a dictionary that can be written as JSON."""
        described = zip(self.names, self.channels, self.findings, strict=True)
        channels = [{"name": name, **_as_json(model), "findings": found} for name, model, found in described]
        return {"channels": channels, "advice": self.advice}


def _as_json(model: NoiseModel) -> dict[str, Any]:
    """Describe a model with the same keys for every kind of noise. A parameter that it lacks is None."""
    parameters = model.list_parameters()
    return {
        "model": model.model,
        "sigma_mad": model.sigma_mad,
        "sigma": model.sigma,
        **{name: parameters.get(name) for name in ("gain", "intercept", "skew", "read_noise", "looks")},
        "correlation": model.correlation,
        "row_sigma": model.row_sigma,
        "column_sigma": model.column_sigma,
        "uncertainty": model.uncertainty,
        "spectrum": {name: values.round(3).tolist() for name, values in model.spectrum_by_axis().items()},
    }


def measure_noise(
    stack: Stack, settings: NoiseSettings, auxiliary: AuxiliaryInputs = NO_AUXILIARY_INPUTS
) -> Task[NoiseEstimate]:
    """Analyse an open stack, yielding progress and notices, and return what was found of its noise."""
    yield from announce_reading(stack)
    analyses = yield from analyse_stack(stack, settings, auxiliary)
    models = []
    names = []
    findings = []
    for analysis in analyses:
        # Complex values have two equal models but one name, so they are listed once.
        for channel, model in zip(analysis.channel.separate_colours(), analysis.noise, strict=False):
            models.append(model)
            names.append(channel.name)
            findings.append(tuple(analysis.findings))
    return NoiseEstimate(tuple(models), tuple(names), _advise_method(analyses[0]), tuple(findings), tuple(analyses))


def _advise_method(analysis: ChannelAnalysis) -> str:
    """Return a sentence on which training method suits the data.

    eSURE is Stein's unbiased risk estimate (SURE) extended to correlated pairs of images. It needs additive noise.
    Noise2Noise needs two images whose noise is independent.
    """
    if not analysis.noise[0].traits.sure_holds:
        return f"Noise2Noise suits this {analysis.noise[0].model}, which is read as {analysis.channel.encoding.name}."
    if analysis.second_exposure is not None and analysis.second_exposure.is_independent:
        return "The exposures are independent, so eSURE and Noise2Noise both suit them."
    if analysis.second_exposure is not None:
        return "The exposures share noise, so eSURE suits them; Noise2Noise would keep that noise."
    if analysis.context_axis:
        return f"eSURE suits this, and neighbouring planes along {analysis.context_axis} will help."
    return "eSURE suits this: it needs no second exposure."


def estimate_noise(
    image: Image,
    *,
    axes: str | None = None,
    pair: Image | None = None,
    repeats: str | None = None,
    noise_from: Image | None = None,
    dark: Image | None = None,
    noise_map: Image | None = None,
    **settings: Unpack[NoiseKeywords],
) -> NoiseEstimate:
    """Measure the noise of each channel.

    The noise is taken to have zero mean, and a variance that depends on brightness and position.

    Parameters
    ----------
    image : array, Stack or path
        Only a sample of it is read.
    axes : str, optional
        Such as ``"ZYX"``. By default they come from the file, or are guessed from the shape.
    pair : array, Stack or path, optional
        A second exposure.
    repeats : str, optional
        An axis of repeated exposures.
    noise_from : array, Stack or path, optional
        A recording of the noise alone.
    dark : array, Stack or path, optional
        Dark frames, for each pixel's offset and read noise. The mean offset is kept.
    noise_map : array, Stack or path, optional
        One plane in proportion to σ, such as a g-factor map. By default it is measured.
    **settings
        Fields of `NoiseSettings`, for what is known already.

    Returns
    -------
    estimate : NoiseEstimate
        Printed, it describes each channel and says which method suits.

    Examples
    --------
    >>> import numpy as np
    >>> noisy = np.random.default_rng(0).normal(100, 5, (256, 256))
    >>> round(estimate_noise(noisy).channels[0].sigma)
    5
    """
    stack = as_stack(image, axes)
    calibration = Calibration.open_for_stack(stack, noise_from, dark, noise_map)
    auxiliary = AuxiliaryInputs(as_companion(pair, stack, "second exposure"), repeats and repeats.upper(), calibration)
    return run_task(measure_noise(stack, NoiseSettings(**settings), auxiliary))
