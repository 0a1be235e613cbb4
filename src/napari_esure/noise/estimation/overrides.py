"""Combining a measured noise model with what the user has set, and telling whether two models agree.

The settings may name another family (kind of noise), or give the standard deviation σ, the gain or the correlation.
Whatever they leave open is measured. The wavelet MAD is the estimate of σ from the median absolute deviation of the
finest wavelet coefficients.
"""

from collections.abc import Sequence

import numpy as np

from napari_esure.data.array_types import Array
from napari_esure.errors import InputError
from napari_esure.noise import get_family
from napari_esure.noise.autocorrelation import WHITE, Lags
from napari_esure.noise.estimation.fitting import estimate_model
from napari_esure.noise.estimation.lags import gaussian_autocorrelation, measure_autocorrelation
from napari_esure.noise.gaussian import Gaussian
from napari_esure.noise.model import NoiseModel
from napari_esure.settings import NoiseSettings

# Comparing two models. The constants are empirical, between needless warnings and missed ones.
COMPARED_QUANTILES = (0.15, 0.5, 0.9)  # the models are compared at these quantiles of the measured brightnesses
VARIANCE_FLOOR_DIVISOR = 10  # σ² over this is added to both variances, so that dark regions do not decide
CORRELATION_TOLERANCE_FACTOR = 1.5  # correlations may differ by this many times the tolerance of σ
STRIPE_TOLERANCE = 0.25  # how far the standard deviations of row and column offsets may differ, in units of σ

MIN_RELATIVE_MAD = 1e-4  # as a fraction of the measured σ; a smaller wavelet MAD is only rounding error


def with_settings(
    measured: NoiseModel,
    windows: Sequence[Array],
    differences: Sequence[Array] | None,
    settings: NoiseSettings,
    recording: Sequence[Array] | None = None,
) -> NoiseModel:
    """Return the noise model to use, given the user's settings.

    Parameters
    ----------
    measured
        The model that was measured without regard to the settings.
    windows, differences
        The 2-D images that the model was measured in, and any differences from another exposure. They are measured
        again if the settings change the family, the correlation or the gain.
    settings
        What the user has set. A `sigma` of "mad" gives a Gaussian model from the wavelet MAD, whatever the family.
    recording
        Images of the noise alone, if the user gave any.
    """
    chosen_family = type(measured) if settings.kind == "auto" else get_family(settings.kind)
    lags = _find_given_correlation(settings, recording)
    model = measured
    if settings.sigma == "mad":
        model = _from_mad(measured, lags or WHITE)
        recording = None  # the recording gives only the correlation here, and must not replace the MAD's σ
    elif chosen_family is not type(measured) or lags or settings.gain:
        model = estimate_model(windows, [chosen_family], differences, lags, settings.gain)
    model = model.fitter.apply_settings(model, settings, recording)
    return model


def _find_given_correlation(settings: NoiseSettings, recording: Sequence[Array] | None) -> Lags | None:
    """Return the autocorrelation that the user set, or else that of their recording, or else None."""
    if settings.correlation:
        return gaussian_autocorrelation(*settings.correlation)
    if recording is None:
        return None
    lags = measure_autocorrelation(recording)
    if lags is None:
        raise InputError("the noise-only recording or region is too small or is blank; give at least 32 × 32 pixels")
    return lags


def _from_mad(measured: NoiseModel, lags: Lags) -> Gaussian:
    """Return a Gaussian model whose σ is the wavelet MAD (median absolute deviation) estimate."""
    mad = measured.sigma_mad
    if mad < MIN_RELATIVE_MAD * measured.sigma:
        raise InputError("its wavelet MAD is 0, since most pixels equal their neighbours; leave sigma to be measured")
    return Gaussian(measured.level, mad, autocorrelation=lags, sigma_mad=mad, points=measured.points)


def models_agree(known: NoiseModel, found: NoiseModel, tolerance: float) -> bool:
    """Return whether two models have about the same σ, correlation and stripes (offsets of rows and columns).

    σ is compared over the range of brightness in which `found` was measured. `tolerance` bounds the logarithm of the
    ratio of the two σ. Models that cannot share a batch of tensors, or have no noise, never agree.
    """
    if not known.shares_batch_with(found) or not known.sigma or not found.sigma:
        return False
    measured_brightness = [point[0] for point in found.points] or [found.level]
    brightness = np.quantile(measured_brightness, COMPARED_QUANTILES)
    floor = found.sigma**2 / VARIANCE_FLOOR_DIVISOR if found.traits.has_typical_sigma else 0.0
    variance_ratio = (known.variance(brightness) + floor) / (found.variance(brightness) + floor)
    correlation_differences = [known.correlation[axis] - found.correlation[axis] for axis in "YX"]
    stripe_differences = [known.row_sigma - found.row_sigma, known.column_sigma - found.column_sigma]
    return bool(
        np.abs(np.log(variance_ratio)).max() / 2 < tolerance
        and np.abs(correlation_differences).max() < CORRELATION_TOLERANCE_FACTOR * tolerance
        and np.abs(stripe_differences).max() < STRIPE_TOLERANCE * found.sigma
    )
