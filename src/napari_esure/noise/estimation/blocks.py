"""Small blocks of an image, in whose finest detail the noise shows."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from scipy import fft

from napari_esure.data.stack import Array
from napari_esure.noise.model import NoiseModel

SIDE = 8
FINE, COARSER = 21, 28  # DCT coefficients that measure the noise, and those that betray texture
MOST_BLOCKS = 30_000


def cut(layers: Sequence[Sequence[Array]], side: int, most: int = MOST_BLOCKS) -> Array:
    """Overlapping blocks without NaNs, as (layer, block, y, x), from windows that match across layers."""
    area = sum(window.size for window in layers[0])
    step = max(side // 2 if area > 10_000 else 2, int(np.sqrt(area / most)))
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
        # Row and column offsets fall where y or x is 0; spectra are not trusted where they are weak.
        merit = power * np.hypot(y, x) ** 3 * np.where(y * x, 1, 1e-3) * np.where(power > 0.2, 1, 1e-2)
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
