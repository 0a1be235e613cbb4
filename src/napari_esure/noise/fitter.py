"""How a family of noise gets its parameters, from the data and from the user."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Generic, TypeVar

from napari_esure.data.array_types import Array
from napari_esure.noise.autocorrelation import Lags

if TYPE_CHECKING:
    from napari_esure.noise.estimation.variance import VarianceCurve
    from napari_esure.noise.model import NoiseModel
    from napari_esure.settings import NoiseSettings

Model = TypeVar("Model", bound="NoiseModel")


class Fitter(ABC, Generic[Model]):
    """Makes the noise models of one family. A family defines `fit`, and may override the rest.

    `estimation/fitting.py` measures the noise with it, and `estimation/overrides.py` applies the settings.
    """

    @abstractmethod
    def fit(self, curve: VarianceCurve, level: float, gain: float | None) -> Model:
        """Fit a model to the measured variance by brightness.

        Parameters
        ----------
        level
            The typical brightness, at which the model gives its σ.
        gain
            The slope of the variance, if it is known.
        """

    def measure_directly(self, windows: Sequence[Array], lags: Lags | None) -> Model | None:
        """Measure the noise in the images themselves, if the family has a better way than `fit`; or return None."""
        return None

    def refine(self, model: Model, flat_blocks: Array) -> Model:
        """Add to a fitted model what the flattest blocks of pixels show and the variance does not, such as a skew."""
        return model

    def apply_settings(self, model: Model, settings: NoiseSettings, recording: Sequence[Array] | None) -> Model:
        """Replace measured parameters with the user's, and with what a `recording` of noise alone shows."""
        if isinstance(settings.sigma, float):
            model = replace(model, sigma=settings.sigma, uncertainty=0.0, alternative_sigma=0.0)
        row_sigma, column_sigma = settings.stripes or (model.row_sigma, model.column_sigma)
        return replace(model, row_sigma=row_sigma, column_sigma=column_sigma)
