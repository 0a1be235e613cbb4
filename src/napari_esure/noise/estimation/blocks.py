"""Cutting an image into small blocks, and measuring their noise and texture by the discrete cosine transform (DCT).

A specimen has little power at the highest frequencies. So a block's energy (its mean squared coefficient) in a fine
band of frequencies measures the noise, and its energy in a coarser band reveals texture. `variance.py` makes a curve of
variance by brightness from these energies. Tiny constants such as 1e-300 only keep a division finite.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from scipy import fft

from napari_esure.data.array_types import Array
from napari_esure.data.arrays import erode
from napari_esure.noise.autocorrelation import SpatialNoise, power_spectrum

# The constants are empirical unless a derivation is given.

# A block has 64 DCT coefficients. The two bands hold the 49 that offsets of whole rows and columns do not reach.
DCT_BLOCK_SIDE = 8  # pixels, along each side of a block
FINE_BAND_SIZE = 21  # coefficients in the fine band, which measures the noise
COARSER_BAND_SIZE = 28  # coefficients in the coarser band, which reveals texture

# Cutting blocks. They overlap by half, unless that would give too many or too few.
MAX_BLOCKS = 30_000  # more would cost time and gain little
SMALL_AREA = 10_000  # pixels; up to this area the blocks overlap more, so that there are enough
SMALL_AREA_STEP = 2  # pixels between the blocks of so small an area

# Ranking the coefficients by their merit, which is the noise's power over a typical specimen's.
SPECIMEN_FALLOFF = 3  # a specimen's power is taken to fall as the frequency to this power
STRIPE_PENALTY = 1e-3  # multiplies the merit of coefficients that offsets of rows and columns reach
# Where the noise has less power than this fraction of white noise's, its estimated spectrum is not trusted.
MIN_TRUSTED_POWER = 0.2
UNTRUSTED_PENALTY = 1e-2  # multiplies the merit of those coefficients
SPECTRUM_SIZE = 32  # pixels; the side of the FFT that carries the noise's spectrum over to the coefficients
MIN_POWER = 1e-6  # as a fraction of white noise's; it keeps a division by the power finite

# Finding coefficients that hold a periodic pattern, such as a carrier or a mosaic, throughout the image.
PATTERN_BLOCKS = 3000  # about this many blocks are enough to show such a pattern
TYPICAL_QUANTILE = 0.6  # this quantile over the blocks is a coefficient's typical energy
QUIET_QUANTILE = 0.25  # this quantile over the fine band is the typical energy of a coefficient without a pattern
MAX_ENERGY_EXCESS = 1.6  # a coefficient with more than this many times that energy holds a pattern

# Recognising counts of photons, whose variance equals their mean. A step is the value of one count.
MAX_COUNT = 1e6  # beyond this many steps, every value is near a multiple of the step
MAX_COUNT_ROUNDING = 1e-3  # how far a value may lie from a whole count, in steps
DISPERSION_TOLERANCE = 0.03  # how far the variance over the mean may lie from 1, besides its sampling error
DISPERSION_Z_SCORE = 3  # standard errors of sampling that are allowed on top

# Overlapping blocks share pixels, so this many of them are worth one independent block in a standard error. White noise
# gives 3.3.
OVERLAP = 3

_DCT = fft.dct(np.eye(DCT_BLOCK_SIDE), norm="ortho", axis=0)
DCT_OF_BLOCKS = np.kron(_DCT, _DCT).T  # a flattened block times this matrix gives its flattened 2-D DCT


def cut_overlapping(layers: Sequence[Sequence[Array]], side: int, max_blocks: int = MAX_BLOCKS) -> Array:
    """Cut overlapping square blocks at the same positions from several versions of some images.

    Parameters
    ----------
    layers
        The versions, such as two exposures. Each is a sequence of 2-D images, whose shapes match across the layers.
    side
        The side of a block, in pixels.
    max_blocks
        About the largest number of blocks to cut from a layer. The blocks are spaced to keep to it.

    Returns
    -------
    Array
        The blocks that have no NaN in any layer, as (layer, block, y, x).
    """
    # Callers often give the same images as every layer. Then they are cut only once.
    is_repeated = len(layers) > 1 and all(layer is layers[0] for layer in layers)
    if is_repeated:
        blocks = cut_overlapping(layers[:1], side, max_blocks)
        return np.broadcast_to(blocks, (len(layers), *blocks.shape[1:]))

    area = sum(window.size for window in layers[0])
    min_step = side // 2 if area > SMALL_AREA else SMALL_AREA_STEP
    step = max(min_step, int(np.sqrt(area / max_blocks)))
    parts = []
    for windows in zip(*layers, strict=True):
        if min(windows[0].shape) < side:
            continue
        images = np.stack(windows)
        is_valid = erode(np.isfinite(images).all(0), side, side)[::step, ::step]
        blocks = sliding_window_view(images, (side, side), axis=(1, 2))[:, ::step, ::step]
        parts.append(blocks[:, is_valid])
    if not parts:
        return np.empty((len(layers), 0, side, side))
    return np.concatenate(parts, axis=1)


def cut_tiled(images: Array) -> Array:
    """Return the whole blocks of one image or of several, as (block, y, x), row by row and without overlap."""
    rows = images.shape[-2] // DCT_BLOCK_SIDE
    columns = images.shape[-1] // DCT_BLOCK_SIDE
    whole = images[..., : rows * DCT_BLOCK_SIDE, : columns * DCT_BLOCK_SIDE]
    return (
        whole.reshape(*images.shape[:-2], rows, DCT_BLOCK_SIDE, columns, DCT_BLOCK_SIDE)
        .swapaxes(-3, -2)
        .reshape(-1, DCT_BLOCK_SIDE, DCT_BLOCK_SIDE)
    )


def squared_dct(blocks: Array) -> Array:
    """Return the squared DCT coefficients of blocks (block, y, x), as (block, coefficient).

    For so small a block, a product of matrices is quicker than an FFT.
    """
    rows = blocks.reshape(len(blocks), DCT_BLOCK_SIDE**2)
    # Each block's first pixel is subtracted, or the rounding error of a large brightness would reach every coefficient.
    # It is then added back to the one coefficient that it belongs to, the constant term.
    coefficients = (rows - rows[:, :1]) @ DCT_OF_BLOCKS
    coefficients[:, 0] += DCT_BLOCK_SIDE * rows[:, 0]
    return np.square(coefficients, out=coefficients)


@dataclass(frozen=True)
class Bands:
    """A block's DCT coefficients, ranked by how far noise of a given correlation outweighs a specimen in each.

    Attributes
    ----------
    power
        The noise's power in each coefficient, over the variance of a pixel. White noise has 1 throughout.
    ranking
        The indices of the coefficients, best first. The fine band comes first, and then the coarser band.
    """

    power: Array
    ranking: Array

    @classmethod
    def for_noise(cls, model: SpatialNoise | None = None, squares: Array | None = None) -> Bands:
        """Rank the coefficients for a noise model, or for white noise if `model` is None.

        If `squares` is given, which is the result of `squared_dct` for an image, then the coefficients in which that
        image has a periodic pattern are ranked lower.
        """
        power = np.ones((DCT_BLOCK_SIDE, DCT_BLOCK_SIDE))
        if model is not None:
            response = np.abs(fft.fft(_DCT, SPECTRUM_SIZE)) ** 2 / SPECTRUM_SIZE
            power = response @ power_spectrum(model.autocorrelation, SPECTRUM_SIZE) @ response.T
        y, x = np.indices((DCT_BLOCK_SIDE, DCT_BLOCK_SIDE))
        holds_stripes = (y == 0) | (x == 0)
        merit = power * np.hypot(y, x) ** SPECIMEN_FALLOFF * np.where(holds_stripes, STRIPE_PENALTY, 1)
        merit *= np.where(power > MIN_TRUSTED_POWER, 1, UNTRUSTED_PENALTY)
        ranking = np.argsort(-merit.ravel(), kind="stable")
        if squares is not None:
            ranking[: FINE_BAND_SIZE + COARSER_BAND_SIZE] = _move_patterns_last(
                ranking[: FINE_BAND_SIZE + COARSER_BAND_SIZE], squares, power
            )
        return cls(power.ravel(), ranking)

    def energy(self, squares: Array, band: Array) -> Array:
        """Return each block's mean square in a band of coefficients, scaled so that noise gives a pixel's variance."""
        weights = np.zeros(DCT_BLOCK_SIDE**2)
        weights[band] = 1 / np.maximum(self.power[band], MIN_POWER) / len(band)
        return squares @ weights

    def energies(self, squares: Array) -> tuple[Array, Array]:
        """Return each block's `energy` in the fine band, and that in the coarser band."""
        fine = self.energy(squares, self.ranking[:FINE_BAND_SIZE])
        coarser = self.energy(squares, self.ranking[FINE_BAND_SIZE : FINE_BAND_SIZE + COARSER_BAND_SIZE])
        return fine, coarser


