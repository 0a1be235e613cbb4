"""Run the searches for a detector's faults on a sample of a channel, and attach the corrections to the channel.

The faults are what a detector adds besides noise: periodic gains, fixed offsets, hot or dead pixels, and ripple.
The package `corrections` has a search for each. A search yields findings, each a correction with the evidence for it.
A finding that may be the specimen is "kept": the noise is measured without it, but it stays in the image.

A correction mends one fault in one component (such as a colour) of each plane as that is read. A sample is a set of
windows from all over the channel. Outliers are pixels that stand out alone: hot, dead, or struck by a cosmic ray.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import TypeAlias

from napari_esure.analysis.sample import Sample
from napari_esure.corrections.evidence import Finding, decide
from napari_esure.corrections.observation import Observation
from napari_esure.corrections.offsets import find_offsets, remove_kept_lines_from_model
from napari_esure.corrections.outlier_search import find_faulty_pixels, find_outliers
from napari_esure.corrections.outliers import Outliers, as_outlier_search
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

FaultSearch: TypeAlias = Callable[[Observation], Iterator[Finding]]

# The searches in the order in which they run, so each sees what those before it have left. The names are those that
# the settings `ignore` and `remove` use.
FAULT_SEARCHES: tuple[tuple[str, FaultSearch], ...] = (
    ("periodic-gain", find_periodic_gain),
    ("offsets", find_offsets),
    ("outliers", find_faulty_pixels),
    ("outliers", find_outliers),
    ("ripple", find_ripple),
)


def find_faults(sample: Sample, models: Sequence[NoiseModel], settings: NoiseSettings) -> Sample:
    """Run the searches, and return the sample with a correction for each finding attached to its channel.

    The sample's windows have every fault removed, even the kept ones, so that the noise is measured without them.
    `models` holds a noise model for each component.
    """
    requested = {name for name, _ in FAULT_SEARCHES if settings.removes(name)}
    for component, model in enumerate(models):
        observation = _observe(sample, component, model, requested)
        for name, search in FAULT_SEARCHES:
            if not settings.seeks(name):
                continue
            corrected = _correct(sample, search, observation)
            if not corrected.shares_windows_with(sample):
                observation = _observe(corrected, component, model, requested)
            sample = corrected
    return sample


def refit_faults(raw: Sample, corrected: Sample, models: Sequence[NoiseModel], noise_map: NoiseMap | None) -> Channel:
    """Return the corrected channel, with its outliers sought again under the final noise models.

    The first search had to use models that the outliers themselves had disturbed. `raw` and `corrected` are the sample
    before and after `find_faults`. If any model has a σ of 0, the channel is returned without corrections.
    """
    if any(model.sigma == 0 for model in models):
        return corrected.channel.without_corrections()
    sample = raw
    found = corrected.channel.corrections[len(raw.channel.corrections) :]
    searches = (each for each in map(as_outlier_search, found) if each is not None)
    if noise_map is None and all(search.noise == models[search.component] for search in searches):
        return corrected.channel
    requested = {correction.name for correction in found if correction.is_requested}
    # The components that have been searched again. One new search replaces those for both dark and bright pixels.
    searched = set()
    for correction in found:
        component = correction.component
        if as_outlier_search(correction) is None:
            sample = sample.with_correction(correction, component)
        elif component not in searched:
            searched.add(component)
            observation = replace(_observe(sample, component, models[component], requested), noise_map=noise_map)
            sample = _correct(sample, find_outliers, observation)
    return replace(corrected.channel, corrections=sample.channel.corrections)


def remove_kept_stripes(models: Sequence[NoiseModel], channel: Channel) -> tuple[NoiseModel, ...]:
    """Return the noise models without the stripes that the channel keeps because they may be the specimen."""
    return tuple(
        remove_kept_lines_from_model(model, channel.corrections, component) for component, model in enumerate(models)
    )


def make_pair_channel(channel: Channel, pair: Stack) -> Channel:
    """Return the second exposure's channel, with the same sensor's corrections.

    The second exposure's outliers are judged against its own noise, as its scale may differ from the first's.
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
    """Return a phrase for each fault, which tells the user what was found and what is done about it."""
    found = [correction for correction in channel.corrections if correction.describe()]
    phrases = [str(correction) for correction in found if not correction.replaces_pixels]
    if any(correction.replaces_pixels for correction in found):
        filled = sum(channel.inspect(index, box).replaced.sum() for index, box in sample.positions)
        # The count in the sample is scaled to the area of one plane.
        count = format_number(filled / sample.pixels * math.prod(channel.plane_shape))
        if channel.grid:
            count += " a plane"
        phrases.append(f"hot, dead or struck pixels ({count})")
    return list(dict.fromkeys(phrases))


def _observe(sample: Sample, component: int, model: NoiseModel, requested: set[str]) -> Observation:
    """Gather what a search needs of one component. `requested` names the faults that the user asked to remove."""
    return Observation(sample.channel, component, sample.positions, sample.images(component), model, requested)


def _correct(sample: Sample, search: FaultSearch, observation: Observation) -> Sample:
    """Run one search, and return the sample with each of its findings either corrected or kept."""
    for finding in search(observation):
        correction = decide(finding, is_requested=finding.correction.name in observation.requested)
        sample = sample.with_correction(correction, observation.component)
    return sample
