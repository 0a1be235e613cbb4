"""What dark frames show of each pixel: its offset, and how much more read noise it has than most."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from scipy import special

from napari_esure.data.stack import Array
from napari_esure.errors import InputError
from napari_esure.noise.estimation.mad import NORMAL_MAD

# Empirical choices. An offset is certain past this many standard errors, and that many times the usual one marks a
# faulty pixel. A pixel is noisier if chance would make it look so this rarely, and some times as many do.
CERTAIN_OFFSET, FAULTY_OFFSET, NOISIER_CHANCE, LEAST_EXCESS = 4, 10, 1e-3, 3


class Dark(NamedTuple):
    offsets: Array  # from the mean of the sound pixels, which a result keeps
    excess: Array | None  # of variance


def measure_dark(frames: Iterator[Array]) -> Dark:
    """A single frame is taken for a mean of many."""
    finite = (np.where(np.isfinite(frame), frame, np.nan) for frame in frames)
    first = next(finite)
    count, sums, squares = 1, np.zeros_like(first), np.zeros_like(first)
    for frame in finite:
        count, sums, squares = count + 1, sums + (frame - first), squares + (frame - first) ** 2
    mean = first + sums / count
    if not np.isfinite(mean).any():
        raise InputError("The dark frames hold only NaN.")
    deviations = np.abs(mean - np.nanmedian(mean))
    spread = np.nanmedian(deviations) / NORMAL_MAD
    offsets = np.nan_to_num(mean - mean[deviations <= FAULTY_OFFSET * spread].mean())
    if count == 1:
        return Dark(offsets.astype(np.float32), None)
    variance = np.nan_to_num(squares - sums**2 / count).clip(0) / (count - 1)
    usual = np.median(variance) * (count - 1) / special.chdtri(count - 1, 0.5)
    # An offset is known only as well as the mean of the frames is, so it is shrunk as by Wiener's filter.
    real, chance = max(spread**2 - usual / count, 0), np.maximum(variance, usual) / count
    offsets *= np.where(offsets**2 > CERTAIN_OFFSET**2 * chance, 1, real / (real + chance + 1e-300))
    is_noisier = variance > usual * special.chdtri(count - 1, NOISIER_CHANCE) / (count - 1)
    excess = (is_noisier * (variance - usual)).astype(np.float32)
    return Dark(offsets.astype(np.float32), excess if is_noisier.mean() > LEAST_EXCESS * NOISIER_CHANCE else None)
