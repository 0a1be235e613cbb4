"""What every family of noise has, and what it may override."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, fields, replace
from typing import TYPE_CHECKING, Any, ClassVar, Self, TypeAlias

import numpy as np
from numpy.typing import ArrayLike

from napari_esure.data.arrays import AnyArray
from napari_esure.data.stack import Array

if TYPE_CHECKING:
    from napari_esure.data.encodings import Encoding
    from napari_esure.noise.estimation.variance import Curve
    from napari_esure.noise.tensors import BatchNoise
    from napari_esure.settings import NoiseSettings

LONGEST_LAG = 8  # pixels; the correlation of real widefield cameras was seen to last for 7
KERNEL_RADIUS = LONGEST_LAG + 1
DARKEST_SPREAD = 0.1  # of σ; an empirical bound, for a model that is extended past the brightness it was fitted at
PROFILE_SIZE = 32  # of the grid on which a spectrum is shown; it resolves the longest lag
# By the correlation of next neighbours: the network is further from the best where that is strong. From simulations.
ERROR_RATIOS = (0.25, 0.65), (1.1, 1.35)
Lags: TypeAlias = tuple[tuple[float, ...], ...]
WHITE: Lags = ((1.0,),)  # each pixel correlates with itself alone


class _Absent:
    """What the figures of one family read as in the others."""

    gain: float = 0.0
    skew: float = 0.0
    read_noise: float = 0.0
    looks: float | None = None


@dataclass(frozen=True)
class NoiseModel(_Absent):
    """The noise of one channel, in the data's units (per component, for complex data).

    Attributes
    ----------
    model : str
        The family. ``gaussian``: one variance. ``photon``: variance = gain * brightness + intercept.
        ``speckle``: variance = intensity ** 2 / looks.
    level, sigma : float
        A typical brightness, and the noise's standard deviation there.
    skew, read_noise : float
        The third moment is 2 * skew * (variance - read_noise ** 2). Counted photons have skew gain / 2.
    autocorrelation : tuple of tuples
        Correlation by lag along Y and X, with lag 0 in the middle.
    row_sigma, column_sigma : float
        Standard deviation of offsets that a whole row or column shares.
    sigma_mad : float
        The wavelet MAD estimate, which presumes white Gaussian noise.
    uncertainty : float
        Relative standard uncertainty of sigma.
    rival_sigma : float
        What sigma would be if a fine grain that was taken for the specimen is correlated noise; 0 if there is none.
    points : tuple of pairs
        The measured (brightness, variance) that the model was fitted to.
    """

    model: ClassVar[str]
    figures: ClassVar[tuple[str, ...]] = ("sigma",)  # the settings that determine it
    batch: ClassVar[type[BatchNoise]]  # its form on tensors; families that share one can train together
    # If so, SURE holds and gives the error, and a difference of exposures or of planes is noise alone.
    is_additive: ClassVar[bool] = True
    keeps_brightness: ClassVar[bool] = True  # whether a result has the mean of the data
    systematic_error: ClassVar[float] = 0.0  # of the variance: how far real detectors stray from the family
    # Each key in a model file, and the field that it holds. A family adds those of its own fields.
    saved_keys: ClassVar[dict[str, str]] = {
        "level": "level",
        "sigma": "sigma",
        "autocorrelation": "autocorrelation",
        "row_sigma": "row_sigma",
        "column_sigma": "column_sigma",
        "sigma_mad": "sigma_mad",
        "uncertainty": "uncertainty",
        "rival_sigma": "rival_sigma",
        "points": "points",
    }

    level: float
    sigma: float
    autocorrelation: Lags = WHITE
    row_sigma: float = 0.0
    column_sigma: float = 0.0
    sigma_mad: float = 0.0
    uncertainty: float = 0.0
    rival_sigma: float = 0.0
    points: tuple[tuple[float, ...], ...] = field(default=(), repr=False)

    # A family defines these.

    @classmethod
    def fit(cls, curve: Curve, level: float, gain: float | None) -> Self:
        """To the measured variance by brightness. `gain` is its slope, if that is known."""
        raise NotImplementedError

    def variance(self, brightness: AnyArray) -> AnyArray:
        """Return the variance at each brightness. That is a number, a NumPy array, or a tensor on any device."""
        raise NotImplementedError

    def standard_parameters(self) -> dict[str, ArrayLike]:
        """The fields of `batch`, in standard units. Each is a number or a map."""
        raise NotImplementedError

    def headline(self) -> str:
        raise NotImplementedError

    # It may override these.

    @classmethod
    def explains(cls, curve: Curve, gain: float | None) -> bool:
        """Whether it is chosen unasked, over the families that are listed before it."""
        return False

    @classmethod
    def is_evident(cls, windows: Sequence[Array]) -> bool:
        """Whether the values show it, before any curve is measured."""
        return False

    @classmethod
    def measured_apart(cls, windows: Sequence[Array], lags: Lags | None) -> Self | None:
        """For a family with a better estimate than `fit`."""
        return None

    @classmethod
    def encoding_for(cls, stored: Encoding, windows: Sequence[Array], settings: NoiseSettings) -> Encoding:
        """How values with this noise are read. It raises `InputError` if they cannot have it."""
        return stored

    @classmethod
    def doubts(cls, encoding: Encoding, windows: Sequence[Array], found: NoiseModel) -> Iterator[str]:
        """Signs that it should have been chosen, or should not."""
        yield from ()

    def refined(self, flat_blocks: Array) -> Self:
        """With what the curve does not show."""
        return self

    def given(self, settings: NoiseSettings, recording: Sequence[Array] | None) -> Self:
        """With the user's figures, and what windows of noise alone show."""
        model = self
        if isinstance(settings.sigma, float):
            model = replace(self, sigma=settings.sigma, uncertainty=0.0, rival_sigma=0.0)
        rows, columns = settings.stripes or (self.row_sigma, self.column_sigma)
        return replace(model, row_sigma=rows, column_sigma=columns)

    def near(self, level: float) -> Self:
        """The same noise, for data at this level."""
        return self

    def skewness(self, brightness: Array) -> Array:
        return np.zeros(brightness.shape)

    def expected(self, result: Array) -> Array:
        """The mean of the data, if this result is true."""
        return result

    def spread(self, brightness: AnyArray) -> AnyArray:
        """A standard deviation that stays positive in the dark."""
        return self.variance(brightness).clip((DARKEST_SPREAD * self.sigma) ** 2, None) ** 0.5

    @property
    def is_exact(self) -> bool:
        """Whether the variance is known from the kind of data, so that no estimate may overrule it."""
        return False

    @property
    def error_ratio(self) -> float:
        """The usual mean squared error of a result, over the noise that passes. The best possible denoiser has 1."""
        return float(np.interp(np.mean([*self.correlation.values()]), *ERROR_RATIOS))

    @property
    def origin(self) -> float:
        """Standard units are (value - origin) / unit."""
        return self.level

    @property
    def unit(self) -> float:
        return self.sigma

    # The rest is the same for all.

    @property
    def intercept(self) -> float:
        intercept = self.sigma**2 - self.gain * self.level
        return intercept * (abs(intercept) > 1e-12 * self.sigma**2)  # counts have none, whatever rounding leaves

    @property
    def correlation(self) -> dict[str, float]:
        """Correlation between a pixel and its next neighbour."""
        return {"Y": self.correlation_at(1, 0), "X": self.correlation_at(0, 1)}

    @property
    def correlation_area(self) -> float:
        """How many pixels are worth one independent one, in a wide mean."""
        return max(float(np.sum(self.autocorrelation)), 1.0)

    @property
    def tails(self) -> tuple[float, float]:
        """The sums of the correlations at more than two pixels, along Y and along X."""
        lags = np.array(self.autocorrelation)
        is_far = np.abs(np.arange(len(lags)) - len(lags) // 2) > 2
        return float(lags[is_far].sum()), float(lags[:, is_far].sum())

    def correlation_at(self, y: int, x: int) -> float:
        middle = len(self.autocorrelation) // 2
        return self.autocorrelation[middle + y][middle + x] if max(y, x) <= middle else 0.0

    def variance_of_mean(self, side: int) -> float:
        """Over a square box, as a share of a pixel's."""
        lags = np.array(self.autocorrelation)
        pairs = (1 - np.abs(np.arange(len(lags)) - len(lags) // 2) / side).clip(0)
        stripes = (self.row_sigma**2 + self.column_sigma**2) / self.sigma**2
        return float(max(pairs @ lags @ pairs, 1) / side**2 + stripes / side)

    def spectrum(self, size: int) -> Array:
        """Power by frequency on a size x size FFT grid, with mean 1."""
        lags = np.array(self.autocorrelation)
        waves = np.exp(-2j * np.pi * np.outer(np.fft.fftfreq(size), np.arange(len(lags)) - len(lags) // 2))
        power = np.maximum((waves @ lags @ waves.T).real, 0)
        return np.asarray(power / power.mean())

    def profiles(self) -> dict[str, Array]:
        """The spectrum along each axis, at frequencies in cycles a pixel. White noise has 1 throughout."""
        power, half = self.spectrum(PROFILE_SIZE), slice(PROFILE_SIZE // 2 + 1)
        return {"frequency": np.fft.rfftfreq(PROFILE_SIZE), "Y": power.mean(1)[half], "X": power.mean(0)[half]}

    def kernel(self) -> Array:
        """The filter of unit norm that gives white noise this correlation."""
        kernel = np.fft.fftshift(np.fft.ifft2(np.sqrt(self.spectrum(2 * KERNEL_RADIUS + 1))).real)
        return np.asarray(kernel / np.linalg.norm(kernel))

    def __str__(self) -> str:
        if self.sigma == 0:
            return "no noise"
        text = self.headline()
        if any(self.correlation.values()):
            text += ", correlated by {Y:.2f} along Y and {X:.2f} along X".format(**self.correlation)
        for line, sigma in (("row", self.row_sigma), ("column", self.column_sigma)):
            text += f", with {line} offsets of σ = {number(sigma)}" if sigma else ""
        return text

    def as_dict(self) -> dict[str, Any]:
        """Return its entry in a model file."""
        return {"model": self.model} | {key: getattr(self, name) for key, name in self.saved_keys.items()}

    @classmethod
    def from_dict(cls, saved: dict[str, Any]) -> Self:
        """Read an entry of a model file. Figures that no noise has raise `ValueError`."""
        values = {name: saved[key] for key, name in cls.saved_keys.items()}
        tables = {name: tuple(map(tuple, values[name])) for name in ("autocorrelation", "points")}
        numbers = {name: float(value) for name, value in values.items() if name not in tables}
        lags = np.array(tables["autocorrelation"], float)
        points = np.reshape(tables["points"], (-1, 2))
        is_centred = lags.shape == (len(lags),) * 2 and len(lags) % 2 == 1 and lags.flat[lags.size // 2] > 0
        are_sizes = all(value >= 0 for name, value in numbers.items() if name != "level") and numbers.get("looks", 1)
        if not (is_centred and are_sizes and np.isfinite([*numbers.values(), *lags.flat, *points.flat]).all()):
            raise ValueError("its noise model is not valid")
        flags = {each.name: bool(numbers[each.name]) for each in fields(cls) if isinstance(each.default, bool)}
        return cls(**numbers | flags, **tables)  # type: ignore[arg-type]


def as_lags(autocorrelation: ArrayLike) -> Lags:
    return tuple(map(tuple, np.asarray(autocorrelation, float).tolist()))


def number(value: float) -> str:
    return f"{value:.0f}" if 1000 <= abs(value) < 1e7 else f"{value:.3g}"