def _move_patterns_last(ranking: Array, squares: Array, power: Array) -> Array:
    """Return a ranking in which the coefficients that have an excess of energy in most blocks come last."""
    step = len(squares) // PATTERN_BLOCKS + 1
    # NumPy sorts rows so much faster than it partitions them, that sorting first halves the time.
    typical = np.quantile(np.sort(squares[::step].T[ranking]), TYPICAL_QUANTILE, axis=1)
    typical /= np.maximum(power.flat[ranking], MIN_POWER)
    excess = typical / (np.quantile(typical[:FINE_BAND_SIZE], QUIET_QUANTILE) + 1e-300)
    # The clip makes all coefficients without a pattern tie, so a stable sort keeps their order.
    return ranking[np.argsort(excess.clip(MAX_ENERGY_EXCESS), kind="stable")]


@dataclass(frozen=True)
class BlockStatistics:
    """What is measured of an image's blocks before any noise model is known.

    Attributes
    ----------
    values
        The pixels, as (block, y, x).
    mean
        The brightness of each block.
    squares
        The squared DCT coefficients, as (block, coefficient).
    at_top, at_bottom
        The fraction of each block's pixels that equal the maximum of all blocks, and the fraction that equal the
        minimum. Such pixels may have been clipped by the detector.
    negative_fraction
        The fraction of all pixels that are negative.
    photon_value
        The value of one photon, if the pixels look like counts of them.
    """

    values: Array
    mean: Array
    squares: Array
    at_top: Array
    at_bottom: Array
    negative_fraction: float
    photon_value: float | None

    @classmethod
    def from_blocks(cls, values: Array, details: Array) -> BlockStatistics:
        """Measure blocks of pixels. The DCT is that of `details`: the same blocks, or a difference of two exposures."""
        return cls(
            values=values,
            mean=values.mean((1, 2)),
            squares=squared_dct(details),
            at_top=(values == values.max()).mean((1, 2)),
            at_bottom=(values == values.min()).mean((1, 2)),
            negative_fraction=float((values < 0).mean()),
            photon_value=_find_photon_value(values),
        )


