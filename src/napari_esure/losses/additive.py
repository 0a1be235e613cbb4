"""The self-supervised losses for additive noise, such as Gaussian and Poisson-Gaussian noise.

The data are y = x + n, with x the clean image and n noise of mean zero and known covariance Σ. Each loss estimates the
squared error of a denoiser h without knowing x, by the one formula of `stein.py`. They differ in the input that they
give h, and in the target that they compare its output with:

=================  ===============  ==========================================
Loss               Input            Target
=================  ===============  ==========================================
`SureLoss`         y                y
`TwoExposureLoss`  y                a second exposure, or its mean with y
`ESureLoss`        y + a little z   y, or its mean with a second exposure
`BlindLoss`        y + a lot of z   y, which is a low-noise image
`ValidationLoss`   y                that of the loss that it validates
=================  ===============  ==========================================

Here z is added noise. SURE is Stein's unbiased risk estimate, and eSURE is its extension to an input and a target whose
noises are correlated. The risk is the expected squared error.

In the formulas, σ is the noise's local standard deviation, and J_h is the Jacobian of h. The trace of J_h is the
divergence, which says how closely the output follows the input. Weighted by Σ, it gives the propagated noise, which is
the covariance of the output with the noise. `ring_mean` gives the brightness around a pixel, without that pixel.

Tensors are in standard units, in which σ is 1 at the mean brightness. In their shapes, y and x are rows and columns.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import ClassVar, NamedTuple

import torch
from torch import Tensor

from napari_esure.analysis.exposures import SecondExposure
from napari_esure.losses.batch import Batch, LossTerms, ring_mean
from napari_esure.losses.divergence import (
    DivergenceMethod,
    Estimator,
    Response,
    estimate_by_added_noise,
    estimate_by_autodiff,
    estimate_by_finite_difference,
)
from napari_esure.losses.stein import risk
from napari_esure.networks.fusion import Neighbours, Restorer
from napari_esure.noise.batch import BatchNoise
from napari_esure.noise.model import NoiseModel
from napari_esure.settings import Settings

# eSURE adds noise with a standard deviation of alpha times σ. More of it hides larger errors of the noise model, but
# makes the input less like the images that are restored. The values are empirical.
MIN_ALPHA = 0.4  # for white noise
MAX_ALPHA = 1.0  # for strongly correlated noise; it is reached at a correlation of 0.56 between adjacent pixels
MAX_WHITE_CORRELATION = 0.1  # between adjacent pixels; up to it, the noise counts as white
ALPHA_PER_CORRELATION = 1.3  # the slope at which alpha rises beyond that
# The fraction by which an uncertain estimate of the variance is raised, at MAX_ALPHA. See `ESureLoss`.
MAX_VARIANCE_INFLATION = 0.15

# Blind training adds noise of at least this standard deviation, in units of σ, since the estimate of the divergence
# divides by it.
MIN_BLIND_ADDED_STD = 0.01


class Target(NamedTuple):
    """How a loss's target is made: it is ``weight * y + (1 - weight) * second exposure``.

    Attributes
    ----------
    weight : float
        The weight of y.
    covariance_ratio : float
        The covariance between the noises of the target and y, over the variance of y's noise. It multiplies the
        variance wherever that appears in a loss, so `ESureLoss` also uses it to apply its variance inflation.
    """

    weight: float
    covariance_ratio: float


class NetworkInput(NamedTuple):
    """What a loss gives the denoiser, which is the image ``y + added_std * unit_noise``.

    Attributes
    ----------
    y : tensor of (patch, component, y, x)
        The patches before any noise is added.
    noise : BatchNoise
        The noise model that the denoiser is told, which includes the added noise.
    neighbours : Neighbours or None
        The means of neighbouring planes, with noise added to them too.
    std : tensor
        The local σ, of which the step of a finite difference is a fraction. For `BlindLoss` it includes added noise.
    added_std : tensor or float
        The standard deviation of the added noise.
    unit_noise : tensor or float
        A draw of noise of unit variance, with the correlation of the data's noise.
    """

    y: Tensor
    noise: BatchNoise
    neighbours: Neighbours | None
    std: Tensor
    added_std: Tensor | float = 0.0
    unit_noise: Tensor | float = 0.0

    def add_noise(self) -> Tensor:
        """Return the patches with the added noise."""
        return self.y + self.added_std * self.unit_noise


@dataclass(frozen=True)
class SureLoss:
    r"""Stein's unbiased risk estimate (SURE) for a single noisy image, and the base class of all losses.

    With :math:`y = x + n` and :math:`n \sim N(0, \Sigma)`,

    .. math:: \|y - h(y)\|^2 - \mathrm{tr}\,\Sigma + 2\,\mathrm{tr}(\Sigma J_h(y))

    is an unbiased estimate of :math:`\|x - h(y)\|^2`. The last trace is estimated with a random probe [1]_. For
    Poisson-Gaussian noise, :math:`\Sigma` depends on the brightness, which is taken from the denoiser's output.

    A subclass changes the target in `choose_target`, the input in `make_input`, or the whole loss in `__call__`.

    Parameters
    ----------
    method : str
        The name that is recorded in the model's description. It does not change the loss.
    divergence : DivergenceMethod
        How the last trace is estimated. With `DivergenceMethod.NONE` it is left out.
    epsilon : float
        The step of a finite difference, as a fraction of the local σ.

    Attributes
    ----------
    measures_error : bool
        Whether the loss estimates the squared error on the data as they are, so that an error can be reported.

    References
    ----------
    .. [1] Ramani, Blu and Unser, IEEE TIP 2008.
    """

    measures_error: ClassVar[bool] = True

    method: str = "sure"
    divergence: DivergenceMethod = DivergenceMethod.FINITE_DIFFERENCE
    epsilon: float = Settings.epsilon

    def __call__(self, model: Restorer, batch: Batch, generator: torch.Generator) -> LossTerms:
        """Return a denoiser's loss at each pixel of a batch. All random numbers are drawn from `generator`."""
        return self._compute_terms(model, batch, self.make_input(batch, generator), generator)

    def choose_target(self, second_exposure: SecondExposure | None) -> Target:
        """Return how the target is made for a channel that has this second exposure, or none."""
        return Target(weight=1.0, covariance_ratio=1.0)

    def make_input(self, batch: Batch, generator: torch.Generator) -> NetworkInput:
        """Return what the denoiser is given for a batch."""
        return NetworkInput(batch.y, batch.noise, batch.neighbours, std=batch.noise.std(ring_mean(batch.y)))

    def for_validation(self) -> SureLoss:
        """Return the loss that judges the denoiser on held-out pixels, as it will be used: without added noise.

        Any divergence is then estimated by a finite difference, with the default step whatever the user has set.
        `BlindLoss` inherits this method and still adds noise, since it trains for noisier images than it is given.
        """
        if self.divergence is DivergenceMethod.NONE:
            return replace(self, epsilon=Settings.epsilon)
        return replace(self, divergence=DivergenceMethod.FINITE_DIFFERENCE, epsilon=Settings.epsilon)

    def _compute_terms(
        self, model: Restorer, batch: Batch, given: NetworkInput, generator: torch.Generator
    ) -> LossTerms:
        """Return the risk of the denoiser's output for the `given` input, against the batch's target."""
        response = self._probe_denoiser(model, batch, given, generator)
        restored = response.outputs.mean(0).detach()  # stands in for x, on which the noise's variance may depend
        covariance = batch.covariance_ratio * batch.noise.stein_weight(batch.y, restored)
        variance = batch.covariance_ratio * batch.noise.unbiased_variance(batch.y, restored)
        return LossTerms(
            risk=risk(response, batch.target, variance, covariance),
            propagated=covariance * response.divergence,
            restored=restored,
        )

    def _probe_denoiser(
        self, model: Restorer, batch: Batch, given: NetworkInput, generator: torch.Generator
    ) -> Response:
        """Run the denoiser, and estimate its divergence by this loss's method."""
        h = make_estimator(model, given.noise, given.neighbours)
        y = given.add_noise()
        if self.divergence is DivergenceMethod.NONE:
            return Response(h(y[None]), divergence=torch.zeros_like(y))
        if self.divergence is DivergenceMethod.ADDED_NOISE:
            return estimate_by_added_noise(h, given.y, given.unit_noise, given.added_std)
        if self.divergence is DivergenceMethod.EXACT:
            return estimate_by_autodiff(h, y, probe=batch.noise.draw(y, generator))
        step = self.epsilon * given.std
        return estimate_by_finite_difference(h, y, probe=batch.noise.draw(y, generator), step=step)


