"""Analyse a stack, step by step, before a network is trained on it or applied to it.

For each channel:

1. Take a sample of windows, and choose the family of its noise, such as Gaussian, Poisson-Gaussian or speckle.
2. Apply any dark frames, and find the detector's faults.
3. Find the motion. All channels share it. Faults come first, since they stay in place and would hide the motion.
4. Find the context, which is the neighbouring planes that can help, and analyse any second exposure.
5. Fit the noise again, on any differences from those planes or that exposure, and find any map of its standard
   deviation σ.
6. Replace the measured noise parameters by any that the user gave.

Each step is a function that returns a value, and logs what it decides at debug level. The functions that return a
`Task` are generators, which yield progress and notices for the user on the way.

A sample is a set of windows from all over a channel. A component is one of the real values at a pixel, such as a
colour. A noise model's `traits` say which of the steps suit its family.
"""

import functools
import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from itertools import islice

import numpy as np

from napari_esure.analysis import detector, exposures
from napari_esure.analysis.auxiliary import NO_AUXILIARY_INPUTS, AuxiliaryInputs
from napari_esure.analysis.calibration import Calibration
from napari_esure.analysis.exposures import SecondExposure
from napari_esure.analysis.labels import is_label_image
from napari_esure.analysis.neighbours import find_context
from napari_esure.analysis.noise_fit import NoiseFit, choose_family, find_noise_map, fit_noise, with_noise_map
from napari_esure.analysis.remarks import check_settings, find_model_mismatch, make_remarks
from napari_esure.analysis.result import ChannelAnalysis
from napari_esure.analysis.sample import Sample
from napari_esure.analysis.splitting import split_stack
from napari_esure.blas import one_blas_thread
from napari_esure.data.array_types import Array
from napari_esure.data.channel import Channel, separate_channels
from napari_esure.data.context import Context, Neighbourhood
from napari_esure.data.motion import Motion, all_pass
from napari_esure.data.precision import needs_double
from napari_esure.data.sampling import shuffle_parts
from napari_esure.data.stack import Stack
from napari_esure.data.validity import mask_invalid
from napari_esure.errors import InputError
from napari_esure.events import Notice, Progress, Task, map_steps
from napari_esure.motion.tracking import MAX_VIEWS, choose_motion_axis, find_motion, find_shift
from napari_esure.noise.estimation import overrides
from napari_esure.noise.estimation.compression import is_jpeg
from napari_esure.noise.gaussian import Gaussian
from napari_esure.noise.model import NoiseModel
from napari_esure.settings import NoiseSettings

logger = logging.getLogger(__name__)

# The progress bar's label, and roughly the fraction of a channel's analysis that is done after a step.
STAGE = "Measuring the noise"
DONE_AFTER_FAMILY = 0.3
DONE_AFTER_MOTION = 0.6
DONE_AFTER_CONTEXT = 0.8

# The difference of two planes shows the mean of their noise variances. So it stands for the noise of one of them only
# if the ratio of the two variances is at most this.
MAX_ADJACENT_VARIANCE_RATIO = 1.2
CONSTANT_SCAN_SIDE = 1024  # pixels that are read at once, along each axis, to check whether a stack is constant


@dataclass(frozen=True)
class _Corrected:
    """A channel after steps 1 and 2.

    Attributes
    ----------
    with_faults
        Its sample before the detector's faults were sought.
    fit
        The noise of its sample without those faults.
    is_jpeg
        Whether it shows the blocks of JPEG compression.
    """

    with_faults: Sample
    fit: NoiseFit
    is_jpeg: bool

    @property
    def channel(self) -> Channel:
        """The channel with its corrections."""
        return self.fit.sample.channel


def analyse_stack(
    stack: Stack,
    settings: NoiseSettings,
    auxiliary: AuxiliaryInputs = NO_AUXILIARY_INPUTS,
    joins_colours: bool | None = None,
) -> Task[list[ChannelAnalysis]]:
    """Analyse each channel of a stack.

    Parameters
    ----------
    stack
        The image. Only samples of it are read.
    settings
        What the user has said of the noise, and of which findings to seek or remove.
    auxiliary
        Any further exposures and calibration images.
    joins_colours
        Whether red, green and blue are analysed as one channel. By default they are if their noise is independent.

    Returns
    -------
    list of ChannelAnalysis
        One for each channel, or for each run of its planes where the noise changes along an axis.
    """
    # BLAS is held to one thread during each step of the generator, but not while the caller has control.
    return map_steps(_analyse_stack(stack, settings, auxiliary, joins_colours), one_blas_thread()(next))


