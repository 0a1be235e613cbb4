"""The error of a restoration, estimated without a clean image.

Two estimates are combined. SURE is unbiased, but it is a small difference of large terms, so an
error of 1% in sigma can halve it. The noise that passes through a denoiser equals its error if the
denoiser is the best possible (Tweedie's formula); that hardly depends on sigma, but holds only roughly.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from scipy import ndimage
from torch import Tensor

from napari_esure.data.channel import Box, Index
from napari_esure.data.sampling import scattered
from napari_esure.data.stack import Array, Stack
from napari_esure.events import Notice, Progress, Work
from napari_esure.inference.predictor import Predictor
from napari_esure.inference.tiles import padded, with_halo, within

SAMPLE = 600_000  # pixels
FEWEST_PIXELS = 1000
STEP = 0.04
PASSED_RATIO, PASSED_SCATTER = 1.1, 0.3  # the error over the noise passed: median, and scatter of its logarithm
WIDEST = 3.0  # an interval whose top is more times its bottom says nothing useful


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
    ratios = np.linspace(-2.5, 7, 20_000)
    errors = passed * PASSED_RATIO * np.exp(ratios)
    # Heavy tails upwards: a poorly trained network is far from the best possible.
    prior = np.where(
        ratios < 0, -((ratios / PASSED_SCATTER) ** 2) / 2, -3 * np.log1p((ratios / PASSED_SCATTER) ** 2 / 6)
    )
    likelihood = -(((errors - sure) / max(doubt, 1e-3 * abs(sure), 1e-30)) ** 2) / 2
    density = prior + likelihood
    if density.max() < -10 and sure < passed:
        return None
    mass = np.exp(density - density.max()).cumsum()
    return np.asarray(np.interp([0.025, 0.5, 0.975], mass / mass[-1], errors))


def most_likely_error(sure: float, passed: float, doubt: float) -> float:
    errors = _posterior(sure, passed, doubt)
    return sure if errors is None else float(errors[1])


def _terms(
    predictor: Predictor, index: Index, box: Box, result: Stack | None = None, probes: int = 1
) -> tuple[Array, Array, Array, Array]:
    """SURE, the noise passed, and the noise's variance, in standard units; and where they hold."""
    tile, neighbours = predictor.inputs(index, box)
    y, noise, survey = tile.standard, predictor.noise, predictor.survey
    assert noise is not None
    with torch.inference_mode():
        # Flips change the divergence too little to matter, so one orientation measures it.
        plain = restored = predictor.model(y, noise, neighbours)
        if predictor.passes > 1 and result is None:
            restored = predictor.run(y, neighbours)
        elif predictor.passes > 1 and result is not None:
            known = np.where(tile.holes, 0, replace(survey.channel, stack=result).read(index, box))
            restored = torch.from_numpy(padded(survey.to_standard(known)))[None].to(y.device)
        generator = torch.Generator(y.device).manual_seed(hash((*index, box[0].start, box[1].start)) % 2**31)
        step, divergence = STEP * noise.spread(plain), torch.zeros_like(y)
        for _ in range(probes):
            probe = noise.draw(y, generator)
            divergence += probe * (predictor.model(y + step * probe, noise, neighbours) - plain) / (step * probes)
        passed = noise.stein_weight(y, restored) * divergence
        variance = noise.unbiased_variance(y)
        sure = (y - restored).square() - variance + 2 * passed

    def cropped(term: Tensor) -> Array:
        return np.asarray(term[0, :, : tile.holes.shape[0], : tile.holes.shape[1]].cpu().numpy(), float)

    return cropped(sure), cropped(passed), cropped(variance), ~tile.holes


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
        survey, allowance = predictor.survey, SAMPLE / len(predictors)
        sums, count = np.zeros(4), 0
        for (index,), box in scattered(survey.channel, 512 if survey.channel.pixels <= allowance else 256):
            yield Progress("Estimating the error", (number + min(count / allowance, 1)) / len(predictors))
            if predictor.inputs(index, box)[0].holes.all():
                continue
            *terms, valid = _terms(predictor, index, box, result)
            sure, passed, variance = ((term * survey.units**2)[:, valid] for term in terms)
            sums += [sure.mean(0).sum(), passed.mean(0).sum(), variance.mean(0).sum(), sure.var() * valid.sum()]
            count += int(valid.sum())
            if count >= allowance:
                break
        sure, passed, variance, scatter = sums / max(count, 1)
        if sure > 1.2 * variance > 0:
            yield Notice(
                f"{survey.title}: the result may be further from the truth than the input is. Train longer.", True
            )
        noise, square_unit = survey.noise[0], float(np.mean(survey.units**2))
        chance = math.sqrt(scatter * np.square(noise.autocorrelation).sum() / max(count * len(survey.noise), 1))
        model_doubt = 2 * noise.uncertainty * max(abs(variance - 2 * passed), 0.3 * variance)
        shared = math.hypot(model_doubt, bias[1] * square_unit)
        rows.append((survey.channel.pixels, sure + bias[0] * square_unit, passed, shared, chance, survey.peak))
    sizes, sures, passeds, shareds, chances, peaks = np.array(rows).T
    weight = sizes / sizes.sum()
    errors = _posterior(weight @ sures, weight @ passeds, math.hypot(weight @ shareds, *(weight * chances)))
    if errors is None or errors[2] > WIDEST**2 * errors[0]:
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
    wider = with_halo(box, shape, 32)
    _, passed, _, valid = _terms(predictor, index, wider, probes=6)
    smooth = ndimage.gaussian_filter(passed * valid, (0, 3, 3)) / (ndimage.gaussian_filter(valid * 1.0, 3) + 1e-9)
    return np.asarray(np.sqrt(smooth.clip(0) * PASSED_RATIO) * predictor.survey.units * valid)[:, *within(box, wider)]
