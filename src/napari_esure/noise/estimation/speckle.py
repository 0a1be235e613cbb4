"""Measuring speckle, and telling whether an image holds it as intensities or as amplitudes.

Speckle multiplies the intensity by gamma noise, whose shape parameter is the number of looks. In the logarithm of the
intensity the speckle is additive, and has the variance ``trigamma(looks)`` at every brightness. So it is measured on
the logarithm, with the tools for Gaussian noise.

In this file `log_variance` is the variance of the logarithm, and not the logarithm of a variance. `lags` is a table of
the correlation by the distance between two pixels. All images here are 2-D, with NaN at invalid pixels.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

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

# Measuring the looks.
NOISELESS_LOOKS = 1e6  # the largest number of looks, which stands for no speckle
MAX_LOG_SKEWNESS = 1.2  # bounds the magnitude of the skewness that is assumed of the logarithms; one look has 1.14
# The logarithms of adjacent pixels may correlate by this much, which is 0.8 in intensity. A smoother grain is taken for
# the spots of a specimen.
MAX_LOG_CORRELATION = 0.6
UNCERTAINTY_FROM_BLOCKS = 0.03  # a rough relative uncertainty of the standard deviation, if measured in blocks
# The same for an image too small for blocks, where the median absolute deviation (MAD) of wavelet coefficients is used.
UNCERTAINTY_FROM_MAD = 0.2

# A table that inverts the trigamma function, from NOISELESS_LOOKS down to 0.3 looks in steps of 0.4%.
_TABLE_LOOKS = np.geomspace(NOISELESS_LOOKS, 0.3, 4000)
_TABLE_LOG_VARIANCE = special.polygamma(1, _TABLE_LOOKS)  # ascending, as interpolation needs

# The table that turns a correlation of logarithms into one of intensities.
KIBBLE_TERMS = 199  # terms of the power series that are summed
KIBBLE_CORRELATIONS = 101  # entries, from 0 to 1 in steps of 0.01

# Recognising one look by its contrast (standard deviation over mean), which is 1. The limits are empirical.
CONTRAST_BLOCK_SIDE = 12  # pixels; the contrast is measured in such blocks
MIN_CONTRAST_BLOCKS = 40  # fewer give too unsteady a quartile
MAX_CONTRAST_BLOCKS = 6000  # bounds the time that a large image takes
# This quantile of the blocks' means stands for the dimmest region, which may hold only thermal (receiver) noise.
DIMMEST_QUANTILE = 0.02
MIN_BRIGHT_RATIO = 2  # a block is bright if its mean is more than this many times that region's
MIN_BRIGHT_FRACTION = 0.1  # this fraction of the blocks must be bright, or the image may be thermal noise alone
CONTRAST_QUANTILE = 0.25  # a low quantile of the bright blocks' contrasts is judged, since edges raise some of them
MIN_CONTRAST = 0.75  # the contrast at that quantile must exceed this

# Sparse photons have that contrast too, but many of their pixels have one value, whereas speckle is continuous.
TIE_QUANTILE = 0.1  # the value at this quantile of the pixels is the one that is counted
MAX_TIED_FRACTION = 0.01  # at most this fraction of the pixels may have exactly that value

# Telling amplitudes from intensities.
MIN_LOOKS_OF_AMPLITUDE = 2  # the amplitude of even one look measures 2.9 looks, if it is read as an intensity
# If adjacent pixels correlate more than this, every other pixel is skipped, since the test needs independent pixels.
MAX_ADJACENT_CORRELATION = 0.1
# The 2-D second difference multiplies both a variance and a third moment by this, since the squares of its weights and
# their cubes have the same sum.
FILTER_MOMENT_GAIN = 36


def measure_speckle(intensities: Sequence[Array], lags: Lags | None) -> dict[str, Any]:
    """Measure the speckle of some images, and return the fields of a `Speckle` model by name.

    `lags` is the correlation of the intensities if it is known, and is then used for their logarithms too. If it is
    None, the correlation is measured.
    """
    logs = _take_logs(intensities)
    log_variance = sigma_mad(logs) ** 2
    log_lags = WHITE
    uncertainty = UNCERTAINTY_FROM_MAD
    points: tuple[tuple[float, float], ...] = ()
    log_blocks = blocks.cut_overlapping([logs], blocks.DCT_BLOCK_SIDE)[0]
    if len(log_blocks):
        log_lags = _find_log_correlation(logs) if lags is None else lags
        statistics = blocks.BlockStatistics.from_blocks(log_blocks, log_blocks)
        bands = Bands.for_noise(_make_unit_noise(log_lags))
        # The magnitude of the logarithm's skewness is about equal to its standard deviation.
        skewness = min(log_variance**0.5, MAX_LOG_SKEWNESS)
        curve = variance.measure_curve(statistics, bands, skewness)
        _, log_variance = variance.fit_line(curve, sloped=False)
        points = _to_intensity_points(curve, log_variance)
        uncertainty = UNCERTAINTY_FROM_BLOCKS

    values = np.concatenate([window[np.isfinite(window)] for window in intensities])
    level = float(values.mean()) if values.size else 1.0
    looks = _to_looks(log_variance)
    return {
        "level": level,
        "sigma": level / looks**0.5,
        "looks": looks,
        "autocorrelation": lags or _to_intensity_correlation(log_lags, looks),
        "sigma_mad": sigma_mad(intensities),
        "uncertainty": uncertainty,
        "points": points,
    }


def _take_logs(windows: Sequence[Array]) -> list[Array]:
    return [np.log(np.where(window > 0, window, np.nan)) for window in windows]


def _to_looks(log_variance: float) -> float:
    """Return the number of looks whose logarithm has this variance."""
    return float(np.interp(log_variance, _TABLE_LOG_VARIANCE, _TABLE_LOOKS))


def _make_unit_noise(lags: Lags) -> NoiseModel:
    return NoiseModel(level=0, sigma=1, autocorrelation=lags)


def _find_log_correlation(logs: Sequence[Array]) -> Lags:
    """Return the correlation by lag of the speckle's logarithm, from the trained noise estimator."""
    cells = estimate_cells(logs, logs)
    if cells is None:
        return WHITE
    lags = find_correlation(cells.spectrum, logs, logs)
    if min(_make_unit_noise(lags).correlation.values()) > MAX_LOG_CORRELATION:
        return WHITE
    return lags


