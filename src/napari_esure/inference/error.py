"""The error of a restoration, estimated without a clean image.

Two estimates are combined. SURE is unbiased, but it is a small difference of large terms, so an
error of 1% in sigma can halve it. The noise that passes through a denoiser equals its error if the
denoiser is the best possible (Tweedie's formula); that hardly depends on sigma, but holds only roughly.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from scipy import ndimage
from torch import Tensor
from torch.nn import functional

from napari_esure.data.channel import Index
from napari_esure.data.correction import undone
from napari_esure.data.sampling import scattered
from napari_esure.data.stack import Array, Box, Stack
from napari_esure.events import Notice, Progress, Work
from napari_esure.inference.predictor import Predictor
from napari_esure.inference.tiles import padded, with_halo, within
from napari_esure.networks.model import GRID, Model, Neighbours
from napari_esure.noise.tensors import BatchNoise

# The figures are empirical choices unless a source is given. Pixels that are assessed, bounded for speed; the fewest
# that give a useful estimate; and the windows' side, if all of a channel is used and if not.
SAMPLE_PIXELS, FEWEST_PIXELS, WHOLE_SIDE, SAMPLE_SIDE = 600_000, 1000, 512, 256
PROBED_PIXELS, MOST_PROBES = 200_000, 8  # a smaller image is probed again, until it counts as that large
LEAST_ERROR = 0.1  # in σ; about what the network leaves in an empty region
# The prior of the error over the noise passed: its median, which is 1 for the best denoiser; the scatter of its
# logarithm; and the power by which its upper tail falls.
PASSED_RATIO, PASSED_SCATTER, TAIL_POWER = 1.1, 0.3, 3
# The estimates conflict under this log density, which is 4.5 standard errors. An interval whose top is more times its
# bottom says nothing useful. SURE at this multiple of the noise's variance shows a result that is worse than its input.
CONFLICT, WIDEST_INTERVAL, WORSE_THAN_INPUT = -10, 3.0, 1.2
# SURE's doubt is at least this share of it, and an error in σ acts on at least this share of the variance.
LEAST_DOUBT, LEAST_SENSITIVITY = 0.05, 0.3
CORRECTION_RANGE = 0.5, 1, 2  # the interval of what corrections spoil, over its estimate
# The map averages probes, which cost a pass each, and smooths by a Gaussian, which costs detail. Its halo is in pixels.
MAP_PROBES, MAP_SIGMA, MAP_HALO = 6, 3, 32


@dataclass(frozen=True)
class ErrorEstimate:
    """The estimated RMSE (per component, for complex data) with its 95% interval, in the data's units."""

    value: float
    low: float
    high: float
    peak: float

    @property
    def psnr(self) -> float:
        """With the input's range as the peak."""
        return 20 * math.log10(self.peak / self.value)

    def after_rounding(self) -> ErrorEstimate:
        value, low, high = (math.sqrt(rmse**2 + 1 / 12) for rmse in (self.value, self.low, self.high))
        return ErrorEstimate(value, low, high, self.peak)

    def __str__(self) -> str:
        return f"RMSE {self.value:.3g} (95% interval {self.low:.3g} to {self.high:.3g}), PSNR {self.psnr:.1f} dB"


def _posterior(sure: float, passed: float, doubt: float) -> Array | None:
    """The 2.5%, 50% and 97.5% points of the mean squared error; None if the two estimates conflict."""
    if not passed > 0:
        return None
    ratios = np.linspace(-2.5, 7, 20_000)  # logarithms, out to where the prior is negligible
    errors = passed * PASSED_RATIO * np.exp(ratios)
    # Heavy tails upwards: a poorly trained network is far from the best possible.
    squares = (ratios / PASSED_SCATTER) ** 2
    prior = np.where(ratios < 0, -squares / 2, -TAIL_POWER * np.log1p(squares / (2 * TAIL_POWER)))
    likelihood = -(((errors - sure) / max(doubt, LEAST_DOUBT * abs(sure), 1e-30)) ** 2) / 2
    density = prior + likelihood
    if density.max() < CONFLICT and sure < passed:
        return None
    mass = np.exp(density - density.max()).cumsum()
    return np.asarray(np.interp([0.025, 0.5, 0.975], mass / mass[-1], errors))


def model_doubt(uncertainty: float, variance: float, passed: float) -> float:
    """The standard error of SURE that comes from this relative uncertainty of σ."""
    return 2 * uncertainty * max(abs(variance - 2 * passed), LEAST_SENSITIVITY * variance)


def most_likely_error(sure: float, passed: float, doubt: float) -> float | None:
    errors = _posterior(sure, passed, doubt)
    return None if errors is None else float(errors[1])


