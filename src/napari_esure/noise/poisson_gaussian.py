"""Poisson-Gaussian noise: amplified shot noise plus read noise, whose variance is ``gain * brightness + intercept``.

Users know it as "photon" noise. The photons are said to be counted if the values are pure Poisson counts times a gain,
as from a photon-counting detector. This file has the noise model, its form on tensors for the network, its fit to the
measured variance, and the test that tells it from Gaussian noise. The base classes describe the methods.

σ is the standard deviation at the typical brightness. The tensors are in standard units: the data less that brightness,
divided by σ. In them, y is the noisy image, x is the clean image or an estimate of it, and h is the denoiser.

The *skewness* is the usual third moment over the variance ** 1.5. The *skew* is a parameter in the data's units: half
the slope of the third moment against the variance. Tiny constants such as 1e-12 only keep a division finite.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Self

import numpy as np
from numpy.typing import ArrayLike

from napari_esure.data.array_types import Array
from napari_esure.data.arrays import AnyArray, as_array
from napari_esure.data.encodings import Encoding
from napari_esure.errors import InputError
from napari_esure.noise.batch import BatchNoise, Probe
from napari_esure.noise.estimation.variance import VarianceCurve, fit_line, third_moment
from napari_esure.noise.fitter import Fitter
from napari_esure.noise.model import NoiseModel, format_number
from napari_esure.noise.recogniser import Recogniser
from napari_esure.settings import NoiseSettings

if TYPE_CHECKING:
    import torch
    from torch import Tensor

ANSCOMBE_SHIFT = 3 / 8  # photons; the shift that best evens out their variance (Anscombe, Biometrika 1948)

# Telling this noise from Gaussian noise.
# The variance must rise by this fraction of its mean over the image's range of brightness. With less, a constant serves
# as well.
MIN_VARIANCE_RISE = 0.25
CHI_SQUARED_MARGIN = 12  # by which a line must fit better than a constant: 3.5 standard errors, squared
MIN_SKEWNESS = 0.05  # that of 400 photons; a smaller skewness makes no difference to training
MIN_SKEW_Z_SCORE = 4  # standard errors by which the third moment must exceed 0
# The variance within the flattest blocks of pixels may be this many times the noise's. Blocks that vary more hold
# detail of the specimen, which has a skewness of its own.
MAX_FLAT_VARIANCE = 1.2

# Counted photons.
COUNTED_GAIN_TOLERANCE = 0.35  # how far the fitted gain may stray from the step between counts, relatively; empirical
COUNTED_UNCERTAINTY = 0.004  # the relative uncertainty of σ, which allows for a counter's dead time
INTERCEPT_ROUNDING = 1e-12  # in units of σ²; a smaller intercept is only rounding, since counted photons have none
# The values of `NoiseModel.error_ratio` for counted photons, from simulations. The ratio is interpolated between a
# sparse image and a dense one.
SPARSE_PHOTONS = 0.2  # the mean number of photons in a pixel
DENSE_PHOTONS = 1.5  # the mean number of photons in a pixel
ERROR_RATIO_IF_SPARSE = 1.35
ERROR_RATIO_IF_DENSE = 1.1

# Training, and probing the denoiser with a small random change of its input (see `Probe`).
# The eSURE loss (the extended form of Stein's unbiased risk estimate) adds noise to the network's input, in proportion
# to `added_std`. That includes the variance of this many more photons, so that the added noise blurs the steps between
# single photons even in the dark.
BLURRING_PHOTONS = 1.5
# The fraction of the pixels that lose a photon in a probe. More would dim the scene, and fewer would give a noisier
# estimate.
THINNED_FRACTION = 0.1
# In units of σ. A smaller gain means 25 photons a pixel or more, for which a finite difference serves as the probe.
MIN_GAIN_FOR_THINNING = 0.2
MIN_WEIGHTING_STD = 0.3  # in units of σ, so that a dark pixel counts at most about three times in the loss

# The grid search for the skew and the read noise. The numbers of steps trade precision against time.
SKEW_STEPS = 26  # from half the gain, as of counted photons, to the whole gain, as of gamma noise
READ_VARIANCE_STEPS = 41  # from 0 to the variance of the darkest blocks
# This quantile of the blocks' variances stands for the darkest block, whose variance the read noise cannot exceed.
DARKEST_QUANTILE = 0.05
SKEW_VARIANCE_FLOOR = 0.1  # in units of σ²; added to each block's variance, to bound the weight of dark blocks

MAX_SKEWNESS = 10  # the skewness at a hundredth of a photon a pixel; the bound applies where the variance is 0


@dataclass(frozen=True)
class PoissonGaussianBatch(BatchNoise):
    """Poisson-Gaussian noise as tensors, in standard units. With a gain of 0 it is Gaussian noise.

    Attributes
    ----------
    intercept, gain
        The variance is ``gain * x + intercept``.
    skew, read_variance
        The third moment is ``2 * skew * (variance - read_variance)``.
    darkest
        The variance of the darkest region that was measured.
    counted
        1 if the photons were counted, and else 0.
    """

    intercept: Tensor
    gain: Tensor
    skew: Tensor
    read_variance: Tensor
    darkest: Tensor
    counted: Tensor

    def variance(self, x: Tensor) -> Tensor:
        return (self.gain * x).add_(self.intercept).clamp_(min=0)

    def scale_variance(self, factor: Tensor | float) -> Self:
        names = ("intercept", "gain", "skew", "read_variance", "darkest")
        return replace(self, **{name: getattr(self, name) * factor for name in names})

    def stabilise(self, y: Tensor) -> Tensor:
        """Apply the generalised Anscombe transform, shifted so that 0 stays 0.

        That is ``2 (std(y) - std(0)) / gain``. It is computed as ``2 y / (std(y) + std(0))``, which also holds at a
        gain of 0. Below the brightness at which the variance would be 0, it continues as a straight line.
        """
        above = y.maximum(-self.intercept / self.gain.clamp(min=1e-12))
        below = (y - above).div_(self._std_of_linear_part())
        return below.add_(above / (self.std(above) + self._std_at_zero()), alpha=2)

    def unstabilise(self, u: Tensor) -> Tensor:
        std_at_zero = self._std_at_zero()
        min_std = ANSCOMBE_SHIFT**0.5 * self.gain
        above = u.maximum(2 * (min_std - std_at_zero) / self.gain.clamp(min=1e-12))
        return above * (std_at_zero + self.gain * above / 4) + (u - above) * self._std_of_linear_part()

    def skewness(self, y: Tensor) -> Tensor:
        """Return the skewness of Poisson noise with this variance, before stabilising, which is 1 / √photons."""
        return self.gain / self.std(y)

    def std(self, x: Tensor) -> Tensor:
        """Return the standard deviation with Anscombe's 3/8 of a photon added, so that it is positive in the dark."""
        shift = ANSCOMBE_SHIFT * self.gain.square()
        return (self.gain * x).add_(self.intercept + shift).clamp_(min=shift).sqrt_()

    def with_added(self, fraction: float) -> Self:
        noisier = super().with_added(fraction)
        return replace(noisier, intercept=noisier.intercept + fraction**2 * BLURRING_PHOTONS * self.gain.square())

    def added_std(self, x: Tensor) -> Tensor:
        return (self.variance(x) + BLURRING_PHOTONS * self.gain.square()).sqrt()

    def unbiased_variance(self, y: Tensor, x: Tensor) -> Tensor:
        # The variance is linear in x, and y has the mean x, so the estimate of x is not needed.
        return self.intercept * (1 + self.stripe_fraction) + self.gain * y

    def stein_weight(self, y: Tensor, x: Tensor) -> Tensor:
        # Skewed noise needs a weight that rises with y - x. Only the shot noise is skewed, and not the read noise.
        variance = self.variance(x)
        shot_noise_fraction = (1 - self.read_variance / (variance + 1e-6)).clamp(min=0)
        return variance + self.skew * shot_noise_fraction * (y - x)

    def probe(self, y: Tensor, x: Tensor, generator: torch.Generator) -> Probe:
        """Take a photon from random pixels if few photons were counted, and otherwise draw a small Gaussian step.

        Both probes are always drawn, and one is selected for each patch and component.
        """
        small_step = super().probe(y, x, generator)
        thinning = self._probe_by_thinning(y, x, generator)
        is_counted = (self.counted > 0) & (self.gain > MIN_GAIN_FOR_THINNING)
        return Probe(
            step=thinning.step.where(is_counted, small_step.step),
            weight=thinning.weight.where(is_counted, small_step.weight),
            variance_weight=thinning.variance_weight.where(is_counted, small_step.variance_weight),
            drift=thinning.drift * is_counted,
        )

    def _probe_by_thinning(self, y: Tensor, x: Tensor, generator: torch.Generator) -> Probe:
        """Return the probe that takes one photon from random pixels.

        A denoiser of whole counts has no derivative to probe. But for Poisson counts y, Hudson's identity gives the
        covariance of the noise with the result from a step of one photon: ``E[(y - x) h(y)] = E[y (h(y) - h(y - 1))]``
        (Hudson, Ann. Statist. 1978).
        """
        photons = self.variance(y) / self.gain.square().clamp(min=1e-12)
        has_photon = photons > 0.5  # the counts are whole numbers, but for rounding
        is_chosen = y.new_empty(y.shape).bernoulli_(THINNED_FRACTION, generator=generator)
        choice_variance = THINNED_FRACTION * (1 - THINNED_FRACTION)
        expected_photons = (self.variance(x) / self.gain.square().clamp(min=1e-12)).clamp(min=1e-6)
        # A pixel loses a photon if it is chosen and has one, which it does with probability 1 - exp(-expected).
        loss_probability = -THINNED_FRACTION * (-expected_photons).expm1()
        return Probe(
            step=-self.gain * is_chosen * has_photon,
            weight=photons * self.gain * (THINNED_FRACTION - is_chosen) / choice_variance,
            variance_weight=expected_photons / (loss_probability * (1 - THINNED_FRACTION)),
            drift=-self.gain * loss_probability,
        )

    def loss_weight(self, x: Tensor) -> Tensor:
        """Return 1 / std, which is halfway between equal weights (they favour bright regions) and 1 / variance."""
        return 1 / self.std(x).clamp(min=MIN_WEIGHTING_STD)

    def _std_of_linear_part(self) -> Tensor:
        """Return what `stabilise` divides by, below the brightness at which the variance would be 0.

        Only the lower tail of the read noise reaches such values, and a smaller divisor would turn it into dark specks.
        """
        return self.darkest.maximum(ANSCOMBE_SHIFT * self.gain.square()).clamp(min=1e-24).sqrt()

    def _std_at_zero(self) -> Tensor:
        return (self.intercept + ANSCOMBE_SHIFT * self.gain.square()).sqrt()


