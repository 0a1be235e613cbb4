"""Compute the pyramid of an OME-Zarr: ever coarser copies of the image, from which a viewer can show a large plane.

Each level has half the rows and half the columns of the one before. Axes outside the plane keep their length.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from napari_esure.data.array_types import Array
from napari_esure.io.writing import CastingWriter

MAX_COARSEST_SIDE = 512  # pixels; levels are added until the plane fits this, since it is then quick to load whole


class Level(NamedTuple):
    """A level's shape, and how many pixels of the full image one of its pixels covers along each axis."""

    shape: tuple[int, ...]
    factors: Array


def plan_levels(shape: tuple[int, ...]) -> Iterator[Level]:
    """Yield the levels of an image whose last two axes are its plane, from the full image to the coarsest."""
    factors = np.ones(len(shape), int)
    yield Level(shape, factors)
    while max(shape[-2:]) > MAX_COARSEST_SIDE:
        reduction = np.ones(len(shape), int)
        reduction[-2:] = np.minimum(shape[-2:], 2)  # a single row or column is not halved
        rounded_up = (np.array(shape) + reduction - 1) // reduction
        shape = tuple(rounded_up.tolist())
        factors = factors * reduction
        yield Level(shape, factors)


def fill_level(coarse: Any, fine: Any, nodata: float | None) -> None:
    """Fill one Zarr array by downsampling another, a chunk at a time. `nodata` is the value of missing pixels."""
    # This writer converts the means, which are floats, to the array's type.
    target = CastingWriter(coarse, coarse.dtype, nodata)
    height, width = coarse.chunks[-2:]
    for *plane_index, chunk_row, chunk_column in np.ndindex(coarse.cdata_shape):
        top = chunk_row * height
        left = chunk_column * width
        block = fine[(*plane_index, slice(2 * top, 2 * (top + height)), slice(2 * left, 2 * (left + width)))]
        target[(*plane_index, slice(top, top + height), slice(left, left + width))] = _downsample(block, nodata)


def _downsample(plane: Array, nodata: float | None) -> Array:
    """Return the mean of the valid pixels in each square of 2 × 2. A valid pixel is finite, and is not `nodata`.

    A square without a valid pixel gets `nodata`, or NaN if that is None.
    """
    is_valid = np.isfinite(plane)
    if nodata is not None:
        is_valid &= plane != nodata
    total = _bin_2x2(np.where(is_valid, plane, 0) / np.float64(4))  # divided first, so it cannot overflow
    valid_fraction = _bin_2x2(is_valid / 4)
    means = np.full_like(total, np.nan if nodata is None else nodata)
    return np.divide(total, valid_fraction, out=means, where=valid_fraction > 0)


def _bin_2x2(plane: Array) -> Array:
    """Return the sum over each square of 2 × 2 pixels. A side of odd length is padded with zeros."""
    even = np.pad(plane, [(0, size % 2) for size in plane.shape])
    return even[::2, ::2] + even[::2, 1::2] + even[1::2, ::2] + even[1::2, 1::2]
