"""Rician noise: that of the magnitude of a complex signal with Gaussian noise, as in MRI.

σ is the standard deviation of the real and of the imaginary part. Where the signal is weak, the noise lifts the mean
magnitude to a floor, and lowers its variance. The network restores the mean magnitude, and the signal follows from it:
in units of σ the mean square of the magnitude is ``signal² + 2``, so ``signal² = mean² + variance - 2`` (Koay and
Basser, J. Magn. Reson. 2006).

This file has the noise model, its form on tensors for the network, its fit, and the test that suggests it to users. The
base classes describe the methods. The tensors are in standard units, which here are the data divided by σ; y is the
noisy image, and x is an estimate of its mean. Windows are parts of the image, as (component, y, x).
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, Self

import numpy as np
from numpy.typing import ArrayLike

from napari_esure.data.array_types import Array
from napari_esure.data.arrays import AnyArray, as_array
from napari_esure.data.encodings import Encoding
from napari_esure.errors import InputError
from napari_esure.noise.batch import BatchNoise
from napari_esure.noise.estimation import blocks
from napari_esure.noise.estimation.variance import VarianceCurve, fit_line
from napari_esure.noise.fitter import Fitter
from napari_esure.noise.model import NoiseModel, format_number
from napari_esure.noise.recogniser import Recogniser
from napari_esure.noise.traits import Traits
from napari_esure.settings import NoiseSettings

if TYPE_CHECKING:
    from torch import Tensor

# The distribution, in units of σ. Without signal it is Rayleigh's.
RAYLEIGH_MEAN = (np.pi / 2) ** 0.5  # the floor: the mean magnitude without signal
RAYLEIGH_VARIANCE = 2 - RAYLEIGH_MEAN**2
# The variance nears 1 - 1 / (2 mean²) for a strong signal. A cubic in (RAYLEIGH_MEAN / mean)² joins that to
# RAYLEIGH_VARIANCE, and is right to within 0.02.
LINEAR_COEFFICIENT = 0.5 / RAYLEIGH_MEAN**2  # gives the limit for a strong signal
QUADRATIC_COEFFICIENT = 0.8  # shapes the curve between the two ends
CUBIC_COEFFICIENT = RAYLEIGH_MEAN**2 - 1 - LINEAR_COEFFICIENT - QUADRATIC_COEFFICIENT  # gives the value at the floor
# The third moment over twice the variance, at the floor. With a stronger signal it fades about as 1 / mean⁴.
SKEW_AT_FLOOR = 0.2
MEAN_ITERATIONS = 12  # of `_mean_magnitude`; enough to bring its error well under that of the cubic

# σ is found by a search around the Gaussian estimate, which reads low in dark regions.
MAX_SIGMA_FACTOR = 2  # the search goes this many times higher, and as many times lower
SIGMA_CANDIDATES = 280  # gives steps of 0.5%

MAX_NEGATIVE_FRACTION = 0.02  # of the pixels; a magnitude has none, but interpolation may leave a few (empirical)

# When this family is suggested to the user. The limits are empirical, between needless and missed suggestions.
MIN_BINS = 3  # the variance must have been measured in this many bins of brightness, to show how it changes
FLOOR_TOLERANCE = 0.12  # how far the darkest region may lie from the floor that its variance implies, relatively
DARK_BLOCK_TOLERANCE = 2 * FLOOR_TOLERANCE  # how far a block's mean may lie from the darkest region's, relatively
MIN_BRIGHT_RATIO = 4  # regions are bright if they have this many times the brightness of the darkest
# The range that the variance of bright regions must lie in, in units of σ². Rician noise gives them about 1.
MIN_BRIGHT_VARIANCE = 0.7
MAX_BRIGHT_VARIANCE = 1.4
MIN_DARK_SKEWNESS = 0.45  # Rayleigh's distribution has 0.63, and a camera's dark level far less


def _variance_deficit(mean: Any) -> Any:
    """Return 1 - variance, given a mean magnitude that is not under the floor. Both are in units of σ."""
    t = (RAYLEIGH_MEAN / mean) ** 2
    return t * (LINEAR_COEFFICIENT + t * (QUADRATIC_COEFFICIENT + t * CUBIC_COEFFICIENT))


def _mean_magnitude(signal: Any) -> Any:
    """Solve ``mean² = signal² + 2 - variance(mean)`` for the mean, in units of σ, for an array or a tensor."""
    square = signal**2 + 1
    mean = square**0.5
    for _ in range(MEAN_ITERATIONS):
        mean = (square + _variance_deficit(mean.clip(RAYLEIGH_MEAN, None))) ** 0.5
    return mean


@dataclass(frozen=True)
class RicianBatch(BatchNoise):
    """Rician noise as tensors.

    Attributes
    ----------
    sigma_squared
        The variance of the real and of the imaginary part, in standard units. It is 1 until noise is added or scaled.
    """

    sigma_squared: Tensor

    def variance(self, x: Tensor) -> Tensor:
        return self.sigma_squared * (1 - _variance_deficit(self._to_mean_in_sigmas(x)))

    def scale_variance(self, factor: Tensor | float) -> Self:
        return replace(self, sigma_squared=self.sigma_squared * factor)

    def stabilise(self, y: Tensor) -> Tensor:
        """Divide by σ, and no more.

        The variance changes by little more than a factor of 2 with the signal, and one noisy pixel says too little
        about its signal for a transform to correct that.
        """
        return y / self.sigma_squared.sqrt()

    def unstabilise(self, u: Tensor) -> Tensor:
        return u * self.sigma_squared.sqrt()

    def skewness(self, y: Tensor) -> Tensor:
        """Return zeros. The network is not told of the skewness near the floor, which `stein_weight` allows for."""
        return 0 * y

    def stein_weight(self, y: Tensor, x: Tensor) -> Tensor:
        skew = SKEW_AT_FLOOR * self.sigma_squared.sqrt() * (RAYLEIGH_MEAN / self._to_mean_in_sigmas(x)) ** 4
        return self.variance(x) + skew * (y - x)

    def correct_bias(self, y: Tensor, restored: Tensor) -> Tensor:
        """Return the signal whose mean magnitude is `restored`."""
        mean = self._to_mean_in_sigmas(restored)
        return ((mean.square() - 1 - _variance_deficit(mean)).clamp(min=0) * self.sigma_squared).sqrt()

    def expected_value(self, result: Tensor) -> Tensor:
        mean: Tensor = _mean_magnitude(result / self.sigma_squared.sqrt())
        return mean * self.sigma_squared.sqrt()

    def _to_mean_in_sigmas(self, x: Tensor) -> Tensor:
        """Return an estimate of the mean magnitude in units of σ, raised to the floor if it lies under it."""
        return (x / self.sigma_squared.sqrt()).clamp(min=RAYLEIGH_MEAN)


class RicianFitter(Fitter["Rician"]):
    """The fit of σ, to the variance by brightness or to a recording of noise alone."""

    def fit(self, curve: VarianceCurve, level: float, gain: float | None) -> Rician:
        _, variance = fit_line(curve, sloped=False)
        gaussian_sigma = max(variance, 0) ** 0.5
        factors = np.geomspace(1 / MAX_SIGMA_FACTOR, MAX_SIGMA_FACTOR, SIGMA_CANDIDATES)
        candidates = [Rician(level, float(gaussian_sigma * factor)) for factor in factors]
        return min(candidates, key=lambda model: curve.chi_squared(model.variance(curve.brightness)))

    def apply_settings(self, model: Rician, settings: NoiseSettings, recording: Sequence[Array] | None) -> Rician:
        if recording is not None:
            mean_square = np.mean([np.nanmean(window**2) for window in recording])
            sigma = float(np.sqrt(mean_square / 2))  # without signal, the mean square is 2 σ²
            model = replace(model, sigma=sigma)
        return super().apply_settings(model, settings, recording)


class RicianRecogniser(Recogniser):
    """The checks for Rician noise, which is never chosen unasked but is suggested where an image shows its floor."""

    def choose_encoding(self, stored: Encoding, windows: Sequence[Array], settings: NoiseSettings) -> Encoding:
        if not stored.is_real:
            raise InputError("it is complex, so its noise is Gaussian and has no floor. Leave the noise type at auto")
        if np.mean([np.mean(window < 0) for window in windows]) > MAX_NEGATIVE_FRACTION:
            raise InputError("it has negative values, so it is no magnitude, and its noise is not Rician")
        return stored

    def find_warnings(self, encoding: Encoding, windows: Sequence[Array], found: NoiseModel) -> Iterator[str]:
        # The base `Encoding` is that of plain grey values, and no other can be a magnitude.
        if encoding != Encoding() or isinstance(found, Rician) or len(found.points) < MIN_BINS:
            return
        brightness, variance = np.transpose(found.points)
        if _has_rician_variance(brightness, variance) and _is_skewed_at(brightness[0], windows):
            yield (
                "looks like a magnitude image, as from MRI, whose noise lifts dark regions. "
                "To remove that floor, set the noise type to rician (--noise rician)"
            )


def _has_rician_variance(brightness: Array, variance: Array) -> bool:
    """Return whether the darkest bin of brightness lies at the floor, and the bright bins have the same σ."""
    darkest = brightness[0]
    sigma_squared = variance[0] / RAYLEIGH_VARIANCE
    is_at_floor = abs(darkest - RAYLEIGH_MEAN * sigma_squared**0.5) < FLOOR_TOLERANCE * darkest
    bright_variances = variance[brightness > MIN_BRIGHT_RATIO * darkest]
    if not is_at_floor or not bright_variances.size:
        return False
    return bool(MIN_BRIGHT_VARIANCE < np.median(bright_variances) / sigma_squared < MAX_BRIGHT_VARIANCE)


def _is_skewed_at(darkest: float, windows: Sequence[Array]) -> bool:
    """Return whether the blocks of pixels at the darkest brightness are skewed as Rayleigh's distribution is."""
    planes = [window[0] for window in windows]
    all_blocks = blocks.cut_overlapping([planes], blocks.DCT_BLOCK_SIDE)[0]
    dark = all_blocks[np.abs(all_blocks.mean((1, 2)) / darkest - 1) < DARK_BLOCK_TOLERANCE]
    if not dark.size:
        return False
    return bool(np.mean((dark - dark.mean()) ** 3) > MIN_DARK_SKEWNESS * dark.std() ** 3)


class Rician(NoiseModel):
    """Rician noise. `sigma` is the standard deviation of the real and of the imaginary part of the complex signal."""

    model = "rician"
    batch = RicianBatch
    fitter = RicianFitter()
    recogniser = RicianRecogniser()
    traits = Traits(keeps_brightness=False)  # a result is darker than the data, since the noise's floor is removed

    def variance(self, brightness: AnyArray) -> AnyArray:
        mean = (as_array(brightness) / (self.sigma or 1)).clip(RAYLEIGH_MEAN, None)
        return self.sigma**2 * (1 - _variance_deficit(mean))

    def expected_value(self, result: Array) -> Array:
        return np.asarray(_mean_magnitude(result / self.sigma) * self.sigma)

    def standard_parameters(self) -> dict[str, ArrayLike]:
        return {"sigma_squared": 1.0}

    def describe(self) -> str:
        return f"Rician noise (σ = {format_number(self.sigma)})"

    @property
    def origin(self) -> float:
        return 0.0