class PoissonGaussianFitter(Fitter["PoissonGaussian"]):
    """The fit of a line to the variance by brightness, and of the skew to the flattest blocks of pixels."""

    def fit(self, curve: VarianceCurve, level: float, gain: float | None) -> PoissonGaussian:
        counted_gain = _find_counted_gain(curve, gain)
        if counted_gain:
            return PoissonGaussian(level, (counted_gain * level) ** 0.5, gain=counted_gain, is_counted=True)
        if gain is None and not _variance_rises(curve, gain):
            gain = _estimate_gain_from_skew(curve)
        slope, intercept = fit_line(curve, sloped=True, gain=gain)
        if slope * level + intercept <= 0:  # no variance at the typical brightness, so a constant is fitted
            slope, intercept = fit_line(curve, sloped=False)
        return PoissonGaussian(level, max(slope * level + intercept, 0) ** 0.5, gain=slope)

    def refine(self, model: PoissonGaussian, flat_blocks: Array) -> PoissonGaussian:
        """Add the skew and the read noise, which the third moments of the blocks show."""
        variances = model.variance(flat_blocks.mean((1, 2))) / model.sigma**2
        moments = third_moment(flat_blocks / model.sigma)
        skew, read_variance = _fit_skew(moments, variances, gain=model.gain / model.sigma)
        if model.is_counted:
            model = replace(model, uncertainty=COUNTED_UNCERTAINTY)
        return replace(model, skew=float(skew * model.sigma), read_noise=float(np.sqrt(read_variance) * model.sigma))

    def apply_settings(
        self, model: PoissonGaussian, settings: NoiseSettings, recording: Sequence[Array] | None
    ) -> PoissonGaussian:
        measured = model
        model = super().apply_settings(measured, settings, recording)
        if settings.gain:
            # Without a measured skew, that of pure Poisson noise is assumed, which is half the gain.
            model = replace(model, gain=settings.gain, skew=model.skew or settings.gain / 2)
        if settings.intercept is not None:
            variance = model.gain * model.level + settings.intercept
            if variance <= 0:
                raise InputError(f"with intercept {settings.intercept:g} the variance is negative at its mean")
            model = replace(model, sigma=variance**0.5, uncertainty=0.0 if settings.gain else model.uncertainty)
        if settings.skew is not None:
            model = replace(model, skew=settings.skew)
        if settings.read_noise is not None:
            model = replace(model, read_noise=settings.read_noise)
        is_still_counted = measured.is_counted and model.intercept == 0 and model.gain == measured.gain
        return replace(model, is_counted=is_still_counted)