class TwoExposureLoss(SureLoss):
    r"""Extended SURE (eSURE) or Noise2Noise, for two exposures of one scene [1]_.

    The exposures :math:`y` and :math:`y_2` both have the mean :math:`x`, and their noises may be correlated. For a
    target :math:`t = w y + (1 - w) y_2`, whose noise has the covariance :math:`c\Sigma` with that of :math:`y`,

    .. math:: \|t - h(y)\|^2 - c\,\mathrm{tr}\,\Sigma + 2c\,\mathrm{tr}(\Sigma J_h(y))

    estimates :math:`\|x - h(y)\|^2`.

    - eSURE takes the :math:`w` that leaves the target the least noise. The estimate is then unbiased.
    - Noise2Noise is chosen by ``divergence=DivergenceMethod.NONE``. Its target must share no noise with the input, so
      :math:`w = c = 0`. The estimate is then too high by a constant, the variance of :math:`y_2`.

    The parameters are those of `SureLoss`.

    References
    ----------
    .. [1] Zhussip, Soltanayev and Chun, NeurIPS 2019, theorem 3.
    """

    def choose_target(self, second_exposure: SecondExposure | None) -> Target:
        if self.divergence is DivergenceMethod.NONE:
            return Target(weight=0.0, covariance_ratio=0.0)
        if second_exposure is None:
            return super().choose_target(None)
        return Target(second_exposure.weight, second_exposure.covariance_ratio)


