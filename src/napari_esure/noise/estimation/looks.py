"""Speckle, measured on logarithms, where it is additive and the same at every brightness."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from scipy import special

from napari_esure.data.stack import Array
from napari_esure.noise.estimation import blocks, spectrum, variance
from napari_esure.noise.estimation.blocks import Bands
from napari_esure.noise.estimation.mad import sigma_mad
from napari_esure.noise.model import WHITE, Lags, NoiseModel, as_lags

MOST_LOOKS = 1e6  # stands for no speckle at all
MOST_SKEWNESS = 1.2  # the logarithm of one look has 1.14
UNCERTAINTY, UNCERTAINTY_BY_MAD = 0.03, 0.2  # of σ, from blocks and in an image too small for them; rough figures
_LOOKS = np.geomspace(MOST_LOOKS, 0.3, 4000)
_LOG_VARIANCE = special.polygamma(1, _LOOKS)


def _looks(log_variance: float) -> float:
    return float(np.interp(log_variance, _LOG_VARIANCE, _LOOKS))


def _logs(windows: Sequence[Array]) -> list[Array]:
    return [np.log(np.where(window > 0, window, np.nan)) for window in windows]


def speckle_figures(intensities: Sequence[Array], lags: Lags | None) -> dict[str, Any]:
    """The fields of a speckle model."""
    logs = _logs(intensities)
    values = np.concatenate([window[np.isfinite(window)] for window in intensities])
    level, log_variance = float(values.mean()) if values.size else 1.0, sigma_mad(logs) ** 2
    figures: dict[str, Any] = {"uncertainty": UNCERTAINTY_BY_MAD}
    of_logs, small = WHITE, blocks.cut([logs], blocks.SIDE)[0]
    if len(small):
        large = blocks.cut([logs], spectrum.SIDE, spectrum.MOST_BLOCKS)[0]
        skewness = min(log_variance**0.5, MOST_SKEWNESS)
        of_logs = lags or spectrum.estimate_autocorrelation(large, 2 * skewness)
        curve = variance.measure_curve(blocks.Summary.of(small, small), Bands.of(NoiseModel(0, 1, of_logs)), skewness)
        log_variance = variance.fit_line(curve, sloped=False)[1]
        means = np.exp(curve.brightness + log_variance / 2)
        points = tuple((mean, mean**2 / _looks(v)) for mean, v in zip(means.tolist(), curve.variance, strict=True))
        figures = {"uncertainty": UNCERTAINTY, "points": points}
    looks = _looks(log_variance)
    figures |= {"level": level, "sigma": level / looks**0.5, "looks": looks, "sigma_mad": sigma_mad(intensities)}
    return figures | {"autocorrelation": lags or _of_intensity(of_logs, looks)}


def _of_intensity(of_logs: Lags, looks: float) -> Lags:
    """Logarithms correlate less than the intensities do (Kibble's bivariate gamma distribution)."""
    order, candidates = np.arange(1, 200)[:, None], np.linspace(0, 1, 101)
    covariance = (special.beta(order, looks) / order * candidates**order).sum(0)
    return as_lags(np.interp(of_logs, covariance / covariance[-1], candidates))


def is_fully_developed(intensities: Sequence[Array]) -> bool:
    """Whether bright and dim regions alike have the contrast of one look. Thermal noise has it only where dim."""
    cut = blocks.cut([intensities], 12, 6000)[0]
    if len(cut) < 40:
        return False
    mean = cut.mean((1, 2))
    contrast, bright = cut.std((1, 2)) / (mean + 1e-300), mean > 2 * np.quantile(mean, 0.02)
    return bool(bright.mean() > 0.1 and np.quantile(contrast[bright], 0.25) > 0.75)


def as_intensities(windows: Sequence[Array]) -> Iterator[list[Array]]:
    """As they are, and as if they were amplitudes; or not at all, if they cannot be single-look speckle."""
    values = np.concatenate([window[np.isfinite(window)] for window in windows])
    if not values.size or values.min() < 0 or np.mean(values == np.quantile(values, 0.1, method="lower")) > 0.01:
        return  # sparse photons have its contrast too, but many pixels of one value
    for power in (1, 2):
        yield [(window / (values.mean() or 1)) ** power for window in windows]


def looks_like_amplitude(windows: Sequence[Array], model: NoiseModel) -> bool:
    """The skewness of the logarithm tells the looks whatever the power, and its spread then the power."""
    step = 2 if max(model.correlation.values()) > 0.1 else 1
    small = blocks.cut([_logs([window[::step, ::step] for window in windows])], blocks.SIDE)[0]
    if len(small) == 0 or model.looks is None or model.looks < 2:  # one look gives an amplitude 2.9
        return False
    detail = np.diff(np.diff(small, 2, axis=1), 2, axis=2)
    second, third = np.mean(detail**2) / 36, np.mean(detail**3) / 36
    intensity, amplitude = (special.polygamma(2, _looks(second * power**2)) / power**3 for power in (1, 2))
    return bool(third < -np.sqrt(intensity * amplitude))
