"""Speckle, as in radar images: the intensity is multiplied by gamma-distributed noise of mean 1.

Its one parameter is the number of looks, that is, of independent speckle patterns that were averaged. The variance is
``intensity² / looks``. Speckle is *fully developed* if many random scatterers add up in each pixel, so that a single
look has a standard deviation as large as its mean. A *point target* is one strong, steady scatterer, such as a corner
of a building, whose pixel has no speckle.

This file has the noise model, its form on tensors for the network, its fit, and the tests that recognise it. The base
classes describe the methods, and `estimation/speckle.py` has the measurements. In the tensors, y is the noisy image and
x is the clean one. Windows are parts of the image, with NaN at invalid pixels.
"""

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
from napari_esure.noise.estimation import speckle as estimation
from napari_esure.noise.estimation.variance import VarianceCurve, fit_line, fit_looks
from napari_esure.noise.fitter import Fitter
from napari_esure.noise.model import NoiseModel
from napari_esure.noise.recogniser import Recogniser
from napari_esure.noise.traits import Traits
from napari_esure.settings import NoiseSettings

if TYPE_CHECKING:
    from torch import Tensor

# The network works on the logarithm of the intensity. A difference there is the natural logarithm of a ratio.
LOCAL_MEAN_SIDE = 5  # pixels; the side of the square whose mean logarithm a pixel is compared with
# How far a pixel's logarithm may lie under that mean. The long lower tail of the logarithms is clipped at this depth.
MAX_LOG_DEPTH = 4
# A pixel this far above that mean (20 dB) is a point target. Single-look speckle gets there in under one pixel in 10²⁰.
POINT_TARGET_LOG_RATIO = 4.6

# For training, a random fraction of each pixel's intensity is split off as a target, and the rest is the input.
# The target's fraction of the looks. The input keeps most of them, so that it resembles the image that is restored.
TARGET_FRACTION = 0.2
SPLIT_QUANTILES = 4096  # entries in the table of that random fraction's quantiles; a look-up is fast on any device

# Recognising speckle by its variance, which is a parabola in the brightness.
MAX_RECOGNISED_LOOKS = 60  # smoother speckle is not told from texture
# The brightest region must be this many times as bright as the darkest, or a parabola cannot be told from a line.
MIN_BRIGHTNESS_RATIO = 2
CHI_SQUARED_MARGIN = 4  # by which the parabola must fit better than a line: 2 standard errors, squared

# An intensity is never negative, but subtracting a noise floor leaves a few negative pixels.
MAX_NEGATIVE_FRACTION = 0.005  # of the pixels, for speckle to be chosen unasked
MAX_NEGATIVE_FRACTION_IF_SET = 0.02  # of the pixels, when the user has asked for speckle

# Single-look speckle. Its measured number of looks scatters about 1. The limits are empirical.
MIN_SINGLE_LOOKS = 0.85  # a measurement must exceed this to be taken for one look
MAX_SINGLE_LOOKS = 1.2  # a measurement must be under this to be taken for one look
MAX_LOOKS_OF_COMPLEX = 1.6  # complex data that measure more are not fully developed speckle, and users are warned


