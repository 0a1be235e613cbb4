"""What dark frames show of each pixel: its offset, and how much more read noise it has than most."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from scipy import special

from napari_esure.corrections.evidence import SIGNIFICANT
from napari_esure.data.array_types import Array
from napari_esure.errors import InputError
from napari_esure.noise.estimation.mad import NORMAL_MAD

FAULTY_OFFSET = 10  # times the usual offset; such a pixel is left out of the mean that a result keeps
NOISIER_CHANCE = 1e-3  # a pixel is noisier than the rest if chance would make it look so this rarely
MIN_NOISIER_FRACTION = 3 * NOISIER_CHANCE  # of the pixels; chance may explain fewer


class Dark(NamedTuple):
    offsets: Array  # from the mean of the sound pixels, which a result keeps
    excess: Array | None  # of variance


def measure_dark(frames: Iterator[Array]) -> Dark:
    """Return each pixel's offset and excess variance. A single frame is taken for a mean of many."""
    finite = (np.where(np.isfinite(frame), frame, np.nan) for frame in frames)
    first = next(finite)
    count = 1
    sums = np.zeros_like(first)
    squares = np.zeros_like(first)
    for frame in finite:
        count += 1
        sums += frame - first
        squares += (frame - first) ** 2
    mean = first + sums / count
    if not np.isfinite(mean).any():
        raise InputError("The dark frames hold only NaN.")
    deviations = np.abs(mean - np.nanmedian(mean))
    std = np.nanmedian(deviations) / NORMAL_MAD
    offsets = np.nan_to_num(mean - mean[deviations <= FAULTY_OFFSET * std].mean())
    if count == 1:
        return Dark(offsets.astype(np.float32), None)
    variance = np.nan_to_num(squares - sums**2 / count).clip(0) / (count - 1)
    usual = np.median(variance) * (count - 1) / special.chdtri(count - 1, 0.5)
    # An offset is known only as well as the mean of the frames is, so it is shrunk as by Wiener's filter.
    real = max(std**2 - usual / count, 0)
    chance = np.maximum(variance, usual) / count
    offsets *= np.where(offsets**2 > SIGNIFICANT**2 * chance, 1, real / (real + chance + 1e-300))
    is_noisier = variance > usual * special.chdtri(count - 1, NOISIER_CHANCE) / (count - 1)
    excess = np.where(is_noisier, variance - usual, 0).astype(np.float32)
    return Dark(offsets.astype(np.float32), excess if is_noisier.mean() > MIN_NOISIER_FRACTION else None)