def _to_intensity_points(log_curve: variance.VarianceCurve, log_variance: float) -> tuple[tuple[float, float], ...]:
    """Return the (mean, variance) of the intensity in each bin of a curve that was measured on logarithms."""
    means = np.exp(log_curve.brightness + log_variance / 2)  # as for a log-normal distribution
    looks_by_bin = [_to_looks(each) for each in log_curve.variance]
    return tuple((mean, mean**2 / looks) for mean, looks in zip(means.tolist(), looks_by_bin, strict=True))


def _to_intensity_correlation(log_lags: Lags, looks: float) -> Lags:
    """Return the correlation of the intensities, which is higher than that of their logarithms.

    In Kibble's bivariate gamma distribution, intensities of correlation r have logarithms of covariance
    ``Σ B(k, looks) r ** k / k``, summed over k from 1, where B is the beta function. A table of that is inverted.
    """
    k = np.arange(1, KIBBLE_TERMS + 1)[:, None]
    correlations = np.linspace(0, 1, KIBBLE_CORRELATIONS)
    log_covariance = (special.beta(k, looks) / k * correlations**k).sum(0)
    return as_lags(np.interp(log_lags, log_covariance / log_covariance[-1], correlations))


def is_fully_developed(intensities: Sequence[Array]) -> bool:
    """Return whether even the bright regions have the contrast of fully developed, single-look speckle.

    Such speckle has a standard deviation as large as its mean. Thermal noise has that contrast only in dim regions.
    """
    pixels = blocks.cut_overlapping([intensities], CONTRAST_BLOCK_SIDE, MAX_CONTRAST_BLOCKS)[0]
    if len(pixels) < MIN_CONTRAST_BLOCKS:
        return False
    mean = pixels.mean((1, 2))
    contrast = pixels.std((1, 2)) / (mean + 1e-300)
    is_bright = mean > MIN_BRIGHT_RATIO * np.quantile(mean, DIMMEST_QUANTILE)
    if is_bright.mean() <= MIN_BRIGHT_FRACTION:
        return False
    return bool(np.quantile(contrast[is_bright], CONTRAST_QUANTILE) > MIN_CONTRAST)


def has_quiet_gaps(intensities: Sequence[Array], looks: float, lags: Lags) -> bool:
    """Return whether some small patches are too smooth to hold speckle of these looks and this correlation.

    Such quiet gaps lie between the bright spots of a lattice, whereas true speckle covers the whole image.
    """
    logs = _take_logs(intensities)
    log_noise = Gaussian(level=0.0, sigma=special.polygamma(1, looks) ** 0.5, autocorrelation=lags)
    gaps = measure_gaps(log_noise, logs, logs, allow_sparse_photons=False)
    return gaps is not None and gaps.contradict_model


def propose_intensities(windows: Sequence[Array]) -> Iterator[list[Array]]:
    """Yield the images as intensities: first as they are, and then squared, in case they are amplitudes.

    Nothing is yielded if they have negative or many equal values, since they are then not single-look speckle.
    """
    values = np.concatenate([window[np.isfinite(window)] for window in windows])
    if not values.size or values.min() < 0:
        return
    low_value = np.quantile(values, TIE_QUANTILE, method="lower")
    if np.mean(values == low_value) > MAX_TIED_FRACTION:
        return
    scale = values.mean() or 1
    for power in (1, 2):
        yield [(window / scale) ** power for window in windows]


def is_amplitude(windows: Sequence[Array], looks: float, correlation: float) -> bool:
    """Return whether speckled images hold amplitudes, which are the square roots of intensities.

    A square root halves the logarithm. So the variance of the logarithm predicts one third moment if the values are
    intensities and another if they are amplitudes, and the nearer prediction wins.

    Parameters
    ----------
    windows
        The images.
    looks, correlation
        The number of looks and the larger correlation of adjacent pixels, measured as if the values were intensities.
    """
    step = 2 if correlation > MAX_ADJACENT_CORRELATION else 1
    logs = _take_logs([window[::step, ::step] for window in windows])
    log_blocks = blocks.cut_overlapping([logs], blocks.DCT_BLOCK_SIDE)[0]
    if len(log_blocks) == 0 or looks < MIN_LOOKS_OF_AMPLITUDE:
        return False
    detail = np.diff(np.diff(log_blocks, 2, axis=1), 2, axis=2)
    log_variance = np.mean(detail**2) / FILTER_MOMENT_GAIN
    third_moment = np.mean(detail**3) / FILTER_MOMENT_GAIN
    if_intensity = _predict_third_moment(log_variance, power=1)
    if_amplitude = _predict_third_moment(log_variance, power=2)
    # Both are negative, and an amplitude's is the more so. Their geometric mean divides the two cases.
    return bool(third_moment < -np.sqrt(if_intensity * if_amplitude))


def _predict_third_moment(log_variance: float, power: int) -> float:
    """Return the third moment of the logarithm of values that become intensities when raised to this power."""
    looks = _to_looks(log_variance * power**2)
    return special.polygamma(2, looks) / power**3
