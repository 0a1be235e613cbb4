"""Looking over a sample of each channel's result: its error, what was removed, and its brightness."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from napari_esure.analysis.survey import Survey
from napari_esure.data.channel import Index
from napari_esure.data.sampling import scattered
from napari_esure.data.stack import Array, Box, Stack
from napari_esure.events import Progress, Work
from napari_esure.inference.error import FEWEST_PIXELS, ErrorEstimate, Means, Tally, combined
from napari_esure.inference.predictor import Predictor
from napari_esure.inference.residuals import ResidualCheck, Residuals
from napari_esure.inference.terms import terms_in

# Empirical choices. Pixels that are assessed, bounded for speed; and the windows' side, if all of a channel is used and
# if not. A smaller image is probed again, until it counts as so large.
SAMPLE_PIXELS, WHOLE_SIDE, SAMPLE_SIDE = 600_000, 512, 256
PROBED_PIXELS, MOST_PROBES = 200_000, 8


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
    predictors: Iterable[Predictor], bias: tuple[float, float] = (0.0, 0.0), result: Stack | None = None
) -> Work[list[Assessment]]:
    """`bias` is the training's `optimism`. A `result` that exists already is read instead of computed again."""
    predictors, assessments = [*predictors], []
    sizes = [each.survey.channel.pixels for each in predictors if each.survey.is_noisy]
    probes = min(math.ceil(PROBED_PIXELS / max(sum(sizes), 1)), MOST_PROBES) * (sum(sizes) >= FEWEST_PIXELS)
    for number, predictor in enumerate(predictors):
        survey, allowance = predictor.survey, SAMPLE_PIXELS / max(len(sizes), 1)
        if not survey.is_noisy:
            assessments.append(Assessment(survey))
            continue
        channel, residuals, count = survey.channel, Residuals(survey), 0
        tally = Tally(survey) if survey.has_error and probes else None
        parts = scattered(channel, WHOLE_SIDE if channel.pixels <= allowance else SAMPLE_SIDE)
        for (index,), box in survey.context.arranged(parts, allowance):
            yield Progress("Estimating the error", (number + min(count / allowance, 1)) / len(predictors))
            if (plane := channel.inspect(index, box)).holes.all():
                continue
            if tally is None:
                restored = channel.of(result).read(index, box) if result else _alone(predictor, index, box)
                expected = survey.noise[0].expected(restored)
            else:
                tally.add(terms := terms_in(predictor, index, box, result, probes))
                expected = survey.from_standard(terms.seen[0])
            residuals.add(box, plane, expected)
            if (count := count + int(np.sum(~(plane.holes | plane.filled)))) >= allowance:
                break
        means = (yield from tally.means(bias)) if tally else None
        check = residuals.check()
        if means is not None and check is not None:
            means = means._replace(unproven=sum(removal.rms**2 for removal in check.forced))
        assessments.append(Assessment(survey, means, check))
        if predictor.spans is not None:
            predictor.spans.forget()
    return assessments


def _alone(predictor: Predictor, index: Index, box: Box) -> Array:
    """Without a halo, which would cost as much again."""
    return predictor.survey.from_standard(predictor.in_standard_units(index, box))
