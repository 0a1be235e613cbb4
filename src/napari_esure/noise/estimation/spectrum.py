"""Correlation between neighbouring pixels, from the spectrum of the flattest blocks.

A fine texture has a spectrum too. Noise differs from it in two ways: its energy is the same in
every flat block, and its spectrum levels off towards low frequencies. Without both signs the
noise is taken as white, since calling a texture noise would erase it.
"""

from collections.abc import Sequence

import numpy as np
from scipy import fft, optimize

from napari_esure.data.stack import Array
from napari_esure.noise.model import WHITE, Lags, as_lags

# The figures are empirical choices unless a derivation is given. Looser ones would take more textures for noise.
SIDE, RADIUS = 16, 4  # pixels of a block, small enough to fit between structures; and the longest lag, a quarter of it
# Blocks enough for a steady mean spectrum, and few enough to be quick; and the share with least specimen that is used.
FEWEST_BLOCKS, MOST_BLOCKS, FLAT_SHARE = 40, 6000, 0.3
# Rings of frequency, in cycles a pixel. The lowest shows how much specimen a block holds, the middle one how much
# noise, and the other three the spectrum's shape.
SPECIMEN_RING, ENERGY_RING, SHAPE_RINGS = (0, 0.1), (0.17, 0.35), ((0.12, 0.17), (0.21, 0.3), (0.42, 1))
# The scatter of the log energy in pure noise, and what a unit of skewness adds in quadrature. Both are a little over
# what white noise gives: 0.22 if Gaussian, and 0.31 at a skewness of 2. In units of that scatter, a block this far over
# the 16% quantile is textured; and the median, which in noise is 1 over it, may be this far.
ENERGY_SCATTER, SCATTER_PER_SKEWNESS, TEXTURED_BLOCK, MOST_UNEVENNESS = 0.24, 0.12, 3.5, 1.45
# Strongly correlated noise falls this much from the middle to the fine ring, and levels off below. Its fall from the
# coarse ring is that fall to a power: 0.25 after a Gaussian blur, but 0.91 for a power law. f⁻³ falls by 6.6 there.
LEAST_FINE_FALL, MOST_FALL_EXPONENT, MOST_COARSE_FALL = 1.5, 0.75, 6.5
# Below two rings, the first centred on 0.14, the spectrum is extended as a Gaussian: by their ratio, which is
# bounded, to a power. For a true Gaussian that power is 0.8.
INNER_RING, OUTER_RING, INNER_CENTRE, MOST_RISE, RISE_EXPONENT = (0.12, 0.16), (0.17, 0.23), 0.14, 2, 0.85
# Correlations: noise with none over the first is white, a lag under the second is dropped, and next neighbours alone
# give no more than the third (past 0.5 the spectrum would be negative).
LEAST_CORRELATION, NEGLIGIBLE_LAG, MOST_SLIGHT_CORRELATION = 0.025, 0.01, 0.45
# Slight correlation is fitted above one frequency. At another, a specimen with this share of the power is a texture.
LOWEST_FITTED, TEXTURE_FREQUENCY, MOST_TEXTURE = 0.15, 0.2, 0.06
# In noise alone: pairs of pixels at each lag (32 × 32 has 784), and the standard errors by which a lag must stand out.
# Correlation under the last figure beside a row or column shows that what lasts along it is an offset.
FEWEST_PAIRS, LAG_SIGNIFICANCE, MOST_BESIDE_STRIPE = 500, 3, 0.03

