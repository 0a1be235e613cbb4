"""Noise of one variance at every brightness."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Self

import numpy as np
from numpy.typing import ArrayLike

from napari_esure.data.arrays import AnyArray, as_array
from napari_esure.data.stack import Array
from napari_esure.noise.estimation.variance import Curve, fit_line
from napari_esure.noise.model import NoiseModel, number
from napari_esure.noise.photon import PhotonBatch
from napari_esure.settings import NoiseSettings

RECORDED_UNCERTAINTY = 0.01  # of σ; the sampling error of the 70 × 70 pixels that a small recording has


class Gaussian(NoiseModel):
    model, batch = "gaussian", PhotonBatch  # with a gain of 0

    @classmethod
    def fit(cls, curve: Curve, level: float, gain: float | None) -> Self:
        return cls(level, max(fit_line(curve, sloped=False)[1], 0) ** 0.5)

    def variance(self, brightness: AnyArray) -> AnyArray:
        return self.sigma**2 + 0.0 * as_array(brightness)

    def standard_parameters(self) -> dict[str, ArrayLike]:
        return {"intercept": 1.0, "gain": 0.0, "skew": 0.0, "read_variance": 0.0, "darkest": 1.0, "counted": 0.0}

    def headline(self) -> str:
        return f"Gaussian noise (σ = {number(self.sigma)})"

    def given(self, settings: NoiseSettings, recording: Sequence[Array] | None) -> Self:
        if recording is None:
            return super().given(settings, None)
        sigma = float(np.sqrt(np.mean([np.nanvar(window) for window in recording])))
        return replace(self, sigma=sigma, uncertainty=RECORDED_UNCERTAINTY).given(settings, None)

    def near(self, level: float) -> Self:
        """The level is only an origin, which must lie near the data for float32 to hold them."""
        return replace(self, level=level)
