"""Judging a model during training, without clean images.

The risk is a self-supervised estimate of the squared error, such as Stein's unbiased risk estimate (SURE). `validate`
computes it on held-out pixels, from which the trainer decides which weights to keep. `estimate_rmse` gives the error
that the training curve shows. `measure_optimism` finds how much too low SURE reads on the pixels that were trained on.

Values are in standard units, in which the noise's standard deviation is 1 at the mean brightness, unless stated
otherwise. The propagated noise is the covariance between the input's noise and the output, so it says how much noise a
model lets through. A plane's neighbours are means of other planes of the stack, each in a fixed place called a slot.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from napari_esure.analysis.result import ChannelAnalysis
from napari_esure.data.array_types import Array
from napari_esure.inference.stages import Stages
from napari_esure.losses.additive import BlindLoss, SureLoss
from napari_esure.losses.batch import Batch
from napari_esure.networks.fusion import Neighbours
from napari_esure.networks.model import Model
from napari_esure.networks.optimism import Optimism
from napari_esure.quality.error import estimate_mse, standard_error_from_sigma
from napari_esure.quality.sure import adjust_for_bias_correction, measure_stein_terms
from napari_esure.training.patches import Patches

# How far below 0 the propagated noise may fall by chance, as a fraction of the noise's variance. It is empirical.
NEGATIVE_PROPAGATION_TOLERANCE = 0.02
# The standard errors by which the adjacent planes must show a model to be worse, for it to be rejected. A run has up to
# ten validations, so a lower threshold would reject good weights by chance.
CONTRADICTION_Z_SCORE = 3
ADJACENT_SLOTS = 2  # a plane's list of neighbours begins with these two: the plane before, and the plane after
PROBE_SEED = 0  # every model gets the same random draws, so that the differences between models are precise
COUNT_EPSILON = 1e-12  # keeps a batch in which no pixel counts from dividing by zero


@dataclass(frozen=True)
class Validation:
    """How well a model does on the held-out patches.

    Attributes
    ----------
    risks : array of (patch,)
        The risk of each patch, scaled so that their mean is the mean over the pixels that count.
    propagated : float
        The mean covariance between the noise and the model's output, which is the noise that the model lets through.
    variance : float
        The mean variance of the noise.
    true_rmse : float or None
        The error against a clean reference, in the data's units, if the user gave one. It decides nothing.
    neighbour_errors : array of (patch,), or None
        The mean squared difference of each restored patch from the adjacent planes, if neighbouring planes are used.
    """

    risks: Array
    propagated: float
    variance: float
    true_rmse: float | None
    neighbour_errors: Array | None

    @property
    def risk(self) -> float:
        """The mean risk over all patches."""
        return float(self.risks.mean())

    def is_worse_than(self, other: Validation) -> bool:
        """Return whether the risk exceeds another model's by more than one standard error of their difference."""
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
        """Return whether training has gone wrong since an earlier validation.

        That is so if the risk is not finite, or has risen by more than both the noise's variance and its own earlier
        size. It is also so if the output has come to move against the input's noise. Such a denoiser exploits an error
        of the noise model, and has not learnt the scene.
        """
        if not math.isfinite(self.risk):
            return True
        has_soared = self.risk > other.risk + max(self.variance, abs(other.risk))
        opposes_input = self.propagated < min(other.propagated, 0) - NEGATIVE_PROPAGATION_TOLERANCE * self.variance
        return has_soared or opposes_input


class _PixelTerms(NamedTuple):
    """What the error is estimated from. Each tensor is (patch, component, y, x)."""

    sure: Tensor  # the estimate of the squared error
    propagated: Tensor  # the noise that reaches the result
    variance: Tensor  # of the noise
    output_variance: Tensor  # the variance that the noise causes in the result


@torch.no_grad()
def validate(model: Model, batch: Batch, loss_function: SureLoss) -> Validation:
    """Return how well a model does on a batch of held-out patches, under a loss."""
    terms = loss_function(model, batch, torch.Generator(batch.y.device).manual_seed(PROBE_SEED))
    weight = batch.loss_mask / (batch.loss_mask.mean() + COUNT_EPSILON)
    true_rmse = None
    # Blind training restores a noisier image than the user's, whose error would mislead.
    if batch.reference is not None and not isinstance(loss_function, BlindLoss):
        error = (batch.noise.correct_bias(batch.y, terms.restored) - batch.reference) * batch.unit
        true_rmse = float((error.cpu().double().square() * weight.cpu()).mean().sqrt())
    return Validation(
        risks=_to_array((terms.risk * weight).mean((1, 2, 3))),
        propagated=float((terms.propagated * weight).mean()),
        variance=float((batch.noise.variance(terms.restored) * weight).mean()),
        true_rmse=true_rmse,
        neighbour_errors=_compare_with_adjacent_planes(model, batch),
    )