class PoissonGaussianRecogniser(Recogniser):
    """The test for counted photons, for a variance that rises with brightness, or for the skew of shot noise."""

    def explains(self, curve: VarianceCurve, gain: float | None) -> bool:
        return bool(_find_counted_gain(curve, gain) or _variance_rises(curve, gain) or _estimate_gain_from_skew(curve))

    def choose_encoding(self, stored: Encoding, windows: Sequence[Array], settings: NoiseSettings) -> Encoding:
        if not stored.is_real:
            raise InputError("it is complex, so its noise is Gaussian or speckle, not photon noise")
        return stored


@dataclass(frozen=True)
class PoissonGaussian(NoiseModel):
    """Poisson-Gaussian noise, whose variance is ``gain * brightness + intercept``.

    Attributes
    ----------
    gain : float
        The slope of the variance.
    skew, read_noise : float
        The third moment is 2 * skew * (variance - read_noise ** 2). Counted photons have skew gain / 2.
    is_counted : bool
        Whether the values are counts of photons, so that the variance is known exactly.
    """

    model = "photon"
    parameter_names = ("gain", "intercept")
    batch = PoissonGaussianBatch
    fitter = PoissonGaussianFitter()
    recogniser = PoissonGaussianRecogniser()
    systematic_error = 0.035  # as a fraction of the variance; judged against the references of five real frames
    saved_keys = NoiseModel.saved_keys | {
        "gain": "gain",
        "skew": "skew",
        "read_noise": "read_noise",
        "is_counted": "is_counted",
    }

    gain: float = 0.0
    skew: float = 0.0
    read_noise: float = 0.0
    is_counted: bool = False

    def variance(self, brightness: AnyArray) -> AnyArray:
        return (self.sigma**2 + self.gain * (as_array(brightness) - self.level)).clip(0, None)

    def standard_parameters(self) -> dict[str, ArrayLike]:
        return {
            "intercept": 1.0,
            "gain": self.gain / self.sigma,
            "skew": self.skew / self.sigma,
            "read_variance": (self.read_noise / self.sigma) ** 2,
            "darkest": self._darkest_variance / self.sigma**2,
            "counted": self.is_counted,
        }

    def describe(self) -> str:
        sign = "−" if self.intercept < 0 else "+"
        line = f"{format_number(self.gain)} × brightness {sign} {format_number(abs(self.intercept))}"
        return f"photon noise (variance = {line}; σ = {format_number(self.sigma)} at the mean)"

    def list_parameters(self) -> dict[str, float]:
        return {"gain": self.gain, "intercept": self.intercept, "skew": self.skew, "read_noise": self.read_noise}

    def list_scales(self) -> list[float]:
        return [*super().list_scales(), self.gain, self.skew, self.read_noise]

    def std(self, brightness: AnyArray) -> AnyArray:
        return (self.variance(brightness).clip(self._darkest_variance, None) + ANSCOMBE_SHIFT * self.gain**2) ** 0.5

    @property
    def intercept(self) -> float:
        """The variance at a brightness of 0."""
        intercept = self.sigma**2 - self.gain * self.level
        if abs(intercept) <= INTERCEPT_ROUNDING * self.sigma**2:
            return math.copysign(0.0, intercept)
        return intercept

    @property
    def photon_value(self) -> float:
        return self.gain

    @property
    def is_exact(self) -> bool:
        return self.is_counted

    @property
    def error_ratio(self) -> float:
        if not self.is_counted:
            return super().error_ratio
        photons = self.level / self.gain
        return float(np.interp(photons, (SPARSE_PHOTONS, DENSE_PHOTONS), (ERROR_RATIO_IF_SPARSE, ERROR_RATIO_IF_DENSE)))

    @property
    def _darkest_variance(self) -> float:
        """The variance of the darkest region that was measured."""
        if not self.points:
            return 0.0
        darkest_brightness = self.points[0][0]
        return float(self.variance(darkest_brightness))

    def skewness(self, brightness: Array) -> Array:
        variance_floor = self.gain**2 / MAX_SKEWNESS**2 + 1e-300
        return np.asarray(self.gain / np.sqrt(self.variance(brightness) + variance_floor))


