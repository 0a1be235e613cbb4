"""Speckle, measured on logarithms, where it is additive and the same at every brightness."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from scipy import special

from napari_esure.data.array_types import Array
from napari_esure.noise.autocorrelation import WHITE, Lags, as_lags
from napari_esure.noise.estimation import blocks, variance
from napari_esure.noise.estimation.blocks import Bands
from napari_esure.noise.estimation.cells import estimate_cells
from napari_esure.noise.estimation.correlation import find_correlation
from napari_esure.noise.estimation.mad import sigma_mad
from napari_esure.noise.estimation.specimen_checks import measure_gaps
from napari_esure.noise.gaussian import Gaussian
from napari_esure.noise.model import NoiseModel

if TYPE_CHECKING:
    from napari_esure.noise.speckle import Speckle

MAX_LOOKS, MAX_SKEWNESS = 1e6, 1.2  # these looks stand for no speckle; the logarithm of one has a skewness of 1.14
UNCERTAINTY, UNCERTAINTY_BY_MAD = 0.03, 0.2  # of σ, from blocks and in an image too small for them; rough figures
# The thresholds below are empirical choices. One look has a contrast of 1. Blocks of this side are bright if they are
# so many times the dimmest; a share of them must be, and their lower quartile must have this contrast.
CONTRAST_SIDE, BRIGHT_RATIO, DIMMEST_QUANTILE, MIN_BRIGHT_SHARE, MIN_CONTRAST = 12, 2, 0.02, 0.1, 0.75
MAX_LOG_CORRELATION = 0.6  # of neighbours' logarithms, or 0.8 in intensity; a smoother grain is spots of a specimen
MIN_CONTRAST_BLOCKS = 40  # for a steady quartile
MAX_CONTRAST_BLOCKS = 6000  # for speed
# Speckle is continuous, so few pixels equal a low quantile. Above this correlation, every other pixel is skipped.
TIE_LEVEL, MAX_TIES, MAX_CORRELATION = 0.1, 0.01, 0.1
# A table that inverts the variance of the logarithm, which is the trigamma function, in steps of 0.4%.
_LOOKS = np.geomspace(MAX_LOOKS, 0.3, 4000)
_LOG_VARIANCE = special.polygamma(1, _LOOKS)  # ascending, as interpolation needs


def _looks(log_variance: float) -> float:
    return float(np.interp(log_variance, _LOG_VARIANCE, _LOOKS))


def _logs(windows: Sequence[Array]) -> list[Array]:
    return [np.log(np.where(window > 0, window, np.nan)) for window in windows]


def measure_speckle(intensities: Sequence[Array], lags: Lags | None) -> dict[str, Any]:
    """The fields of a speckle model."""
    logs = _logs(intensities)
    values = np.concatenate([window[np.isfinite(window)] for window in intensities])
    level, log_variance = float(values.mean()) if values.size else 1.0, sigma_mad(logs) ** 2
    figures: dict[str, Any] = {"uncertainty": UNCERTAINTY_BY_MAD}
    of_logs, small = WHITE, blocks.cut_overlapping([logs], blocks.SIDE)[0]
    if len(small):
        skewness = min(log_variance**0.5, MAX_SKEWNESS)
        if lags is not None:
            of_logs = lags
        elif reading := estimate_cells(logs, logs):
            of_logs = find_correlation(reading.spectrum, logs, logs)
            if min(NoiseModel(0, 1, of_logs).correlation.values()) > MAX_LOG_CORRELATION:
                of_logs = WHITE
        curve = variance.measure_curve(
            blocks.BlockStatistics.from_blocks(small, small), Bands.for_noise(NoiseModel(0, 1, of_logs)), skewness
        )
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
    cut = blocks.cut_overlapping([intensities], CONTRAST_SIDE, MAX_CONTRAST_BLOCKS)[0]
    if len(cut) < MIN_CONTRAST_BLOCKS:
        return False
    mean = cut.mean((1, 2))
    contrast, bright = cut.std((1, 2)) / (mean + 1e-300), mean > BRIGHT_RATIO * np.quantile(mean, DIMMEST_QUANTILE)
    return bool(bright.mean() > MIN_BRIGHT_SHARE and np.quantile(contrast[bright], 0.25) > MIN_CONTRAST)


def has_quiet_gaps(intensities: Sequence[Array], speckle: Speckle) -> bool:
    """Return whether some patches are too smooth for this speckle, as between the bright spots of a lattice."""
    logs = _logs(intensities)
    of_logs = Gaussian(0.0, special.polygamma(1, speckle.looks) ** 0.5, speckle.autocorrelation)
    gaps = measure_gaps(of_logs, logs, logs, allow_sparse_photons=False)
    return gaps is not None and gaps.contradict_model


def as_intensities(windows: Sequence[Array]) -> Iterator[list[Array]]:
    """As they are, and as if they were amplitudes; or not at all, if they cannot be single-look speckle."""
    known = np.concatenate([window[np.isfinite(window)] for window in windows])
    if not known.size or known.min() < 0 or np.mean(known == np.quantile(known, TIE_LEVEL, method="lower")) > MAX_TIES:
        return  # sparse photons have its contrast too, but many pixels of one value
    for power in (1, 2):
        yield [(window / (known.mean() or 1)) ** power for window in windows]


def looks_like_amplitude(windows: Sequence[Array], model: Speckle) -> bool:
    """The skewness of the logarithm tells the looks whatever the power, and its spread then the power."""
    step = 2 if max(model.correlation.values()) > MAX_CORRELATION else 1
    small = blocks.cut_overlapping([_logs([window[::step, ::step] for window in windows])], blocks.SIDE)[0]
    if len(small) == 0 or model.looks < 2:  # one look gives an amplitude 2.9
        return False
    detail = np.diff(np.diff(small, 2, axis=1), 2, axis=2)
    second, third = np.mean(detail**2) / 36, np.mean(detail**3) / 36  # the filter's squares sum to 36, as do its cubes
    intensity, amplitude = (special.polygamma(2, _looks(second * power**2)) / power**3 for power in (1, 2))
    return bool(third < -np.sqrt(intensity * amplitude))
