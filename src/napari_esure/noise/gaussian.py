"""Additive Gaussian noise, which has one variance at every brightness.

It is the family of noise that is taken when no other explains the data better. `model.py` describes the methods.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Self

import numpy as np
from numpy.typing import ArrayLike

from napari_esure.data.array_types import Array
from napari_esure.data.arrays import AnyArray, as_array
from napari_esure.noise.estimation.variance import VarianceCurve, fit_line
from napari_esure.noise.fitter import Fitter
from napari_esure.noise.model import NoiseModel, format_number
from napari_esure.noise.poisson_gaussian import PoissonGaussianBatch
from napari_esure.settings import NoiseSettings

# The relative uncertainty of a standard deviation σ that comes from a recording of noise alone. It is the sampling
# error, 1 / √(2 n), of a small recording of n = 70 × 70 pixels, and is used whatever the recording's size.
RECORDED_UNCERTAINTY = 0.01


class GaussianFitter(Fitter["Gaussian"]):
    """The fit of one variance, to the image or to a recording of noise alone."""

    def fit(self, curve: VarianceCurve, level: float, gain: float | None) -> Gaussian:
        _, variance = fit_line(curve, sloped=False)
        return Gaussian(level, max(variance, 0) ** 0.5)

    def apply_settings(self, model: Gaussian, settings: NoiseSettings, recording: Sequence[Array] | None) -> Gaussian:
        if recording is not None:
            sigma = float(np.sqrt(np.mean([np.nanvar(window) for window in recording])))
            model = replace(model, sigma=sigma, uncertainty=RECORDED_UNCERTAINTY)
        return super().apply_settings(model, settings, recording)


class Gaussian(NoiseModel):
    """Gaussian noise, whose standard deviation is `sigma` at every brightness."""

    model = "gaussian"
    batch = PoissonGaussianBatch  # Gaussian noise is Poisson-Gaussian noise with a gain of 0
    fitter = GaussianFitter()

    def variance(self, brightness: AnyArray) -> AnyArray:
        return self.sigma**2 + 0.0 * as_array(brightness)  # the product gives the result its shape and device

    def standard_parameters(self) -> dict[str, ArrayLike]:
        # These are the fields of `PoissonGaussianBatch`, in units of σ, for a variance of 1 at every brightness.
        return {"intercept": 1.0, "gain": 0.0, "skew": 0.0, "read_variance": 0.0, "darkest": 1.0, "counted": 0.0}

    def describe(self) -> str:
        return f"Gaussian noise (σ = {format_number(self.sigma)})"

    def with_level(self, level: float) -> Self:
        """Return the model with another typical brightness.

        The noise does not change. The level is only subtracted from the data, to keep them small enough for float32.
        """
        return replace(self, level=level)
