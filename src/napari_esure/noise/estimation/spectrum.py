"""The noise's spectrum, from the flattest blocks.

A texture has a spectrum too. Noise differs from it in two ways: its energy is the same in every flat block, and its
spectrum is that of white noise behind a short filter, which levels off towards low frequencies. Without both signs the
noise is taken as white and no stronger than the spectrum's floor, since calling a texture noise would erase it.
"""

from dataclasses import dataclass

import numpy as np
from scipy import fft, ndimage

from napari_esure.data.stack import Array
from napari_esure.noise.estimation.lags import tidied
from napari_esure.noise.estimation.periodograms import Periodograms
from napari_esure.noise.estimation.separation import Separation
from napari_esure.noise.model import WHITE, Lags

# The figures are empirical choices unless a derivation is given. Looser ones would take more textures for noise.
SIDE, RADIUS = 16, 4  # pixels of a block, small enough to fit between structures; and the longest lag, a quarter of it
# Blocks enough for a steady mean spectrum, and few enough to be quick; and the share with least specimen that is used.
FEWEST_BLOCKS, MOST_BLOCKS, FLAT_SHARE = 40, 6000, 0.3
# Rings of frequency, in cycles a pixel. The lowest shows how much specimen a block holds, the next two how much noise,
# and the other three the spectrum's shape.
SPECIMEN_RING, ENERGY_RINGS = (0, 0.1), ((0.17, 0.35), (0.27, 0.42))
SHAPE_RINGS = (0.12, 0.17), (0.21, 0.3), (0.42, 1)
# The scatter of the log energy in pure noise, and what a unit of skewness adds in quadrature. Both are a little over
# what white noise gives: 0.22 if Gaussian, and 0.31 at a skewness of 2. In units of that scatter, a block this far over
# the 16% quantile is textured; and the median, which in noise is 1 over it, may be this far.
ENERGY_SCATTER, SCATTER_PER_SKEWNESS, TEXTURED_BLOCK, MOST_UNEVENNESS = 0.24, 0.12, 3.5, 1.6
MOST_IF_FITTED = 2.1  # the same, if a filter fits closely: interpolated pixels hold fewer samples, and scatter more
MOST_IF_ALL, LEAST_SCENE = 1.25, 0.1  # and if the means of the blocks hold less than this share of the power, as in RF
MOST_CORRELATION = 0.78  # along both axes, as after a blur by 1 pixel; a smoother grain is what optics give
# Strongly correlated noise falls this much from the middle to the fine ring, and levels off below. Its fall from the
# coarse ring is that fall to a power: 0.25 after a Gaussian blur, but 0.91 for a power law.
LEAST_FINE_FALL, MOST_FALL_EXPONENT, MOST_COARSE_FALL = 3, 0.45, 3.0
LEAST_FALL_TO_FLOOR = 10  # if it ends on a level floor, which may be white noise under a texture
# Below two rings, the first centred on 0.14, the spectrum is extended as a Gaussian: by their ratio, which is
# bounded, to a power. For a true Gaussian that power is 0.8.
INNER_RING, OUTER_RING, INNER_CENTRE, MOST_RISE, RISE_EXPONENT = (0.12, 0.16), (0.17, 0.23), 0.14, 2, 0.85
NEGLIGIBLE_LAG = 0.01  # a correlation that is dropped
MOST_OVER_DATA = 1.1  # how far a fitted noise may exceed the measured spectrum, by chance
# The floor is the middle one of these quantiles of the spectrum. If the outer two differ by more than the slope, a
# texture lies on it, and the noise may be as little as the last share of it.
FLOOR_QUANTILES, MOST_FLOOR_SLOPE, LEAST_OF_FLOOR = (0.05, 0.12, 0.3), 1.25, 0.5
BASE_BAND, BAND_PASS = (
    0.1,
    1.7,
)  # a spectrum that peaks this much higher beyond that frequency is a carrier's or a weave's


@dataclass(frozen=True)
class Reading:
    """`variance` is the noise's, in the blocks' units. A correlation is that of a texture unless `is_noise`."""

    lags: Lags = WHITE
    variance: float = 1.0
    is_noise: bool = True