def estimate_rmse(model: Model, patches: Patches) -> float | None:
    """Return the root mean squared error of a model's results, in the data's units, or None if it cannot be told.

    It is the estimate that a finished result gets from `quality/error.py`, but made on a few patches.
    """
    analyses = patches.analyses
    if not all(analysis.can_estimate_error for analysis in analyses):
        return None
    batch = patches.cut_representative()
    terms = _compute_pixel_terms(model, batch, analyses[0])
    is_used = batch.loss_mask.expand_as(batch.y).cpu() > 0

    def select_in_data_units(term: Tensor) -> Array:
        return (term.cpu() * batch.unit.cpu().double().square())[is_used].numpy()

    sure = select_in_data_units(terms.sure)
    if not sure.size:
        return None
    propagated = select_in_data_units(terms.propagated).mean()
    variance = select_in_data_units(terms.variance).mean()
    output_variance = select_in_data_units(terms.output_variance).mean()

    # For each channel: the relative uncertainty of σ, the usual ratio of a result's squared error to the noise that is
    # left in it, and the squared error that correcting the detector's faults adds.
    by_channel = [
        (analysis.noise[0].uncertainty, analysis.noise[0].error_ratio, analysis.correction_error)
        for analysis in analyses
    ]
    sigma_uncertainty, error_ratio, correction_error = np.mean(by_channel, axis=0)
    sampling_error = sure.std() / math.sqrt(sure.size)
    standard_error = math.hypot(standard_error_from_sigma(sigma_uncertainty, variance, propagated), sampling_error)
    # SURE is unbiased but uncertain, so it updates a prior that comes from the noise that is left in the result.
    prior = error_ratio * max(propagated, output_variance)
    squared_error = estimate_mse(sure.mean(), prior, standard_error)
    return None if squared_error is None else math.sqrt(squared_error + correction_error)


def measure_optimism(model: Model, untrained: Model, patches: Patches) -> Optimism:
    """Return how much too low SURE reads on the pixels that a model was trained on.

    That is the model's improvement over an `untrained` one on those pixels, less its improvement on held-out pixels.
    Comparing improvements takes out the fact that some patches are harder than others.
    """
    trained_on = _measure_improvements(model, untrained, patches.cut_trained_on(), patches.analyses[0])
    held_out = _measure_improvements(model, untrained, patches.cut_held_out(), patches.analyses[0])
    standard_error = math.sqrt(trained_on.var() / len(trained_on) + held_out.var() / len(held_out))
    return Optimism(max(float(trained_on.mean() - held_out.mean()), 0.0), standard_error)


def _measure_improvements(model: Model, untrained: Model, batch: Batch, analysis: ChannelAnalysis) -> Array:
    """Return how much training lowered SURE in each quarter of each patch.

    With quarters, even a single patch gives several values, from which a standard error can be computed.
    """
    before = _compute_pixel_terms(untrained, batch, analysis).sure
    after = _compute_pixel_terms(model, batch, analysis).sure
    improvement = (before - after) * batch.loss_mask / (batch.loss_mask.mean() + COUNT_EPSILON)
    return _to_array(functional.adaptive_avg_pool2d(improvement.mean(1), output_size=2).flatten())


def _compare_with_adjacent_planes(model: Model, batch: Batch) -> Array | None:
    """Restore each patch without the planes before and after it, and return its squared distance from their mean.

    The noise of those two planes is independent of the result. So the distance is the true error plus a constant, as in
    Noise2Noise. The result is None if the batch has no neighbouring planes.
    """
    if batch.neighbours is None:
        return None
    planes, counts = batch.neighbours
    has_both = counts[:, :ADJACENT_SLOTS].amin(1) > 0
    counts_without_adjacent = counts.clone()
    counts_without_adjacent[:, :ADJACENT_SLOTS] = 0
    restored = model(batch.y, batch.noise, Neighbours(planes, counts_without_adjacent))
    errors = (planes[:, :ADJACENT_SLOTS].mean(1) - restored).square() * batch.loss_mask * has_both
    return _to_array(errors.mean((1, 2, 3)))


@torch.no_grad()
def _compute_pixel_terms(model: Model, batch: Batch, analysis: ChannelAnalysis) -> _PixelTerms:
    """Return the terms of SURE for the model together with the steps that follow it when a stack is restored."""
    # A patch begins anywhere in the period of a sensor's colour mosaic, so the mosaic is ignored.
    stages = replace(Stages.for_channel(model, analysis), follows_phase=model.follows_phase, period=(1, 1))
    generator = torch.Generator(batch.y.device).manual_seed(PROBE_SEED)
    sure, propagated, variance, output_variance, restored = measure_stein_terms(
        stages.mean, batch.y, batch.noise, batch.neighbours, generator
    )
    sure, propagated, variance = adjust_for_bias_correction(
        [sure, propagated, variance], batch.y, restored, batch.noise
    )
    return _PixelTerms(sure, propagated, variance, output_variance)


def _to_array(values: Tensor) -> Array:
    return values.cpu().numpy().astype(float)
