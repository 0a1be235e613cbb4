"""Shot noise, amplified and with read noise added: the variance is a line in the brightness."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, Self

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

ANSCOMBE = 3 / 8  # photons; the shift that best evens out their variance (Anscombe, Biometrika 1948)
# The noise that eSURE adds is that of so many more photons, which blurs the steps between single ones. With 0.375, a
# long run on a camera that resolves them lost 0.75 dB; real frames scored the same.
MIN_BLURRED = 1.5
MIN_RISE = 0.25  # of the variance, over the image's range; with less, a constant serves as well
FIT_MARGIN = 12  # of misfit, by which a line must beat a constant: 3.5 standard errors, squared
MIN_SKEWNESS = 0.05  # as of 400 photons; less makes no difference to training
MAX_FLAT_VARIANCE = 1.2  # within blocks that show the skew, over the noise's
SKEW_Z_SCORE = 4  # standard errors by which a skew must stand out
COUNTED_SLACK = 0.35  # how far the fitted gain of counted photons may stray; an empirical choice
# Counts are probed by taking a photon from this share of the pixels: more would dim the scene, and fewer be noisier.
# With a smaller gain, in σ, there are so many photons that the slope serves.
THINNED_SHARE, MIN_GAIN = 0.1, 0.2
COUNTED_UNCERTAINTY = 0.004  # of σ; allows for a counter's dead time
SPARSE_ERROR_RATIOS = (0.2, 1.5), (1.35, 1.1)  # by the counted photons in a pixel; from simulations
INTERCEPT_ROUNDING = 1e-12  # of σ²; a smaller intercept is only rounding, since counted photons have none
DIMMEST_WEIGHED = 0.3  # in σ, so that a dark pixel counts at most about three times in the loss


@dataclass(frozen=True)
class PoissonGaussianBatch(BatchNoise):
    intercept: Tensor
    gain: Tensor
    skew: Tensor
    read_variance: Tensor
    darkest: Tensor  # the variance of the darkest region
    counted: Tensor  # 1 if the photons were counted, and else 0

    def variance(self, x: Tensor) -> Tensor:
        return (self.gain * x).add_(self.intercept).clamp_(min=0)

    def scale_variance(self, factor: Tensor | float) -> Self:
        names = "intercept", "gain", "skew", "read_variance", "darkest"
        return replace(self, **{name: getattr(self, name) * factor for name in names})

    def stabilise(self, y: Tensor) -> Tensor:
        """The generalised Anscombe transform, in a form that holds at gain 0; linear where the variance would be 0."""
        above = y.maximum(-self.intercept / self.gain.clamp(min=1e-12))
        below = (y - above).div_(self._spread_below())
        return below.add_(above / (self.std(above) + self._spread_at_zero()), alpha=2)

    def unstabilise(self, u: Tensor) -> Tensor:
        at_zero, least = self._spread_at_zero(), ANSCOMBE**0.5 * self.gain
        above = u.maximum(2 * (least - at_zero) / self.gain.clamp(min=1e-12))
        return above * (at_zero + self.gain * above / 4) + (u - above) * self._spread_below()

    def skewness(self, y: Tensor) -> Tensor:
        """1 / √photons."""
        return self.gain / self.std(y)

    def std(self, x: Tensor) -> Tensor:
        return self.variance(x).add_(ANSCOMBE * self.gain.square()).sqrt_()

    def with_added(self, share: float) -> Self:
        more = super().with_added(share)
        return replace(more, intercept=more.intercept + share**2 * MIN_BLURRED * self.gain.square())

    def added_std(self, x: Tensor) -> Tensor:
        return (self.variance(x) + MIN_BLURRED * self.gain.square()).sqrt()

    def unbiased_variance(self, y: Tensor, x: Tensor) -> Tensor:
        return self.intercept * (1 + self.stripe_fraction) + self.gain * y

    def stein_weight(self, y: Tensor, x: Tensor) -> Tensor:
        variance = self.variance(x)
        photon_share = (1 - self.read_variance / (variance + 1e-6)).clamp(min=0)
        return variance + self.skew * photon_share * (y - x)

    def probe(self, y: Tensor, x: Tensor, generator: torch.Generator) -> Probe:
        """Counts have no slope, but ``E[(y - x) h(y)] = E[y (h(y) - h(y - 1))]`` (Hudson, Ann. Statist. 1978)."""
        step, weight, gain, _ = super().probe(y, x, generator)
        photons = self.variance(y) / self.gain.square().clamp(min=1e-12)
        taken = y.new_empty(y.shape).bernoulli_(THINNED_SHARE, generator=generator)
        exact = photons * self.gain * (THINNED_SHARE - taken) / (THINNED_SHARE * (1 - THINNED_SHARE))
        is_counted = (self.counted > 0) & (self.gain > MIN_GAIN)
        step = step.where(~is_counted, -self.gain * taken * (photons > 0.5))
        expected = (self.variance(x) / self.gain.square().clamp(min=1e-12)).clamp(min=1e-6)
        chance = -THINNED_SHARE * (-expected).expm1()  # that a pixel loses a photon
        gain = gain.where(~is_counted, expected / (chance * (1 - THINNED_SHARE)))
        return Probe(step, weight.where(~is_counted, exact), gain, -self.gain * chance * is_counted)

    def loss_weight(self, x: Tensor) -> Tensor:
        """Halfway between equal weights, which favour bright regions, and the inverse variance."""
        return 1 / self.std(x).clamp(min=DIMMEST_WEIGHED)

    def _spread_below(self) -> Tensor:
        """Only the tail of the read noise gets below the line's zero, and a steeper slope would make specks of it."""
        return self.darkest.maximum(ANSCOMBE * self.gain.square()).clamp(min=1e-24).sqrt()

    def _spread_at_zero(self) -> Tensor:
        return (self.intercept + ANSCOMBE * self.gain.square()).sqrt()