def read(blocks: Array, skewness: float = 0.0, may_correlate: bool = True) -> Reading:
    """From blocks that were divided by their noise's standard deviation, as far as that is known."""
    if len(blocks) < FEWEST_BLOCKS:
        return Reading()
    every = Periodograms.of(blocks)
    activity = every.energies(SPECIMEN_RING)
    flat = every.select(activity <= np.quantile(activity, max(FLAT_SHARE, FEWEST_BLOCKS / len(blocks))))
    chance = np.hypot(ENERGY_SCATTER, SCATTER_PER_SKEWNESS * skewness)
    energies = [np.log(flat.whitened().energies(ring) + 1e-300) for ring in ENERGY_RINGS]
    lows, medians = np.quantile(energies, [0.16, 0.5], axis=1)  # a standard deviation apart, if normal
    flat = flat.select(energies[0] < lows[0] + TEXTURED_BLOCK * chance)
    if not flat.mean.all():
        return Reading()
    unevenness, separation = min(medians - lows) / chance, Separation(flat)
    is_band_pass = _peaks_beyond(BASE_BAND, every.mean, every) or _peaks_beyond(INNER_RING[1], _smooth(flat.mean), flat)
    # If a correlated grain is all that an image holds, it is the signal, unless it is as even as only noise is.
    is_all = np.mean(blocks.mean((1, 2)) ** 2) < LEAST_SCENE * blocks.var()
    lowest, floor, above = np.quantile(_smooth(flat.mean)[flat.off_axes], FLOOR_QUANTILES)
    is_level = above < MOST_FLOOR_SLOPE * lowest
    if may_correlate and not is_band_pass:
        coarse, mid, fine = map(flat.level, SHAPE_RINGS)
        falls = mid > (LEAST_FALL_TO_FLOOR if is_level else LEAST_FINE_FALL) * fine
        if falls and coarse / mid < min((mid / fine) ** MOST_FALL_EXPONENT, MOST_COARSE_FALL):
            return _reading(flat, _extended(flat), unevenness < (MOST_IF_ALL if is_all else MOST_UNEVENNESS))
        if found := separation.filtered_noise():
            filtered, is_close = np.minimum(found[0], MOST_OVER_DATA * _smooth(_extended(flat))), found[1]
            most = MOST_IF_ALL if is_all else MOST_IF_FITTED if is_close else MOST_UNEVENNESS
            return _reading(flat, filtered, unevenness < most)
    is_plain = is_band_pass or is_level
    noise = floor if is_plain else np.clip(separation.white_noise(), LEAST_OF_FLOOR * floor, floor)
    # Blocks that are merely quieter than the model, as clipped ones are, do not show that it took texture for noise.
    return Reading(WHITE, float(noise / min(flat.level(SHAPE_RINGS[-1]), 1)))


def _peaks_beyond(frequency: float, spectrum: Array, grid: Periodograms) -> bool:
    return bool(spectrum[grid.frequency > frequency].max() > BAND_PASS * spectrum[grid.frequency <= frequency].max())


def _smooth(spectrum: Array) -> Array:
    return np.asarray(ndimage.uniform_filter(spectrum, 3, mode="wrap"))


def _extended(flat: Periodograms) -> Array:
    """The lowest frequencies hold the specimen, so there the spectrum is extended from the ring above."""
    ring, outer = flat.level(INNER_RING), flat.level(OUTER_RING)
    rise = np.clip(ring / outer, 1, MOST_RISE) ** (RISE_EXPONENT * (1 - (flat.frequency / INNER_CENTRE) ** 2))
    return np.where(INNER_RING[0] > flat.frequency, ring * rise, flat.mean)


def _reading(flat: Periodograms, spectrum: Array, is_even: bool) -> Reading:
    near = slice(SIDE // 2 - RADIUS, SIDE // 2 + RADIUS + 1)
    covariance = fft.fftshift(fft.ifft2(spectrum).real)[near, near] / flat.overlap(RADIUS)
    nearest = min(covariance[RADIUS, RADIUS + 1], covariance[RADIUS + 1, RADIUS]) / covariance[RADIUS, RADIUS]
    is_noise = bool(is_even and nearest < MOST_CORRELATION)
    return Reading(tidied(covariance, NEGLIGIBLE_LAG), float(spectrum.mean()), is_noise)
