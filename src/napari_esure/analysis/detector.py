"""Finding what a detector adds besides noise, and where its noise is stronger."""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import TypeAlias

import numpy as np

from napari_esure.analysis.sample import WHOLE_SIDE, Sample
from napari_esure.corrections.offsets import find_line_offsets
from napari_esure.corrections.outliers import Outliers
from napari_esure.corrections.periodic import find_periodic_gain
from napari_esure.corrections.ripple import find_ripple
from napari_esure.data.channel import Channel, Index
from napari_esure.data.sampling import boxes
from napari_esure.data.stack import Array, Box, Stack
from napari_esure.data.validity import measured
from napari_esure.errors import InputError
from napari_esure.noise.estimation.fitting import estimate
from napari_esure.noise.estimation.places import Places
from napari_esure.noise.gaussian import Gaussian
from napari_esure.noise.map import NoiseMap
from napari_esure.noise.model import NoiseModel, number
from napari_esure.noise.photon import Photon
from napari_esure.settings import NoiseSettings

Differences: TypeAlias = Callable[[Sample], list[Array] | None]
# All of these are empirical choices. The planes whose mean shows a fixed pattern, and the pixels that may be read for
# it. Planes that are too large for the fewest are stitched, and so have no one sensor.
FEWEST_PLANES, MOST_PLANES, MOST_READ = 4, 32, 4 * 3200**2
MAP_PIXELS = 4_000_000  # are read for a map of σ, or one plane if that is more


def find_faults(sample: Sample, models: Sequence[NoiseModel], settings: NoiseSettings) -> Sample:
    """Return the sample with the detector's faults taken out, and a correction in its channel for each."""
    sample = without_periodic_gain(sample, models, settings)
    sample = without_defects(sample, models, settings)
    return without_ripple(sample, None, settings)


def refit_faults(raw: Sample, corrected: Sample, models: Sequence[NoiseModel], noise_map: NoiseMap | None) -> Channel:
    """Return the corrected channel, with outliers judged by the final noise models."""
    if any(model.sigma == 0 for model in models):
        return corrected.channel.uncorrected()
    sample = raw
    for correction in corrected.channel.corrections[len(raw.channel.corrections) :]:
        part = correction.component
        if isinstance(correction, Outliers):
            correction = replace(correction, noise=models[part], noise_map=noise_map)
            correction = correction.fitted(sample.images(part), sample.boxes)
        sample = sample.with_correction(correction, part)
    return replace(corrected.channel, corrections=sample.channel.corrections)


def channel_of_pair(channel: Channel, pair: Stack) -> Channel:
    """Return the second exposure's channel, with the same sensor's corrections.

    Its outliers are judged by its own noise, as its scale may differ.
    """
    if (pair.dtype.kind == "c") != (channel.stack.dtype.kind == "c"):
        raise InputError("One exposure is complex and the other is not.")
    sample = Sample.of(channel.of(pair))
    corrections = []
    for correction in channel.corrections:
        if isinstance(correction, Outliers) and sample.windows:
            noise = estimate(sample.images(correction.component), [Gaussian, Photon])
            correction = replace(correction, noise=noise)
        corrections.append(correction)
    return replace(channel, stack=pair, corrections=tuple(corrections))


def describe_faults(channel: Channel, sample: Sample) -> list[str]:
    """Return what was found and what is done about it, for the user."""
    findings = [str(each) for each in channel.corrections if not each.fills]
    if any(each.fills for each in channel.corrections):
        filled = sum(channel.inspect(*place).filled.sum() for place in sample.places)
        if count := filled / sample.pixels * math.prod(channel.plane_shape):
            findings.append(f"hot, dead or struck pixels ({number(count)}{' a plane' if channel.grid else ''})")
    return list(dict.fromkeys(findings))


def without_periodic_gain(sample: Sample, models: Sequence[NoiseModel], settings: NoiseSettings) -> Sample:
    for part, model in enumerate(models if settings.seeks("periodic-gain") else ()):
        if found := find_periodic_gain(sample.images(part), sample.boxes, model.sigma):
            sample = sample.with_correction(found, part)
    return sample


