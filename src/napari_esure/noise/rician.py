"""The magnitude of a complex signal with Gaussian noise, as in MRI. Where the signal is weak, the noise lifts it."""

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

# In σ: the mean without signal (Rayleigh's distribution). The mean square of a magnitude is signal² + 2, so its
# variance tells the signal: signal² = mean² + variance - 2 (Koay and Basser, J. Magn. Reson. 2006).
FLOOR = (np.pi / 2) ** 0.5
# The variance is 2 - FLOOR² there, and nears 1 - 1 / (2 mean²). A cubic with this middle term joins the two, to 0.02.
MIDDLE_TERM = 0.8
FLOOR_SKEW = 0.2  # the third moment over twice the variance, at the floor; it fades about as 1 / mean⁴
# The rest are empirical choices. Negative values that interpolation may leave; how near the darkest region must be to
# the floor, for this family to be suggested; and how many times brighter the rest must be, and its range of variance.
MAX_NEGATIVE, FLOOR_TOLERANCE, MIN_CONTRAST, BRIGHT_VARIANCES = 0.02, 0.12, 4, (0.7, 1.4)
MIN_SKEWNESS = 0.45  # of that region; Rayleigh's distribution has 0.63, and a camera's dark level far less


def _lack(mean: Any) -> Any:
    """1 - variance, for a mean in σ of at least the floor."""
    nearness, first = (FLOOR / mean) ** 2, 0.5 / FLOOR**2
    return nearness * (first + nearness * (MIDDLE_TERM + nearness * (FLOOR**2 - 1 - first - MIDDLE_TERM)))


def _mean(signal: Any) -> Any:
    """Of the magnitude, in σ; for arrays and tensors alike."""
    square = signal**2 + 1
    mean = square**0.5
    for _ in range(12):  # a fixed point, to well within the cubic's own error
        mean = (square + _lack(mean.clip(FLOOR, None))) ** 0.5
    return mean


@dataclass(frozen=True)
class RicianBatch(BatchNoise):
    square: Tensor  # σ² of each component

    def variance(self, x: Tensor) -> Tensor:
        return self.square * (1 - _lack(self._lifted(x)))

    def scale_variance(self, factor: Tensor | float) -> Self:
        return replace(self, square=self.square * factor)

    def stabilise(self, y: Tensor) -> Tensor:
        """The variance changes by little more than twice, and one pixel says too little of where."""
        return y / self.square.sqrt()

    def unstabilise(self, u: Tensor) -> Tensor:
        return u * self.square.sqrt()

    def skewness(self, y: Tensor) -> Tensor:
        return 0 * y

    def stein_weight(self, y: Tensor, x: Tensor) -> Tensor:
        skew = FLOOR_SKEW * self.square.sqrt() * (FLOOR / self._lifted(x)) ** 4
        return self.variance(x) + skew * (y - x)

    def correct_bias(self, y: Tensor, restored: Tensor) -> Tensor:
        """The network restores the mean magnitude, and this is the signal that has that mean."""
        lifted = self._lifted(restored)
        return ((lifted.square() - 1 - _lack(lifted)).clamp(min=0) * self.square).sqrt()

    def expected(self, result: Tensor) -> Tensor:
        mean: Tensor = _mean(result / self.square.sqrt())
        return mean * self.square.sqrt()

    def _lifted(self, x: Tensor) -> Tensor:
        return (x / self.square.sqrt()).clamp(min=FLOOR)


class RicianFitter(Fitter["Rician"]):
    def fit(self, curve: VarianceCurve, level: float, gain: float | None) -> Rician:
        sigma = max(fit_line(curve, sloped=False)[1], 0) ** 0.5
        trials = (Rician(level, float(sigma * factor)) for factor in np.geomspace(0.5, 2, 280))
        return min(trials, key=lambda model: curve.chi_squared(model.variance(curve.brightness)))

    def apply_settings(self, model: Rician, settings: NoiseSettings, recording: Sequence[Array] | None) -> Rician:
        if recording is not None:
            sigma = float(np.sqrt(np.mean([np.nanmean(window**2) for window in recording]) / 2))
            model = replace(model, sigma=sigma)
        return super().apply_settings(model, settings, recording)


class RicianRecogniser(Recogniser):
    def choose_encoding(self, stored: Encoding, windows: Sequence[Array], settings: NoiseSettings) -> Encoding:
        if not stored.has_offset:
            raise InputError("it is complex, so its noise is Gaussian and has no floor. Leave the noise type at auto")
        if np.mean([np.mean(window < 0) for window in windows]) > MAX_NEGATIVE:
            raise InputError("it has negative values, so it is no magnitude, and its noise is not Rician")
        return stored

    def find_warnings(self, encoding: Encoding, windows: Sequence[Array], found: NoiseModel) -> Iterator[str]:
        if encoding != Encoding() or isinstance(found, Rician) or len(found.points) < 3:
            return
        brightness, variance = np.transpose(found.points)
        square = variance[0] / (2 - FLOOR**2)
        is_floor = abs(brightness[0] - FLOOR * square**0.5) < FLOOR_TOLERANCE * brightness[0]
        bright = variance[brightness > MIN_CONTRAST * brightness[0]]
        if not (is_floor and bright.size and BRIGHT_VARIANCES[0] < np.median(bright) / square < BRIGHT_VARIANCES[1]):
            return
        cut = blocks.cut_overlapping([[window[0] for window in windows]], blocks.SIDE)[0]
        dark = cut[np.abs(cut.mean((1, 2)) / brightness[0] - 1) < 2 * FLOOR_TOLERANCE]
        if dark.size and np.mean((dark - dark.mean()) ** 3) > MIN_SKEWNESS * dark.std() ** 3:
            yield (
                "looks like a magnitude image, as from MRI, whose noise lifts dark regions. "
                "To remove that floor, set the noise type to rician (--noise rician)"
            )


class Rician(NoiseModel):
    """`sigma` is that of each component of the complex signal."""

    model = "rician"
    batch = RicianBatch
    fitter = RicianFitter()
    recogniser = RicianRecogniser()
    traits = Traits(keeps_brightness=False)  # the floor that the noise adds is removed

    def variance(self, brightness: AnyArray) -> AnyArray:
        return self.sigma**2 * (1 - _lack((as_array(brightness) / (self.sigma or 1)).clip(FLOOR, None)))

    def expected(self, result: Array) -> Array:
        return np.asarray(_mean(result / self.sigma) * self.sigma)

    def standard_parameters(self) -> dict[str, ArrayLike]:
        return {"square": 1.0}

    def headline(self) -> str:
        return f"Rician noise (σ = {format_number(self.sigma)})"

    @property
    def origin(self) -> float:
        return 0.0
