"""Pixels that hold no measurement: NaNs, masked or padded regions, and saturated plateaus.

Planes are (..., component, y, x), and marks are (..., y, x). Both may be NumPy arrays or tensors.
"""

from collections.abc import Iterable
from typing import Any

import numpy as np

from napari_esure.data.array_types import Array
from napari_esure.data.arrays import AnyArray, all_of_next, array_namespace, box_sums, dilate, may_have, pad_planes

MIN_MARK = 1e35  # programs mark missing pixels with a value near the limit of float32 (3e38), or of float64
MAX_VARIED_MARKS = 0.25  # of such values; if more differ from one beside them, they are measurements
TOUCHING_MARKS = 64  # pairs that may differ besides, where marks of two kinds meet
PLATEAU_SIDE = 7  # steps between pixels; noise hardly makes a square of one value that is so large
BORDER_LENGTH = 49  # steps; nor a run that is so long, even if it is one pixel thick
SPARSE_CELLS = 5  # counts are judged to be sparse over this many cells along each axis, each as many pixels wide
SPARSE_TIES = 0.25  # of the varied pixels there, that are ties
TIES_A_PHOTON = 4  # a lone photon counts as the squares of 2 × 2 that it spoils
FILL_SIDE = 5  # pixels, of the mean that closes a narrow hole
FILL_STEPS = (3, 9, 27)  # pixels; by these steps that mean is carried on into a wide hole


def find_invalid(planes: AnyArray) -> AnyArray:
    """Return which pixels are not finite, hold a mark for no data, or lie in a region of one value."""
    missing = _find_missing(planes)
    if min(planes.shape[-2:]) < 2:
        return missing
    same_x = (planes[..., 1:] == planes[..., :-1]).all(-3)
    same_y = (planes[..., 1:, :] == planes[..., :-1, :]).all(-3)
    ties = same_x[..., 1:, :] & same_x[..., :-1, :] & same_y[..., 1:]
    flat = _mark_runs(ties, PLATEAU_SIDE, PLATEAU_SIDE, missing)
    flat = flat | _mark_runs(same_x, 0, BORDER_LENGTH, missing)
    flat = flat | _mark_runs(same_y, BORDER_LENGTH, 0, missing)
    if not may_have(flat):
        return missing
    flat = flat & ~_is_among_sparse_counts(planes, ties, flat)
    # A thin line between flat regions is a drawn edge, and has no noise either.
    margins = PLATEAU_SIDE // 2, PLATEAU_SIDE // 2
    closed = all_of_next(pad_planes(dilate(flat, PLATEAU_SIDE), margins, margins), PLATEAU_SIDE, PLATEAU_SIDE)
    return missing | flat | closed


def _find_missing(planes: AnyArray) -> AnyArray:
    xp = array_namespace(planes)
    missing = ~(abs(planes) < MIN_MARK)
    if may_have(missing):
        is_huge = missing & xp.isfinite(planes)
        is_varied = is_huge[..., 1:] & is_huge[..., :-1] & (planes[..., 1:] != planes[..., :-1])
        varied_count = is_varied.sum((-3, -2, -1)) - TOUCHING_MARKS
        are_measured = varied_count > MAX_VARIED_MARKS * is_huge.sum((-3, -2, -1))
        missing = missing & ~(is_huge & are_measured[..., None, None, None])
    return missing.any(-3)


def _mark_runs(same: AnyArray, rows: int, columns: int, like: AnyArray) -> AnyArray:
    """Return the pixels of each rectangle of one value that is so many steps high and wide."""
    if like.shape[-2] > rows and like.shape[-1] > columns:
        corners = all_of_next(same, max(rows, 1), max(columns, 1))
        if may_have(corners):
            return ~all_of_next(~pad_planes(corners, (rows, rows), (columns, columns)), rows + 1, columns + 1)
    return array_namespace(like).zeros_like(like)


def _is_among_sparse_counts(planes: AnyArray, ties: AnyArray, flat: AnyArray) -> AnyArray:
    """Sparse photon counts have runs of zeros too, but the pixels around those are mostly zero, or lone photons."""
    varied = 1.0 * ~flat
    excess = (pad_planes(ties, (1, 0), (1, 0)) + TIES_A_PHOTON * _is_lone(planes[..., 0, :, :]) - SPARSE_TIES) * varied
    return box_sums(box_sums(excess, SPARSE_CELLS), SPARSE_CELLS, step=SPARSE_CELLS) > 0


def _is_lone(image: AnyArray) -> AnyArray:
    """Return which pixels lie above four neighbours of one value."""
    up = image[..., :-2, 1:-1]
    is_lone = up < image[..., 1:-1, 1:-1]
    for other in (image[..., 2:, 1:-1], image[..., 1:-1, :-2], image[..., 1:-1, 2:]):
        is_lone = is_lone & (up == other)
    return pad_planes(is_lone, (1, 1), (1, 1))


def inpaint(planes: AnyArray, invalid: AnyArray) -> AnyArray:
    """Return the planes with their holes closed by the local mean at their rim, so that they show no edge.

    Far inside a hole, where no result depends on it, that is the mean of the whole plane.
    """
    if not may_have(invalid):
        return planes
    xp = array_namespace(planes)
    is_known = ~invalid[..., None, :, :]
    known = xp.where(is_known, xp.concatenate([planes, xp.ones_like(planes[..., :1, :, :])], -3), 0)
    sums = box_sums(known, FILL_SIDE)
    for step in FILL_STEPS:
        sums = xp.where(sums[..., -1:, :, :] > 0, sums, box_sums(sums, 3, step))
    sums = xp.where(sums[..., -1:, :, :] > 0, sums, known.sum((-2, -1))[..., None, None])
    return xp.where(is_known, planes, sums[..., :-1, :, :] / sums[..., -1:, :, :].clip(1, None))


def mean_of_valid(exposures: Iterable[tuple[Array, Array | float]]) -> Array:
    """The weighted mean of the exposures that are not NaN there, and NaN where all are."""
    total: Any = 0.0
    weights: Any = 0.0
    for values, weight in exposures:
        known = np.isfinite(values)
        total, weights = total + np.where(known, values, 0) * weight, weights + known * weight
    return np.where(weights > 0, total / np.where(weights > 0, weights, 1), np.nan)


def mask_invalid(plane: Array) -> Array:
    """Return a plane of (component, y, x) with NaN wherever it is blank."""
    return np.where(find_invalid(plane), np.nan, plane)
