"""Pixels that hold no measurement: NaNs, masked or padded regions, and saturated plateaus."""

from collections.abc import Iterable
from typing import Any

import numpy as np
from scipy import ndimage

from napari_esure.data.stack import Array

# Programs mark missing pixels with a value near the limit of float32 (3e38), or of float64. More than a few different
# values of that size are measurements.
LEAST_MARK, MOST_MARKS = 1e35, 4
# The rest are empirical choices. A square of one value with this side is blank, as noise hardly makes one; so is a run
# of as many pixels, even if it is one thick. Holes are filled with means over the last side.
PLATEAU_SIDE, BORDER_LENGTH, FILL_SIDE = 7, 49, 5
# Counts are sparse if, within this side, a share of the varied pixels are ties. A lone photon counts as the 4 squares
# of 2 × 2 that it spoils.
SPARSE_SIDE, SPARSE_TIES, TIES_A_PHOTON = 25, 0.25, 4


def blank(plane: Array) -> Array:
    """Which pixels of (component, y, x) are not finite, or lie in a region of one value."""
    missing = ~(np.abs(plane) < LEAST_MARK)
    if missing.any() and len(np.unique(plane[missing & np.isfinite(plane)])) > MOST_MARKS:
        missing = ~np.isfinite(plane)
    missing = np.asarray(missing.any(0))
    if min(plane.shape[1:]) < 2:
        return missing
    same_x = np.pad((plane[..., 1:] == plane[..., :-1]).all(0), ((0, 0), (1, 0)), "edge")
    same_y = np.pad((plane[:, 1:] == plane[:, :-1]).all(0), ((1, 0), (0, 0)), "edge")
    square = same_x & same_y & np.pad(same_x[:-1], ((1, 0), (0, 0)), "edge")
    flat = _runs(square, (PLATEAU_SIDE,) * 2) | _runs(same_x, (1, BORDER_LENGTH)) | _runs(same_y, (BORDER_LENGTH, 1))
    if not flat.any():
        return missing
    # Sparse photon counts have runs of zeros too, but there the pixels around are mostly zero as well,
    # or are lone photons.
    ties = ndimage.uniform_filter((square & ~flat) + np.float32(TIES_A_PHOTON) * _lone(plane[0]), SPARSE_SIDE)
    varied = ndimage.uniform_filter((~flat).astype(np.float32), SPARSE_SIDE)
    sparse = (ties > SPARSE_TIES * varied) & (varied > 1e-4)
    # A thin line between flat regions is a drawn edge, and has no noise either.
    return np.asarray(missing | ndimage.grey_closing(flat & ~sparse, PLATEAU_SIDE, mode="constant") | (flat & ~sparse))


def _lone(image: Array) -> Array:
    """Pixels above four neighbours of one value."""
    middle, up, others = image[1:-1, 1:-1], image[:-2, 1:-1], (image[2:, 1:-1], image[1:-1, :-2], image[1:-1, 2:])
    return np.pad(np.all([up.real < middle.real, *(up == other for other in others)], 0), 1)


def _runs(same: Array, size: tuple[int, int]) -> Array:
    """`same` compares with the pixel before, so a run begins one pixel before it says so."""
    if any(length > 1 and side < length for length, side in zip(size, same.shape, strict=True)):
        return np.zeros_like(same)
    inner = _all_of_next(_all_of_next(same, size[0]).T, size[1]).T
    if not inner.any():
        return np.zeros_like(same)
    inner = np.pad(inner, [(length // 2,) * 2 for length in size])
    return np.asarray(
        ndimage.maximum_filter(inner, [n + (n > 1) for n in size], mode="constant", origin=[-(n > 1) for n in size])
    )


def _all_of_next(marks: Array, count: int) -> Array:
    """Whether `count` rows in succession are marked. Doubling is far faster than a minimum filter."""
    covered = 1
    while step := min(covered, count - covered):
        marks, covered = marks[:-step] & marks[step:], covered + step
    return marks


def filled(plane: Array, holes: Array) -> Array:
    """The plane with its holes closed by the local mean at their rim, so that they show no edge."""
    if not holes.any():
        return plane
    if holes.all():
        return np.zeros_like(plane)
    weight = ndimage.uniform_filter((~holes).astype(float), FILL_SIDE)
    means = ndimage.uniform_filter(np.where(holes, 0, plane), (1, FILL_SIDE, FILL_SIDE)) / np.maximum(weight, 1e-3)
    y, x = ndimage.distance_transform_edt(holes, return_distances=False, return_indices=True)
    return np.where(holes, means[:, y, x], plane)


def mean_of_measured(exposures: Iterable[tuple[Array, Array | float]]) -> Array:
    """The weighted mean of the exposures that are not NaN there, and NaN where all are."""
    total: Any = 0.0
    weights: Any = 0.0
    for values, weight in exposures:
        known = np.isfinite(values)
        total, weights = total + np.where(known, values, 0) * weight, weights + known * weight
    return np.where(weights > 0, total / np.where(weights > 0, weights, 1), np.nan)


def measured(plane: Array) -> Array:
    """The plane with NaN wherever it is blank."""
    return np.where(blank(plane), np.nan, plane)