@dataclass(frozen=True)
class SpeckleBatch(BatchNoise):
    """Speckle as tensors, in units of the mean intensity.

    Attributes
    ----------
    looks
        The number of looks.
    splits
        The quantiles of the fraction of a pixel's intensity that goes to the target, along the last axis.
    """

    shows_detail = False  # training does not favour rough patches, since the speckle's peaks would pass for detail

    looks: Tensor
    splits: Tensor

    def variance(self, x: Tensor) -> Tensor:
        return x.square() / self.looks

    def scale_variance(self, factor: Tensor | float) -> Self:
        return replace(self, looks=self.looks / factor)

    def stabilise(self, y: Tensor) -> Tensor:
        """Return the logarithm, less the mean of the speckle's logarithm and over its standard deviation.

        The speckle's logarithm has a negative mean, the log bias. Subtracting that leaves noise of mean 0.
        """
        logs = y.clamp(min=1e-12).log()
        log_bias = self.looks.digamma() - self.looks.log()
        return (logs.maximum(_local_mean(logs) - MAX_LOG_DEPTH) - log_bias) / self._log_std()

    def unstabilise(self, u: Tensor) -> Tensor:
        """Return the intensity whose scaled logarithm is u.

        This is not the inverse of `stabilise`. The log bias belongs to the speckle, which u no longer holds, so it is
        not added back.
        """
        return (u * self._log_std()).exp()

    def skewness(self, y: Tensor) -> Tensor:
        """Return the approximate skewness of the speckle's logarithm, which has a long lower tail and so is negative.

        `Speckle.skewness` is that of the intensity itself, and is positive.
        """
        return -self.looks.rsqrt().expand_as(y)

    def correct_bias(self, y: Tensor, restored: Tensor) -> Tensor:
        """Put back the recorded values of point targets, which are too far above their surroundings to be speckle.

        Speckle has no bias left to remove, and uses this last step only so that such targets are not smoothed.
        """
        excess = y.clamp(min=1e-12).log() - _local_mean(self.stabilise(y)) * self._log_std()
        return y.where(excess > POINT_TARGET_LOG_RATIO, restored)

    def _log_std(self) -> Tensor:
        return self.looks.polygamma(1).sqrt()


