"""The self-supervised loss for photon counts (pure Poisson noise), whose input is made noisier by removing photons.

The usual loss, eSURE (the extended form of Stein's unbiased risk estimate), adds Gaussian noise to its input. But noise
that is added to small whole numbers can be rounded off again. A network learns to do so, and then keeps the photons'
own noise at no cost in the loss. Removing photons at random, which is binomial thinning, has no such flaw: the photons
that stay are independent of those that go.

In the formulas, y is the noisy image, x the clean one, and h the denoiser.
"""

import torch
from torch import Tensor

from napari_esure.analysis.result import ChannelAnalysis
from napari_esure.losses.additive import SureLoss, TwoExposureLoss, ValidationLoss, make_estimator
from napari_esure.losses.batch import Batch, LossTerms
from napari_esure.networks.fusion import Neighbours, Restorer
from napari_esure.noise.batch import BatchNoise
from napari_esure.noise.poisson_gaussian import PoissonGaussian, PoissonGaussianBatch

# The probability that a photon is removed. A higher one makes the loss less noisy, but its input less like the images
# that are restored. It is empirical, and the result hardly changes from 0.15 to 0.3.
REMOVED_FRACTION = 0.2
KEPT_FRACTION = 1 - REMOVED_FRACTION

# The binomial draw costs one pass over the batch for each possible outcome, so those are limited.
# Up to this many of a pixel's photons are thinned exactly. For any others, a Gaussian approximates the binomial draw.
MAX_EXACT_PHOTONS = 16
# At most this many of the exactly thinned photons are removed. A true draw would exceed it only once in 30,000 times.
MAX_REMOVED_PHOTONS = 10


class ThinningLoss(TwoExposureLoss):
    r"""Extended SURE (eSURE) for photon counts, with binomial thinning in place of added noise [1]_.

    With :math:`y \sim \mathrm{Poisson}(x)`, each photon is removed with the probability :math:`p`, and the rest are
    scaled by :math:`1 / (1 - p)`. That gives an input :math:`y + z`, in which :math:`z` has the mean 0. For two
    independent thinnings,

    .. math::

        \tfrac12 \sum_{i=1,2} \|y - h(y+z_i)\|^2 - \sum \mathrm{var}(y)
        + 2\,\frac{1-p}{2p}\,(z_1 - z_2) \cdot (h(y+z_1) - h(y+z_2))

    is an unbiased estimate of :math:`\|x - h(y+z)\|^2`. The last term is twice the covariance of the output with the
    noise. Two thinnings make it far less noisy than one, since what their outputs share cancels.

    The parameters are those of `SureLoss`, and :math:`p` is `REMOVED_FRACTION`. With a second exposure, the target is
    that of `TwoExposureLoss`.

    References
    ----------
    .. [1] Monroy, Bacca and Tachella, "Generalized Recorrupted-to-Recorrupted", CVPR 2025.
    """

    @staticmethod
    def suits(analysis: ChannelAnalysis) -> bool:
        """Return whether a channel holds photon counts whose noise is white and alike across the plane."""
        are_counted = all(isinstance(noise, PoissonGaussian) and noise.is_counted for noise in analysis.noise)
        return are_counted and analysis.noise_map is None and BatchNoise.from_models([analysis.noise]).is_white

    def for_validation(self) -> SureLoss:
        return ValidationLoss(self.method)

    def __call__(self, model: Restorer, batch: Batch, generator: torch.Generator) -> LossTerms:
        y = batch.y
        noise = batch.noise
        assert isinstance(noise, PoissonGaussianBatch)
        neighbours = None if batch.neighbours is None else _thin_neighbours(batch.neighbours, noise, generator)
        z = draw_thinning(torch.stack([y, y]), noise, generator)
        h = make_estimator(model, noise.scale_variance(1 / KEPT_FRACTION), neighbours)
        outputs = h(y + z)

        # `propagated` is the covariance of the output with the target's noise. The ratio is 1 if the target is y.
        factor = batch.covariance_ratio * KEPT_FRACTION / (2 * REMOVED_FRACTION)
        propagated = factor * (z[0] - z[1]) * (outputs[0] - outputs[1])
        restored = outputs.mean(0).detach()
        variance = batch.covariance_ratio * noise.unbiased_variance(y, restored)
        return LossTerms((batch.target - outputs).square().mean(0) - variance + 2 * propagated, propagated, restored)


def draw_thinning(
    means: Tensor, noise: PoissonGaussianBatch, generator: torch.Generator, plane_counts: Tensor | float = 1.0
) -> Tensor:
    """Return the change that thinning makes to images, once the remaining photons are scaled to the same brightness.

    Parameters
    ----------
    means : tensor of (..., patch, component, y, x)
        Images of photon counts, or means over several such planes, shifted and scaled as `noise` describes.
    noise : PoissonGaussianBatch
        The noise of one plane. Its gain is the size of one photon.
    generator : torch.Generator
        The source of the draws.
    plane_counts : tensor or float
        The number of planes in each mean.

    Returns
    -------
    tensor like `means`
        The change, whose mean is 0.
    """
    # The variance of a Poisson count equals the count, whatever offset the images have.
    photons = (noise.variance(means) / noise.gain.square() * plane_counts).round()
    exact_photons = photons.clamp(max=MAX_EXACT_PHOTONS)
    gaussian_std = (REMOVED_FRACTION * KEPT_FRACTION * (photons - exact_photons)).sqrt()
    gaussian_change = gaussian_std * photons.new_empty(photons.shape).normal_(generator=generator)
    exact_change = REMOVED_FRACTION * exact_photons - _draw_removed_photons(exact_photons, generator)
    return (exact_change + gaussian_change) * (noise.gain / KEPT_FRACTION / plane_counts)


def _thin_neighbours(neighbours: Neighbours, noise: PoissonGaussianBatch, generator: torch.Generator) -> Neighbours:
    """Thin the means of neighbouring planes too, since the denoiser has one noise model for them and its input."""
    # The noise's parameters broadcast against the last four axes, which must begin with the patch.
    planes = neighbours.planes.transpose(0, 1)
    counts = neighbours.counts.transpose(0, 1)
    thinned = planes + draw_thinning(planes, noise, generator, counts.clamp(min=1))
    return neighbours._replace(planes=thinned.transpose(0, 1))


def _draw_removed_photons(photons: Tensor, generator: torch.Generator) -> Tensor:
    """Draw from Binomial(photons, REMOVED_FRACTION).

    It inverts the distribution function, since `torch.binomial` does not run on MPS: the probabilities of 0, 1, 2, ...
    are subtracted in turn from a uniform number. The draw is the number of subtractions after which that is positive.
    """
    remainder = photons.new_empty(photons.shape).uniform_(generator=generator)
    probability = KEPT_FRACTION**photons  # that none is removed
    removed = torch.zeros_like(photons)
    for count in range(MAX_REMOVED_PHOTONS):
        removed += remainder.sub_(probability).sign().clamp_(min=0)
        probability *= (photons - count).mul_(REMOVED_FRACTION / KEPT_FRACTION / (count + 1))
    return removed.minimum(photons)