def analyse_channel(channel: Channel, settings: NoiseSettings, auxiliary: AuxiliaryInputs) -> Task[ChannelAnalysis]:
    """Analyse the noise and the faults of one channel by itself, without looking for motion."""
    corrected = yield from _correct(channel, settings, auxiliary.calibration)
    return (yield from _finish(channel, corrected, settings, auxiliary, motion=None, pair_shift=np.zeros(2)))


def _analyse_stack(
    stack: Stack, settings: NoiseSettings, auxiliary: AuxiliaryInputs, joins_colours: bool | None
) -> Task[list[ChannelAnalysis]]:
    if stack.dtype.kind == "b":
        raise InputError(f"{stack.name} holds only true and false, so it is a mask and not an image.")
    if auxiliary.pair is not None and auxiliary.repeats:
        raise InputError("Give a second exposure or an axis of repeats, not both.")
    channels = split_stack(stack, settings, joins_colours, may_split=not (auxiliary.repeats or settings.has_parameters))

    # Motion is measured on at most `MAX_VIEWS` channels, and serves all. So only their samples are held at once.
    # `channels` is an iterator, and the loop further down takes the rest of it.
    first_channels = []
    for channel in islice(channels, MAX_VIEWS):
        corrected = yield from _correct(channel, settings, auxiliary.calibration)
        first_channels.append((channel, corrected))
    # A channel that was split into runs of planes counts once.
    distinct = {channel.position: corrected.channel for channel, corrected in first_channels if corrected is not None}
    motion, pair_shift = yield from find_stack_motion(list(distinct.values()), settings, auxiliary)

    analyses = []
    for channel, corrected in first_channels:
        analysis = yield from _finish(channel, corrected, settings, auxiliary, motion, pair_shift)
        analyses.append(analysis)
    for channel in channels:  # those that are left
        corrected = yield from _correct(channel, settings, auxiliary.calibration)
        analysis = yield from _finish(channel, corrected, settings, auxiliary, motion, pair_shift)
        analyses.append(analysis)
    if not any(analysis.value_range for analysis in analyses) and _is_constant(stack):
        raise InputError(f"{stack.name} is constant or holds only NaN, so there is nothing to restore.")
    return [replace(each, motion=motion, is_registered=settings.register and motion is not None) for each in analyses]


def _correct(channel: Channel, all_settings: NoiseSettings, calibration: Calibration) -> Task[_Corrected | None]:
    """Choose the noise family, and correct the detector's faults (steps 1 and 2).

    Return None for a channel that has no noise to measure, which is left as it is.
    """
    yield Progress(STAGE, 0)
    settings = all_settings.for_channel(channel.position)
    title = f"{channel.stack.name} {channel.name}".strip()
    sample = Sample.from_channel(channel)
    logger.debug("%s: a sample of %d pixels is measured.", title, sample.pixels)
    if not sample.windows:
        yield Notice(f"{title} is blank, with little noise to remove or none.")
        return None
    if settings.seeks("labels") and is_label_image(sample):
        yield Notice(f"{title} shows no noise, like labels or a mask, so it is left as it is (see --ignore).")
        return None
    was_jpeg = settings.seeks("jpeg") and is_jpeg(sample.images(0))
    with _prefix_errors(channel.stack):
        fit = choose_family(sample, settings, was_jpeg)
    if not fit.models[0].traits.takes_detector_corrections:
        if calibration.dark or calibration.noise_map:
            raise InputError(f"Dark frames and a noise map do not apply to {fit.models[0].model}.")
        return _Corrected(fit.sample, fit, was_jpeg)

    yield Progress(STAGE, DONE_AFTER_FAMILY)
    fit = _refit(fit, _calibrate(fit, calibration))
    with_faults = fit.sample
    # Complex data are not searched: in radar, a pixel that stands out is a real target.
    if with_faults.channel.encoding.is_real and all(model.sigma > 0 for model in fit.models):
        fit = _refit(fit, detector.find_faults(with_faults, fit.models, settings))
    return _Corrected(with_faults, fit, was_jpeg)


def _calibrate(fit: NoiseFit, calibration: Calibration) -> Sample:
    """Return the sample with the corrections that dark frames and a given map call for."""
    sample = fit.sample
    for component in range(sample.channel.encoding.components):
        model = fit.models[component % len(fit.models)]
        for correction in calibration.make_corrections(fit.sample.channel, component, model):
            sample = sample.with_correction(correction, component)
    return sample


