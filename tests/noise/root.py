"""A family of noise for the tests: σ = scale × brightness ** (1 / 4)."""

from dataclasses import dataclass, replace

import numpy as np

from napari_esure.data.arrays import as_array
from napari_esure.noise.batch import BatchNoise
from napari_esure.noise.fitter import Fitter
from napari_esure.noise.model import NoiseModel


@dataclass(frozen=True)
class RootBatch(BatchNoise):
    at_level: object
    level: object

    def variance(self, x):
        return self.at_level * self._relative(x).sqrt()

    def scale_variance(self, factor):
        return replace(self, at_level=self.at_level * factor)

    def stabilise(self, y):
        return 4 / 3 * self.level * self._relative(y) ** 0.75 / self.at_level.sqrt()

    def unstabilise(self, u):
        return ((0.75 * u * self.at_level.sqrt() / self.level).clamp(min=1e-3) ** (4 / 3) - 1) * self.level

    def skewness(self, y):
        return 0 * y

    def _relative(self, x):
        return (1 + x / self.level).clamp(min=1e-3)


class RootFitter(Fitter):
    def fit(self, curve, level, gain):
        return Root(level, float(np.median(curve.variance * np.sqrt(level / curve.brightness))) ** 0.5)


class Root(NoiseModel):
    model = "root"
    batch = RootBatch
    fitter = RootFitter()

    def variance(self, brightness):
        return self.sigma**2 * (as_array(brightness).clip(0, None) / self.level) ** 0.5

    def standard_parameters(self):
        return {"at_level": 1.0, "level": self.level / self.sigma}

    def describe(self):
        return f"root noise of {self.sigma / self.level**0.25:.0f}"
