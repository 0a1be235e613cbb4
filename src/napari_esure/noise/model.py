"""The base class of noise models, which give the noise's variance at each brightness and its spatial correlation.

A kind of noise, such as Gaussian or Rician, is called a family. Each is a subclass in a module of its own, and names
its other parts in class attributes:

=============  ==========================================================  ========
`fitter`       finds its parameters (`fitter.py`)                          required
`batch`        is its form on tensors, for the network (`batch.py`)        required
`recogniser`   tells whether an image has it (`recogniser.py`)             optional
`traits`       says which steps of the program suit it (`traits.py`)       optional
`saved_keys`   names its fields in a model file (`serialisation.py`)       optional
=============  ==========================================================  ========

The network works in standard units, ``(value - origin) / unit``, which are the same whatever the camera's gain and
offset. For most families the origin is the typical brightness, and the unit is the standard deviation σ there.
"""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any, ClassVar, Self

import numpy as np
from numpy.typing import ArrayLike

from napari_esure.data.array_types import Array
from napari_esure.data.arrays import AnyArray
from napari_esure.noise.autocorrelation import WHITE, Lags, correlation_at, spectrum_profiles
from napari_esure.noise.batch import BatchNoise
from napari_esure.noise.fitter import Fitter
from napari_esure.noise.recogniser import Recogniser
from napari_esure.noise.traits import Traits

# The smallest standard deviation that `NoiseModel.std` returns, as a fraction of σ. Without it, a model that is
# extended below the brightness at which it was fitted could give 0. The value is empirical.
MIN_RELATIVE_STD = 0.1

# The values of `NoiseModel.error_ratio`, from simulations. The network is further from the best possible denoiser where
# adjacent pixels' noise is strongly correlated. The ratio is interpolated between a weak and a strong correlation.
WEAK_CORRELATION = 0.25
STRONG_CORRELATION = 0.65
ERROR_RATIO_IF_WEAK = 1.1
ERROR_RATIO_IF_STRONG = 1.35

# Numbers of these sizes are shown to users in whole digits, where three significant ones would need an exponent.
MIN_SHOWN_WHOLE = 1000
MAX_SHOWN_WHOLE = 1e7


