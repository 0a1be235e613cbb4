"""Choosing the pairing that suits the settings and the data."""

from collections.abc import Sequence

from napari_esure.analysis.result import ChannelAnalysis
from napari_esure.errors import InputError
from napari_esure.events import Notice, Task
from napari_esure.losses.additive import (
    BlindLoss,
    ESureLoss,
    SpeckleLoss,
    SureLoss,
    TwoExposureLoss,
    choose_added_noise,
    choose_variance_inflation,
)
from napari_esure.losses.divergence import DivergenceMethod
from napari_esure.losses.thinning import ThinningLoss
from napari_esure.settings import Settings


def choose_divergence(method: str, settings: Settings) -> DivergenceMethod:
    """Return how a training method estimates the divergence: as the settings say, or else in its usual way."""
    if method == "n2n":
        return DivergenceMethod.NONE
    if settings.divergence != "auto":
        return DivergenceMethod(settings.divergence)
    return DivergenceMethod.ADDED_NOISE if method == "esure" else DivergenceMethod.FINITE_DIFFERENCE


def choose_loss(settings: Settings, analyses: Sequence[ChannelAnalysis]) -> Task[SureLoss]:
    """The one place in which a method's name is interpreted."""
    analysis = analyses[0]
    noise, second_exposure, blind = analysis.noise[0], analysis.second_exposure, settings.blind
    if not noise.traits.sure_holds:
        if settings.method in ("sure", "esure"):
            raise InputError(
                f"SURE and eSURE do not hold for {noise.model}. Leave the method at auto, or set another noise type."
            )
        if second_exposure is not None and not second_exposure.is_independent:
            raise InputError(f"The exposures share their {noise.model}; leave the second one out.")
        return SpeckleLoss("n2n", DivergenceMethod.NONE, added=choose_added_noise(noise))
    method = "esure" if settings.method == "auto" else settings.method
    divergence = choose_divergence(method, settings)
    if method == "sure" and divergence is DivergenceMethod.ADDED_NOISE:
        raise InputError("SURE with added noise is eSURE; choose that method, or another divergence.")
    if blind and second_exposure is not None:
        raise InputError("Blind training makes its own noisier inputs; leave out the second exposure, or merge it.")
    if blind and blind[1] <= noise.sigma:
        raise InputError(f"The images have {noise} already; the blind range must reach above that.")
    if blind:
        return BlindLoss(method, divergence, settings.epsilon, sigmas=blind, is_own_target=method == "sure")
    if method == "sure":
        return SureLoss(method, divergence, settings.epsilon)
    if divergence is DivergenceMethod.ADDED_NOISE and all(map(ThinningLoss.suits, analyses)):
        return ThinningLoss(method, divergence, settings.epsilon)
    if method == "esure" and (second_exposure is None or divergence is DivergenceMethod.ADDED_NOISE):
        missed = choose_variance_inflation(noise) if analysis.is_spectrum_uncertain else 0.0
        return ESureLoss(
            method, divergence, settings.epsilon, added=choose_added_noise(noise), variance_inflation=missed
        )
    if second_exposure is None:
        raise InputError(
            "Noise2Noise needs a second exposure that is not merged (--pair or --repeats), or good images to "
            "add noise to (--blind). For a single stack, use eSURE."
        )
    if method == "n2n" and not second_exposure.is_independent:
        yield Notice("The exposures share noise, which Noise2Noise learns to keep. eSURE does not.", True)
    return TwoExposureLoss(method, divergence, settings.epsilon)
