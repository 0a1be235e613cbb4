"""Small blocks of an image, in whose finest detail the noise shows."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from scipy import fft

from napari_esure.data.stack import Array
from napari_esure.noise.model import NoiseModel

# All of these are empirical choices. A block has 64 DCT coefficients, of which 49 are free of row and column offsets:
# the finest measure the noise, and the others betray texture.
SIDE, FINE, COARSER = 8, 21, 28
# More blocks would cost time and gain little. Up to this many pixels they overlap more, so that there are enough.
MOST_BLOCKS, SMALL_AREA = 30_000, 10_000
# Coefficients are ranked as if a specimen's power fell as f⁻³. Those that offsets reach are marked down, and so are
# those with under this share of white noise's power, where the spectrum is not trusted.
SPECIMEN_FALLOFF, STRIPE_MERIT, WEAK_POWER, WEAK_MERIT = 3, 1e-3, 0.2, 1e-2
# Of the variance, 1 / this is the least that any brightness is taken to have, so that dark bins get a bounded weight.
VARIANCE_RANGE = 30


def cut(layers: Sequence[Sequence[Array]], side: int, most: int = MOST_BLOCKS) -> Array:
    """Overlapping blocks without NaNs, as (layer, block, y, x), from windows that match across layers."""
    area = sum(window.size for window in layers[0])
    step = max(side // 2 if area > SMALL_AREA else 2, int(np.sqrt(area / most)))
    parts = [
        sliding_window_view(np.stack(windows), (side, side), (1, 2))[:, ::step, ::step].reshape(
            len(layers), -1, side, side
        )
        for windows in zip(*layers, strict=True)
        if min(windows[0].shape) >= side
    ]
    blocks = np.concatenate(parts, 1) if parts else np.empty((len(layers), 0, side, side))
    return np.asarray(blocks[:, np.isfinite(blocks.sum((0, 2, 3)))])


@dataclass(frozen=True)
class Bands:
    """The DCT coefficients in which noise of a given colour best outweighs a specimen."""

    power: Array
    ranking: Array

    @classmethod
    def of(cls, model: NoiseModel | None = None) -> Bands:
        basis = fft.dct(np.eye(SIDE), norm="ortho", axis=0)
        power = np.ones((SIDE, SIDE))
        if model is not None:
            response = np.abs(fft.fft(basis, 32)) ** 2 / 32
            power = response @ model.spectrum(32) @ response.T
        y, x = np.indices((SIDE, SIDE))
        # Row and column offsets fall where y or x is 0.
        merit = power * np.hypot(y, x) ** SPECIMEN_FALLOFF * np.where(y * x, 1, STRIPE_MERIT)
        merit *= np.where(power > WEAK_POWER, 1, WEAK_MERIT)
        return cls(power.ravel(), np.argsort(-merit.ravel(), kind="stable"))

    def energy(self, squares: Array, band: Array) -> Array:
        """Each block's mean over some coefficients, scaled so that noise gives the variance of one pixel."""
        weights = np.zeros(SIDE**2)
        weights[band] = 1 / np.maximum(self.power[band], 1e-6) / len(band)
        return squares @ weights

    def energies(self, squares: Array) -> tuple[Array, Array]:
        return self.energy(squares, self.ranking[:FINE]), self.energy(squares, self.ranking[FINE : FINE + COARSER])


def squared_dct(blocks: Array) -> Array:
    return fft.dctn(blocks, axes=(1, 2), norm="ortho").reshape(len(blocks), SIDE**2) ** 2


@dataclass(frozen=True)
class Summary:
    """Of each block: its brightness, its detail, and the share of it at the top and the bottom of the range."""

    mean: Array
    squares: Array
    at_top: Array
    at_bottom: Array
    negative: float  # the share of all pixels

    @classmethod
    def of(cls, values: Array, details: Array) -> Summary:
        """`details` are the same blocks, or those of a difference of exposures."""
        at_top, at_bottom = ((values == end).mean((1, 2)) for end in (values.max(), values.min()))
        return cls(values.mean((1, 2)), squared_dct(details), at_top, at_bottom, float((values < 0).mean()))
