"""Offsets that a whole row shares, as sCMOS cameras add them."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from napari_esure.data.stack import Array
from napari_esure.noise.estimation.mad import NORMAL_MAD

SHORTEST = 48
FAINTEST = 0.1  # of sigma


def row_sigma(windows: Sequence[Array], sigma: float) -> float:
    """What the left and right halves of each row have in common, if it is random from row to row."""
    halves = []
    for window in windows:
        if min(window.shape) >= SHORTEST:
            detail = np.diff(window, 2, axis=0).clip(-8 * sigma, 8 * sigma) / np.sqrt(6)
            parts = np.stack(np.split(detail[:, : detail.shape[1] // 2 * 2], 2, axis=1))
            halves.append(np.nansum(parts, 2) / np.maximum(np.isfinite(parts).sum(2), 1))
    if not halves:
        return 0.0
    left, right = np.concatenate(halves, 1)
    shared, apart = ((np.median(np.abs(part)) / NORMAL_MAD / 2) ** 2 for part in (left + right, left - right))
    profile = left + right
    echoes = [abs(profile[lag:] @ profile[:-lag]) for lag in range(3, 24)]
    periodic = max(echoes) > 0.4 * (profile @ profile)  # a grating in the specimen
    if periodic or shared < (1.6 + 12 / np.sqrt(len(left))) * apart or shared - apart < (FAINTEST * sigma) ** 2:
        return 0.0
    return float(np.sqrt(shared - apart))