def _find_photon_value(values: Array) -> float | None:
    """Return the value of one photon if the blocks hold Poisson counts, and else None.

    Counts are multiples of one step, and their variance equals their mean. That is tested in the dimmer half of the
    blocks, where texture adds least.
    """
    step = _find_count_step(values)
    if step is None:
        return None
    mean = values.mean((1, 2))
    is_dim = (mean > 0) & (mean <= np.median(mean[mean > 0]))
    variances, _ = Bands.for_noise().energies(squared_dct(values[is_dim]))
    dispersion = variances.sum() / mean[is_dim].sum() / step
    # The energy of one block has a relative variance of 2 / FINE_BAND_SIZE.
    sampling_allowance = np.sqrt(DISPERSION_Z_SCORE**2 * 2 / FINE_BAND_SIZE * OVERLAP / is_dim.sum())
    return step if abs(dispersion - 1) < DISPERSION_TOLERANCE + sampling_allowance else None


def _find_count_step(values: Array) -> float | None:
    """Return the smallest positive value, if all values are whole multiples of it from zero up; and else None."""
    if values.min() < 0 or not values.any():
        return None
    are_whole = np.array_equal(values, np.rint(values))
    if are_whole and (values == 1).any():  # a quick answer for the usual case, in which the step is 1
        return None if values.max() > MAX_COUNT else 1.0
    step = float(values.min(where=values > 0, initial=np.inf))
    if values.max() > MAX_COUNT * step:
        return None
    counts = values / step
    if np.abs(counts - np.rint(counts)).max() > MAX_COUNT_ROUNDING:
        return None
    return step