_FY, _FX = np.meshgrid(fft.fftfreq(SIDE), fft.fftfreq(SIDE), indexing="ij")
_FREQUENCY = np.hypot(_FY, _FX)
_TAPER = np.sin(np.pi * (np.arange(SIDE) + 0.5) / SIDE)  # a sine window, so that strong low frequencies leak little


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
    activity = power[:, _ring(*SPECIMEN_RING)].mean(1)
    power = power[activity <= np.quantile(activity, max(FLAT_SHARE, FEWEST_BLOCKS / len(blocks)))]
    middle = _ring(*ENERGY_RING)
    energy = np.log((power / (power.mean(0) + 1e-300))[:, middle].mean(1) + 1e-300)
    chance = np.hypot(ENERGY_SCATTER, SCATTER_PER_SKEWNESS * skewness)
    low, median = np.quantile(energy, [0.16, 0.5])  # a standard deviation apart, if normal
    spectrum = power[energy < low + TEXTURED_BLOCK * chance].mean(0)
    if median - low > MOST_UNEVENNESS * chance or not spectrum.all():
        return WHITE
    coarse, mid, fine = (spectrum[_ring(*ends)].mean() for ends in SHAPE_RINGS)
    if mid > LEAST_FINE_FALL * fine and coarse / mid < min((mid / fine) ** MOST_FALL_EXPONENT, MOST_COARSE_FALL):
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
    if counts.min() < FEWEST_PAIRS or not sums[RADIUS, RADIUS] > 0:
        return None
    covariance = sums / counts
    beside = abs(covariance[RADIUS - 1, 0]) + abs(covariance[0, RADIUS - 1])
    if beside < MOST_BESIDE_STRIPE * covariance[RADIUS, RADIUS]:
        # What lasts along a whole row or column, and not beside it, is an offset, which is modelled apart.
        rows, columns = covariance[RADIUS, 0], covariance[0, RADIUS]
        covariance[RADIUS] -= rows
        covariance[:, RADIUS] -= columns
    return _tidied(covariance, least=LAG_SIGNIFICANCE / np.sqrt(counts.min()))


def _from_spectrum(spectrum: Array) -> Lags:
    """The lowest frequencies hold the specimen, so there the spectrum is extended from the ring above."""
    ring, outer = spectrum[_ring(*INNER_RING)].mean(), spectrum[_ring(*OUTER_RING)].mean()
    rise = np.clip(ring / outer, 1, MOST_RISE) ** (RISE_EXPONENT * (1 - (_FREQUENCY / INNER_CENTRE) ** 2))
    lags = fft.fftshift(fft.ifft2(np.where(INNER_RING[0] > _FREQUENCY, ring * rise, spectrum)).real)
    near = slice(SIDE // 2 - RADIUS, SIDE // 2 + RADIUS + 1)
    overlap = np.correlate(_TAPER, _TAPER, "full")[SIDE - 1 - RADIUS : SIDE + RADIUS]
    return _tidied(lags[near, near] / np.outer(overlap, overlap), least=NEGLIGIBLE_LAG)


def _tidied(covariance: Array, least: float) -> Lags:
    lags = covariance / covariance[RADIUS, RADIUS]
    lags = np.where(np.abs(lags) < least, 0, lags)
    return as_lags(lags) if np.sort(np.abs(lags).ravel())[-2] > LEAST_CORRELATION else WHITE


def _slight(spectrum: Array) -> Lags:
    """Correlation with the next neighbours only, fitted together with a specimen's power law."""
    used = (_FREQUENCY > LOWEST_FITTED) & (_FY * _FX != 0)
    frequency = _FREQUENCY[used] / TEXTURE_FREQUENCY
    waves = [2 * np.cos(2 * np.pi * f[used]) for f in (_FY, _FX)]
    terms = np.stack([np.ones_like(frequency), *waves, frequency**-2, frequency**-4], 1)
    bounds = ([0, -np.inf, -np.inf, 0, 0], np.inf)
    values = spectrum[used] / spectrum[used].mean()
    variance, *covariances, slow, fast = optimize.lsq_linear(terms / values[:, None], values * 0 + 1, bounds).x
    correlation = np.array(covariances) / max(variance, 1e-9)
    if np.abs(correlation).max() > MOST_SLIGHT_CORRELATION:
        return WHITE
    if slow + fast > MOST_TEXTURE * variance:  # texture mimics correlation that is equal along both axes
        correlation -= correlation.min()
    y, x = np.where(np.abs(correlation) < LEAST_CORRELATION, 0, correlation)
    return as_lags(np.outer([y, 1, y], [x, 1, x])) if y or x else WHITE


def gaussian_autocorrelation(y: float, x: float) -> Lags:
    """Given the correlation of next neighbours, as a Gaussian filter would continue it."""
    lag = np.arange(-RADIUS, RADIUS + 1)
    profiles = [np.where((np.abs(lag) <= 1) | (value > 0), value ** (lag**2), 0) for value in (y, x)]
    return as_lags(np.outer(*profiles)) if y or x else WHITE
