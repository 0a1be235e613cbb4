"""Find and inpaint invalid pixels, which are those that hold no measurement.

They are NaNs, huge values that mark missing data, and flat regions of one value: masks, padding and saturated plateaus.
Having no noise, they would bias the noise estimate and the training, so both leave them out.

Planes are (..., component, y, x), and masks are (..., y, x). Both may be NumPy arrays or torch tensors. A component is
one of the real values of a pixel, such as a colour. `may_have_any` lets work be skipped for an empty mask; on a GPU it
is always true, since looking would wait for the device.
"""

from collections.abc import Iterable
from typing import Any

import numpy as np

from napari_esure.data.array_types import Array
from napari_esure.data.arrays import AnyArray, array_namespace, box_sums, dilate, erode, may_have_any, pad_planes

# Marks for missing data. Programs write a value near the limit of float32 (3e38), or of float64.
MIN_NODATA_MARK = 1e35  # the smallest magnitude that is taken for such a mark; a judgement, well below those limits
# Marks are all alike, whereas true measurements of that size vary. So the huge values of a plane are measurements if
# more than this fraction of them differ from a huge neighbour. The fraction and the allowance are judgements. With
# larger ones, huge values are more often taken for marks.
MAX_VARIED_MARK_FRACTION = 0.25
TOUCHING_MARK_ALLOWANCE = 64  # differing pairs that are not counted, since marks of two kinds may meet

# Flat regions. Their sizes are in steps between pixels, so a size of 7 covers 8 pixels. They are judgements: smaller
# ones find smaller masks, but take more chance runs of equal values for masks too.
PLATEAU_SIDE = 7  # noise hardly ever makes a square of one value that is this large
BORDER_LENGTH = 49  # for thin borders; noise hardly ever makes a row or column of one value that is this long
CLOSING_SIDE = PLATEAU_SIDE  # pixels; a gap between flat regions that is narrower than this is invalid too

# In sparse photon counts, a flat region is made of valid zeros. Such data are recognised by the pixels around the flat
# region, many of which are ties or lone photons. A tie is a square of 2 × 2 equal pixels, counted at one of its
# corners.
SPARSE_CELL_SIDE = 5  # the surroundings are 5 × 5 cells of 5 × 5 pixels
MIN_SPARSE_TIE_FRACTION = 0.25  # the ties needed for each surrounding pixel that is not flat; empirical
TIES_PER_LONE_PHOTON = 4  # a lone photon counts as the four squares of 2 × 2 pixels that it keeps from being ties

# Inpainting.
INPAINT_SIDE = 5  # pixels; the side of the local mean that fills a narrow gap
# Wider gaps are filled from ever farther away, by sums of 3 × 3 such means that lie this many pixels apart.
INPAINT_STEPS = (3, 9, 27)