def _variance_rises(curve: VarianceCurve, gain: float | None) -> bool:
    """Return whether the variance clearly rises with the brightness."""
    _, constant = fit_line(curve, sloped=False)
    line = np.polyval(fit_line(curve, sloped=True, gain=gain), curve.brightness)
    if not np.ptp(line) > MIN_VARIANCE_RISE * constant:
        return False
    return curve.chi_squared(line) + CHI_SQUARED_MARGIN < curve.chi_squared(constant)


def _estimate_gain_from_skew(curve: VarianceCurve) -> float | None:
    """Return the gain that the noise's skew shows, for a scene too flat to show a rise; None if there is no skew.

    Poisson noise has a third moment of gain × variance. If such noise were taken for Gaussian, training would exploit
    its skew.
    """
    _, constant = fit_line(curve, sloped=False)
    moments = curve.moments
    if not 0 < moments.variance < MAX_FLAT_VARIANCE * constant:
        return None
    if moments.third < max(MIN_SKEWNESS * constant**1.5, MIN_SKEW_Z_SCORE * moments.third_error):
        return None
    gain = moments.third / constant
    line = np.polyval(fit_line(curve, sloped=True, gain=gain), curve.brightness)
    fits_variance = curve.chi_squared(line) < curve.chi_squared(constant) + CHI_SQUARED_MARGIN
    return gain if fits_variance else None