@dataclass(frozen=True)
class ESureLoss(TwoExposureLoss):
    r"""Extended SURE with a little noise added to the input [1]_. It is the default loss.

    With :math:`y = x + n`, :math:`n \sim N(0, \Sigma)` and added noise :math:`z \sim N(0, \alpha^2\Sigma)`,

    .. math:: \|y - h(y+z)\|^2 - \mathrm{tr}\,\Sigma + 2\,\mathrm{tr}(\Sigma J_h(y+z))

    is an unbiased estimate of :math:`\|x - h(y+z)\|^2`. The added noise smooths over quantisation and errors of the
    noise model, which a network would otherwise exploit. With a second exposure, the target is that of
    `TwoExposureLoss`.

    Parameters
    ----------
    method, divergence, epsilon
        See `SureLoss`.
    alpha : float
        The standard deviation of the added noise, relative to the local σ.
    variance_inflation : float
        The fraction by which the estimated variance is raised, if there is no second exposure. The specimen hides the
        low frequencies of correlated noise, so the estimate is too low. It is applied through the target's
        `covariance_ratio`, which is then over 1.

    References
    ----------
    .. [1] Zhussip, Soltanayev and Chun, NeurIPS 2019, theorem 3.
    """

    alpha: float = MIN_ALPHA
    variance_inflation: float = 0.0

    def choose_target(self, second_exposure: SecondExposure | None) -> Target:
        if second_exposure is None:
            return Target(weight=1.0, covariance_ratio=1 + self.variance_inflation)
        return super().choose_target(second_exposure)

    def make_input(self, batch: Batch, generator: torch.Generator) -> NetworkInput:
        std = batch.noise.added_std(ring_mean(batch.y))
        added_std = self.alpha * std
        neighbours = _add_noise_to_neighbours(batch, added_std, generator)
        unit_noise = batch.noise.draw(batch.y, generator)
        return NetworkInput(batch.y, batch.noise.with_added(self.alpha), neighbours, std, added_std, unit_noise)

    def for_validation(self) -> SureLoss:
        return ValidationLoss(self.method)


class ValidationLoss(TwoExposureLoss):
    r"""The risk by which eSURE training is validated: that of the denoiser on the data as they are.

    It is the risk of `TwoExposureLoss`, except that the noise model chooses how the input is probed:

    .. math:: \|t - h(y)\|^2 - c\,\mathrm{tr}\,\Sigma + 2c\,v \cdot (h(y + \delta) - h(y))

    with the step :math:`\delta` and the weights :math:`v` of `BatchNoise.probe`. That is usually a finite difference.
    But a slope would mislead where the values are a few counted photons. For such data the step takes one photon from
    random pixels. That rests on Hudson's identity for Poisson counts, ``E[(y - x) h(y)] = E[y (h(y) - h(y - 1))]``.

    The parameters `divergence` and `epsilon` have no effect on this loss.
    """

    def __call__(self, model: Restorer, batch: Batch, generator: torch.Generator) -> LossTerms:
        y = batch.y
        noise = batch.noise
        restored = model(y, noise, batch.neighbours)
        probe = noise.probe(y, restored, generator)
        change = model(y + probe.step, noise, batch.neighbours) - restored
        propagated = batch.covariance_ratio * probe.weight * change
        variance = batch.covariance_ratio * noise.unbiased_variance(y, restored)
        return LossTerms((batch.target - restored).square() - variance + 2 * propagated, propagated, restored)


