"""Looking over a sample of each channel's result: its error, what was removed, and its brightness."""

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from napari_esure.analysis.survey import Survey
from napari_esure.data.array_types import Array
from napari_esure.data.boxes import sides
from napari_esure.data.channel import Index
from napari_esure.data.sampling import scattered
from napari_esure.data.stack import Box, Stack
from napari_esure.events import Notice, Progress, Work
from napari_esure.inference.error import FEWEST_PIXELS, ErrorEstimate, Means, Tally, combined
from napari_esure.inference.predictor import Predictor
from napari_esure.inference.residuals import ResidualCheck, Residuals
from napari_esure.inference.terms import terms_in
from napari_esure.networks.optimism import NO_OPTIMISM, Optimism

SAMPLE_PIXELS = 600_000  # that are assessed; more would hardly narrow the interval
WHOLE_SIDE = 512  # pixels, of the windows if all of a channel is used
SAMPLE_SIDE = 256  # and if not
PROBED_PIXELS = 200_000  # a smaller image is probed again, until it counts as so large
MAX_PROBES = 8
MAX_RELATIVE_ERROR = 1.2  # of the result's mean squared error over the input's, which allows for chance


@dataclass(frozen=True)
class Assessment:
    """Of one channel, at full strength."""

    survey: Survey
    means: Means | None = None
    residual: ResidualCheck | None = None


def error_of(assessments: Sequence[Assessment], strength: float = 1.0) -> ErrorEstimate | None:
    """Of the channels that have noise, together."""
    noisy = [each for each in assessments if each.survey.is_noisy]
    means = [each.means for each in noisy if each.means]
    return combined([each.survey for each in noisy], means, strength) if len(means) == len(noisy) else None


def assess(
    predictors: Sequence[Predictor],
    optimism: Optimism = NO_OPTIMISM,
    result: Stack | None = None,
    effort: float = 1.0,
) -> Work[list[Assessment]]:
    """Check each channel's residual, and estimate its error.

    Parameters
    ----------
    optimism
        The training's `Optimism`, if these are the data that it saw.
    result
        If it exists already, it is read and not computed again.
    effort
        The fraction of a whole estimate that this is, where several files share one. With 0, no error is estimated.
    """
    sizes = [each.survey.channel.pixels for each in predictors if each.survey.is_noisy]
    probes = 0
    if sum(sizes) >= FEWEST_PIXELS * effort:
        probes = min(math.ceil(effort * PROBED_PIXELS / max(sum(sizes), 1)), MAX_PROBES)
    allowance = (effort or 1) * SAMPLE_PIXELS / max(len(sizes), 1)
    assessments = []
    for number, predictor in enumerate(predictors):
        survey = predictor.survey
        if not survey.is_noisy:
            assessments.append(Assessment(survey))
            continue
        residuals = Residuals(survey)
        tally = Tally(survey) if survey.has_error and probes else None
        count = 0
        for indices, box in _sample(predictor, allowance):
            yield Progress("Estimating the error", (number + min(count / allowance, 1)) / len(predictors))
            planes = survey.channel.inspect_planes(indices, box)
            if planes.holes.all():
                continue
            known = None if result is None else survey.channel.of(result).inspect_planes(indices, box).values
            if tally is None:
                expected = survey.noise[0].expected(_restore(predictor, indices, box) if known is None else known)
            else:
                terms = terms_in(predictor, indices, box, planes, known, probes)
                tally.add(terms)
                expected = survey.from_standard(terms.seen[0])
            residuals.add(box, planes, expected)
            count += int(np.sum(~(planes.holes | planes.filled)))
            if count >= allowance:
                break
        predictor.forget()
        check = residuals.check()
        if survey.has_error and _is_worse_than_input(tally, check):
            text = "the result may be further from the truth than the input is. Train longer."
            yield Notice(f"{survey.title}: {text}", True)
        means = (yield from tally.means(optimism)) if tally else None
        if means is not None and check is not None:
            means = means._replace(unproven=sum(removal.rms**2 for removal in check.forced))
        assessments.append(Assessment(survey, means, check))
    return assessments


def _is_worse_than_input(tally: Tally | None, check: ResidualCheck | None) -> bool:
    """Judge by SURE. Without that, the residual alone shows a result that lost too much, or that gained noise."""
    if tally is not None:
        return tally.relative_sure > MAX_RELATIVE_ERROR
    return check is not None and max(check.overall - 1, check.roughness) > MAX_RELATIVE_ERROR


def _sample(predictor: Predictor, pixels: float) -> Iterator[tuple[list[Index], Box]]:
    """Yield windows from all over a channel. Those in one box of several planes come as a block."""
    channel = predictor.survey.channel
    parts = scattered(channel, WHOLE_SIDE if channel.pixels <= pixels else SAMPLE_SIDE)
    for box, alike in itertools.groupby(predictor.survey.context.arranged(parts, pixels), lambda part: part[1]):
        indices = (index for (index,), _ in alike)
        while lot := list(itertools.islice(indices, math.ceil(pixels / math.prod(sides(box))))):
            yield from ((block, box) for block in predictor.blocks_of(lot, box))


def _restore(predictor: Predictor, indices: Sequence[Index], box: Box) -> Array:
    """Return a window in the data's units. It has no halo, which would cost as much again."""
    return np.asarray(predictor.survey.from_standard(predictor.run(indices, box).cpu().numpy()))
