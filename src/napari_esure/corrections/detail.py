"""Judge from an image's own detail whether its optics blur.

If they do, then whatever is as sharp as one pixel did not pass through them, and is a fault of the detector.

A smooth background shows nothing, since any optics would give it. Detail that stands out of the noise at periods of
some ten pixels, and has faded by periods of two or three, shows that the optics blur. So the image is cut into blocks,
and a coarse and a fine band of each block's cosine transform are compared with the noise.
"""

import functools
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
from scipy import fft, special

from napari_esure.corrections.evidence import SIGNIFICANT_Z_SCORE
from napari_esure.data.array_types import Array
from napari_esure.noise.autocorrelation import power_spectrum
from napari_esure.noise.model import NoiseModel

DETAIL_BLOCK_SIDE = 24  # pixels; a block holds a few periods of the coarse band
# A coefficient's order is the number of its half waves in a block, summed over both axes.
MIN_COARSE_ORDER = 5  # a smooth background, as from vignetting or a halo, fills the lower orders
MAX_COARSE_ORDER = 10
MIN_FINE_ORDER = DETAIL_BLOCK_SIDE  # the fine band is the upper half of the orders
# Detail is blurred if the fine band has at most this fraction of the coarse band's power, beyond the noise's in each. A
# Gaussian spot with a standard deviation of 0.5 pixels has this ratio.
MAX_BLURRED_RATIO = 0.3
# Detail counts only if this fraction of the blocks has it. Fewer blocks may be one object, such as a beam stop.
MIN_DETAILED_FRACTION = 0.05


class Detail(NamedTuple):
    """The fractions of an image's blocks that hold blurred detail, and sharp detail."""

    blurred: float
    sharp: float

    @property
    def is_present(self) -> bool:
        """Whether enough blocks hold detail of either kind."""
        return self.blurred + self.sharp >= MIN_DETAILED_FRACTION

    @property
    def shows_blur(self) -> bool:
        """Whether enough blocks hold blurred detail, and they are at least as many as those with sharp detail."""
        return self.blurred >= max(MIN_DETAILED_FRACTION, self.sharp)


def measure_detail(images: Iterable[tuple[Array, Array]], noise: NoiseModel) -> Detail:
    """Classify the blocks of some images by their detail.

    Lines along an axis do not count as detail, since they may be offsets of the detector's rows or columns.

    Parameters
    ----------
    images : iterable of pairs of (y, x) arrays
        Each image, and the variance of its noise at each pixel.
    noise
        The noise model, of which only the autocorrelation is used.

    Returns
    -------
    Detail
        The fractions of the valid blocks with blurred and with sharp detail.
    """
    y, x = np.indices((DETAIL_BLOCK_SIDE, DETAIL_BLOCK_SIDE))
    is_oblique = (y > 0) & (x > 0)
    coarse_band = is_oblique & (y + x >= MIN_COARSE_ORDER) & (y + x <= MAX_COARSE_ORDER)
    fine_band = is_oblique & (y + x >= MIN_FINE_ORDER)

    images = list(images)
    blocks = np.concatenate([cut_blocks(image, DETAIL_BLOCK_SIDE) for image, _ in images])
    variances = np.concatenate([cut_blocks(variance, DETAIL_BLOCK_SIDE) for _, variance in images]).mean((1, 2))
    is_valid = np.isfinite(blocks).all((1, 2))
    if not is_valid.any():
        return Detail(0.0, 0.0)
    basis = _make_basis()
    power = np.square(basis @ blocks[is_valid] @ basis.T)
    # The noise's power in a coefficient is its spectrum, weighted by that coefficient's frequency response.
    response = np.abs(fft.fft(basis, 2 * DETAIL_BLOCK_SIDE)) ** 2 / (2 * DETAIL_BLOCK_SIDE)
    spectrum = power_spectrum(noise.autocorrelation, 2 * DETAIL_BLOCK_SIDE)
    noise_power = variances[is_valid, None, None] * (response @ spectrum @ response.T)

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
    """Return each block's mean power in a band beyond the noise's, or 0 where a χ² test finds it not significant."""
    count = band.sum()
    observed = power[:, band].mean(1)
    expected = noise_power[:, band].mean(1)
    limit = special.chdtri(count, special.ndtr(-SIGNIFICANT_Z_SCORE)) / count
    return np.where(observed > limit * expected, observed - expected, 0)


@functools.cache
def _make_basis() -> Array:
    """Return an orthonormal basis like the cosine transform's, as (order, pixel).

    Its lowest orders are polynomials, so that a slope or a smooth background leaks into none of the higher orders.
    """
    rows = fft.dct(np.eye(DETAIL_BLOCK_SIDE), norm="ortho", axis=0)
    rows[:MIN_COARSE_ORDER] = np.vander(np.linspace(-1, 1, DETAIL_BLOCK_SIDE), MIN_COARSE_ORDER, increasing=True).T
    return np.linalg.qr(rows.T).Q.T
