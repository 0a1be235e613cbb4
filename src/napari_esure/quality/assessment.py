"""Looking over a sample of each channel's result: its error, what was removed, and its brightness."""

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from napari_esure.analysis.result import ChannelAnalysis
from napari_esure.data.array_types import Array
from napari_esure.data.boxes import box_shape
from napari_esure.data.channel import Index
from napari_esure.data.sampling import shuffle_parts
from napari_esure.data.stack import Box, Stack
from napari_esure.events import Notice, Progress, Task
from napari_esure.inference.predictor import Predictor
from napari_esure.networks.optimism import NO_OPTIMISM, Optimism
from napari_esure.quality.error import MIN_PIXELS, ChannelRisk, ErrorEstimate, RiskAccumulator, combine_risks
from napari_esure.quality.residuals import ResidualCheck, Residuals
from napari_esure.quality.sure import measure_terms

SAMPLE_PIXELS = 600_000  # that are assessed; more would hardly narrow the interval
WHOLE_SIDE = 512  # pixels, of the windows if all of a channel is used
SAMPLE_SIDE = 256  # and if not
PROBED_PIXELS = 200_000  # a smaller image is probed again, until it counts as so large
MAX_PROBES = 8
MAX_RELATIVE_ERROR = 1.2  # of the result's mean squared error over the input's, which allows for chance


@dataclass(frozen=True)
class Assessment:
    """Of one channel, at full strength."""

    analysis: ChannelAnalysis
    risk: ChannelRisk | None = None
    residual: ResidualCheck | None = None


def combine_errors(assessments: Sequence[Assessment], strength: float = 1.0) -> ErrorEstimate | None:
    """Of the channels that have noise, together."""
    noisy = [each for each in assessments if each.analysis.is_noisy]
    means = [each.risk for each in noisy if each.risk]
    return combine_risks([each.analysis for each in noisy], means, strength) if len(means) == len(noisy) else None


def assess(
    predictors: Sequence[Predictor],
    optimism: Optimism = NO_OPTIMISM,
    result: Stack | None = None,
    effort: float = 1.0,
) -> Task[list[Assessment]]:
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
    sizes = [each.analysis.channel.pixels for each in predictors if each.analysis.is_noisy]
    probes = 0
    if sum(sizes) >= MIN_PIXELS * effort:
        probes = min(math.ceil(effort * PROBED_PIXELS / max(sum(sizes), 1)), MAX_PROBES)
    allowance = (effort or 1) * SAMPLE_PIXELS / max(len(sizes), 1)
    assessments = []
    for number, predictor in enumerate(predictors):
        analysis = predictor.analysis
        if not analysis.is_noisy:
            assessments.append(Assessment(analysis))
            continue
        residuals = Residuals(analysis)
        tally = RiskAccumulator(analysis) if analysis.has_error and probes else None
        count = 0
        for indices, box in _sample(predictor, allowance):
            yield Progress("Estimating the error", (number + min(count / allowance, 1)) / len(predictors))
            planes = analysis.channel.inspect_planes(indices, box)
            if planes.invalid.all():
                continue
            known = None if result is None else analysis.channel.in_stack(result).inspect_planes(indices, box).values
            if tally is None:
                expected = analysis.noise[0].expected(_restore(predictor, indices, box) if known is None else known)
            else:
                terms = measure_terms(predictor, indices, box, planes, known, probes)
                tally.add(terms)
                expected = analysis.from_standard(terms.seen[0])
            residuals.add(box, planes, expected)
            count += int(np.sum(~(planes.invalid | planes.filled)))
            if count >= allowance:
                break
        predictor.forget()
        check = residuals.check()
        if analysis.has_error and _is_worse_than_input(tally, check):
            text = "the result may be further from the truth than the input is. Train longer."
            yield Notice(f"{analysis.title}: {text}", True)
        means = (yield from tally.means(optimism)) if tally else None
        if means is not None and check is not None:
            means = means._replace(unproven=sum(removal.rms**2 for removal in check.forced))
        assessments.append(Assessment(analysis, means, check))
    return assessments


def _is_worse_than_input(tally: RiskAccumulator | None, check: ResidualCheck | None) -> bool:
    """Judge by SURE. Without that, the residual alone shows a result that lost too much, or that gained noise."""
    if tally is not None:
        return tally.relative_sure > MAX_RELATIVE_ERROR
    return check is not None and max(check.overall - 1, check.roughness) > MAX_RELATIVE_ERROR


def _sample(predictor: Predictor, pixels: float) -> Iterator[tuple[list[Index], Box]]:
    """Yield windows from all over a channel. Those in one box of several planes come as a block."""
    channel = predictor.analysis.channel
    parts = shuffle_parts(channel, WHOLE_SIDE if channel.pixels <= pixels else SAMPLE_SIDE)
    for box, alike in itertools.groupby(
        predictor.analysis.context.order_for_reading(parts, pixels), lambda part: part[1]
    ):
        indices = (index for (index,), _ in alike)
        while lot := list(itertools.islice(indices, math.ceil(pixels / math.prod(box_shape(box))))):
            yield from ((block, box) for block in predictor.blocks_of(lot, box))


def _restore(predictor: Predictor, indices: Sequence[Index], box: Box) -> Array:
    """Return a window in the data's units. It has no halo, which would cost as much again."""
    return np.asarray(predictor.analysis.from_standard(predictor.run(indices, box).cpu().numpy()))