def find_invalid(planes: AnyArray) -> AnyArray:
    """Return the mask of the pixels that are not finite, hold a mark for missing data, or lie in a flat region."""
    missing = find_missing(planes)
    if min(planes.shape[-2:]) < 2:
        return missing
    same_along_x = (planes[..., 1:] == planes[..., :-1]).all(-3)
    same_along_y = (planes[..., 1:, :] == planes[..., :-1, :]).all(-3)
    ties = same_along_x[..., 1:, :] & same_along_x[..., :-1, :] & same_along_y[..., 1:]
    flat = _find_flat_rectangles(ties, rows=PLATEAU_SIDE, columns=PLATEAU_SIDE, like=missing)
    flat = flat | _find_flat_rectangles(same_along_x, rows=0, columns=BORDER_LENGTH, like=missing)
    flat = flat | _find_flat_rectangles(same_along_y, rows=BORDER_LENGTH, columns=0, like=missing)
    if not may_have_any(flat):
        return missing
    flat = flat & ~_is_among_sparse_counts(planes, ties, flat)
    # A thin line between flat regions is a drawn edge, and has no noise either. A binary closing adds it to the mask.
    margins = (CLOSING_SIDE // 2, CLOSING_SIDE // 2)
    dilated = pad_planes(dilate(flat, CLOSING_SIDE), margins, margins)
    closed = erode(dilated, CLOSING_SIDE, CLOSING_SIDE)
    return missing | flat | closed


def find_missing(planes: AnyArray) -> AnyArray:
    """Return the mask of the pixels of which any component is not finite, or is a mark for missing data."""
    xp = array_namespace(planes)
    missing = ~(abs(planes) < MIN_NODATA_MARK)  # true for NaN too
    if may_have_any(missing):
        is_huge = missing & xp.isfinite(planes)
        is_varied = is_huge[..., 1:] & is_huge[..., :-1] & (planes[..., 1:] != planes[..., :-1])
        varied_count = is_varied.sum((-3, -2, -1)) - TOUCHING_MARK_ALLOWANCE
        are_measurements = varied_count > MAX_VARIED_MARK_FRACTION * is_huge.sum((-3, -2, -1))
        missing = missing & ~(is_huge & are_measurements[..., None, None, None])
    return missing.any(-3)


def _find_flat_rectangles(is_same: AnyArray, rows: int, columns: int, like: AnyArray) -> AnyArray:
    """Return the mask of every rectangle of one value that is `rows` steps high and `columns` steps wide.

    `is_same` says where a pixel equals its next neighbour: along Y if `columns` is 0, along X if `rows` is 0, and
    otherwise in a square of 2 × 2. `like` is any mask of the planes, and only lends the result its shape and device.
    """
    if like.shape[-2] > rows and like.shape[-1] > columns:
        corners = erode(is_same, max(rows, 1), max(columns, 1))
        if may_have_any(corners):  # dilate each corner into its rectangle
            padded = pad_planes(corners, (rows, rows), (columns, columns))
            return ~erode(~padded, rows + 1, columns + 1)
    return array_namespace(like).zeros_like(like)


def _is_among_sparse_counts(planes: AnyArray, ties: AnyArray, flat: AnyArray) -> AnyArray:
    """Return where the surrounding pixels that are not `flat` are largely ties or lone photons, and not dense noise."""
    weights = 1.0 * ~flat
    tie_counts = pad_planes(ties, (1, 0), (1, 0)) + TIES_PER_LONE_PHOTON * _is_lone_photon(planes[..., 0, :, :])
    excess = (tie_counts - MIN_SPARSE_TIE_FRACTION) * weights
    cell_sums = box_sums(excess, SPARSE_CELL_SIDE)
    return box_sums(cell_sums, SPARSE_CELL_SIDE, step=SPARSE_CELL_SIDE) > 0


def _is_lone_photon(image: AnyArray) -> AnyArray:
    """Return which pixels are brighter than their four neighbours, where those all have one value."""
    above = image[..., :-2, 1:-1]
    below = image[..., 2:, 1:-1]
    left = image[..., 1:-1, :-2]
    right = image[..., 1:-1, 2:]
    is_lone = (above < image[..., 1:-1, 1:-1]) & (above == below) & (above == left) & (above == right)
    return pad_planes(is_lone, (1, 1), (1, 1))


def inpaint(planes: AnyArray, invalid: AnyArray) -> AnyArray:
    """Replace invalid pixels by the mean of the nearest valid ones, so that the network sees no edge there.

    Deep inside an invalid region, where no valid pixel's result depends on the value, the mean of the whole plane is
    used.
    """
    if not may_have_any(invalid):
        return planes
    xp = array_namespace(planes)
    is_valid = ~invalid[..., None, :, :]
    # An extra, last component counts the valid pixels in each sum.
    weighted = xp.where(is_valid, xp.concatenate([planes, xp.ones_like(planes[..., :1, :, :])], -3), 0)
    sums = box_sums(weighted, INPAINT_SIDE)
    for step in INPAINT_STEPS:
        sums = xp.where(sums[..., -1:, :, :] > 0, sums, box_sums(sums, side=3, step=step))
    sums = xp.where(sums[..., -1:, :, :] > 0, sums, weighted.sum((-2, -1))[..., None, None])
    counts = sums[..., -1:, :, :].clip(1, None)  # a plane without any valid pixel has a count of 0
    return xp.where(is_valid, planes, sums[..., :-1, :, :] / counts)


def mean_of_valid(exposures: Iterable[tuple[Array, Array | float]]) -> Array:
    """Return the weighted mean of (image, weight) pairs. Each pixel leaves out the images that are not finite there.

    It is NaN where no image is finite.
    """
    total: Any = 0.0
    weights: Any = 0.0
    for values, weight in exposures:
        is_valid = np.isfinite(values)
        total = total + np.where(is_valid, values, 0) * weight
        weights = weights + is_valid * weight
    return np.where(weights > 0, total / np.where(weights > 0, weights, 1), np.nan)


def mask_invalid(planes: Array) -> Array:
    """Return planes of (..., component, y, x) with NaN in place of their invalid pixels."""
    return np.where(find_invalid(planes)[..., None, :, :], np.nan, planes)
