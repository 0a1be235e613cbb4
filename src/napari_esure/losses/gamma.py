"""The self-supervised loss for speckle, the multiplicative noise of radar, ultrasound and other coherent imaging.

The intensity of speckle has a gamma distribution, for which the losses of `additive.py` do not hold. Its number of
looks L is the shape of that distribution: the noise's variance is x² / L at a clean intensity x. Below, y is the
speckled intensity, and h is the denoiser.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from napari_esure.losses.additive import MIN_ALPHA, SureLoss, TwoExposureLoss, make_estimator
from napari_esure.losses.batch import Batch, LossTerms
from napari_esure.losses.divergence import Estimator
from napari_esure.networks.fusion import Restorer
from napari_esure.noise.speckle import SPLIT_QUANTILES, TARGET_FRACTION, SpeckleBatch

# The penalty for following the input's noise is raised by this empirical factor. Real speckle fits its model less well
# than simulated speckle does, and the exact penalty then leaves some of it in the result.
PENALTY_FACTOR = 1.1


@dataclass(frozen=True)
class SpeckleLoss(TwoExposureLoss):
    r"""The negative log-likelihood of gamma noise, against a noisy target.

    With :math:`y = x g` and :math:`g \sim \mathrm{Gamma}(L, 1/L)`, the loss for an input :math:`u` and a target
    :math:`t` of mean :math:`x` is

    .. math:: 2L\,(\log h(u) + t / h(u))

    If the noises of :math:`u` and :math:`t` are independent, the mean loss is lowest at :math:`h(u) = x`. Near that
    minimum, the factor :math:`2L` makes the loss equal to the squared error over the noise's variance, plus a constant.
    The data decide what :math:`u` and :math:`t` are:

    - With a second exposure, they are the two exposures, as in Noise2Noise.
    - One image of uncorrelated speckle is split into two independent ones, by `split_speckle`.
    - One image of correlated speckle is its own target, with the penalty of `compute_stein_loss`.

    Parameters
    ----------
    method, divergence, epsilon
        See `SureLoss`. The caller must pass `DivergenceMethod.NONE`, which makes any second exposure alone the target.
    alpha : float
        The standard deviation of the noise that is added to correlated speckle, relative to the speckle's own.
    """

    measures_error = False

    alpha: float = MIN_ALPHA

    def for_validation(self) -> SureLoss:
        return SpeckleLoss(self.method, self.divergence)  # with the default alpha, which adds the least noise

    def __call__(self, model: Restorer, batch: Batch, generator: torch.Generator) -> LossTerms:
        y = batch.y
        noise = batch.noise
        assert isinstance(noise, SpeckleBatch)
        if batch.has_second_exposure:
            restored = model(y, noise, None)
            loss = gamma_loss(restored, batch.target)
        elif noise.is_white:
            noisier, target = split_speckle(y, noise.splits, generator)
            restored = model(noisier, noise.scale_variance(1 / (1 - TARGET_FRACTION)), None)
            loss = gamma_loss(restored, target)
        else:
            h = make_estimator(model, noise.with_added(self.alpha), neighbours=None)
            loss, restored = compute_stein_loss(h, y, noise.looks, noise.draw(y, generator), self.alpha)
        return LossTerms(risk=2 * loss * noise.looks, propagated=torch.zeros_like(y), restored=restored.detach())


def gamma_loss(restored: Tensor, target: Tensor) -> Tensor:
    """Return the negative log-likelihood of a gamma-distributed target, for one look and without its constant."""
    return restored.log() + target / restored


def split_speckle(y: Tensor, quantiles: Tensor, generator: torch.Generator) -> tuple[Tensor, Tensor]:
    """Split speckled images into two whose noises are independent, and which both have the mean of `y`.

    Let p be `TARGET_FRACTION`, the fraction of the looks that goes to the target. A random fraction
    b ~ Beta(pL, (1 - p)L) divides each pixel into two independent gamma variables, of pL and (1 - p)L looks.

    Parameters
    ----------
    y : tensor of (patch, 1, y, x)
        The intensities.
    quantiles : tensor
        For each patch, `SPLIT_QUANTILES` quantiles of that beta distribution, from which b is drawn.
    generator : torch.Generator
        The source of the draws.

    Returns
    -------
    noisier, target : tensors like `y`
        ``y (1 - b) / (1 - p)`` and ``y b / p``.
    """
    indices = torch.randint(SPLIT_QUANTILES, y.shape, generator=generator, device=y.device)
    fraction = quantiles.flatten(1).gather(1, indices.flatten(1)).view(y.shape)
    noisier = y * (1 - fraction) / (1 - TARGET_FRACTION)
    target = y * fraction / TARGET_FRACTION
    return noisier, target


def compute_stein_loss(h: Estimator, y: Tensor, looks: Tensor, probe: Tensor, alpha: float) -> tuple[Tensor, Tensor]:
    """Return the gamma loss of correlated speckle, which cannot be split, against the image itself.

    Since the output follows the target's noise, that loss is too low by the mean of ``(x - y) / h(y)``. Gamma noise
    obeys the Stein identity ``E[(y - x) f(y)] = x / L · E[df / d log y]``. With f = 1 / h, and h standing in for x, the
    identity gives the missing amount, which is added to the loss as a penalty.

    Parameters
    ----------
    h : Estimator
        The denoiser.
    y : tensor of (patch, 1, y, x)
        The intensities.
    looks : tensor
        L, for each patch.
    probe : tensor like `y`
        A Gaussian draw of unit variance with the speckle's correlation, along which the derivative is taken.
    alpha : float
        The step of that derivative in log y, in units of the speckle's relative standard deviation 1 / √L.

    Returns
    -------
    loss, restored : tensors like `y`
        The loss for one look, and the denoiser's output.
    """
    step = alpha / looks.sqrt()
    # Taking off half the variance gives these log-normal factors a mean of 1.
    factors = (torch.stack([probe, -probe]) * step - step.square() / 2).exp()
    outputs = h(y * factors)
    restored = outputs.mean(0)
    slope = probe * (1 / outputs[0] - 1 / outputs[1]) / (2 * step)
    loss = gamma_loss(outputs, y).mean(0)
    # The slope of 1 / h is negative where h follows its input, so this raises the loss.
    return loss - PENALTY_FACTOR * restored.detach() / looks * slope, restored
