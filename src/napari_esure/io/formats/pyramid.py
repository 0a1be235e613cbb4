"""The coarser levels of an image, from which a viewer can show a large plane at once."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from napari_esure.data.array_types import Array
from napari_esure.io.writing import CastingWriter

SMALLEST_SIDE = 512  # pixels; a plane of this size is quick to load whole


def levels(shape: tuple[int, ...]) -> Iterator[tuple[tuple[int, ...], Array]]:
    """From the full one down: the shape, and how many full pixels one spans along each axis. The plane is last."""
    factors = np.ones(len(shape), int)
    yield shape, factors
    while max(shape[-2:]) > SMALLEST_SIDE:
        step = np.array([1] * (len(shape) - 2) + [min(size, 2) for size in shape[-2:]])
        shape, factors = tuple((-(-np.array(shape) // step)).tolist()), factors * step
        yield shape, factors


def fill(coarse: Any, fine: Any, nodata: float | None) -> None:
    """A chunk of one Zarr array at a time, from four of the other."""
    target, (height, width) = CastingWriter(coarse, coarse.dtype, nodata), coarse.chunks[-2:]
    for *index, row, column in np.ndindex(coarse.cdata_shape):
        spans = (row * height, (row + 1) * height), (column * width, (column + 1) * width)
        block = fine[(*index, *(slice(2 * start, 2 * stop) for start, stop in spans))]
        target[(*index, *(slice(*span) for span in spans))] = _halved(block, nodata)


def _halved(plane: Array, nodata: float | None) -> Array:
    """The means of 2 × 2, over the pixels that are there and hold data."""
    odd = [(0, size % 2) for size in plane.shape]
    is_data = np.isfinite(plane) & (True if nodata is None else plane != nodata)
    quarters = np.pad(np.where(is_data, plane, 0) / np.float64(4), odd)  # whose sum cannot overflow
    total, share = (
        each[::2, ::2] + each[::2, 1::2] + each[1::2, ::2] + each[1::2, 1::2]
        for each in (quarters, np.pad(is_data / 4, odd))
    )
    return np.divide(total, share, out=np.full_like(total, np.nan if nodata is None else nodata), where=share > 0)