def without_defects(sample: Sample, models: Sequence[NoiseModel], settings: NoiseSettings) -> Sample:
    """Outliers; and in a stack, the faults that its planes share."""
    for part, model in enumerate(models):
        outliers = Outliers(noise=model, component=part).fitted(sample.images(part), sample.boxes)
        if planes := _planes_for_a_mean(sample.channel):
            watched = (outliers,) * settings.seeks("outliers")
            own = (each for each in sample.channel.corrections if each.component == part)
            channel = replace(sample.channel, corrections=(*own, *watched))
            mean, is_often_filled = _mean_plane(channel, planes, part)
            whole = slice(0, len(mean)), slice(0, mean.shape[1])
            for offsets in find_line_offsets(mean, model.sigma) if settings.seeks("offsets") else ():
                sample, mean = sample.with_correction(offsets, part), offsets.apply(mean, whole)
            fixed = np.argwhere(is_often_filled | _faulty_in_the_mean(mean, model, len(planes)))
            outliers = replace(outliers, fixed=fixed if len(fixed) else None)
        if settings.seeks("outliers"):
            sample = sample.with_correction(outliers, part)
    return sample


def _faulty_in_the_mean(mean: Array, model: NoiseModel, count: int) -> Array:
    """Of `count` planes, in which weaker faults stand out."""
    quieter = Outliers(noise=model, noise_map=NoiseMap(np.full((1, 1, 1), count**-0.5), max(mean.shape) + 1))
    is_faulty, parts = np.zeros(mean.shape, bool), boxes((len(mean), mean.shape[1]), WHOLE_SIDE)
    outliers = quieter.fitted([mean[box] for box in parts], parts)
    outliers = replace(outliers, thresholds=tuple(np.maximum(outliers.thresholds, quieter.thresholds)))
    for box in parts:
        is_faulty[box] = np.abs(outliers.apply(mean[box], box) - mean[box]) > 0
    return is_faulty


def without_ripple(sample: Sample, differences: Sequence[Array] | None, settings: NoiseSettings) -> Sample:
    channel = sample.channel
    for part in range(channel.encoding.components * settings.seeks("ripple")):
        changes = differences and [window[part] for window in differences]
        if found := find_ripple(sample.images(part), changes, channel.plane_shape[1]):
            channel = replace(channel, corrections=(*channel.corrections, replace(found, component=part)))
    return sample if channel is sample.channel else Sample.of(channel)


def measured_map(
    sample: Sample, model: NoiseModel, differences: Differences, known: list[Array] | None
) -> NoiseMap | None:
    """`known` are the sample's own differences. Whole planes are read only if the sample shows that σ varies."""
    channel = sample.channel
    places = Places(model, channel.plane_shape)

    def views(part: Sample, details: list[Array] | None) -> Iterator[tuple[Array, Array, Box]]:
        for window, detail, box in zip(part.windows, details or part.windows, part.boxes, strict=True):
            values, noises = (channel.encoding.by_noise_model([each])[0] for each in (window, detail))
            yield from zip(values, noises, itertools.repeat(box))

    def everywhere() -> Iterator[tuple[Array, Array, Box]]:
        planes = _evenly(channel, max(MAP_PIXELS // math.prod(channel.plane_shape), 1))
        for index, box in itertools.product(planes, boxes(channel.plane_shape, 2 * WHOLE_SIDE)):
            part = Sample(channel, [(index, box)], [measured(channel.read(index, box))])
            yield from views(part, differences(part))

    found = places.noise_map(views(sample, known))
    return found if found is None or sample.pixels >= channel.pixels else places.noise_map(everywhere()) or found


def _evenly(channel: Channel, count: int) -> list[Index]:
    total = math.prod(channel.grid)
    numbers = ((np.arange(count := min(count, total)) + 0.5) * total / max(count, 1)).astype(int)
    return [tuple(map(int, np.unravel_index(at, channel.grid))) for at in numbers] if channel.grid else [()]


def _planes_for_a_mean(channel: Channel) -> list[Index]:
    planes = _evenly(channel, min(MOST_PLANES, MOST_READ // math.prod(channel.plane_shape)))
    return planes if len(planes) >= FEWEST_PLANES else []


def _mean_plane(channel: Channel, planes: Sequence[Index], component: int) -> tuple[Array, Array]:
    """NaN where any plane is blank; and the pixels that are outliers in half of the planes."""
    total, filled = np.zeros(channel.plane_shape), np.zeros(channel.plane_shape, np.uint8)
    for index, box in itertools.product(planes, boxes(channel.plane_shape, 2 * WHOLE_SIDE)):
        plane = channel.inspect(index, box)
        total[box] += np.where(plane.holes, np.nan, plane.values[component])
        filled[box] += plane.filled
    return total / len(planes), filled >= len(planes) / 2
