"""Choosing the training loss that suits the user's settings and the data.

The setting `method` is "sure" (Stein's unbiased risk estimate), "esure" (extended SURE), "n2n" (Noise2Noise) or "auto".
Which loss that means depends on the kind of noise, on whether there is a second exposure, and on whether training is
blind, that is, for a range of noise levels that are added to low-noise images. `losses/` has the losses themselves.

SURE and eSURE need the denoiser's divergence, which says how closely its output follows its input. The setting
`divergence` chooses how that is estimated.
"""

from collections.abc import Sequence

from napari_esure.analysis.result import ChannelAnalysis
from napari_esure.errors import InputError
from napari_esure.events import Notice, Task
from napari_esure.losses.additive import (
    BlindLoss,
    ESureLoss,
    SureLoss,
    TwoExposureLoss,
    choose_alpha,
    choose_variance_inflation,
)
from napari_esure.losses.divergence import DivergenceMethod
from napari_esure.losses.gamma import SpeckleLoss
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
    """Return the loss for training on some channels, or raise InputError if the settings do not suit them.

    The channels have one kind of noise, and the first stands for all. This is a generator, which may yield a warning.
    """
    analysis = analyses[0]
    noise = analysis.noise[0]
    second_exposure = analysis.second_exposure
    if not noise.traits.sure_holds:  # speckle is the one such family of noise
        return _choose_speckle_loss(settings, analysis)

    method = "esure" if settings.method == "auto" else settings.method
    divergence = choose_divergence(method, settings)
    adds_noise = divergence is DivergenceMethod.ADDED_NOISE
    if method == "sure" and adds_noise:
        raise InputError("SURE with added noise is eSURE; choose that method, or another divergence.")
    if settings.blind:
        _check_blind_training(settings.blind, analysis)
        return BlindLoss(method, divergence, settings.epsilon, sigmas=settings.blind, is_own_target=method == "sure")
    if method == "sure":
        return SureLoss(method, divergence, settings.epsilon)
    if adds_noise and all(map(ThinningLoss.suits, analyses)):
        return ThinningLoss(method, divergence, settings.epsilon)
    if method == "esure" and (second_exposure is None or adds_noise):
        inflation = choose_variance_inflation(noise) if analysis.is_spectrum_uncertain else 0.0
        return ESureLoss(method, divergence, settings.epsilon, alpha=choose_alpha(noise), variance_inflation=inflation)

    # What is left is Noise2Noise, and eSURE without added noise. Both need two exposures.
    if second_exposure is None:
        raise InputError(
            "Noise2Noise needs a second exposure that is not merged (--pair or --repeats), or good images to "
            "add noise to (--blind). For a single stack, use eSURE."
        )
    if method == "n2n" and not second_exposure.is_independent:
        yield Notice("The exposures share noise, which Noise2Noise learns to keep. eSURE does not.", warning=True)
    return TwoExposureLoss(method, divergence, settings.epsilon)


def _choose_speckle_loss(settings: Settings, analysis: ChannelAnalysis) -> SpeckleLoss:
    noise = analysis.noise[0]
    if settings.method in ("sure", "esure"):
        raise InputError(
            f"SURE and eSURE do not hold for {noise.model}. Leave the method at auto, or set another noise type."
        )
    if analysis.second_exposure is not None and not analysis.second_exposure.is_independent:
        raise InputError(f"The exposures share their {noise.model}; leave the second one out.")
    # It is recorded as Noise2Noise with or without a second exposure.
    return SpeckleLoss("n2n", DivergenceMethod.NONE, alpha=choose_alpha(noise))


def _check_blind_training(sigmas: tuple[float, float], analysis: ChannelAnalysis) -> None:
    if analysis.second_exposure is not None:
        raise InputError("Blind training makes its own noisier inputs; leave out the second exposure, or merge it.")
    noise = analysis.noise[0]
    _, highest_sigma = sigmas
    if highest_sigma <= noise.sigma:
        raise InputError(f"The images have {noise} already; the blind range must reach above that.")
