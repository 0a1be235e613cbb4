"""The noise model to use, from the data and from what the user knows."""

from collections.abc import Sequence

import numpy as np

from napari_esure.data.array_types import Array
from napari_esure.errors import InputError
from napari_esure.noise import family
from napari_esure.noise.autocorrelation import WHITE, Lags
from napari_esure.noise.estimation.fitting import estimate_model
from napari_esure.noise.estimation.lags import autocorrelation_of_noise, gaussian_autocorrelation
from napari_esure.noise.gaussian import Gaussian
from napari_esure.noise.model import NoiseModel
from napari_esure.settings import NoiseSettings

# Empirical choices, between needless warnings and missed ones. Models are compared at a dim, a middle and a bright
# quantile, with a tenth of the variance added so that dark ones do not decide. Correlations may differ by a multiple of
# the tolerance, and stripes by a share of σ.
COMPARED_QUANTILES, FLOOR_DIVISOR, CORRELATION_SLACK, STRIPE_SLACK = (0.15, 0.5, 0.9), 10, 1.5, 0.25
MIN_MAD = 1e-4  # of the measured σ; less is the wavelet transform's rounding error


def with_settings(
    measured: NoiseModel,
    windows: Sequence[Array],
    differences: Sequence[Array] | None,
    settings: NoiseSettings,
    recording: Sequence[Array] | None = None,
) -> NoiseModel:
    """`recording` holds windows of noise alone."""
    model, kind = measured, type(measured) if settings.kind == "auto" else family(settings.kind)
    lags = gaussian_autocorrelation(*settings.correlation) if settings.correlation else None
    if recording is not None and not (lags := lags or autocorrelation_of_noise(recording)):
        raise InputError("the noise-only recording or region is too small or is blank; give at least 32 × 32 pixels")
    if settings.sigma == "mad":
        model = _from_mad(measured, lags or WHITE)
        recording = None  # it gives only the correlation, since σ is the MAD's
    elif kind is not type(model) or lags or settings.gain:
        model = estimate_model(windows, [kind], differences, lags, settings.gain)
    model = model.fitter.apply_settings(model, settings, recording)
    return model


def _from_mad(measured: NoiseModel, lags: Lags) -> Gaussian:
    """Return the model that the papers train with: one variance, which is the wavelet MAD's."""
    mad = measured.sigma_mad
    if mad < MIN_MAD * measured.sigma:
        raise InputError("its wavelet MAD is 0, since most pixels equal their neighbours; leave sigma to be measured")
    return Gaussian(measured.level, mad, autocorrelation=lags, sigma_mad=mad, points=measured.points)


def agree(known: NoiseModel, found: NoiseModel, tolerance: float) -> bool:
    """Whether two models give about the same sigma over the brightness that `found` was measured at."""
    if not known.shares_batch_with(found) or not (known.sigma and found.sigma):
        return False
    brightness = np.quantile([point[0] for point in found.points] or [found.level], COMPARED_QUANTILES)
    least = found.sigma**2 / FLOOR_DIVISOR if found.traits.has_typical_sigma else 0.0
    ratio = (known.variance(brightness) + least) / (found.variance(brightness) + least)
    colours = np.subtract([*known.correlation.values()], [*found.correlation.values()])
    stripes = np.subtract([known.row_sigma, known.column_sigma], [found.row_sigma, found.column_sigma])
    close = np.abs(np.log(ratio)).max() / 2 < tolerance and np.abs(colours).max() < CORRELATION_SLACK * tolerance
    return bool(close and np.abs(stripes).max() < STRIPE_SLACK * found.sigma)