def _refit(fit: NoiseFit, sample: Sample) -> NoiseFit:
    """Fit the noise of a corrected sample, or reuse the models of `fit` if no pixel has changed."""
    is_same = functools.partial(np.array_equal, equal_nan=True)
    if sample.positions == fit.sample.positions and all(map(is_same, sample.windows, fit.sample.windows)):
        return replace(fit, sample=sample)
    logger.debug("Pixels were corrected, so the noise is measured again.")
    return fit_noise(sample, fit.candidates)


def find_stack_motion(
    channels: Sequence[Channel], settings: NoiseSettings, auxiliary: AuxiliaryInputs
) -> Task[tuple[Motion | None, Array]]:
    """Return the motion of the stack, and the shift in pixels of any second exposure (step 3)."""
    motion = None
    pair_shift = np.zeros(2)
    if not channels or not settings.seeks("motion"):
        return motion, pair_shift
    stack = channels[0].stack
    if auxiliary.pair is not None:
        pair_shift = find_shift(channels, [detector.make_pair_channel(each, auxiliary.pair) for each in channels])
    axis = choose_motion_axis(stack, auxiliary.repeats, is_asked=settings.register)
    if axis is not None:
        motion = yield from find_motion(channels, axis, thoroughly=settings.register)
    if settings.register and motion is None:
        yield Notice(f"{stack.name}: no motion was found, so there is none to remove.")
    return motion, pair_shift


def _finish(
    original: Channel,
    corrected: _Corrected | None,
    all_settings: NoiseSettings,
    auxiliary: AuxiliaryInputs,
    motion: Motion | None,
    pair_shift: Array,
) -> Task[ChannelAnalysis]:
    """Find a channel's context and second exposure, settle its noise models, and return its analysis (steps 4 to 6).

    `corrected` is None for a channel that has no noise to measure, which gets models with a σ of 0.
    """
    if corrected is None:
        no_noise = (Gaussian(0.0, 0.0),) * original.encoding.components
        return ChannelAnalysis(replace(original, needs_double=needs_double(original, 0.0)), no_noise, no_noise)
    yield Progress(STAGE, DONE_AFTER_MOTION)
    settings = all_settings.for_channel(original.position)
    fit = corrected.fit
    context = Context()
    second_exposure = _find_second_exposure(fit, auxiliary, motion, pair_shift)
    if fit.models[0].traits.differences_are_noise:
        context = find_context(corrected.channel, auxiliary.repeats, all_settings.context, motion)
        yield Progress(STAGE, DONE_AFTER_CONTEXT)
        fit = _refit_on_differences(fit, context, second_exposure, settings, auxiliary.calibration)

    fit = replace(fit, models=detector.remove_kept_stripes(fit.models, corrected.channel))
    found = _expand_to_components(fit.models, corrected.channel)
    used = _expand_to_components(_apply_settings(fit, all_settings, auxiliary.calibration), corrected.channel)
    channel = detector.refit_faults(corrected.with_faults, fit.sample, used, fit.noise_map)
    windows = fit.sample.windows
    values = np.concatenate([window[np.isfinite(window)] for window in windows])
    analysis = ChannelAnalysis(
        replace(channel, needs_double=needs_double(channel, min(model.sigma for model in used))),
        measured=found,
        noise=used,
        std=float(values.std()),
        value_range=float(np.ptp(values)),
        context=context,
        second_exposure=second_exposure,
        noise_map=fit.noise_map,
        faults=tuple(detector.describe_faults(channel, fit.sample)),
        keeps_outliers=settings.keep_outliers,
        phase=channel.encoding.find_global_phase(windows, used[0].sigma),
        mismatch=find_model_mismatch(used, is_jpeg=corrected.is_jpeg),
    )
    logger.debug("%s", analysis)
    check_settings(analysis)
    yield from make_remarks(analysis, windows)
    return analysis


def _find_second_exposure(
    fit: NoiseFit, auxiliary: AuxiliaryInputs, motion: Motion | None, pair_shift: Array
) -> SecondExposure | None:
    """Analyse the pair or the repeats that the user gave, if any (part of step 4)."""
    sample = fit.sample
    channel = sample.channel

    def analyse(source: exposures.Reader, repeats: int | None = None) -> SecondExposure:
        # An all-pass filter shifts the exposure without changing the spectrum of its noise.
        second = [mask_invalid(source(index, box, all_pass)) for index, box in sample.positions]
        return exposures.analyse_second_exposure(source, sample.windows, second, fit.models[0], repeats)

    if auxiliary.pair is not None:
        other = detector.make_pair_channel(channel, auxiliary.pair)
        return replace(analyse(exposures.make_shifted_reader(other, pair_shift)), channel=other, shift=pair_shift)
    if not auxiliary.repeats:
        return None
    try:
        source = exposures.make_repeats_reader(channel, auxiliary.repeats, motion)
        return analyse(source, channel.stack.size(auxiliary.repeats))
    except InputError:
        if auxiliary.for_training:
            raise
        return None  # a model is also applied to stacks that lack its repeats, or in which they drift