class PoissonGaussianFitter(Fitter["PoissonGaussian"]):
    def fit(self, curve: VarianceCurve, level: float, gain: float | None) -> PoissonGaussian:
        if photon := _counted(curve, gain):
            return PoissonGaussian(level, (photon * level) ** 0.5, gain=photon, is_counted=True)
        if gain is None and not _rises(curve, gain):
            gain = _gain_from_skew(curve)
        slope, intercept = fit_line(curve, sloped=True, gain=gain)
        if slope * level + intercept <= 0:
            slope, intercept = fit_line(curve, sloped=False)
        return PoissonGaussian(level, max(slope * level + intercept, 0) ** 0.5, gain=slope)

    def refine(self, model: PoissonGaussian, flat_blocks: Array) -> PoissonGaussian:
        """Fit third moment = 2 skew (variance - read noise²), since only the photons' share is skewed.

        The skew is kept between that of counted photons and that of gamma noise, which detectors span.
        """
        gain, variances = model.gain / model.sigma, model.variance(flat_blocks.mean((1, 2))) / model.sigma**2
        moments = third_moment(flat_blocks / model.sigma)
        weight = (variances + gain**2 + 0.1) ** -3  # a third moment's variance goes as the variance cubed
        skews, reads = np.meshgrid(np.linspace(0.5, 1, 26) * gain, np.linspace(0, 1, 41) * np.quantile(variances, 0.05))
        misfit = skews**2 * (weight @ variances**2 - 2 * reads * (weight @ variances) + reads**2 * weight.sum())
        misfit -= skews * (weight @ (moments * variances) - reads * (weight @ moments))
        skew, read = skews.flat[misfit.argmin()], reads.flat[misfit.argmin()]
        if model.is_counted:
            model = replace(model, uncertainty=COUNTED_UNCERTAINTY)
        return replace(model, skew=float(skew * model.sigma), read_noise=float(np.sqrt(read) * model.sigma))

    def apply_settings(
        self, model: PoissonGaussian, settings: NoiseSettings, recording: Sequence[Array] | None
    ) -> PoissonGaussian:
        measured = model
        model = super().apply_settings(measured, settings, recording)
        if settings.gain:
            model = replace(model, gain=settings.gain, skew=model.skew or settings.gain / 2)
        if settings.intercept is not None:
            if (variance := model.gain * model.level + settings.intercept) <= 0:
                raise InputError(f"with intercept {settings.intercept:g} the variance is negative at its mean")
            model = replace(model, sigma=variance**0.5, uncertainty=0.0 if settings.gain else model.uncertainty)
        model = replace(model, is_counted=measured.is_counted and model.intercept == 0 and model.gain == measured.gain)
        figures: dict[str, Any] = {"skew": settings.skew, "read_noise": settings.read_noise}
        return replace(model, **{name: value for name, value in figures.items() if value is not None})