@dataclass(frozen=True)
class NoiseModel:
    """The noise of one channel, in the data's units. For complex data it is that of the real or the imaginary part.

    Attributes
    ----------
    model : str
        The name of the family. ``gaussian``: one variance. ``photon``: variance = gain * brightness + intercept.
        ``speckle``: variance = intensity ** 2 / looks. ``rician``: the noise of a magnitude image. The attributes
        `gain`, `intercept` and `looks` exist only in the family whose formula has them.
    level, sigma : float
        A typical brightness, and the noise's standard deviation there.
    autocorrelation : tuple of tuples
        Correlation by lag along Y and X, with lag 0 in the middle.
    row_sigma, column_sigma : float
        Standard deviation of offsets that a whole row or column shares.
    sigma_mad : float
        The estimate of sigma from the median absolute deviation (MAD) of the finest wavelet coefficients, which
        presumes white Gaussian noise.
    uncertainty : float
        Relative standard uncertainty of sigma.
    alternative_sigma : float
        The higher sigma that would hold if fine grain, which was taken for the specimen, is really noise. It is 0 if
        the image is not ambiguous in that way.
    points : tuple of pairs
        The measured (brightness, variance) that the model was fitted to.
    """

    model: ClassVar[str]
    parameter_names: ClassVar[tuple[str, ...]] = ("sigma",)  # the settings that together fix the variance
    # The class that holds this noise as tensors. Families that share one can be trained on in the same batch.
    batch: ClassVar[type[BatchNoise]]
    fitter: ClassVar[Fitter[Any]]
    recogniser: ClassVar[Recogniser] = Recogniser()
    traits: ClassVar[Traits] = Traits()
    # The relative error by which the variance of real detectors strays from this family's formula.
    systematic_error: ClassVar[float] = 0.0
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

    # A family must define the following methods.

    def variance(self, brightness: AnyArray) -> AnyArray:
        """Return the variance at each brightness, which may be a number, a NumPy array, or a tensor on any device."""
        raise NotImplementedError

    def standard_parameters(self) -> dict[str, ArrayLike]:
        """Return by name the fields that the family's `batch` adds, in standard units. Each is a number or a map."""
        raise NotImplementedError

    def describe(self) -> str:
        """Describe the family and its main parameters in a phrase for users."""
        raise NotImplementedError

    # A family may override the following methods.

    def list_parameters(self) -> dict[str, float]:
        """List by name the parameters that `estimate --json` gives. By default the variance is a line of slope 0."""
        return {"gain": 0.0, "intercept": self.sigma**2, "skew": 0.0, "read_noise": 0.0}

    def list_scales(self) -> list[float]:
        """List the parameters that are in the data's units, so that a caller can check that their size is plausible."""
        return [self.sigma, self.row_sigma, self.column_sigma]

    def with_level(self, level: float) -> Self:
        """Return the model to use for other data with the same noise, whose typical brightness is `level`.

        By default that is the same model, since `sigma` would change with the level.
        """
        return self

    def skewness(self, brightness: Array) -> Array:
        """Return the skewness of the noise (its third moment over its variance ** 1.5) at each brightness."""
        return np.zeros(brightness.shape)

    def expected_value(self, result: Array) -> Array:
        """Return the mean of the noisy data if `result` is the true signal. The two differ if the noise has a bias."""
        return result

    def std(self, brightness: AnyArray) -> AnyArray:
        """Return the standard deviation at each brightness, bounded so that it stays positive in the dark."""
        return self.variance(brightness).clip((MIN_RELATIVE_STD * self.sigma) ** 2, None) ** 0.5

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
        """The usual mean squared error of a result, over the variance of the noise that the network lets through.

        The best possible denoiser has a ratio of 1.
        """
        correlation = np.mean(list(self.correlation.values()))
        ratio = np.interp(
            correlation, (WEAK_CORRELATION, STRONG_CORRELATION), (ERROR_RATIO_IF_WEAK, ERROR_RATIO_IF_STRONG)
        )
        return float(ratio)

    @property
    def origin(self) -> float:
        """The value of the data that is 0 in standard units."""
        return self.level

    @property
    def unit(self) -> float:
        """The difference between values of the data that is 1 in standard units."""
        return self.sigma

    # The following methods are the same for every family.

    @classmethod
    def shares_batch_with(cls, other: NoiseModel | type[NoiseModel]) -> bool:
        """Return whether two families have one form on tensors, as Gaussian and Poisson-Gaussian noise do."""
        return cls.batch is other.batch

    @property
    def correlation(self) -> dict[str, float]:
        """The correlation between the noise of adjacent pixels, under the keys "Y" and "X" for the two axes."""
        return {"Y": correlation_at(self.autocorrelation, 1, 0), "X": correlation_at(self.autocorrelation, 0, 1)}

    def spectrum_by_axis(self) -> dict[str, Array]:
        """Return the noise's spectrum along each axis, for a plot."""
        return spectrum_profiles(self.autocorrelation)

    def __str__(self) -> str:
        if self.sigma == 0:
            return "no noise"
        text = self.describe()
        if any(self.correlation.values()):
            text += ", correlated by {Y:.2f} along Y and {X:.2f} along X".format(**self.correlation)
        for line, sigma in (("row", self.row_sigma), ("column", self.column_sigma)):
            if sigma:
                text += f", with {line} offsets of σ = {format_number(sigma)}"
        return text


def format_number(value: float) -> str:
    """Format a number for users, to at least three significant digits."""
    if MIN_SHOWN_WHOLE <= abs(value) < MAX_SHOWN_WHOLE:
        return f"{value:.0f}"
    return f"{value:.3g}"