def _refit_on_differences(
    fit: NoiseFit,
    context: Context,
    second_exposure: SecondExposure | None,
    settings: NoiseSettings,
    calibration: Calibration,
) -> NoiseFit:
    """Fit the noise again on differences between exposures or planes, and find any map of σ (step 5)."""
    independent = second_exposure if second_exposure is not None and second_exposure.is_independent else None
    differences = functools.partial(
        _compute_differences, context=context, second_exposure=independent, model=fit.models[0]
    )
    details = differences(fit.sample)
    if details:
        logger.debug("The noise is measured again on differences, in which what is still counts as specimen.")
        fit = fit_noise(fit.sample, fit.candidates, details, is_noise_alone=independent is not None)
    given_map = calibration.make_noise_map(fit.sample.channel)
    if given_map is not None:
        return with_noise_map(fit, given_map)
    is_variance_given = any(each is not None for each in (settings.sigma, settings.gain, settings.intercept))
    if calibration.noise or is_variance_given or not settings.seeks("noise-map"):
        return fit
    return find_noise_map(fit, differences)


def _compute_differences(
    sample: Sample, context: Context, second_exposure: SecondExposure | None, model: NoiseModel
) -> list[Array] | None:
    """Subtract from each window an independent image of its scene, and scale the result to one window's noise.

    That image is the second exposure if there is one, and else an adjacent plane. Return None if there is neither.
    """
    if second_exposure is not None:
        others = [mask_invalid(second_exposure.read(index, box, all_pass)) for index, box in sample.positions]
        return [
            (window - other) / np.sqrt(second_exposure.difference_variance)
            for window, other in zip(sample.windows, others, strict=True)
        ]
    if not isinstance(context, Neighbourhood):
        return None
    differences = []
    for window, other in zip(sample.windows, context.read_adjacent(sample.channel, sample.positions), strict=True):
        if other is None or not _are_equally_noisy(window, other, model):
            differences.append(np.full_like(window, np.nan))
        else:
            differences.append(mask_invalid(window - other) / np.sqrt(2))  # a duplicated frame is masked out
    return differences if any(np.isfinite(difference).any() for difference in differences) else None


def _are_equally_noisy(first: Array, second: Array, model: NoiseModel) -> bool:
    """Return whether two planes are so alike in brightness that their difference shows the noise of the first."""
    is_valid = np.isfinite(first + second)
    if not is_valid.any():
        return False
    low, high = sorted(model.variance(plane[is_valid].mean()) for plane in (first, second))
    return bool(high <= MAX_ADJACENT_VARIANCE_RATIO * low)


def _apply_settings(fit: NoiseFit, all_settings: NoiseSettings, calibration: Calibration) -> list[NoiseModel]:
    """Return the models as overridden by the user's parameters and by any noise recording (step 6)."""
    channel = fit.sample.channel
    recordings = calibration.sample_noise_recording(channel)
    used = []
    for number, (model, (windows, details)) in enumerate(zip(fit.models, fit.split_by_model(), strict=True)):
        given = all_settings.for_channel(channel.position + number)
        given = replace(given, looks=given.looks or channel.encoding.looks)
        recording = recordings[number] if recordings else None
        with _prefix_errors(channel.stack):
            used.append(overrides.with_settings(model, windows, details, given, recording))
    return used


def _expand_to_components(models: Sequence[NoiseModel], channel: Channel) -> tuple[NoiseModel, ...]:
    """Return one model for each component. The two parts of a complex value share one, centred on zero."""
    if channel.encoding.is_real:
        return tuple(models)
    return (replace(models[0], level=0.0),) * channel.encoding.components


def _is_constant(stack: Stack) -> bool:
    """Return whether each channel holds at most one value besides NaN."""
    for channel in separate_channels(stack):
        seen: set[tuple[float, ...]] = set()
        for (index,), box in shuffle_parts(channel, CONSTANT_SCAN_SIDE):
            plane = channel.read(index, box)
            values = plane[:, np.isfinite(plane).all(axis=0)]
            if values.size:
                seen |= {tuple(values.min(axis=1)), tuple(values.max(axis=1))}
            if len(seen) > 1:
                return False
    return True


@contextmanager
def _prefix_errors(stack: Stack) -> Iterator[None]:
    """Put the stack's name before the message of any `InputError` that is raised inside."""
    try:
        yield
    except InputError as error:
        raise InputError(f"{stack.name}: {error}.") from error