def _find_counted_gain(curve: VarianceCurve, gain: float | None) -> float | None:
    """Return the value of one photon if the photons were counted, and else None.

    The step between counts is the exact slope of the variance, whereas a fitted slope comes out too low.
    """
    if curve.photon_value is None or gain not in (None, curve.photon_value):
        return None
    fitted_gain, _ = fit_line(curve, sloped=True)
    if abs(fitted_gain / curve.photon_value - 1) < COUNTED_GAIN_TOLERANCE:
        return curve.photon_value
    return None


def _fit_skew(moments: Array, variances: Array, gain: float) -> tuple[float, float]:
    """Fit ``third moment = 2 skew (variance - read variance)`` by weighted least squares, on a grid.

    Only the shot noise is skewed, so the read noise's variance is taken off. The skew is kept between that of counted
    photons (half the gain) and that of gamma noise (the whole gain), since real detectors lie between the two.

    Parameters
    ----------
    moments, variances
        The third moment and the variance of each block, in units in which σ is 1.
    gain
        The slope of the variance, in those units.

    Returns
    -------
    skew, read_variance : float
        The best pair, in those units.
    """
    weight = (variances + gain**2 + SKEW_VARIANCE_FLOOR) ** -3  # a third moment's variance goes as the variance cubed
    skews, read_variances = np.meshgrid(
        np.linspace(0.5, 1, SKEW_STEPS) * gain,
        np.linspace(0, 1, READ_VARIANCE_STEPS) * np.quantile(variances, DARKEST_QUANTILE),
    )
    # The sum of squares is expanded, so that the blocks are summed once and not for each point of the grid. The term
    # that depends on neither parameter is left out, and so is a factor of 4.
    quadratic = weight @ variances**2 - 2 * read_variances * (weight @ variances) + read_variances**2 * weight.sum()
    linear = weight @ (moments * variances) - read_variances * (weight @ moments)
    best = (skews**2 * quadratic - skews * linear).argmin()
    return skews.flat[best], read_variances.flat[best]
