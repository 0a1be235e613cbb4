"""Correlation between neighbouring pixels, from the spectrum of the flattest blocks.

A fine texture has a spectrum too. Noise differs from it in two ways: its energy is the same in
every flat block, and its spectrum levels off towards low frequencies. Without both signs the
noise is taken as white, since calling a texture noise would erase it.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
from scipy import fft, optimize

from napari_esure.data.stack import Array
from napari_esure.noise.model import WHITE, Lags, as_lags

SIDE = 16
RADIUS = 4
FEWEST_BLOCKS, MOST_BLOCKS = 40, 6000
SLIGHTEST = 0.025
TRUSTED = 0.12  # cycles a pixel

_FY, _FX = np.meshgrid(fft.fftfreq(SIDE), fft.fftfreq(SIDE), indexing="ij")
_FREQUENCY = np.hypot(_FY, _FX)
_TAPER = np.sin(np.pi * (np.arange(SIDE) + 0.5) / SIDE)


def _ring(low: float, high: float) -> Array:
    return np.asarray((low <= _FREQUENCY) & (high > _FREQUENCY))


def _periodograms(blocks: Array) -> Array:
    taper = np.outer(_TAPER, _TAPER)
    means = (blocks * taper).sum((1, 2), keepdims=True) / taper.sum()
    return np.asarray(np.abs(fft.fft2((blocks - means) * taper)) ** 2)


def estimate_autocorrelation(blocks: Array, skewness: float = 0.0) -> Lags:
    """From blocks that were divided by their noise's standard deviation."""
    if len(blocks) < FEWEST_BLOCKS:
        return WHITE
    power = _periodograms(blocks)
    activity = power[:, _ring(0, 0.1)].mean(1)
    power = power[activity <= np.quantile(activity, max(0.3, FEWEST_BLOCKS / len(blocks)))]
    middle = _ring(0.17, 0.35)
    energy = np.log((power / (power.mean(0) + 1e-300))[:, middle].mean(1) + 1e-300)
    chance = np.hypot(0.24, 0.12 * skewness)  # the scatter of that energy in pure noise
    low, median = np.quantile(energy, [0.16, 0.5])
    spectrum = power[energy < low + 3.5 * chance].mean(0)
    if median - low > 1.45 * chance or not spectrum.all():
        return WHITE
    coarse, mid, fine = (spectrum[_ring(*ends)].mean() for ends in ((0.12, 0.17), (0.21, 0.3), (0.42, 1)))
    if mid > 1.5 * fine and coarse / mid < min((mid / fine) ** 0.75, 6.5):
        return _from_spectrum(spectrum)
    return _slight(spectrum)


def autocorrelation_of_noise(windows: Sequence[Array]) -> Lags | None:
    """In windows that hold no specimen; None if they are too small."""
    sums, counts = np.zeros((2, 2 * RADIUS + 1, 2 * RADIUS + 1))
    for window in windows:
        known = np.isfinite(window)
        if known.any():
            centred = np.where(known, window - window[known].mean(), 0)
            for total, image in ((sums, centred), (counts, known * 1.0)):
                shape = np.add(image.shape, 2 * RADIUS + 1)
                products = fft.irfft2(np.abs(fft.rfft2(image, shape)) ** 2, shape)
                total += np.roll(products, RADIUS, (0, 1))[: len(total), : len(total)]
    if counts.min() < 500 or not sums[RADIUS, RADIUS] > 0:
        return None
    covariance = sums / counts
    if abs(covariance[RADIUS - 1, 0]) + abs(covariance[0, RADIUS - 1]) < 0.03 * covariance[RADIUS, RADIUS]:
        # What lasts along a whole row or column, and not beside it, is an offset, which is modelled apart.
        rows, columns = covariance[RADIUS, 0], covariance[0, RADIUS]
        covariance[RADIUS] -= rows
        covariance[:, RADIUS] -= columns
    return _tidied(covariance, least=3 / np.sqrt(counts.min()))


def _from_spectrum(spectrum: Array) -> Lags:
    """The lowest frequencies hold the specimen, so there the spectrum is extended from the ring above."""
    ring, outer = spectrum[_ring(TRUSTED, 0.16)].mean(), spectrum[_ring(0.17, 0.23)].mean()
    rise = np.clip(ring / outer, 1, 2) ** (0.85 * (1 - (_FREQUENCY / 0.14) ** 2))
    lags = fft.fftshift(fft.ifft2(np.where(_FREQUENCY < TRUSTED, ring * rise, spectrum)).real)
    near = slice(SIDE // 2 - RADIUS, SIDE // 2 + RADIUS + 1)
    overlap = np.correlate(_TAPER, _TAPER, "full")[SIDE - 1 - RADIUS : SIDE + RADIUS]
    return _tidied(lags[near, near] / np.outer(overlap, overlap), least=0.01)


def _tidied(covariance: Array, least: float) -> Lags:
    lags = covariance / covariance[RADIUS, RADIUS]
    lags = np.where(np.abs(lags) < least, 0, lags)
    return as_lags(lags) if np.sort(np.abs(lags).ravel())[-2] > SLIGHTEST else WHITE


def _slight(spectrum: Array) -> Lags:
    """Correlation with the next neighbours only, fitted together with a specimen's power law."""
    used = (_FREQUENCY > 0.15) & (_FY * _FX != 0)
    frequency = _FREQUENCY[used] / 0.2
    waves = [2 * np.cos(2 * np.pi * f[used]) for f in (_FY, _FX)]
    terms = np.stack([np.ones_like(frequency), *waves, frequency**-2, frequency**-4], 1)
    bounds = ([0, -np.inf, -np.inf, 0, 0], np.inf)
    values = spectrum[used] / spectrum[used].mean()
    variance, *covariances, slow, fast = optimize.lsq_linear(terms / values[:, None], values * 0 + 1, bounds).x
    correlation = np.array(covariances) / max(variance, 1e-9)
    if np.abs(correlation).max() > 0.45:
        return WHITE
    if slow + fast > 0.06 * variance:  # texture mimics correlation that is equal along both axes
        correlation -= correlation.min()
    y, x = np.where(np.abs(correlation) < SLIGHTEST, 0, correlation)
    return as_lags(np.outer([y, 1, y], [x, 1, x])) if y or x else WHITE


def gaussian_autocorrelation(y: float, x: float) -> Lags:
    """Given the correlation of next neighbours, as a Gaussian filter would continue it."""
    lag = np.arange(-RADIUS, RADIUS + 1)
    profiles = [np.where((np.abs(lag) <= 1) | (value > 0), value ** (lag**2), 0) for value in (y, x)]
    return as_lags(np.outer(*profiles)) if y or x else WHITE
