"""Noise of one variance at every brightness."""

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

RECORDED_UNCERTAINTY = 0.01  # of σ; the sampling error of the 70 × 70 pixels that a small recording has


class GaussianFitter(Fitter["Gaussian"]):
    def fit(self, curve: VarianceCurve, level: float, gain: float | None) -> Gaussian:
        _, variance = fit_line(curve, sloped=False)
        return Gaussian(level, max(variance, 0) ** 0.5)

    def apply_settings(self, model: Gaussian, settings: NoiseSettings, recording: Sequence[Array] | None) -> Gaussian:
        if recording is not None:
            sigma = float(np.sqrt(np.mean([np.nanvar(window) for window in recording])))
            model = replace(model, sigma=sigma, uncertainty=RECORDED_UNCERTAINTY)
        return super().apply_settings(model, settings, recording)


class Gaussian(NoiseModel):
    model = "gaussian"
    batch = PoissonGaussianBatch  # with a gain of 0
    fitter = GaussianFitter()

    def variance(self, brightness: AnyArray) -> AnyArray:
        return self.sigma**2 + 0.0 * as_array(brightness)

    def standard_parameters(self) -> dict[str, ArrayLike]:
        return {"intercept": 1.0, "gain": 0.0, "skew": 0.0, "read_variance": 0.0, "darkest": 1.0, "counted": 0.0}

    def headline(self) -> str:
        return f"Gaussian noise (σ = {format_number(self.sigma)})"

    def near(self, level: float) -> Self:
        """The level is only an origin, which must lie near the data for float32 to hold them."""
        return replace(self, level=level)
