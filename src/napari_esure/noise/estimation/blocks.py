"""Small blocks of an image, in whose finest detail the noise shows."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from scipy import fft

from napari_esure.data.array_types import Array
from napari_esure.data.arrays import all_of_next
from napari_esure.noise.autocorrelation import power_spectrum
from napari_esure.noise.model import NoiseModel

# All of these are empirical choices. A block has 64 DCT coefficients, of which 49 are free of row and column offsets:
# the finest measure the noise, and the others betray texture.
SIDE, FINE, COARSER = 8, 21, 28
# More blocks would cost time and gain little. Up to this many pixels they overlap more, so that there are enough.
MAX_BLOCKS, SMALL_AREA = 30_000, 10_000
# Coefficients are ranked as if a specimen's power fell as f⁻³. Those that offsets reach are marked down, and so are
# those with under this share of white noise's power, where the spectrum is not trusted.
SPECIMEN_FALLOFF, STRIPE_MERIT, WEAK_POWER, WEAK_MERIT = 3, 1e-3, 0.2, 1e-2
# A coefficient with this many times the energy of the quiet ones holds a carrier or a mosaic; so many blocks show it.
MAX_EXCESS, RANKED_BLOCKS = 1.6, 3000
# Counts have a variance within this share of their mean, plus 3 standard errors: each block scatters by √(2 / 21), and
# is worth a third. Past the last figure, every value is near a multiple of the step.
COUNTED_TOLERANCE, COUNTED_SCATTER, MAX_COUNTED = 0.03, 3**2 * 2 / 21 * 3, 1e6
# Of the variance, 1 / this is the least that any brightness is taken to have, so that dark bins get a bounded weight.
VARIANCE_RANGE = 30

_DCT = fft.dct(np.eye(SIDE), norm="ortho", axis=0)
DCT_OF_BLOCKS = np.kron(_DCT, _DCT).T


def cut_overlapping(layers: Sequence[Sequence[Array]], side: int, most: int = MAX_BLOCKS) -> Array:
    """Overlapping blocks without NaNs, as (layer, block, y, x), from windows that match across layers."""
    area = sum(window.size for window in layers[0])
    step = max(side // 2 if area > SMALL_AREA else 2, int(np.sqrt(area / most)))
    is_repeated = len(layers) > 1 and all(layer is layers[0] for layer in layers)
    if is_repeated:
        blocks = cut_overlapping(layers[:1], side, most)
        return np.broadcast_to(blocks, (len(layers), *blocks.shape[1:]))
    parts = []
    for windows in zip(*layers, strict=True):
        if min(windows[0].shape) < side:
            continue
        images = np.stack(windows)
        is_whole = all_of_next(np.isfinite(images).all(0), side, side)[::step, ::step]
        parts.append(sliding_window_view(images, (side, side), (1, 2))[:, ::step, ::step][:, is_whole])
    return np.concatenate(parts, 1) if parts else np.empty((len(layers), 0, side, side))


def cut_tiled(images: Array) -> Array:
    """Return the whole blocks of one image or of several, row by row and without overlap."""
    rows, columns = (side // SIDE for side in images.shape[-2:])
    whole = images[..., : rows * SIDE, : columns * SIDE]
    return whole.reshape(*images.shape[:-2], rows, SIDE, columns, SIDE).swapaxes(-3, -2).reshape(-1, SIDE, SIDE)


@dataclass(frozen=True)
class Bands:
    """The DCT coefficients in which noise of a given colour best outweighs a specimen."""

    power: Array
    ranking: Array

    @classmethod
    def for_noise(cls, model: NoiseModel | None = None, squares: Array | None = None) -> Bands:
        """Given the `squares` of an image, those that hold more than the others in most of its blocks come last."""
        power = np.ones((SIDE, SIDE))
        if model is not None:
            response = np.abs(fft.fft(_DCT, 32)) ** 2 / 32
            power = response @ power_spectrum(model.autocorrelation, 32) @ response.T
        y, x = np.indices((SIDE, SIDE))
        # Row and column offsets fall where y or x is 0.
        merit = power * np.hypot(y, x) ** SPECIMEN_FALLOFF * np.where(y * x, 1, STRIPE_MERIT)
        merit *= np.where(power > WEAK_POWER, 1, WEAK_MERIT)
        ranking = np.argsort(-merit.ravel(), kind="stable")
        if squares is not None:
            usable = ranking[: FINE + COARSER]
            typical = np.quantile(squares[:: len(squares) // RANKED_BLOCKS + 1, usable], 0.6, axis=0)
            typical /= np.maximum(power.flat[usable], 1e-6)
            excess = typical / (np.quantile(typical[:FINE], 0.25) + 1e-300)
            ranking[: len(usable)] = usable[np.argsort(excess.clip(MAX_EXCESS), kind="stable")]
        return cls(power.ravel(), ranking)

    def energy(self, squares: Array, band: Array) -> Array:
        """Each block's mean over some coefficients, scaled so that noise gives the variance of one pixel."""
        weights = np.zeros(SIDE**2)
        weights[band] = 1 / np.maximum(self.power[band], 1e-6) / len(band)
        return squares @ weights

    def energies(self, squares: Array) -> tuple[Array, Array]:
        return self.energy(squares, self.ranking[:FINE]), self.energy(squares, self.ranking[FINE : FINE + COARSER])


def squared_dct(blocks: Array) -> Array:
    """Return each block's squared coefficients, row by row. For so small a block, a matrix is quicker than an FFT."""
    rows = blocks.reshape(len(blocks), SIDE**2)
    # The first pixel is taken off, or the rounding of a high level would reach every coefficient.
    coefficients = (rows - rows[:, :1]) @ DCT_OF_BLOCKS
    coefficients[:, 0] += SIDE * rows[:, 0]
    return np.square(coefficients, out=coefficients)


@dataclass(frozen=True)
class BlockStatistics:
    """Of each block: its brightness, its detail, and the share of it at the top and the bottom of the range."""

    values: Array
    mean: Array
    squares: Array
    at_top: Array
    at_bottom: Array
    negative: float  # the share of all pixels
    photon: float | None  # the value of one, if the values look like counts of them

    @classmethod
    def from_blocks(cls, values: Array, details: Array) -> BlockStatistics:
        """`details` are the same blocks, or those of a difference of exposures."""
        at_top, at_bottom = ((values == end).mean((1, 2)) for end in (values.max(), values.min()))
        return cls(
            values,
            values.mean((1, 2)),
            squared_dct(details),
            at_top,
            at_bottom,
            float((values < 0).mean()),
            _photon(values),
        )


def _photon(values: Array) -> float | None:
    """Counts are whole multiples of one value, from zero up, and where they are dim their variance is their mean."""
    if values.min() < 0 or not values.any():
        return None
    are_whole = np.array_equal(values, np.rint(values))
    step = 1.0 if are_whole and (values == 1).any() else float(values.min(where=values > 0, initial=np.inf))
    if values.max() > MAX_COUNTED * step:
        return None
    if not (are_whole and step == 1) and np.abs(values / step - np.rint(values / step)).max() > 1e-3:
        return None
    mean = values.mean((1, 2))
    dim = (mean > 0) & (mean <= np.median(mean[mean > 0]))
    dispersion = Bands.for_noise().energies(squared_dct(values[dim]))[0].sum() / mean[dim].sum() / step
    chance = np.sqrt(COUNTED_SCATTER / dim.sum())
    return step if abs(dispersion - 1) < COUNTED_TOLERANCE + chance else None
