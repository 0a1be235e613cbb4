"""What an image's own detail shows of the optics.

A smooth background shows nothing, since any optics would give it. Detail that stands out of the noise at periods of
some ten pixels, and has faded by periods of two or three, shows that the optics blur.
"""

import functools
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
from scipy import fft, special

from napari_esure.corrections.evidence import SIGNIFICANT
from napari_esure.data.array_types import Array
from napari_esure.noise.autocorrelation import power_spectrum
from napari_esure.noise.model import NoiseModel

BLOCK_SIDE = 24  # pixels
# A coefficient's order is the number of its half waves in a block, summed over both axes.
MIN_DETAIL_ORDER = 5  # a smooth background, as from vignetting or a halo, fills the lower ones
MAX_DETAIL_ORDER = 10
MAX_BLURRED_RATIO = 0.3  # of the power in the finest detail to that in those orders; a spot of σ 0.5 pixels has this
MIN_DETAILED_FRACTION = 0.05  # of the blocks; fewer may be one object, such as a beam stop


class Detail(NamedTuple):
    """The fractions of an image's blocks that hold blurred detail, and sharp detail."""

    blurred: float
    sharp: float

    @property
    def is_present(self) -> bool:
        return self.blurred + self.sharp >= MIN_DETAILED_FRACTION

    @property
    def shows_blur(self) -> bool:
        return self.blurred >= max(MIN_DETAILED_FRACTION, self.sharp)


def measure_detail(images: Iterable[tuple[Array, Array]], noise: NoiseModel) -> Detail:
    """Classify the blocks of images, each given with its noise's variance. Lines along an axis do not count."""
    y, x = np.indices((BLOCK_SIDE, BLOCK_SIDE))
    is_oblique = (y > 0) & (x > 0)
    coarse_band = is_oblique & (y + x >= MIN_DETAIL_ORDER) & (y + x <= MAX_DETAIL_ORDER)
    fine_band = is_oblique & (y + x >= BLOCK_SIDE)

    images = list(images)
    blocks = np.concatenate([cut_blocks(image, BLOCK_SIDE) for image, _ in images])
    variances = np.concatenate([cut_blocks(variance, BLOCK_SIDE) for _, variance in images]).mean((1, 2))
    is_known = np.isfinite(blocks).all((1, 2))
    if not is_known.any():
        return Detail(0.0, 0.0)
    basis = _make_basis()
    power = np.square(basis @ blocks[is_known] @ basis.T)
    response = np.abs(fft.fft(basis, 2 * BLOCK_SIDE)) ** 2 / (2 * BLOCK_SIDE)
    spectrum = power_spectrum(noise.autocorrelation, 2 * BLOCK_SIDE)
    noise_power = variances[is_known, None, None] * (response @ spectrum @ response.T)

    coarse = _measure_excess(power, noise_power, coarse_band)
    fine = _measure_excess(power, noise_power, fine_band)
    is_sharp = (coarse > 0) & (fine > MAX_BLURRED_RATIO * coarse)
    is_blurred = (coarse > 0) & ~is_sharp
    return Detail(float(is_blurred.mean()), float(is_sharp.mean()))


def cut_blocks(image: Array, side: int) -> Array:
    """Return the whole blocks of an image, as (block, y, x)."""
    rows = image.shape[0] // side
    columns = image.shape[1] // side
    whole = image[: rows * side, : columns * side]
    return whole.reshape(rows, side, columns, side).swapaxes(1, 2).reshape(-1, side, side)


def _measure_excess(power: Array, noise_power: Array, band: Array) -> Array:
    """Return each block's mean power in a band beyond the noise's, or 0 where chance would explain it."""
    count = band.sum()
    seen = power[:, band].mean(1)
    expected = noise_power[:, band].mean(1)
    limit = special.chdtri(count, special.ndtr(-SIGNIFICANT)) / count
    return np.where(seen > limit * expected, seen - expected, 0)


@functools.cache
def _make_basis() -> Array:
    """Return the cosine transform's rows, with polynomials as the first so that a slope leaks into no others."""
    rows = fft.dct(np.eye(BLOCK_SIDE), norm="ortho", axis=0)
    rows[:MIN_DETAIL_ORDER] = np.vander(np.linspace(-1, 1, BLOCK_SIDE), MIN_DETAIL_ORDER, increasing=True).T
    return np.linalg.qr(rows.T).Q.T
