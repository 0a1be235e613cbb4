"""Choosing the pairing that suits the settings and the data."""

from collections.abc import Sequence

from napari_esure.analysis.survey import Survey
from napari_esure.errors import InputError
from napari_esure.events import Notice, Work
from napari_esure.losses.divergence import DivergenceMethod
from napari_esure.losses.pairings import Blind, Exposures, GammaSplit, Pairing, Recorrupted, added_share, missed_share
from napari_esure.losses.thinning import Thinned
from napari_esure.settings import Settings


def divergence_for(method: str, settings: Settings) -> DivergenceMethod:
    """Return how a training method estimates the divergence: as the settings say, or else in its usual way."""
    if method == "n2n":
        return DivergenceMethod.NONE
    if settings.divergence != "auto":
        return DivergenceMethod(settings.divergence)
    return DivergenceMethod.ADDED_NOISE if method == "esure" else DivergenceMethod.FINITE_DIFFERENCE


def choose_pairing(settings: Settings, surveys: Sequence[Survey]) -> Work[Pairing]:
    """The one place in which a method's name is interpreted."""
    survey = surveys[0]
    noise, partner, blind = survey.noise[0], survey.partner, settings.blind
    if not noise.traits.sure_holds:
        if settings.method in ("sure", "esure"):
            raise InputError(
                f"SURE and eSURE do not hold for {noise.model}. Leave the method at auto, or set another noise type."
            )
        if partner is not None and not partner.independent:
            raise InputError(f"The exposures share their {noise.model}; leave the second one out.")
        return GammaSplit("n2n", DivergenceMethod.NONE, added=added_share(noise))
    method = "esure" if settings.method == "auto" else settings.method
    divergence = divergence_for(method, settings)
    if method == "sure" and divergence is DivergenceMethod.ADDED_NOISE:
        raise InputError("SURE with added noise is eSURE; choose that method, or another divergence.")
    if blind and partner is not None:
        raise InputError("Blind training makes its own noisier inputs; leave out the second exposure, or merge it.")
    if blind and blind[1] <= noise.sigma:
        raise InputError(f"The images have {noise} already; the blind range must reach above that.")
    if blind:
        return Blind(method, divergence, settings.epsilon, sigmas=blind, is_own_target=method == "sure")
    if method == "sure":
        return Pairing(method, divergence, settings.epsilon)
    if divergence is DivergenceMethod.ADDED_NOISE and all(map(Thinned.suits, surveys)):
        return Thinned(method, divergence, settings.epsilon)
    if method == "esure" and (partner is None or divergence is DivergenceMethod.ADDED_NOISE):
        missed = missed_share(noise) if survey.is_spectrum_uncertain else 0.0
        return Recorrupted(method, divergence, settings.epsilon, added=added_share(noise), missed=missed)
    if partner is None:
        raise InputError(
            "Noise2Noise needs a second exposure that is not merged (--pair or --repeats), or good images to "
            "add noise to (--blind). For a single stack, use eSURE."
        )
    if method == "n2n" and not partner.independent:
        yield Notice("The exposures share noise, which Noise2Noise learns to keep. eSURE does not.", True)
    return Exposures(method, divergence, settings.epsilon)