def stein_terms(
    model: Model,
    y: Tensor,
    noise: BatchNoise,
    neighbours: Neighbours | None,
    generator: torch.Generator,
    restored: Tensor | None = None,
    probes: int = 1,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """For each pixel: SURE, the noise passed, the noise's variance, and the result of one pass.

    Flips change the divergence too little to matter, so one orientation measures it, whatever gave `restored`.
    """
    plain, passed = model(y, noise, neighbours), torch.zeros_like(y)
    restored = plain if restored is None else restored
    for _ in range(probes):
        step, weight = noise.probe(y, restored, generator)
        passed += weight * (model(y + step, noise, neighbours) - plain) / probes
    variance = noise.unbiased_variance(y, restored)
    return (y - restored).square() - variance + 2 * passed, passed, variance, plain


def _terms(
    predictor: Predictor, index: Index, box: Box, result: Stack | None = None, probes: int = 1
) -> tuple[Array, Array, Array, Array]:
    """The first three of `stein_terms`, in standard units; and where they hold."""
    tile, neighbours = predictor.inputs(index, box)
    y, noise, survey, (height, width) = tile.standard, predictor.noise_in(tile), predictor.survey, tile.holes.shape
    valid = ~(tile.holes | tile.plane.filled)
    with torch.inference_mode():
        if result is None:
            restored = noise.expected(predictor.run(y, noise, neighbours))
        else:
            known = np.where(
                tile.holes,
                survey.from_standard(tile.prepared[:, :height, :width]),
                survey.channel.of(result).read(index, box),
            )
            restored = noise.expected(torch.from_numpy(padded(survey.to_standard(known)))[None].to(y.device))
        generator = torch.Generator(y.device).manual_seed(hash((*index, box[0].start, box[1].start)) % 2**31)
        *terms, plain = stein_terms(predictor.model, y, noise, neighbours, generator, restored, probes)
        terms = _finished(terms, y, plain, noise)
    # Undoing the corrections stretches the error.
    ones = np.ones(tile.plane.values.shape)
    gains = undone(ones.copy(), box, survey.channel.corrections) - undone(0 * ones, box, survey.channel.corrections)
    square = np.mean(gains**2, (1, 2), keepdims=True)
    sure, passed, variance = (term[0, :, :height, :width].cpu().numpy() * square for term in terms)
    return sure, passed, variance, valid


def _finished(terms: Sequence[Tensor], y: Tensor, restored: Tensor, noise: BatchNoise) -> list[Tensor]:
    """The terms after the family's last step, whose slope near a Rician floor has no limit."""
    (sure, passed, variance), result = terms, noise.finished(y, restored)
    if result is restored:
        return [*terms]
    nearby = functional.interpolate(functional.avg_pool2d(passed, GRID), scale_factor=GRID)
    square = nearby.maximum(LEAST_ERROR**2 * variance)
    below, above = ((noise.finished(y, restored + sign * square.sqrt()) - result).square() for sign in (-1, 1))
    added = (below + above) / 2 - square
    return [sure + added, passed + added, variance]


def assess(
    predictors: Sequence[Predictor], bias: tuple[float, float] = (0.0, 0.0), result: Stack | None = None
) -> Work[ErrorEstimate | None]:
    """Over all the channels given; None if nothing useful can be said.

    `bias` is the training's `optimism`. A `result` that exists already is read instead of computed again.
    """
    predictors = [predictor for predictor in predictors if predictor.noise is not None]
    pixels = sum(predictor.survey.channel.pixels for predictor in predictors)
    if pixels < FEWEST_PIXELS or not all(predictor.survey.has_error for predictor in predictors):
        return None
    rows = []
    for number, predictor in enumerate(predictors):
        survey, allowance = predictor.survey, SAMPLE_PIXELS / len(predictors)
        sums, count = np.zeros(4), 0
        probes = min(math.ceil(PROBED_PIXELS / pixels), MOST_PROBES)
        side = WHOLE_SIDE if survey.channel.pixels <= allowance else SAMPLE_SIDE
        for (index,), box in scattered(survey.channel, side):
            yield Progress("Estimating the error", (number + min(count / allowance, 1)) / len(predictors))
            if predictor.inputs(index, box)[0].holes.all():
                continue
            *terms, valid = _terms(predictor, index, box, result, probes)
            sure, passed, variance = ((term * survey.units**2)[:, valid] for term in terms)
            sums += [sure.mean(0).sum(), passed.mean(0).sum(), variance.mean(0).sum(), sure.var() * valid.sum()]
            count += int(valid.sum())
            if count >= allowance:
                break
        sure, passed, variance, scatter = sums / max(count, 1)
        if sure > WORSE_THAN_INPUT * variance > 0:
            yield Notice(
                f"{survey.title}: the result may be further from the truth than the input is. Train longer.", True
            )
        noise, square_unit = survey.noise[0], float(np.mean(survey.units**2))
        chance = math.sqrt(scatter * np.square(noise.autocorrelation).sum() / max(count * len(survey.noise), 1))
        shared = math.hypot(model_doubt(noise.uncertainty, variance, passed), bias[1] * square_unit)
        sure += bias[0] * square_unit
        rows.append((survey.channel.pixels, sure, passed, shared, chance, survey.peak, survey.correction_error))
    sizes, sures, passeds, shareds, chances, peaks, corrections = np.array(rows).T
    weight = sizes / sizes.sum()
    errors = _posterior(weight @ sures, weight @ passeds, math.hypot(weight @ shareds, *(weight * chances)))
    errors = None if errors is None else errors + weight @ corrections * np.array(CORRECTION_RANGE)
    if errors is None or errors[2] > WIDEST_INTERVAL**2 * errors[0]:
        return None
    low, value, high = np.sqrt(errors).tolist()
    return ErrorEstimate(value, low, high, float(peaks.max()))


def local_error(predictor: Predictor, index: Index, box: Box) -> Array:
    """The RMS of the noise that reaches the result around each pixel. It leaves out detail that was lost."""
    if not predictor.survey.has_error:
        return np.full(
            (predictor.survey.channel.encoding.components, *predictor.inputs(index, box)[0].holes.shape), np.nan
        )
    shape = predictor.survey.channel.plane_shape
    wider = with_halo(box, shape, MAP_HALO)
    _, passed, _, valid = _terms(predictor, index, wider, probes=MAP_PROBES)
    smooth = ndimage.gaussian_filter(passed * valid, (0, MAP_SIGMA, MAP_SIGMA))
    smooth /= ndimage.gaussian_filter(valid * 1.0, MAP_SIGMA) + 1e-9
    return np.asarray(np.sqrt(smooth.clip(0) * PASSED_RATIO) * predictor.survey.units * valid)[:, *within(box, wider)]
