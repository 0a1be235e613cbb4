"""A pairing gives the loss its input, its target, and the covariance of their noises."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import ClassVar, NamedTuple

import torch
from torch import Tensor

from napari_esure.analysis.exposures import SecondExposure
from napari_esure.losses import divergence, gamma
from napari_esure.losses.batch import Batch, LossTerms, ring_mean
from napari_esure.losses.divergence import DivergenceMethod
from napari_esure.losses.stein import risk
from napari_esure.networks.fusion import Neighbours, Restorer
from napari_esure.noise.batch import BatchNoise
from napari_esure.noise.model import NoiseModel
from napari_esure.noise.speckle import TARGET_SHARE, SpeckleBatch
from napari_esure.settings import Settings

# z as a share of the local σ. It is least for white noise, and grows to 1 from a correlation of 0.1 to one of 0.56.
MIN_ADDED, WHITE_ENOUGH, GROWTH = 0.4, 0.1, 1.3
MAX_MISSED = 0.15  # of the variance, at that correlation; it gave the least error on generated cells
MIN_SIZE = 0.01  # of z, in the images' σ, since the divergence is divided by it


class Target(NamedTuple):
    """``weight * y + (1 - weight) * second exposure``, whose covariance with y is `covariance_ratio` times y's variance."""

    weight: float
    covariance_ratio: float


class NetworkInput(NamedTuple):
    """The network is given ``y + size * direction``, which has this `noise` and local `std`."""

    y: Tensor
    noise: BatchNoise
    neighbours: Neighbours | None
    std: Tensor
    size: Tensor | float = 0.0
    direction: Tensor | float = 0.0


@dataclass(frozen=True)
class SureLoss:
    """The patch as its own target, as in SURE; and the loss that all pairings of additive noise share."""

    measures_error: ClassVar[bool] = True  # whether its risk follows the error on the data as they are

    method: str = "sure"  # only its name
    divergence: DivergenceMethod = DivergenceMethod.FINITE_DIFFERENCE
    epsilon: float = Settings.epsilon

    def target(self, second_exposure: SecondExposure | None) -> Target:
        return Target(1.0, 1.0)

    def input(self, batch: Batch, generator: torch.Generator) -> NetworkInput:
        return NetworkInput(batch.y, batch.noise, batch.neighbours, batch.noise.std(ring_mean(batch.y)))

    def for_validation(self) -> SureLoss:
        """The same risk for the denoiser as it is delivered, to which no noise is added."""
        if self.divergence is DivergenceMethod.NONE:
            return replace(self, epsilon=Settings.epsilon)
        return replace(self, divergence=DivergenceMethod.FINITE_DIFFERENCE, epsilon=Settings.epsilon)

    def __call__(self, model: Restorer, batch: Batch, generator: torch.Generator) -> LossTerms:
        return self.losses(model, batch, self.input(batch, generator), generator)

    def losses(self, model: Restorer, batch: Batch, given: NetworkInput, generator: torch.Generator) -> LossTerms:
        h, y = make_estimator(model, given.noise, given.neighbours), given.y + given.size * given.direction
        if self.divergence is DivergenceMethod.NONE:
            response = divergence.Response(h(y[None]), torch.zeros_like(y))
        elif self.divergence is DivergenceMethod.ADDED_NOISE:
            response = divergence.added_noise(h, given.y, given.direction, given.size)
        elif self.divergence is DivergenceMethod.EXACT:
            response = divergence.exact(h, y, batch.noise.draw(y, generator))
        else:
            step = self.epsilon * given.std
            response = divergence.finite_difference(h, y, batch.noise.draw(y, generator), step)
        restored = response.outputs.mean(0).detach()
        covariance = batch.covariance_ratio * batch.noise.stein_weight(batch.y, restored)
        variance = batch.covariance_ratio * batch.noise.unbiased_variance(batch.y, restored)
        return LossTerms(risk(response, batch.target, variance, covariance), covariance * response.divergence, restored)


def make_estimator(model: Restorer, noise: BatchNoise, neighbours: Neighbours | None) -> divergence.Estimator:
    def h(versions: Tensor) -> Tensor:
        rows = torch.arange(versions.shape[1], device=versions.device).repeat(len(versions))
        near = None if neighbours is None else Neighbours(neighbours.planes[rows], neighbours.counts[rows])
        restored: Tensor = model(versions.flatten(0, 1), noise.select(rows), near)
        return restored.view_as(versions)

    return h


class TwoExposureLoss(SureLoss):
    """The target is the mean with the least noise, as in eSURE.

    Without a divergence, as in Noise2Noise, it must share no noise with the input, so it is the second exposure alone.
    """

    def target(self, second_exposure: SecondExposure | None) -> Target:
        if self.divergence is DivergenceMethod.NONE:
            return Target(0.0, 0.0)
        return (
            super().target(None)
            if second_exposure is None
            else Target(second_exposure.weight, second_exposure.covariance_ratio)
        )


