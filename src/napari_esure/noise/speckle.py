"""Speckle: an intensity times gamma noise of mean 1."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Self

import numpy as np
from numpy.typing import ArrayLike
from scipy import special

from napari_esure.data.array_types import Array
from napari_esure.data.arrays import AnyArray, as_array
from napari_esure.data.encodings import ENCODINGS, Amplitude, Complex, Encoding, Intensity, SingleLook
from napari_esure.data.motion import linear
from napari_esure.errors import InputError
from napari_esure.noise.autocorrelation import Lags
from napari_esure.noise.batch import BatchNoise
from napari_esure.noise.estimation import speckle as measuring
from napari_esure.noise.estimation.variance import VarianceCurve, fit_line, fit_looks
from napari_esure.noise.fitter import Fitter
from napari_esure.noise.model import NoiseModel
from napari_esure.noise.recogniser import Recogniser
from napari_esure.noise.traits import Traits
from napari_esure.settings import NoiseSettings

if TYPE_CHECKING:
    from torch import Tensor

POINT_TARGET = 4.6  # 20 dB, as a natural logarithm; single-look speckle passes it in under one pixel in 10²⁰
DEEPEST_LOG = 4  # under the local mean of logarithms; their long lower tail is cut there
TARGET_SHARE = 0.2  # of the looks, when an image is split; the input keeps most, to resemble what is restored
QUANTILES = 4096  # of the split; looking them up is fast on any device
MAX_LOOKS = 60  # smoother speckle is not told from texture
FIT_MARGIN = 4  # of misfit, by which the parabola must beat a line: 2 standard errors, squared
# Subtracting a noise floor leaves a few negative intensities: up to these shares, unasked and when speckle is set.
MAX_NEGATIVE, MAX_NEGATIVE_IF_SET = 0.005, 0.02
SINGLE_LOOKS = 0.85, 1.2  # what one look measures as
MAX_IN_SINGLE_LOOK = 1.6  # looks; well past that range, the scene is not fully developed speckle


@dataclass(frozen=True)
class SpeckleBatch(BatchNoise):
    shows_detail = False  # its chance peaks would pass for detail

    looks: Tensor
    splits: Tensor  # quantiles of the target's share of a pixel, along the last axis

    def variance(self, x: Tensor) -> Tensor:
        return x.square() / self.looks

    def scale_variance(self, factor: Tensor | float) -> Self:
        return replace(self, looks=self.looks / factor)

    def stabilise(self, y: Tensor) -> Tensor:
        logs = y.clamp(min=1e-12).log()
        shift = self.looks.digamma() - self.looks.log()
        return (logs.maximum(_around(logs) - DEEPEST_LOG) - shift) / self._log_spread()

    def unstabilise(self, u: Tensor) -> Tensor:
        return (u * self._log_spread()).exp()

    def skewness(self, y: Tensor) -> Tensor:
        return -self.looks.rsqrt().expand_as(y)

    def correct_bias(self, y: Tensor, restored: Tensor) -> Tensor:
        """A pixel too far above those around it for speckle is a steady scatterer, so it is kept."""
        excess = y.clamp(min=1e-12).log() - _around(self.stabilise(y)) * self._log_spread()
        return y.where(excess > POINT_TARGET, restored)

    def _log_spread(self) -> Tensor:
        return self.looks.polygamma(1).sqrt()


def _around(image: Tensor) -> Tensor:
    from torch.nn.functional import avg_pool2d

    return avg_pool2d(image, 5, 1, 2, count_include_pad=False)


class SpeckleFitter(Fitter["Speckle"]):
    def fit(self, curve: VarianceCurve, level: float, gain: float | None) -> Speckle:
        looks = fit_looks(curve)
        return Speckle(level, level / looks**0.5, looks=min(looks, measuring.MAX_LOOKS))

    def measure_directly(self, windows: Sequence[Array], lags: Lags | None) -> Speckle:
        return _measure(windows, lags)

    def apply_settings(self, model: Speckle, settings: NoiseSettings, recording: Sequence[Array] | None) -> Speckle:
        model = super().apply_settings(model, settings, recording)
        if not settings.looks:
            return model
        return replace(model, looks=settings.looks, sigma=model.level / settings.looks**0.5, uncertainty=0.0)


class SpeckleRecogniser(Recogniser):
    def explains(self, curve: VarianceCurve, gain: float | None) -> bool:
        brightness, looks = curve.brightness, fit_looks(curve)
        if curve.negative >= MAX_NEGATIVE or brightness.max() <= 2 * brightness.min() or looks >= MAX_LOOKS:
            return False
        # Bright detail can bend a line into a parabola, but only speckle keeps to it where the image is dim.
        overall, dim = _lead(curve, looks, gain), _lead(curve.dimmer_half(), looks, gain)
        return overall > FIT_MARGIN and dim > -overall / 2 - FIT_MARGIN and not _is_counted(curve)

    def is_evident(self, windows: Sequence[Array]) -> bool:
        """Single-look intensities or amplitudes, which their distribution shows in any scene."""
        for intensities in filter(measuring.is_fully_developed, measuring.as_intensities(windows)):
            model = _measure(intensities)
            if SINGLE_LOOKS[0] < model.looks < SINGLE_LOOKS[1] and not measuring.has_quiet_gaps(intensities, model):
                return True
        return False

    def choose_encoding(self, stored: Encoding, windows: Sequence[Array], settings: NoiseSettings) -> Encoding:
        if stored == Complex():
            return SingleLook()
        planes = [window[0] for window in windows]
        if settings.speckle_scale != "db" and np.mean([np.mean(plane < 0) for plane in planes]) > MAX_NEGATIVE_IF_SET:
            raise InputError(
                "it has negative values, so it is no intensity or amplitude. "
                "If it is in decibels, set the speckle scale to db"
            )
        if settings.speckle_scale != "auto":
            return ENCODINGS[settings.speckle_scale]
        return Amplitude() if measuring.looks_like_amplitude(planes, _measure(planes)) else Intensity()

    def find_warnings(self, encoding: Encoding, windows: Sequence[Array], found: NoiseModel) -> Iterator[str]:
        if encoding == Complex() and measuring.is_fully_developed([(window**2).sum(0) for window in windows]):
            yield (
                "looks like speckle, which removing thermal noise leaves in or takes for noise. "
                "To despeckle it, set the noise type to speckle (--noise speckle)"
            )
        if encoding == SingleLook() and isinstance(found, Speckle) and found.looks > MAX_IN_SINGLE_LOOK:
            yield (
                "is smoother than single-look speckle. To remove thermal noise and keep the phase, "
                "leave the noise type at auto"
            )


@dataclass(frozen=True)
class Speckle(NoiseModel):
    """Multiplicative gamma noise, whose variance is ``intensity ** 2 / looks``."""

    model = "speckle"
    parameter_names = ("looks",)
    batch = SpeckleBatch
    fitter = SpeckleFitter()
    recogniser = SpeckleRecogniser()
    traits = Traits(
        sure_holds=False,
        differences_are_noise=False,
        takes_detector_corrections=False,
        conserves_flux=False,
        interpolation=linear,  # it never overshoots, so intensities stay positive
        describes_intensity=True,
        suits_colour=False,
        has_typical_sigma=False,
        suits_trained_estimator=False,
    )
    positive_fields = ("looks",)
    saved_keys = NoiseModel.saved_keys | {"looks": "looks"}

    looks: float = 1.0

    def variance(self, brightness: AnyArray) -> AnyArray:
        return as_array(brightness) ** 2 / self.looks

    def standard_parameters(self) -> dict[str, ArrayLike]:
        return {"looks": self.looks, "splits": _splits(self.looks)}

    def headline(self) -> str:
        return f"speckle of {self.looks:.2g} look{'' if round(self.looks, 1) == 1 else 's'}"

    def list_parameters(self) -> dict[str, float]:
        return {"looks": self.looks}

    def skewness(self, brightness: Array) -> Array:
        return np.full(brightness.shape, 2 / np.sqrt(self.looks))

    @property
    def origin(self) -> float:
        return 0.0

    @property
    def unit(self) -> float:
        return self.level


def _measure(intensities: Sequence[Array], lags: Lags | None = None) -> Speckle:
    """Measure the speckle on the logarithms of the intensities."""
    return Speckle(**measuring.measure_speckle(intensities, lags))


def _lead(curve: VarianceCurve, looks: float, gain: float | None) -> float:
    """How much better than a line the parabola fits."""
    line = np.polyval(fit_line(curve, sloped=True, gain=gain), curve.brightness)
    return curve.chi_squared(line) - curve.chi_squared(curve.brightness**2 / looks)


def _is_counted(curve: VarianceCurve) -> bool:
    dim = curve.dimmer_half()
    return dim.photon is not None and dim.chi_squared(dim.photon * dim.brightness) < dim.chi_squared(
        dim.brightness**2 / fit_looks(dim)
    )


@functools.lru_cache
def _splits(looks: float) -> Array:
    """A beta-distributed share splits gamma noise into two independent parts."""
    chances = (np.arange(QUANTILES) + 0.5) / QUANTILES
    return np.asarray(special.betaincinv(TARGET_SHARE * looks, (1 - TARGET_SHARE) * looks, chances))
