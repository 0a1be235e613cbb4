"""The interface by which a family of noise, such as Gaussian noise, gets its parameters from the data and the user.

Each subclass of `NoiseModel` holds a `Fitter` in its class attribute `fitter`.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Generic, TypeVar

from napari_esure.data.array_types import Array
from napari_esure.noise.autocorrelation import Lags
from napari_esure.noise.estimation.variance import VarianceCurve
from napari_esure.settings import NoiseSettings

if TYPE_CHECKING:
    from napari_esure.noise.model import NoiseModel

Model = TypeVar("Model", bound="NoiseModel")


class Fitter(ABC, Generic[Model]):
    """The maker of the noise models of one family. A subclass defines `fit`, and may override the rest.

    `estimation/fitting.py` calls it to measure the noise, and `estimation/overrides.py` to apply the user's settings.
    """

    @abstractmethod
    def fit(self, curve: VarianceCurve, level: float, gain: float | None) -> Model:
        """Fit a model to the measured variance by brightness.

        Parameters
        ----------
        curve
            The variance of the noise in each bin of brightness.
        level
            The typical brightness, at which the model gives its standard deviation σ.
        gain
            The slope of the variance against the brightness if it is known, or None to fit it.

        Returns
        -------
        NoiseModel
            A model of white noise. The caller adds the correlation, and any stripes (offsets of rows and columns).
        """

    def measure_directly(self, windows: Sequence[Array], lags: Lags | None) -> Model | None:
        """Measure the noise in the images themselves, if the family has a better way than `fit`; or return None.

        The `windows` are 2-D parts of the image, with NaN at invalid pixels. `lags` is the autocorrelation, or None if
        that must be measured too. A model that is returned here is used in place of the result of `fit` and `refine`.
        """
        return None

    def refine(self, model: Model, flat_blocks: Array) -> Model:
        """Add to a fitted model what the flattest blocks of pixels show and the variance does not, such as a skew.

        `flat_blocks` has the shape (block, y, x), and is in the data's units.
        """
        return model

    def apply_settings(self, model: Model, settings: NoiseSettings, recording: Sequence[Array] | None) -> Model:
        """Replace measured parameters with those that the user has set.

        `recording` holds images of the noise alone, if the user gave any. This base method ignores them; a family that
        can measure its parameters from them does so in its override.
        """
        if isinstance(settings.sigma, float):
            model = replace(model, sigma=settings.sigma, uncertainty=0.0, alternative_sigma=0.0)
        if settings.stripes:
            row_sigma, column_sigma = settings.stripes
            model = replace(model, row_sigma=row_sigma, column_sigma=column_sigma)
        return model