def choose_added_noise(noise: NoiseModel) -> float:
    """A spectrum is less certain than a variance."""
    return min(MIN_ADDED + max(sum(noise.correlation.values()) / 2 - WHITE_ENOUGH, 0) * GROWTH, 1.0)


def choose_variance_inflation(noise: NoiseModel) -> float:
    """Return the variance that is added to an uncertain estimate, since training learns to keep what is not counted."""
    return MAX_MISSED * (choose_added_noise(noise) - MIN_ADDED) / (1 - MIN_ADDED)


@dataclass(frozen=True)
class ESureLoss(TwoExposureLoss):
    """eSURE with a little noise z added to the input, which smooths over quantisation and errors of the model."""

    added: float = MIN_ADDED
    variance_inflation: float = 0.0  # the share by which the noise of a lone image is taken to exceed its estimate

    def target(self, second_exposure: SecondExposure | None) -> Target:
        return Target(1.0, 1 + self.variance_inflation) if second_exposure is None else super().target(second_exposure)

    def input(self, batch: Batch, generator: torch.Generator) -> NetworkInput:
        std = batch.noise.added_std(ring_mean(batch.y))
        size = self.added * std
        neighbours = batch.neighbours and batch.neighbours.add_noise(size, batch.noise, generator)
        direction = batch.noise.draw(batch.y, generator)
        return NetworkInput(batch.y, batch.noise.with_added(self.added), neighbours, std, size, direction)

    def for_validation(self) -> SureLoss:
        return ValidationLoss(self.method)


class ValidationLoss(TwoExposureLoss):
    """For checks, with the noise's own probe. A slope would mislead where the values are a few counted photons."""

    def __call__(self, model: Restorer, batch: Batch, generator: torch.Generator) -> LossTerms:
        y, noise = batch.y, batch.noise
        restored = model(y, noise, batch.neighbours)
        step, weight, *_ = noise.probe(y, restored, generator)
        passed = batch.covariance_ratio * weight * (model(y + step, noise, batch.neighbours) - restored)
        variance = batch.covariance_ratio * noise.unbiased_variance(y, restored)
        return LossTerms((batch.target - restored).square() - variance + 2 * passed, passed, restored)


@dataclass(frozen=True, kw_only=True)
class BlindLoss(TwoExposureLoss):
    """Good images as the targets, for inputs that are made noisier by any amount within a range."""

    measures_error = False

    sigmas: tuple[float, float]
    is_own_target: bool = False  # as in SURE, which makes no use of the good image

    def input(self, batch: Batch, generator: torch.Generator) -> NetworkInput:
        y, (low, high) = batch.y, self.sigmas
        drawn = torch.rand((len(y), 1, 1, 1), generator=generator, dtype=y.dtype, device=y.device)
        total = (low + (high - low) * drawn).maximum(batch.unit) / batch.unit
        size, direction = (total.square() - 1).sqrt().clamp(min=MIN_SIZE), batch.noise.draw(y, generator)
        neighbours = batch.neighbours and batch.neighbours.add_noise(size, batch.noise, generator)
        return NetworkInput(y, batch.noise.scale_variance(total.square()), neighbours, total, size, direction)

    def __call__(self, model: Restorer, batch: Batch, generator: torch.Generator) -> LossTerms:
        """In units of each patch's noise, so that every σ counts alike."""
        given = self.input(batch, generator)
        if self.is_own_target:
            batch = replace(batch, target=given.y + given.size * given.direction, noise=given.noise)
        losses, variance = self.losses(model, batch, given, generator), given.std.square()
        return LossTerms(losses.risk / variance, losses.propagated / variance, losses.restored)


@dataclass(frozen=True)
class SpeckleLoss(TwoExposureLoss):
    """Speckle, under the gamma likelihood.

    Without a second exposure it is split in two; or, if it is correlated, it is its own target.
    """

    measures_error = False

    added: float = MIN_ADDED

    def for_validation(self) -> SureLoss:
        return SpeckleLoss(self.method, self.divergence)

    def __call__(self, model: Restorer, batch: Batch, generator: torch.Generator) -> LossTerms:
        y, target, noise = batch.y, batch.target, batch.noise
        assert isinstance(noise, SpeckleBatch)
        looks = noise.looks
        if not batch.has_second_exposure and not noise.white:
            h = make_estimator(model, noise.with_added(self.added), None)
            loss, restored = gamma.stein_loss(h, y, looks, noise.draw(y, generator), self.added)
        else:
            if not batch.has_second_exposure:
                (y, target), noise = (
                    gamma.split(y, noise.splits, generator),
                    noise.scale_variance(1 / (1 - TARGET_SHARE)),
                )
            restored = model(y, noise, None)
            loss = gamma.gamma_loss(restored, target)
        return LossTerms(2 * loss * looks, torch.zeros_like(y), restored.detach())
