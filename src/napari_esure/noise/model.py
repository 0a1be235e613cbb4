"""What is known about the noise of one channel."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any, Literal, TypeAlias

import numpy as np
from numpy.typing import ArrayLike, NDArray

KERNEL_RADIUS = 5
Lags: TypeAlias = tuple[tuple[float, ...], ...]
WHITE: Lags = ((1.0,),)


@dataclass(frozen=True)
class NoiseModel:
    """The noise of one channel, in the data's units (per component, for complex data).

    Attributes
    ----------
    model
        ``gaussian``: one variance. ``photon``: variance = gain * brightness + intercept.
        ``speckle``: variance = intensity ** 2 / looks.
    level, sigma
        A typical brightness, and the noise's standard deviation there.
    skew, read_noise
        The third moment is 2 * skew * (variance - read_noise ** 2). Counted photons have skew gain / 2.
    autocorrelation
        Correlation by lag along Y and X, with lag 0 in the middle.
    row_sigma, column_sigma
        Standard deviation of offsets that a whole row or column shares.
    sigma_mad
        The wavelet MAD estimate, which presumes white Gaussian noise.
    uncertainty
        Relative standard uncertainty of sigma.
    points
        The measured (brightness, variance) pairs that the model was fitted to.
    """

    model: Literal["gaussian", "photon", "speckle"]
    level: float
    sigma: float
    gain: float = 0.0
    skew: float = 0.0
    looks: float | None = None
    autocorrelation: Lags = WHITE
    row_sigma: float = 0.0
    column_sigma: float = 0.0
    read_noise: float = 0.0
    sigma_mad: float = 0.0
    uncertainty: float = 0.0
    points: tuple[tuple[float, ...], ...] = field(default=(), repr=False)

    @property
    def intercept(self) -> float:
        return self.sigma**2 - self.gain * self.level

    @property
    def correlation(self) -> dict[str, float]:
        """Correlation between a pixel and its next neighbour."""
        return {"Y": self.correlation_at(1, 0), "X": self.correlation_at(0, 1)}

    def correlation_at(self, y: int, x: int) -> float:
        middle = len(self.autocorrelation) // 2
        return self.autocorrelation[middle + y][middle + x] if max(y, x) <= middle else 0.0

    @property
    def origin(self) -> float:
        """Standard units are (value - origin) / unit."""
        return 0.0 if self.looks else self.level

    @property
    def unit(self) -> float:
        return self.level if self.looks else self.sigma

    def variance(self, brightness: ArrayLike) -> NDArray[np.float64]:
        brightness = np.asarray(brightness, float)
        if self.looks:
            return brightness**2 / self.looks
        return np.maximum(self.sigma**2 + self.gain * (brightness - self.level), 0)

    def spectrum(self, size: int) -> NDArray[np.float64]:
        """Power by frequency on a size x size FFT grid, with mean 1."""
        lags = np.array(self.autocorrelation)
        waves = np.exp(-2j * np.pi * np.outer(np.fft.fftfreq(size), np.arange(len(lags)) - len(lags) // 2))
        power = np.maximum((waves @ lags @ waves.T).real, 0)
        return np.asarray(power / power.mean())

    def kernel(self) -> NDArray[np.float64]:
        """The filter of unit norm that gives white noise this correlation."""
        size = 2 * KERNEL_RADIUS + 1
        kernel = np.fft.fftshift(np.fft.ifft2(np.sqrt(self.spectrum(size))).real)
        return np.asarray(kernel / np.linalg.norm(kernel))

    @classmethod
    def from_dict(cls, fields: dict[str, Any]) -> NoiseModel:
        tables = {name: tuple(map(tuple, fields[name])) for name in ("autocorrelation", "points")}
        model, lags = cls(**{**fields, **tables}), np.array(tables["autocorrelation"], float)
        sizes = [
            model.sigma,
            model.read_noise,
            model.row_sigma,
            model.column_sigma,
            model.uncertainty,
            model.looks or 0,
        ]
        numbers = [
            *sizes,
            model.level,
            model.gain,
            model.skew,
            model.sigma_mad,
            *np.reshape(model.points, (-1, 2)).flat,
        ]
        is_square = lags.shape == (len(lags),) * 2 and len(lags) % 2 == 1 and lags[len(lags) // 2, len(lags) // 2] > 0
        is_known = model.model in ("gaussian", "photon", "speckle") and (model.model == "speckle") == bool(model.looks)
        if not (is_known and is_square and np.isfinite([*numbers, *lags.flat]).all() and min(sizes) >= 0):
            raise ValueError("its noise model is not valid")
        return model


def as_lags(autocorrelation: ArrayLike) -> Lags:
    return tuple(map(tuple, np.asarray(autocorrelation, float).tolist()))