class PoissonGaussianRecogniser(Recogniser):
    def explains(self, curve: VarianceCurve, gain: float | None) -> bool:
        return bool(_counted(curve, gain) or _rises(curve, gain) or _gain_from_skew(curve))

    def choose_encoding(self, stored: Encoding, windows: Sequence[Array], settings: NoiseSettings) -> Encoding:
        if not stored.has_offset:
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
    """

    model = "photon"
    parameter_names = ("gain", "intercept")
    batch = PoissonGaussianBatch
    fitter = PoissonGaussianFitter()
    recogniser = PoissonGaussianRecogniser()
    systematic_error = 0.035  # judged against the references of five real frames
    saved_keys = NoiseModel.saved_keys | {
        "gain": "gain",
        "skew": "skew",
        "read_noise": "read_noise",
        "is_counted": "is_counted",
    }

    gain: float = 0.0
    skew: float = 0.0
    read_noise: float = 0.0
    is_counted: bool = False  # so that the line is exact

    def variance(self, brightness: AnyArray) -> AnyArray:
        return (self.sigma**2 + self.gain * (as_array(brightness) - self.level)).clip(0, None)

    def standard_parameters(self) -> dict[str, ArrayLike]:
        gain, skew, read = (figure / self.sigma for figure in (self.gain, self.skew, self.read_noise))
        line = {"intercept": 1.0, "gain": gain, "skew": skew, "read_variance": read**2}
        return line | {"darkest": self._darkest / self.sigma**2, "counted": self.is_counted}

    def headline(self) -> str:
        line = f"{format_number(self.gain)} × brightness {'−' if self.intercept < 0 else '+'} {format_number(abs(self.intercept))}"
        return f"photon noise (variance = {line}; σ = {format_number(self.sigma)} at the mean)"

    def list_parameters(self) -> dict[str, float]:
        return {"gain": self.gain, "intercept": self.intercept, "skew": self.skew, "read_noise": self.read_noise}

    def list_scales(self) -> list[float]:
        return [*super().list_scales(), self.gain, self.skew, self.read_noise]

    def std(self, brightness: AnyArray) -> AnyArray:
        return (self.variance(brightness).clip(self._darkest, None) + ANSCOMBE * self.gain**2) ** 0.5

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
        return float(np.interp(self.level / self.gain, *SPARSE_ERROR_RATIOS))

    @property
    def _darkest(self) -> float:
        """The variance of the darkest region that was measured."""
        return float(self.variance(self.points[0][0])) if self.points else 0.0

    def skewness(self, brightness: Array) -> Array:
        least = self.gain**2 / 100 + 1e-300  # a hundredth of a photon
        return np.asarray(self.gain / np.sqrt(self.variance(brightness) + least))


def _rises(curve: VarianceCurve, gain: float | None) -> bool:
    """Return whether the variance clearly rises with the brightness."""
    _, constant = fit_line(curve, sloped=False)
    line = np.polyval(fit_line(curve, sloped=True, gain=gain), curve.brightness)
    return bool(
        np.ptp(line) > MIN_RISE * constant and curve.chi_squared(line) + FIT_MARGIN < curve.chi_squared(constant)
    )


def _gain_from_skew(curve: VarianceCurve) -> float | None:
    """Return the gain that the noise's skew shows, for a scene too flat to show a rise; None if there is no skew.

    Poisson noise has a third moment of gain × variance. Training would exploit it if it were taken for Gaussian.
    """
    _, constant = fit_line(curve, sloped=False)
    moments = curve.moments
    if not 0 < moments.variance < MAX_FLAT_VARIANCE * constant:  # a specimen's detail has a skew of its own
        return None
    if moments.third < max(MIN_SKEWNESS * constant**1.5, SKEW_Z_SCORE * moments.third_error):
        return None
    gain = moments.third / constant
    line = np.polyval(fit_line(curve, sloped=True, gain=gain), curve.brightness)
    return gain if curve.chi_squared(line) < curve.chi_squared(constant) + FIT_MARGIN else None


def _counted(curve: VarianceCurve, gain: float | None) -> float | None:
    """The value of a photon, if they were counted. Their line is then exact, where a fitted one reads low."""
    if curve.photon is None or gain not in (None, curve.photon):
        return None
    return curve.photon if abs(fit_line(curve, sloped=True)[0] / curve.photon - 1) < COUNTED_SLACK else None
