"""The noise of one channel, as a value. Each family of noise is a subclass, in a module of its own.

A family names its other parts in class attributes:

=============  ==========================================================  ========
`fitter`       finds its parameters (`fitter.py`)                          required
`batch`        is its form on tensors, for the network (`tensors.py`)      required
`recogniser`   tells whether an image has it (`recogniser.py`)             optional
`traits`       says which steps of the program suit it (`traits.py`)       optional
`saved_keys`   names its fields in a model file (`serialisation.py`)       optional
=============  ==========================================================  ========
"""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, ClassVar, Self

import numpy as np
from numpy.typing import ArrayLike

from napari_esure.data.array_types import Array
from napari_esure.data.arrays import AnyArray
from napari_esure.noise.autocorrelation import WHITE, Lags, correlation_at, spectrum_profiles
from napari_esure.noise.fitter import Fitter
from napari_esure.noise.recogniser import Recogniser
from napari_esure.noise.traits import Traits

if TYPE_CHECKING:
    from napari_esure.noise.batch import BatchNoise

DARKEST_SPREAD = 0.1  # of σ; an empirical bound, for a model that is extended past the brightness it was fitted at
# By the correlation of next neighbours: the network is further from the best where that is strong. From simulations.
ERROR_RATIOS = (0.25, 0.65), (1.1, 1.35)


@dataclass(frozen=True)
class NoiseModel:
    """The noise of one channel, in the data's units (per component, for complex data).

    Attributes
    ----------
    model : str
        The family. ``gaussian``: one variance. ``photon``: variance = gain * brightness + intercept.
        ``speckle``: variance = intensity ** 2 / looks. Only a model of that family has those attributes.
    level, sigma : float
        A typical brightness, and the noise's standard deviation there.
    autocorrelation : tuple of tuples
        Correlation by lag along Y and X, with lag 0 in the middle.
    row_sigma, column_sigma : float
        Standard deviation of offsets that a whole row or column shares.
    sigma_mad : float
        The wavelet MAD estimate, which presumes white Gaussian noise.
    uncertainty : float
        Relative standard uncertainty of sigma.
    alternative_sigma : float
        What sigma would be if a fine grain that was taken for the specimen is correlated noise; 0 if there is none.
    points : tuple of pairs
        The measured (brightness, variance) that the model was fitted to.
    """

    model: ClassVar[str]
    parameter_names: ClassVar[tuple[str, ...]] = ("sigma",)  # the settings that determine it
    batch: ClassVar[type[BatchNoise]]  # its form on tensors; families that share one can train together
    fitter: ClassVar[Fitter[Any]]
    recogniser: ClassVar[Recogniser] = Recogniser()
    traits: ClassVar[Traits] = Traits()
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
        "rival_sigma": "alternative_sigma",
        "points": "points",
    }
    positive_fields: ClassVar[tuple[str, ...]] = ()  # a model file in which one of these is 0 is refused

    level: float
    sigma: float
    autocorrelation: Lags = WHITE
    row_sigma: float = 0.0
    column_sigma: float = 0.0
    sigma_mad: float = 0.0
    uncertainty: float = 0.0
    alternative_sigma: float = 0.0
    points: tuple[tuple[float, ...], ...] = field(default=(), repr=False)

    # A family defines these.

    def variance(self, brightness: AnyArray) -> AnyArray:
        """Return the variance at each brightness. That is a number, a NumPy array, or a tensor on any device."""
        raise NotImplementedError

    def standard_parameters(self) -> dict[str, ArrayLike]:
        """The fields of `batch`, in standard units. Each is a number or a map."""
        raise NotImplementedError

    def headline(self) -> str:
        raise NotImplementedError

    # It may override these.

    def list_parameters(self) -> dict[str, float]:
        """List by name the parameters that `estimate --json` gives. By default the variance is a line of slope 0."""
        return {"gain": 0.0, "intercept": self.sigma**2, "skew": 0.0, "read_noise": 0.0}

    def list_scales(self) -> list[float]:
        """List the parameters that are sizes in the data's units, and so must be of the data's order."""
        return [self.sigma, self.row_sigma, self.column_sigma]

    def near(self, level: float) -> Self:
        """The same noise, for data at this level."""
        return self

    def skewness(self, brightness: Array) -> Array:
        return np.zeros(brightness.shape)

    def expected(self, result: Array) -> Array:
        """The mean of the data, if this result is true."""
        return result

    def std(self, brightness: AnyArray) -> AnyArray:
        """A standard deviation that stays positive in the dark."""
        return self.variance(brightness).clip((DARKEST_SPREAD * self.sigma) ** 2, None) ** 0.5

    @property
    def photon_value(self) -> float:
        """What one photon adds to a pixel, in the data's units. It is 0 in a family without shot noise."""
        return 0.0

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

    @classmethod
    def shares_batch_with(cls, other: NoiseModel | type[NoiseModel]) -> bool:
        """Return whether two families have one form on tensors, as Gaussian and photon noise do."""
        return cls.batch is other.batch

    @property
    def correlation(self) -> dict[str, float]:
        """Correlation between a pixel and its next neighbour."""
        return {"Y": correlation_at(self.autocorrelation, 1, 0), "X": correlation_at(self.autocorrelation, 0, 1)}

    def profiles(self) -> dict[str, Array]:
        """Return the noise's spectrum along each axis, for a plot."""
        return spectrum_profiles(self.autocorrelation)

    def __str__(self) -> str:
        if self.sigma == 0:
            return "no noise"
        text = self.headline()
        if any(self.correlation.values()):
            text += ", correlated by {Y:.2f} along Y and {X:.2f} along X".format(**self.correlation)
        for line, sigma in (("row", self.row_sigma), ("column", self.column_sigma)):
            text += f", with {line} offsets of σ = {format_number(sigma)}" if sigma else ""
        return text


def format_number(value: float) -> str:
    return f"{value:.0f}" if 1000 <= abs(value) < 1e7 else f"{value:.3g}"
