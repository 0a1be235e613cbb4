"""Say in a biologist's words what denoising did to one channel.

A verdict is made from the measurements of `assessment.py`. The widgets, the script and the report all show it. The
strength of a result is the weight of the network's output in it; the rest is the input.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, field

import numpy as np

from napari_esure.analysis.result import ChannelAnalysis
from napari_esure.quality.assessment import Assessment, combine_errors
from napari_esure.quality.error import ErrorEstimate
from napari_esure.quality.recovery.curve import RELIABLE_FRACTION, RecoveryCurve
from napari_esure.quality.recovery.measure import RecoveryCurves, TargetKind
from napari_esure.quality.residuals import Removal, ResidualCheck

# The noise is said to have fallen only if its variance fell by this factor. Less is within the estimate's uncertainty.
MIN_EXPOSURE_FACTOR = 1.15
# Rounding to integers adds an RMS error of 0.29 counts. If the noise's σ is under this many counts, that is as large
# as the error that denoising leaves.
MIN_SIGMA_FOR_INTEGERS = 2
# The brightness is never said to be kept more closely than this percentage, since a sample of windows cannot show that.
MIN_BRIGHTNESS_PERCENT = 0.1
# If a correction changed less than this fraction of the pixels, the verdict says how many it changed.
MAX_LOCAL_FRACTION = 0.5
# The limit on the brightest background is given too if it is this many times the typical one. Less is within the
# uncertainty of either.
MIN_BRIGHT_NOISE_RATIO = 1.5


@dataclass(frozen=True)
class Verdict:
    """What denoising did to one channel. Printed, it is one plain line.

    Attributes
    ----------
    name : str
        The channel's name, or the image's if it has only one.
    noise : float
        The noise's standard deviation in the input.
    error : ErrorEstimate or None
        The result's error: the noise that is left, and the detail that was lost. None if it cannot be estimated.
    text : str
        The line, without the name.
    details : str
        The error's 95% interval, and the measurements behind the line.
    is_doubtful : bool
        Whether more than noise and proven faults was removed.
    recovery : dict
        The recovery curve of "spots" and, for a movie, of "transients": the fraction of their intensity that is kept at
        each amplitude. Speckle and very small images have none.
    """

    name: str
    noise: float
    error: ErrorEstimate | None
    text: str
    details: str
    is_doubtful: bool = False
    recovery: RecoveryCurves = field(default_factory=dict, compare=False)

    @property
    def reliable_above(self) -> dict[TargetKind, float | None]:
        """The peak amplitude from which 90% of the intensity is kept, in the image's units, for each kind of curve.

        It is None if no amplitude that was tried kept that much.
        """
        return {kind: curve.limit for kind, curve in self.recovery.items()}

    def __str__(self) -> str:
        return f"{self.name}: {self.text}"

    def __repr__(self) -> str:
        return f"<{self}>"

    @classmethod
    def from_assessment(cls, assessment: Assessment, strength: float = 1.0, is_rounded: bool = False) -> Verdict:
        """Return the verdict on a result that has this `strength`, and that may have been rounded to integers."""
        analysis = assessment.analysis
        name = analysis.name or analysis.channel.stack.name
        if not analysis.is_noisy:
            return cls(name, noise=0.0, error=None, text="no noise was found, so it is unchanged.", details="")
        if assessment.risk is not None:
            noise = math.sqrt(assessment.risk.variance)
        else:
            noise = math.sqrt(np.mean([model.sigma**2 for model in analysis.noise]))

        sentences = []
        details = []
        error = combine_errors([assessment], strength)
        if error is not None:
            if is_rounded:
                error = error.with_rounding()
            sentences.append(_describe_change(noise, error))
            details.append(f"Estimated error: {error}.")
        else:
            sentences.append(_describe_unknown_change(noise, analysis))

        # What was measured before rounding does not hold after it, if the noise is only a count or so.
        is_spoilt_by_rounding = is_rounded and noise < MIN_SIGMA_FOR_INTEGERS
        recovery = {}
        if assessment.recovery and not is_spoilt_by_rounding:
            recovery = {kind: curve.with_strength(strength) for kind, curve in assessment.recovery.items()}
            sentences.append(_describe_limits(recovery, analysis))
            details += [_describe_curve(kind, curve) for kind, curve in recovery.items()]

            if len(analysis.channels) > 1:
                details.append(f"The strongest channel is {analysis.channel.name}.")

        check = assessment.residual
        is_doubtful = False
        if check is not None:
            has_brightness = analysis.channel.encoding.is_real  # complex data have none
            if has_brightness and analysis.noise[0].traits.keeps_brightness and not is_spoilt_by_rounding:
                details.append(_describe_brightness(analysis, check, strength))
            if check.removals:
                amounts = ", ".join(_describe_removal(removal, strength) for removal in check.removals)
                sentences.append(f"Corrections took from the raw image: {amounts}.")
            sentences.append(_describe_residual(check))
            details.append(_describe_residual_in_detail(check))
            is_doubtful = not check.looks_like_noise or bool(check.forced_removals)
        return cls(name, noise, error, " ".join(sentences), " ".join(details), is_doubtful, recovery)


def _describe_change(noise: float, error: ErrorEstimate) -> str:
    before = _format_briefly(noise)
    after = _format_briefly(error.value)
    exposure_factor = (noise / error.value) ** 2  # the noise of a mean falls as the square root of the exposure
    if exposure_factor < MIN_EXPOSURE_FACTOR:
        return f"noise was {before}, and did not fall; the error is about {after}."
    return f"noise fell from {before} to about {after}, like {_format_briefly(exposure_factor)} times the exposure."


def _describe_unknown_change(noise: float, analysis: ChannelAnalysis) -> str:
    model = analysis.noise[0]
    # Speckle is measured on intensities, which may not be what the image holds, so its σ would mislead.
    before = f"it had {model.describe()}" if model.traits.describes_intensity else f"noise was {_format_briefly(noise)}"
    # `mismatch` says in words how the data differ from the noise model, if they do.
    reason = f", since {analysis.mismatch}" if analysis.mismatch else ""
    return f"{before}. What is left cannot be estimated{reason}."


def _describe_limits(recovery: RecoveryCurves, analysis: ChannelAnalysis) -> str:
    """Say from which amplitude spots and transients can be measured on the result."""
    stack = analysis.channel.stack
    unit = " counts" if stack.extras.get("dtype", stack.dtype).kind in "iu" else ""
    are_joined = len(analysis.channels) > 1
    if are_joined:
        unit += " in the strongest channel"
    reliable = []
    dimmed = []
    for kind, curve in recovery.items():
        name: str = "steady spots" if kind == "spots" and analysis.has_context_in_time else kind
        if are_joined:
            name += " of the usual spectrum"
        if curve.limit is None:
            dimmed.append(f"{name} of {_format_briefly(curve.amplitudes[-1])}{unit}")
            continue
        phrase = f"{name} over {_format_briefly(curve.limit)}{unit}"
        noise_ratio = curve.bright_noise / curve.noise
        if noise_ratio >= MIN_BRIGHT_NOISE_RATIO:
            phrase += f" ({_format_briefly(noise_ratio * curve.limit)} on the brightest background)"
        reliable.append(phrase)

    sentences = []
    if reliable:
        sentences.append(
            f"{' and '.join(reliable).capitalize()} keep at least {RELIABLE_FRACTION:.0%} of their intensity; "
            "fainter ones are dimmed, so measure those on the raw image."
        )
    if dimmed:
        sentences.append(f"Even {' and '.join(dimmed)} are dimmed, so measure them on the raw image.")
    return " ".join(sentences)


def _describe_curve(kind: TargetKind, curve: RecoveryCurve) -> str:
    text = f"The {kind} that were tried are {curve.width:.1f} pixels wide"
    if curve.limit is None:
        return f"{text}."
    return f"{text}, and their limit is a peak of {_format_briefly(curve.limit / curve.noise)} times the noise."


def _describe_brightness(analysis: ChannelAnalysis, check: ResidualCheck, strength: float) -> str:
    quantity = "intensity" if analysis.noise[0].traits.describes_intensity else "brightness"
    percent = _round_up(100 * strength * check.brightness_change)
    return f"The mean {quantity} of large regions is kept within {percent:g}%."


def _describe_removal(removal: Removal, strength: float) -> str:
    extent = ""
    if removal.fraction < MAX_LOCAL_FRACTION:
        extent = f" in {_format_briefly(100 * removal.fraction)}% of the pixels"
    return f"{removal.name}{extent} (RMS {_format_briefly(strength * removal.rms)} over the image)"


def _describe_residual(check: ResidualCheck) -> str:
    if check.forced_removals:
        names = " and ".join(removal.name for removal in check.forced_removals)
        return f"What was removed on request as {names} may be the specimen; look at the residual."
    if not check.looks_like_noise:
        return "What was removed holds some of the specimen too; look at the residual."
    return "What else was removed looks like noise." if check.removals else "What was removed looks like noise."


def _describe_residual_in_detail(check: ResidualCheck) -> str:
    return (
        f"At full strength, what was removed has {check.variance_ratio:.0%} of the noise's variance, and at least "
        f"{check.worst_variance_ratio:.0%} at a scale of {check.worst_scale} pixels. "
        "Well over 100% would be lost specimen. "
        f"{check.resemblance:.0%} of it follows the result's own detail."
    )


def _format_briefly(value: float) -> str:
    """Return a number to two significant digits, as "120" and not "1.2e+02"."""
    rounded = float(f"{value:.2g}")
    return f"{rounded:g}"


def _round_up(percent: float) -> float:
    """Round up to one significant digit, and to at least `MIN_BRIGHTNESS_PERCENT`."""
    step = 10 ** math.floor(math.log10(max(percent, MIN_BRIGHTNESS_PERCENT)))
    return max(math.ceil(percent / step), 1) * step
