"""The risk on pixels that training does not count."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch.nn import functional

from napari_esure.analysis.result import ChannelAnalysis
from napari_esure.data.array_types import Array
from napari_esure.inference.stages import Stages
from napari_esure.losses.additive import BlindLoss, SureLoss
from napari_esure.losses.batch import Batch
from napari_esure.networks.fusion import Neighbours
from napari_esure.networks.model import Model
from napari_esure.networks.optimism import Optimism
from napari_esure.quality.error import model_uncertainty, most_likely_error
from napari_esure.quality.sure import adjust_for_bias_correction, stein_terms
from napari_esure.training.patches import Patches

MAX_BACKWARDS = 0.02  # how far below 0 the noise passed may fall by chance, as a share of its variance; empirical
CONTRADICTION_Z_SCORE = 3  # standard errors; a run has up to ten checks, so fewer would reject good weights by chance
ADJACENT_SLOTS = 2  # the first of a context's slots hold the plane before and the plane after


@dataclass(frozen=True)
class Validation:
    """Means over some patches, in standard units."""

    risks: Array  # of each patch, scaled so that their mean is the mean over pixels
    propagated: float
    variance: float
    true_rmse: float | None
    neighbour_errors: Array | None  # of each patch, against the adjacent planes; None without a context

    @property
    def risk(self) -> float:
        return float(self.risks.mean())

    def is_worse_than(self, other: Validation) -> bool:
        change = self.risks - other.risks
        return bool(change.mean() > change.std() / math.sqrt(len(change)))

    def contradicts(self, other: Validation) -> bool:
        """Return whether the adjacent planes show this model to be clearly worse than another.

        The risk is only as right as the noise model, and training exploits its errors. This test uses no noise model.
        """
        if self.neighbour_errors is None or other.neighbour_errors is None or len(self.neighbour_errors) < 2:
            return False
        change = self.neighbour_errors - other.neighbour_errors
        return bool(change.mean() > CONTRADICTION_Z_SCORE * change.std(ddof=1) / math.sqrt(len(change)))

    def has_diverged_from(self, other: Validation) -> bool:
        """A denoiser that works against its input has found a fault in the noise model, not the scene."""
        backwards = self.propagated < min(other.propagated, 0) - MAX_BACKWARDS * self.variance
        return not math.isfinite(self.risk) or backwards or self.risk > other.risk + max(self.variance, abs(other.risk))


@torch.no_grad()
def validate(model: Model, batch: Batch, loss_function: SureLoss) -> Validation:
    """With the same random draws every time, so that differences between models are precise."""
    losses = loss_function(model, batch, torch.Generator(batch.y.device).manual_seed(0))
    weight = batch.counted / (batch.counted.mean() + 1e-12)
    true_rmse = None
    if batch.reference is not None and not isinstance(loss_function, BlindLoss):
        error = (batch.noise.correct_bias(batch.y, losses.restored) - batch.reference) * batch.unit
        true_rmse = float((error.cpu().double().square() * weight.cpu()).mean().sqrt())
    return Validation(
        (losses.risk * weight).mean((1, 2, 3)).cpu().numpy().astype(float),
        float((losses.propagated * weight).mean()),
        float((batch.noise.variance(losses.restored) * weight).mean()),
        true_rmse,
        _errors_against_neighbours(model, batch),
    )


def _errors_against_neighbours(model: Model, batch: Batch) -> Array | None:
    """Restore each patch without the planes before and after it, and return its squared distance from their mean.

    Their noise is independent of the result's, so this is the true error plus a constant, as in Noise2Noise.
    """
    if batch.neighbours is None:
        return None
    planes, counts = batch.neighbours
    has_both = counts[:, :ADJACENT_SLOTS].amin(1) > 0
    others = counts.clone()
    others[:, :ADJACENT_SLOTS] = 0
    restored = model(batch.y, batch.noise, Neighbours(planes, others))
    errors = (planes[:, :ADJACENT_SLOTS].mean(1) - restored).square() * batch.counted * has_both
    return errors.mean((1, 2, 3)).cpu().numpy().astype(float)


@torch.no_grad()
def _stein_terms(model: Model, batch: Batch, analysis: ChannelAnalysis) -> list[torch.Tensor]:
    """Return the terms for the stages as a result has them. A patch begins anywhere in a mosaic's period."""
    stages = replace(Stages.for_channel(model, analysis), follows_phase=model.follows_phase, period=(1, 1))
    generator = torch.Generator(batch.y.device).manual_seed(0)
    *terms, least, plain = stein_terms(stages.mean, batch.y, batch.noise, batch.neighbours, generator)
    return [*adjust_for_bias_correction(terms, batch.y, plain, batch.noise), least]


def estimated_rmse(model: Model, patches: Patches) -> float | None:
    """The error that a result is given, on patches from all over the data. None where that has none."""
    if not all(analysis.has_error for analysis in patches.analyses):
        return None
    batch = patches.representative()
    terms = _stein_terms(model, batch, patches.analyses[0])
    counted = batch.counted.expand_as(batch.y).cpu() > 0
    sure, passed, variance, least = (
        (term.cpu() * batch.unit.cpu().double().square())[counted].numpy() for term in terms
    )
    if not sure.size:
        return None
    figures = [(s.noise[0].uncertainty, s.noise[0].error_ratio, s.correction_error) for s in patches.analyses]
    uncertainty, ratio, added = np.mean(figures, 0)
    doubt = math.hypot(
        model_uncertainty(uncertainty, variance.mean(), passed.mean()), sure.std() / math.sqrt(sure.size)
    )
    error = most_likely_error(sure.mean(), ratio * max(passed.mean(), least.mean()), doubt)
    return None if error is None else math.sqrt(error + added)


def optimism(model: Model, untrained: Model, patches: Patches) -> Optimism:
    """How much too low SURE reads on the pixels that were trained on, and that figure's standard error.

    It is the gain over a network that never saw the data, on those pixels less that on held-out ones.
    """
    gains = []
    for batch in (patches.trained_on(), patches.held_out()):
        before, after = (_stein_terms(network, batch, patches.analyses[0])[0] for network in (untrained, model))
        gained = (before - after) * batch.counted / (batch.counted.mean() + 1e-12)
        # In quarters, so that even one patch has a standard error.
        gains.append(functional.adaptive_avg_pool2d(gained.mean(1), 2).flatten().cpu().numpy().astype(float))
    error = math.sqrt(sum(gain.var() / len(gain) for gain in gains))
    return Optimism(max(float(gains[0].mean() - gains[1].mean()), 0.0), error)