@dataclass(frozen=True, kw_only=True)
class BlindLoss(TwoExposureLoss):
    r"""The loss that trains one denoiser for a whole range of noise levels, on low-noise images that are made noisier.

    The images :math:`y = x + n` have a little Gaussian noise, of standard deviation :math:`\sigma`. For each patch a
    level :math:`s` is drawn uniformly from the range, and noise :math:`z` of variance :math:`s^2 - \sigma^2` is added.
    The loss is that of eSURE [1]_, divided by :math:`s^2` so that every level counts alike:

    .. math:: (\|y - h(y+z)\|^2 - \mathrm{tr}\,\Sigma + 2\,\mathrm{tr}(\Sigma J_h(y+z))) / s^2

    Parameters
    ----------
    method, divergence, epsilon
        See `SureLoss`. Without a divergence, only the first term is left, as in Noise2Noise.
    sigmas : tuple of two floats
        The lowest and the highest :math:`s`, in the data's units.
    is_own_target : bool
        Whether the noisier image :math:`y + z` is the target too, in place of :math:`y`. The loss is then plain SURE.

    References
    ----------
    .. [1] Zhussip, Soltanayev and Chun, NeurIPS 2019, theorem 3.
    """

    measures_error = False

    sigmas: tuple[float, float]
    is_own_target: bool = False

    def make_input(self, batch: Batch, generator: torch.Generator) -> NetworkInput:
        y = batch.y
        low, high = self.sigmas
        uniform = torch.rand((len(y), 1, 1, 1), generator=generator, dtype=y.dtype, device=y.device)
        # `batch.unit` is the standard deviation of the images' own noise, in the data's units. The total cannot be less
        # than that, and dividing by it gives standard units.
        total_std = (low + (high - low) * uniform).maximum(batch.unit) / batch.unit
        added_std = (total_std.square() - 1).sqrt().clamp(min=MIN_BLIND_ADDED_STD)
        unit_noise = batch.noise.draw(y, generator)
        neighbours = _add_noise_to_neighbours(batch, added_std, generator)
        total_noise = batch.noise.scale_variance(total_std.square())
        return NetworkInput(y, total_noise, neighbours, total_std, added_std, unit_noise)

    def __call__(self, model: Restorer, batch: Batch, generator: torch.Generator) -> LossTerms:
        given = self.make_input(batch, generator)
        if self.is_own_target:
            batch = replace(batch, target=given.add_noise(), noise=given.noise)
        terms = self._compute_terms(model, batch, given, generator)
        total_variance = given.std.square()
        return LossTerms(terms.risk / total_variance, terms.propagated / total_variance, terms.restored)


def choose_alpha(noise: NoiseModel) -> float:
    """Return how much noise eSURE adds, relative to the local σ.

    Correlated noise gets more, since its spectrum is less certain than the variance of white noise.
    """
    mean_correlation = sum(noise.correlation.values()) / 2  # between adjacent pixels, along Y and along X
    excess = max(mean_correlation - MAX_WHITE_CORRELATION, 0)
    return min(MIN_ALPHA + excess * ALPHA_PER_CORRELATION, MAX_ALPHA)


def choose_variance_inflation(noise: NoiseModel) -> float:
    """Return the fraction by which an uncertain variance is raised, which grows with the correlation as alpha does.

    It errs on the high side, because training learns to keep any noise that the loss does not account for.
    """
    return MAX_VARIANCE_INFLATION * (choose_alpha(noise) - MIN_ALPHA) / (MAX_ALPHA - MIN_ALPHA)


def make_estimator(model: Restorer, noise: BatchNoise, neighbours: Neighbours | None) -> Estimator:
    """Return the denoiser as a function h of the images alone.

    h takes and returns (version, patch, ...), so it restores several perturbed versions of a batch in one call.
    """

    def h(versions: Tensor) -> Tensor:
        version_count, patch_count = versions.shape[:2]
        patches = torch.arange(patch_count, device=versions.device).repeat(version_count)
        repeated_neighbours = None
        if neighbours is not None:
            repeated_neighbours = Neighbours(neighbours.planes[patches], neighbours.counts[patches])
        restored: Tensor = model(versions.flatten(0, 1), noise.select(patches), repeated_neighbours)
        return restored.view_as(versions)

    return h


def _add_noise_to_neighbours(batch: Batch, added_std: Tensor, generator: torch.Generator) -> Neighbours | None:
    """Make the neighbouring planes as noisy as the input, since the denoiser has one noise model for all."""
    if batch.neighbours is None:
        return None
    return batch.neighbours.add_noise(added_std, batch.noise, generator)
