"""The analysis of a stack before training, step by step.

For each channel:

1. Take a sample, and choose the family of its noise.
2. Apply any dark frames, and find the detector's faults.
3. Find the motion. All channels share it, and it comes after the faults, which would hold it still.
4. Find the neighbouring planes and the second exposure that can help.
5. Fit the noise again, on differences from those if there are any, and find any map of σ.
6. Lay the user's figures over what was measured.

Each step is a function that returns a value, and logs what it decides at debug level.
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
from napari_esure.data.context import Context
from napari_esure.data.motion import Motion, all_pass
from napari_esure.data.precision import needs_double
from napari_esure.data.sampling import shuffle_parts
from napari_esure.data.stack import Stack
from napari_esure.data.validity import mask_invalid
from napari_esure.errors import InputError
from napari_esure.events import Notice, Progress, Task, map_steps
from napari_esure.motion.tracking import MAX_VIEWS, axis_of_motion, find_motion, find_shift
from napari_esure.noise.estimation import overrides
from napari_esure.noise.estimation.compression import is_jpeg
from napari_esure.noise.gaussian import Gaussian
from napari_esure.noise.model import NoiseModel
from napari_esure.settings import NoiseSettings

logger = logging.getLogger(__name__)

STAGE = "Measuring the noise"
MAX_VARIANCE_RATIO = 1.2  # of two planes whose difference is measured; its variance is the mean of theirs
SCAN_SIDE = 1024  # pixels, of the windows in which a stack is searched for a second value


@dataclass(frozen=True)
class _Corrected:
    """A channel after the first two steps."""

    with_faults: Sample
    fit: NoiseFit  # of the sample without them
    is_jpeg: bool

    @property
    def channel(self) -> Channel:
        return self.fit.sample.channel


def analyse_stack(
    stack: Stack, settings: NoiseSettings, auxiliary: AuxiliaryInputs = NO_AUXILIARY_INPUTS, joint: bool | None = None
) -> Task[list[ChannelAnalysis]]:
    """Analyse each channel. Unless `joint` says otherwise, colours stay together if each has noise of its own."""
    return map_steps(_analyse_stack(stack, settings, auxiliary, joint), one_blas_thread()(next))


def _analyse_stack(
    stack: Stack, settings: NoiseSettings, auxiliary: AuxiliaryInputs, joint: bool | None
) -> Task[list[ChannelAnalysis]]:
    if stack.dtype.kind == "b":
        raise InputError(f"{stack.name} holds only true and false, so it is a mask and not an image.")
    if auxiliary.pair is not None and auxiliary.repeats:
        raise InputError("Give a second exposure or an axis of repeats, not both.")
    parts = split_stack(stack, settings, joint, may_split=not (auxiliary.repeats or settings.has_parameters))

    # Only a few channels are held at once. The motion that they show serves all.
    first = []
    for part in islice(parts, MAX_VIEWS):
        first.append((part, (yield from _correct(part, settings, auxiliary.calibration))))
    seen = {part.place: corrected.channel for part, corrected in first if corrected is not None}
    motion, pair_shift = yield from _find_motion([*seen.values()], settings, auxiliary)

    analyses = []
    for part, corrected in first:
        analyses.append((yield from _finish(part, corrected, settings, auxiliary, motion, pair_shift)))
    for part in parts:
        corrected = yield from _correct(part, settings, auxiliary.calibration)
        analyses.append((yield from _finish(part, corrected, settings, auxiliary, motion, pair_shift)))
    if not any(analysis.peak for analysis in analyses) and _is_constant(stack):
        raise InputError(f"{stack.name} is constant or holds only NaN, so there is nothing to restore.")
    return [replace(each, motion=motion, is_registered=settings.register and motion is not None) for each in analyses]


def _correct(channel: Channel, all_settings: NoiseSettings, recordings: Calibration) -> Task[_Corrected | None]:
    """Take steps 1 and 2. Return None for a channel that has no noise to measure, which is left as it is."""
    yield Progress(STAGE, 0)
    settings = all_settings.for_channel(channel.place)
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
    with _errors_about(channel.stack):
        fit = choose_family(sample, settings, was_jpeg)
    if not fit.models[0].traits.takes_detector_corrections:
        if recordings.dark or recordings.noise_map:
            raise InputError(f"Dark frames and a noise map do not apply to {fit.models[0].model}.")
        return _Corrected(fit.sample, fit, was_jpeg)

    yield Progress(STAGE, 0.3)
    fit = _refit(fit, _calibrate(fit, recordings))
    with_faults = fit.sample
    # In complex data, what stands out of one pixel is a target.
    if with_faults.channel.encoding.has_offset and all(model.sigma > 0 for model in fit.models):
        fit = _refit(fit, detector.find_faults(with_faults, fit.models, settings))
    return _Corrected(with_faults, fit, was_jpeg)


def _calibrate(fit: NoiseFit, recordings: Calibration) -> Sample:
    """Return the sample with the corrections that dark frames and a given map call for."""
    sample = fit.sample
    for part in range(sample.channel.encoding.components):
        for correction in recordings.corrections(fit.sample.channel, part, fit.models[part % len(fit.models)]):
            sample = sample.with_correction(correction, part)
    return sample


def _refit(fit: NoiseFit, sample: Sample) -> NoiseFit:
    """Return the fit of a corrected sample, which is the earlier one if no pixel has changed."""
    is_same = functools.partial(np.array_equal, equal_nan=True)
    if sample.places == fit.sample.places and all(map(is_same, sample.windows, fit.sample.windows)):
        return replace(fit, sample=sample)
    logger.debug("Pixels were corrected, so the noise is measured again.")
    return fit_noise(sample, fit.candidates)


def _find_motion(
    channels: Sequence[Channel], settings: NoiseSettings, auxiliary: AuxiliaryInputs
) -> Task[tuple[Motion | None, Array]]:
    """Take step 3. Return the motion of the stack, and the shift of any second exposure."""
    motion = None
    pair_shift = np.zeros(2)
    if not channels or not settings.seeks("motion"):
        return motion, pair_shift
    stack = channels[0].stack
    if auxiliary.pair is not None:
        pair_shift = find_shift(channels, [detector.channel_of_pair(each, auxiliary.pair) for each in channels])
    if (axis := axis_of_motion(stack, auxiliary.repeats, settings.register)) is not None:
        motion = yield from find_motion(channels, axis, thoroughly=settings.register)
    if settings.register and motion is None:
        yield Notice(f"{stack.name}: no motion was found, so there is none to remove.")
    return motion, pair_shift


def _finish(
    part: Channel,
    corrected: _Corrected | None,
    all_settings: NoiseSettings,
    auxiliary: AuxiliaryInputs,
    motion: Motion | None,
    pair_shift: Array,
) -> Task[ChannelAnalysis]:
    """Take steps 4 to 6."""
    if corrected is None:
        silent = (Gaussian(0.0, 0.0),) * part.encoding.components
        return ChannelAnalysis(replace(part, needs_double=needs_double(part, 0.0)), silent, silent)
    yield Progress(STAGE, 0.6)
    settings = all_settings.for_channel(part.place)
    fit = corrected.fit
    context = Context()
    second_exposure = _find_second_exposure(fit, auxiliary, motion, pair_shift)
    if fit.models[0].traits.differences_are_noise:
        context = find_context(corrected.channel, auxiliary.repeats, all_settings.context, motion)
        yield Progress(STAGE, 0.8)
        fit = _fit_with_help(fit, context, second_exposure, settings, auxiliary.calibration)

    fit = replace(fit, models=detector.keep_lines(fit.models, corrected.channel))
    found = _for_each_component(fit.models, corrected.channel)
    used = _for_each_component(_apply_settings(fit, all_settings, auxiliary.calibration), corrected.channel)
    channel = detector.refit_faults(corrected.with_faults, fit.sample, used, fit.noise_map)
    windows = fit.sample.windows
    values = np.concatenate([window[np.isfinite(window)] for window in windows])
    analysis = ChannelAnalysis(
        replace(channel, needs_double=needs_double(channel, min(model.sigma for model in used))),
        measured=found,
        noise=used,
        std=float(values.std()),
        peak=float(np.ptp(values)),
        context=context,
        second_exposure=second_exposure,
        noise_map=fit.noise_map,
        faults=tuple(detector.describe_faults(channel, fit.sample)),
        keeps_outliers=settings.keep_outliers,
        phase=channel.encoding.fixed_phase(windows, used[0].sigma),
        mismatch=find_model_mismatch(used, is_jpeg=corrected.is_jpeg),
    )
    logger.debug("%s", analysis)
    check_settings(analysis)
    yield from make_remarks(analysis, windows)
    return analysis


def _find_second_exposure(
    fit: NoiseFit, auxiliary: AuxiliaryInputs, motion: Motion | None, pair_shift: Array
) -> SecondExposure | None:
    sample = fit.sample
    channel = sample.channel

    def analyse(source: exposures.Reader, repeats: int | None = None) -> SecondExposure:
        second = [mask_invalid(source(*place, all_pass)) for place in sample.places]
        return exposures.analyse_second_exposure(source, sample.windows, second, fit.models[0], repeats)

    if auxiliary.pair is not None:
        other = detector.channel_of_pair(channel, auxiliary.pair)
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


def _fit_with_help(
    fit: NoiseFit,
    context: Context,
    second_exposure: SecondExposure | None,
    settings: NoiseSettings,
    recordings: Calibration,
) -> NoiseFit:
    """Take step 5."""
    independent = second_exposure if second_exposure is not None and second_exposure.is_independent else None
    differences = functools.partial(_differences, context=context, second_exposure=independent, model=fit.models[0])
    if details := differences(fit.sample):
        logger.debug("The noise is measured again on differences, in which what is still counts as specimen.")
        fit = fit_noise(fit.sample, fit.candidates, details, is_noise_alone=independent is not None)
    if (given := recordings.given_map(fit.sample.channel)) is not None:
        return with_noise_map(fit, given)
    is_told = recordings.noise or any(each is not None for each in (settings.sigma, settings.gain, settings.intercept))
    if is_told or not settings.seeks("noise-map"):
        return fit
    return find_noise_map(fit, differences)


def _differences(
    sample: Sample, context: Context, second_exposure: SecondExposure | None, model: NoiseModel
) -> list[Array] | None:
    """Return the windows less an independent view of the same scene, scaled to the noise of one."""
    if second_exposure is not None:
        others = [mask_invalid(second_exposure.read(*place, all_pass)) for place in sample.places]
        return [
            (window - other) / np.sqrt(second_exposure.difference_variance)
            for window, other in zip(sample.windows, others, strict=True)
        ]
    if context.axis is None:
        return None
    differences = []
    for (index, box), window in zip(sample.places, sample.windows, strict=True):
        other = context.read_adjacent(sample.channel, index, box)
        if other is None or not _are_equally_noisy(window, other, model):
            differences.append(np.full_like(window, np.nan))
        else:
            differences.append(mask_invalid(window - other) / np.sqrt(2))  # a duplicated frame leaves a blank
    return differences if any(np.isfinite(difference).any() for difference in differences) else None


def _are_equally_noisy(first: Array, second: Array, model: NoiseModel) -> bool:
    """Return whether two planes are so alike in brightness that their difference shows the noise of the first."""
    is_known = np.isfinite(first + second)
    if not is_known.any():
        return False
    low, high = sorted(model.variance(plane[is_known].mean()) for plane in (first, second))
    return bool(high <= MAX_VARIANCE_RATIO * low)


def _apply_settings(fit: NoiseFit, all_settings: NoiseSettings, recordings: Calibration) -> list[NoiseModel]:
    """Take step 6."""
    channel = fit.sample.channel
    noise_alone = recordings.noise_alone(channel)
    used = []
    for part, (model, (windows, details)) in enumerate(zip(fit.models, fit.views(), strict=True)):
        given = all_settings.for_channel(channel.place + part)
        given = replace(given, looks=given.looks or channel.encoding.looks)
        recording = noise_alone[part] if noise_alone else None
        with _errors_about(channel.stack):
            used.append(overrides.with_settings(model, windows, details, given, recording))
    return used


def _for_each_component(models: Sequence[NoiseModel], channel: Channel) -> tuple[NoiseModel, ...]:
    """The two parts of a complex value share one model, whose origin is zero."""
    if channel.encoding.has_offset:
        return tuple(models)
    return (replace(models[0], level=0.0),) * channel.encoding.components


def _is_constant(stack: Stack) -> bool:
    for channel in separate_channels(stack):
        seen: set[tuple[float, ...]] = set()
        for (index,), box in shuffle_parts(channel, SCAN_SIDE):
            plane = channel.read(index, box)
            values = plane[:, np.isfinite(plane).all(axis=0)]
            if values.size:
                seen |= {tuple(values.min(axis=1)), tuple(values.max(axis=1))}
            if len(seen) > 1:
                return False
    return True


@contextmanager
def _errors_about(stack: Stack) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        raise InputError(f"{stack.name}: {error}.") from error