def _local_mean(image: Tensor) -> Tensor:
    from torch.nn.functional import avg_pool2d

    return avg_pool2d(image, LOCAL_MEAN_SIDE, stride=1, padding=LOCAL_MEAN_SIDE // 2, count_include_pad=False)


class SpeckleFitter(Fitter["Speckle"]):
    """The fit of the number of looks: roughly to the variance by brightness, and closely to the logarithms."""

    def fit(self, curve: VarianceCurve, level: float, gain: float | None) -> Speckle:
        looks = fit_looks(curve)
        return Speckle(level, level / looks**0.5, looks=min(looks, estimation.NOISELESS_LOOKS))

    def measure_directly(self, windows: Sequence[Array], lags: Lags | None) -> Speckle:
        return _measure(windows, lags)

    def apply_settings(self, model: Speckle, settings: NoiseSettings, recording: Sequence[Array] | None) -> Speckle:
        model = super().apply_settings(model, settings, recording)
        if not settings.looks:
            return model
        return replace(model, looks=settings.looks, sigma=model.level / settings.looks**0.5, uncertainty=0.0)


class SpeckleRecogniser(Recogniser):
    """The tests for speckle, and the choice between reading values as intensities, amplitudes or decibels."""

    def explains(self, curve: VarianceCurve, gain: float | None) -> bool:
        looks = fit_looks(curve)
        if curve.negative_fraction >= MAX_NEGATIVE_FRACTION or looks >= MAX_RECOGNISED_LOOKS:
            return False
        if curve.brightness.max() <= MIN_BRIGHTNESS_RATIO * curve.brightness.min():
            return False
        # Bright detail can bend a line into a parabola, but only speckle follows the parabola where the image is dim
        # too. So in the dimmer half the parabola may fit worse than the line by only about half of its overall
        # advantage.
        advantage = _advantage_of_parabola(curve, looks, gain)
        dim_advantage = _advantage_of_parabola(curve.select_dimmer_half(), looks, gain)
        holds_where_dim = dim_advantage > -advantage / 2 - CHI_SQUARED_MARGIN
        return advantage > CHI_SQUARED_MARGIN and holds_where_dim and not _is_counted_photons(curve)

    def is_evident(self, windows: Sequence[Array]) -> bool:
        """Return whether the values are single-look intensities or amplitudes, which shows in any scene.

        A dense specimen, such as a lattice, can have the same contrast. It is told apart by its quiet gaps: small
        patches that are too smooth to hold speckle.
        """
        for intensities in estimation.propose_intensities(windows):
            if not estimation.is_fully_developed(intensities):
                continue
            model = _measure(intensities)
            is_single_look = MIN_SINGLE_LOOKS < model.looks < MAX_SINGLE_LOOKS
            if is_single_look and not estimation.has_quiet_gaps(intensities, model.looks, model.autocorrelation):
                return True
        return False

    def choose_encoding(self, stored: Encoding, windows: Sequence[Array], settings: NoiseSettings) -> Encoding:
        if stored == Complex():
            return SingleLook()
        planes = [window[0] for window in windows]
        negative_fraction = np.mean([np.mean(plane < 0) for plane in planes])
        if settings.speckle_scale != "db" and negative_fraction > MAX_NEGATIVE_FRACTION_IF_SET:
            raise InputError(
                "it has negative values, so it is no intensity or amplitude. "
                "If it is in decibels, set the speckle scale to db"
            )
        if settings.speckle_scale != "auto":
            return ENCODINGS[settings.speckle_scale]
        model = _measure(planes)
        if estimation.is_amplitude(planes, model.looks, max(model.correlation.values())):
            return Amplitude()
        return Intensity()

    def find_warnings(self, encoding: Encoding, windows: Sequence[Array], found: NoiseModel) -> Iterator[str]:
        # The components are the real and the imaginary part, so the sum of their squares is the intensity.
        if encoding == Complex() and estimation.is_fully_developed([(window**2).sum(0) for window in windows]):
            yield (
                "looks like speckle, which removing thermal noise leaves in or takes for noise. "
                "To despeckle it, set the noise type to speckle (--noise speckle)"
            )
        if encoding == SingleLook() and isinstance(found, Speckle) and found.looks > MAX_LOOKS_OF_COMPLEX:
            yield (
                "is smoother than single-look speckle. To remove thermal noise and keep the phase, "
                "leave the noise type at auto"
            )


@dataclass(frozen=True)
class Speckle(NoiseModel):
    """Multiplicative gamma noise, whose variance is ``intensity ** 2 / looks``.

    Attributes
    ----------
    looks : float
        The equivalent number of looks, which is the shape parameter of the gamma distribution.
    """

    model = "speckle"
    parameter_names = ("looks",)
    batch = SpeckleBatch
    fitter = SpeckleFitter()
    recogniser = SpeckleRecogniser()
    # Speckle multiplies the signal, so most of the steps that assume added noise are turned off (see `Traits`).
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
        return {"looks": self.looks, "splits": _tabulate_splits(self.looks)}

    def describe(self) -> str:
        noun = "look" if round(self.looks, 1) == 1 else "looks"
        return f"speckle of {self.looks:.2g} {noun}"

    def list_parameters(self) -> dict[str, float]:
        return {"looks": self.looks}

    def skewness(self, brightness: Array) -> Array:
        """Return the skewness of the intensity, which is that of a gamma distribution at every brightness."""
        return np.full(brightness.shape, 2 / np.sqrt(self.looks))

    @property
    def origin(self) -> float:
        return 0.0

    @property
    def unit(self) -> float:
        return self.level


def _measure(intensities: Sequence[Array], lags: Lags | None = None) -> Speckle:
    """Measure the speckle on the logarithms of the intensities."""
    return Speckle(**estimation.measure_speckle(intensities, lags))


def _advantage_of_parabola(curve: VarianceCurve, looks: float, gain: float | None) -> float:
    """Return by how much χ² is lower for speckle's parabola than for the line of Poisson-Gaussian noise."""
    line = np.polyval(fit_line(curve, sloped=True, gain=gain), curve.brightness)
    return curve.chi_squared(line) - curve.chi_squared(curve.brightness**2 / looks)


def _is_counted_photons(curve: VarianceCurve) -> bool:
    """Return whether the values look like counts, and Poisson noise fits their dimmer half better than speckle."""
    dim = curve.select_dimmer_half()
    if dim.photon_value is None:
        return False
    poisson_variance = dim.photon_value * dim.brightness
    speckle_variance = dim.brightness**2 / fit_looks(dim)
    return dim.chi_squared(poisson_variance) < dim.chi_squared(speckle_variance)


@functools.lru_cache
def _tabulate_splits(looks: float) -> Array:
    """Return the quantiles of the beta-distributed fraction that splits gamma noise into two independent parts."""
    probabilities = (np.arange(SPLIT_QUANTILES) + 0.5) / SPLIT_QUANTILES
    return np.asarray(special.betaincinv(TARGET_FRACTION * looks, (1 - TARGET_FRACTION) * looks, probabilities))
