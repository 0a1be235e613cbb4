"""Offsets that a whole row shares, as sCMOS cameras add them."""

from collections.abc import Sequence

import numpy as np

from napari_esure.data.array_types import Array
from napari_esure.noise.estimation.mad import NORMAL_MAD, sigma_mad

# Empirical choices, between missing stripes and taking a specimen for them. A window needs this side for its rows to
# average; fainter offsets, in σ, are ignored; and second differences are clipped at 3.3 times their own √6 σ.
SMALLEST_SIDE, FAINTEST_STRIPE, EDGE_CLIP = 48, 0.1, 8
# A grating correlates this much at one of these lags; a second difference of random offsets reaches only to lag 2.
GRATING_LAGS, GRATING_CORRELATION = range(3, 24), 0.4
# The halves' sum has the variance of their difference if there are no stripes. It must have this many times as much,
# plus an allowance for chance that falls as 1 / √rows.
MIN_RATIO, CHANCE_ALLOWANCE = 1.6, 12


def find_stripes(windows: Sequence[Array]) -> tuple[float, float]:
    """Return the standard deviations of the offsets of rows and of columns, which are 0 if there are none."""
    sigma = sigma_mad(windows)  # the diagonal detail holds no stripes
    return _row_sigma(windows, sigma), _row_sigma([window.T for window in windows], sigma)


def without_stripes(windows: Sequence[Array], *, rows: bool, columns: bool) -> list[Array]:
    """Return the windows less the means of their lines, so that stripes do not pass for a correlation as well."""
    centred = list(windows)
    for axis, has_stripes in ((1, rows), (0, columns)):
        if has_stripes:
            centred = [each - np.ma.masked_invalid(each).mean(axis, keepdims=True).filled(0) for each in centred]
    return centred


def _row_sigma(windows: Sequence[Array], sigma: float) -> float:
    """What the left and right halves of each row have in common, if it is random from row to row."""
    halves = []
    for window in windows:
        if min(window.shape) >= SMALLEST_SIDE:
            detail = np.diff(window, 2, axis=0).clip(-EDGE_CLIP * sigma, EDGE_CLIP * sigma) / np.sqrt(6)
            parts = np.stack(np.split(detail[:, : detail.shape[1] // 2 * 2], 2, axis=1))
            halves.append(np.nansum(parts, 2) / np.maximum(np.isfinite(parts).sum(2), 1))
    if not halves:
        return 0.0
    left, right = np.concatenate(halves, 1)
    shared, apart = ((np.median(np.abs(part)) / NORMAL_MAD / 2) ** 2 for part in (left + right, left - right))
    profile = left + right
    echoes = [abs(profile[lag:] @ profile[:-lag]) for lag in GRATING_LAGS]
    periodic = max(echoes) > GRATING_CORRELATION * (profile @ profile)
    by_chance = shared < (MIN_RATIO + CHANCE_ALLOWANCE / np.sqrt(len(left))) * apart
    if periodic or by_chance or shared - apart < (FAINTEST_STRIPE * sigma) ** 2:
        return 0.0
    return float(np.sqrt(shared - apart))
