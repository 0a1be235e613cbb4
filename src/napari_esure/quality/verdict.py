"""What became of one channel, in a biologist's words. The widgets, the script and the report all show this."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np

from napari_esure.quality.assessment import Assessment, combine_errors
from napari_esure.quality.error import ErrorEstimate
from napari_esure.quality.residuals import Removal, ResidualCheck

MIN_GAIN = 1.15  # in exposure; less is within the estimate's uncertainty
MIN_COUNTS = 2  # of noise; with less, the 0.29 that rounding adds is as large as the error that is left
MIN_PERCENT = 0.1  # of the brightness; a sample shows no less


@dataclass(frozen=True)
class Verdict:
    """Printed, it is one plain line.

    Attributes
    ----------
    name : str
        The channel's, or the image's if it has only one.
    noise : float
        The noise's standard deviation in the input.
    error : ErrorEstimate or None
        What is left of it, together with the detail that was lost.
    details : str
        The interval, and the figures behind the line.
    is_doubtful : bool
        Whether more than noise and proven faults was removed.
    """

    name: str
    noise: float
    error: ErrorEstimate | None
    text: str
    details: str
    is_doubtful: bool = False

    def __str__(self) -> str:
        return f"{self.name}: {self.text}"

    def __repr__(self) -> str:
        return f"<{self}>"

    @classmethod
    def from_assessment(cls, found: Assessment, strength: float = 1.0, is_rounded: bool = False) -> Verdict:
        analysis = found.analysis
        name = analysis.channel.name or analysis.channel.stack.name
        if not analysis.is_noisy:
            return cls(name, 0.0, None, "no noise was found, so it is unchanged.", "")
        model = analysis.noise[0]
        noise = math.sqrt(found.risk.variance if found.risk else np.mean([each.sigma**2 for each in analysis.noise]))

        details = []
        error = combine_errors([found], strength)
        if error is not None:
            error = error.rounded(is_rounded)
            sentences = [_describe_change(noise, error)]
            details.append(f"Estimated error: {error}.")
        else:
            # Speckle is measured on intensities, which may not be what the image holds.
            before = f"it had {model.headline()}" if model.traits.describes_intensity else f"noise was {_short(noise)}"
            reason = f", since {analysis.mismatch}" if analysis.mismatch else ""
            sentences = [f"{before}. What is left cannot be estimated{reason}."]

        check = found.residual
        if check is None:
            return cls(name, noise, error, " ".join(sentences), " ".join(details))
        is_spoilt = is_rounded and noise < MIN_COUNTS
        if analysis.channel.encoding.has_offset and model.traits.keeps_brightness and not is_spoilt:
            what = "Mean intensity" if model.traits.describes_intensity else "Brightness"
            sentences.append(f"{what} kept within {_round_up(100 * strength * check.brightness):g}%.")
        if check.removals:
            amounts = ", ".join(_describe_removal(removal, strength) for removal in check.removals)
            sentences.append(f"Corrections took from the raw image: {amounts}.")
        sentences.append(_describe_residual(check))
        details.append(
            f"At full strength, what was removed has {check.overall:.0%} of the noise's variance, and at least "
            f"{check.coarse:.0%} at a scale of {check.scale} pixels. Well over 100% would be lost specimen. "
            f"{check.resemblance:.0%} of it follows the result's own detail."
        )
        is_doubtful = not check.passed or bool(check.forced)
        return cls(name, noise, error, " ".join(sentences), " ".join(details), is_doubtful)


def _describe_change(noise: float, error: ErrorEstimate) -> str:
    gain = (noise / error.value) ** 2
    if gain < MIN_GAIN:
        return f"noise was {_short(noise)}, and did not fall; the error is about {_short(error.value)}."
    return f"noise fell from {_short(noise)} to about {_short(error.value)}, like {_short(gain)} times the exposure."


def _describe_removal(removal: Removal, strength: float) -> str:
    where = f" in {_short(100 * removal.fraction)}% of the pixels" if removal.fraction < 1 / 2 else ""
    return f"{removal.name}{where} (RMS {_short(strength * removal.rms)} over the image)"


def _describe_residual(check: ResidualCheck) -> str:
    if check.forced:
        names = " and ".join(removal.name for removal in check.forced)
        return f"What was removed on request as {names} may be the specimen; look at the residual."
    if not check.passed:
        return "What was removed holds some of the specimen too; look at the residual."
    return "What else was removed looks like noise." if check.removals else "What was removed looks like noise."


def _short(value: float) -> str:
    return f"{float(f'{value:.2g}'):g}"


def _round_up(percent: float) -> float:
    step = 10 ** math.floor(math.log10(max(percent, MIN_PERCENT)))
    return max(math.ceil(percent / step), 1) * step
