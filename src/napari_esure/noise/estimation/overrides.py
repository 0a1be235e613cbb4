"""The noise model to use, from the data and from what the user knows."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from napari_esure.data.stack import Array
from napari_esure.errors import InputError
from napari_esure.noise import family
from napari_esure.noise.estimation import spectrum
from napari_esure.noise.estimation.fitting import estimate
from napari_esure.noise.model import NoiseModel
from napari_esure.settings import NoiseSettings


def with_settings(
    measured: NoiseModel,
    windows: Sequence[Array],
    differences: Sequence[Array] | None,
    settings: NoiseSettings,
    recording: Sequence[Array] | None = None,
) -> NoiseModel:
    """`recording` holds windows of noise alone."""
    model, kind = measured, type(measured) if settings.kind == "auto" else family(settings.kind)
    lags = spectrum.gaussian_autocorrelation(*settings.correlation) if settings.correlation else None
    if recording is not None and not (lags := lags or spectrum.autocorrelation_of_noise(recording)):
        raise InputError("the noise-only recording or region is too small or is blank; give at least 32 × 32 pixels")
    if kind is not type(model) or lags or settings.gain:
        model = estimate(windows, [kind], differences, lags, settings.gain)
    return model.given(settings, recording)


def agree(known: NoiseModel, found: NoiseModel, tolerance: float) -> bool:
    """Whether two models give about the same sigma over the brightness that `found` was measured at."""
    if known.batch is not found.batch or not (known.sigma and found.sigma):
        return False
    brightness = np.quantile([point[0] for point in found.points] or [found.level], [0.15, 0.5, 0.9])
    least = found.is_additive * found.sigma**2 / 10
    ratio = (known.variance(brightness) + least) / (found.variance(brightness) + least)
    colours = np.subtract([*known.correlation.values()], [*found.correlation.values()])
    stripes = np.subtract([known.row_sigma, known.column_sigma], [found.row_sigma, found.column_sigma])
    close = np.abs(np.log(ratio)).max() / 2 < tolerance
    return bool(close and np.abs(colours).max() < 1.5 * tolerance and np.abs(stripes).max() < 0.25 * found.sigma)
