"""The noise model to use, from the data and from what the user knows."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from napari_esure.data.stack import Array
from napari_esure.errors import InputError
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
    model, kind = measured, measured.model if settings.kind == "auto" else settings.kind
    lags = spectrum.gaussian_autocorrelation(*settings.correlation) if settings.correlation else None
    if recording is not None and not (lags := lags or spectrum.autocorrelation_of_noise(recording)):
        raise InputError("The noise-only recording or region is too small or is blank; give at least 32 × 32 pixels.")
    if kind != model.model or lags or settings.gain:
        model = estimate(windows, differences, kind, lags, settings.gain)
    if recording is not None and kind == "gaussian":
        variance = np.mean([np.nanvar(window) for window in recording])
        model = replace(model, sigma=float(np.sqrt(variance)), uncertainty=0.01)
    if settings.gain:
        skew = model.skew or settings.gain / 2
        model = replace(model, model="photon", gain=settings.gain, skew=skew)
    if settings.intercept is not None:
        variance = model.gain * model.level + settings.intercept
        if variance <= 0:
            raise InputError(f"With intercept {settings.intercept:g} the variance is negative at the mean brightness.")
        model = replace(model, sigma=variance**0.5, uncertainty=0.0 if settings.gain else model.uncertainty)
    if settings.sigma is not None:
        model = replace(model, sigma=settings.sigma, uncertainty=0.0)
    if settings.skew is not None:
        model = replace(model, skew=settings.skew)
    if settings.read_noise is not None:
        model = replace(model, read_noise=settings.read_noise)
    if settings.looks:
        model = replace(model, looks=settings.looks, sigma=model.level / settings.looks**0.5, uncertainty=0.0)
    if settings.stripes:
        model = replace(model, row_sigma=settings.stripes[0], column_sigma=settings.stripes[1])
    return model


def agree(known: NoiseModel, found: NoiseModel, tolerance: float) -> bool:
    """Whether two models give about the same sigma over the brightness that `found` was measured at."""
    if bool(known.looks) != bool(found.looks) or not (known.sigma and found.sigma):
        return False
    brightness = np.quantile([point[0] for point in found.points] or [found.level], [0.15, 0.5, 0.9])
    least = 0 if found.looks else found.sigma**2 / 10
    ratio = (known.variance(brightness) + least) / (found.variance(brightness) + least)
    colours = np.subtract([*known.correlation.values()], [*found.correlation.values()])
    stripes = np.subtract([known.row_sigma, known.column_sigma], [found.row_sigma, found.column_sigma])
    close = np.abs(np.log(ratio)).max() / 2 < tolerance
    return bool(close and np.abs(colours).max() < 1.5 * tolerance and np.abs(stripes).max() < 0.25 * found.sigma)
