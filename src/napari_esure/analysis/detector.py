"""Finding what a detector adds besides noise."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import TypeAlias

from napari_esure.analysis.sample import Sample
from napari_esure.corrections.evidence import Finding, decide
from napari_esure.corrections.observation import Observation
from napari_esure.corrections.offsets import find_offsets, without_kept_lines
from napari_esure.corrections.outlier_search import find_faulty_pixels, find_outliers
from napari_esure.corrections.outliers import Outliers, outlier_search_of
from napari_esure.corrections.periodic import find_periodic_gain
from napari_esure.corrections.ripple import find_ripple
from napari_esure.data.channel import Channel
from napari_esure.data.stack import Stack
from napari_esure.errors import InputError
from napari_esure.noise.estimation.fitting import estimate_model
from napari_esure.noise.gaussian import Gaussian
from napari_esure.noise.map import NoiseMap
from napari_esure.noise.model import NoiseModel, format_number
from napari_esure.noise.poisson_gaussian import PoissonGaussian
from napari_esure.settings import NoiseSettings

Detector: TypeAlias = Callable[[Observation], Iterator[Finding]]

# Each has the name that --ignore and --remove know it by, and sees what those before it have left.
DETECTORS: tuple[tuple[str, Detector], ...] = (
    ("periodic-gain", find_periodic_gain),
    ("offsets", find_offsets),
    ("outliers", find_faulty_pixels),
    ("outliers", find_outliers),
    ("ripple", find_ripple),
)


def find_faults(sample: Sample, models: Sequence[NoiseModel], settings: NoiseSettings) -> Sample:
    """Return the sample with a correction in its channel for each finding.

    The windows are free of all findings, also of those that the channel keeps because they may be the specimen.
    """
    requested = {name for name, _ in DETECTORS if settings.removes(name)}
    for component, model in enumerate(models):
        seen = _observe(sample, component, model, requested)
        for name, detector in DETECTORS:
            if not settings.seeks(name):
                continue
            corrected = _correct(sample, detector, seen)
            if not corrected.shares_windows_with(sample):
                seen = _observe(corrected, component, model, requested)
            sample = corrected
    return sample


def refit_faults(raw: Sample, corrected: Sample, models: Sequence[NoiseModel], noise_map: NoiseMap | None) -> Channel:
    """Return the corrected channel, with its outliers judged by the final noise models, which they did not disturb."""
    if any(model.sigma == 0 for model in models):
        return corrected.channel.uncorrected()
    sample = raw
    found = corrected.channel.corrections[len(raw.channel.corrections) :]
    searches = (each for each in map(outlier_search_of, found) if each is not None)
    if noise_map is None and all(search.noise == models[search.component] for search in searches):
        return corrected.channel
    requested = {correction.name for correction in found if correction.is_requested}
    searched = set()
    for correction in found:
        component = correction.component
        if outlier_search_of(correction) is None:
            sample = sample.with_correction(correction, component)
        elif component not in searched:
            searched.add(component)
            seen = replace(_observe(sample, component, models[component], requested), noise_map=noise_map)
            sample = _correct(sample, find_outliers, seen)
    return replace(corrected.channel, corrections=sample.channel.corrections)


def keep_lines(models: Sequence[NoiseModel], channel: Channel) -> tuple[NoiseModel, ...]:
    """Return the noise models without the stripes that the channel keeps because they may be the specimen."""
    return tuple(without_kept_lines(model, channel.corrections, part) for part, model in enumerate(models))


def channel_of_pair(channel: Channel, pair: Stack) -> Channel:
    """Return the second exposure's channel, with the same sensor's corrections.

    Its outliers are judged by its own noise, as its scale may differ.
    """
    if (pair.dtype.kind == "c") != (channel.stack.dtype.kind == "c"):
        raise InputError("One exposure is complex and the other is not.")
    sample = Sample.from_channel(channel.in_stack(pair))
    corrections = []
    for correction in channel.corrections:
        if isinstance(correction, Outliers) and sample.windows:
            noise = estimate_model(sample.images(correction.component), [Gaussian, PoissonGaussian])
            correction = replace(correction, noise=noise)
        corrections.append(correction)
    return replace(channel, stack=pair, corrections=tuple(corrections))


def describe_faults(channel: Channel, sample: Sample) -> list[str]:
    """Return what was found and what is done about it, for the user."""
    found = [correction for correction in channel.corrections if correction.describe()]
    findings = [str(correction) for correction in found if not correction.fills]
    if any(correction.fills for correction in found):
        filled = sum(channel.inspect(*place).filled.sum() for place in sample.places)
        count = filled / sample.pixels * math.prod(channel.plane_shape)
        findings.append(f"hot, dead or struck pixels ({format_number(count)}{' a plane' if channel.grid else ''})")
    return list(dict.fromkeys(findings))


def _observe(sample: Sample, component: int, model: NoiseModel, requested: set[str]) -> Observation:
    return Observation(sample.channel, component, sample.places, sample.images(component), model, requested)


def _correct(sample: Sample, detector: Detector, seen: Observation) -> Sample:
    for finding in detector(seen):
        correction = decide(finding, finding.correction.name in seen.requested)
        sample = sample.with_correction(correction, seen.component)
    return sample
