"""eSURE for counted photons, whose input is made noisier by taking some away.

Noise that is added to a few whole numbers can be rounded off again. A network learns to do so, and then keeps the
photons' own noise at no cost in the loss. Thinning has no such flaw, since the photons that stay are independent of
those that go (Monroy, Bacca and Tachella, "Generalized Recorrupted-to-Recorrupted", CVPR 2025).
"""

import torch
from torch import Tensor

from napari_esure.analysis.result import ChannelAnalysis
from napari_esure.losses.additive import SureLoss, TwoExposureLoss, ValidationLoss, make_estimator
from napari_esure.losses.batch import Batch, LossTerms
from napari_esure.networks.fusion import Restorer
from napari_esure.noise.batch import BatchNoise
from napari_esure.noise.poisson_gaussian import PoissonGaussian, PoissonGaussianBatch

TAKEN = 0.2  # of the photons; 0.15 and 0.3 gave within 0.1 dB of each other, on simulated planes, stacks and a movie
# So many of a pixel's photons are thinned exactly, which takes more than the last figure once in 30,000 times. What the
# others lose is drawn as Gaussian.
MAX_EXACT, MAX_TAKEN = 16, 10


class ThinningLoss(TwoExposureLoss):
    @staticmethod
    def suits(analysis: ChannelAnalysis) -> bool:
        are_counted = all(isinstance(noise, PoissonGaussian) and noise.is_counted for noise in analysis.noise)
        return are_counted and analysis.noise_map is None and BatchNoise.from_models([analysis.noise]).white

    def for_validation(self) -> SureLoss:
        return ValidationLoss(self.method)

    def __call__(self, model: Restorer, batch: Batch, generator: torch.Generator) -> LossTerms:
        y, noise, neighbours = batch.y, batch.noise, batch.neighbours
        assert isinstance(noise, PoissonGaussianBatch)
        if neighbours is not None:
            planes, counts = (each.transpose(0, 1) for each in neighbours)
            thinner = planes + thinning(planes, noise, generator, counts.clamp(min=1))
            neighbours = neighbours._replace(planes=thinner.transpose(0, 1))
        # Two draws, so that what their results share cancels in the noise passed.
        changes = thinning(torch.stack([y, y]), noise, generator)
        outputs = make_estimator(model, noise.scale_variance(1 / (1 - TAKEN)), neighbours)(y + changes)
        passed = (
            batch.covariance_ratio * (1 - TAKEN) / (2 * TAKEN) * (changes[0] - changes[1]) * (outputs[0] - outputs[1])
        )
        restored = outputs.mean(0).detach()
        variance = batch.covariance_ratio * noise.unbiased_variance(y, restored)
        return LossTerms((batch.target - outputs).square().mean(0) - variance + 2 * passed, passed, restored)


def thinning(
    means: Tensor, noise: PoissonGaussianBatch, generator: torch.Generator, planes: Tensor | float = 1.0
) -> Tensor:
    """How means over so many planes change, if the photons that stay are scaled up to the same brightness."""
    photons = (noise.variance(means) / noise.gain.square() * planes).round()
    few = photons.clamp(max=MAX_EXACT)
    others = (TAKEN * (1 - TAKEN) * (photons - few)).sqrt() * few.new_empty(few.shape).normal_(generator=generator)
    return (TAKEN * few - _binomial(few, generator) + others) * (noise.gain / (1 - TAKEN) / planes)


def _binomial(photons: Tensor, generator: torch.Generator) -> Tensor:
    """By inverting its distribution function, since `torch.binomial` does not run on MPS."""
    left, chance = photons.new_empty(photons.shape).uniform_(generator=generator), (1 - TAKEN) ** photons
    taken = torch.zeros_like(photons)
    for count in range(MAX_TAKEN):
        taken += left.sub_(chance).sign().clamp_(min=0)
        chance *= (photons - count).mul_(TAKEN / (1 - TAKEN) / (count + 1))
    return taken.minimum(photons)
