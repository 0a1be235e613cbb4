"""An array that is computed or read only where it is sliced.

File readers return their pixels in this form, and so does a denoiser whose result is too large for memory.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from napari_esure.data.array_types import Array, Key, Sliceable, Writable
from napari_esure.events import Task


@dataclass(frozen=True)
class LazyArray:
    """An array whose values come from a function. It supports integers, slices and an ellipsis as indices.

    Attributes
    ----------
    shape, dtype
        As for a NumPy array.
    read : callable
        Given an integer or a slice for every axis, it returns those values.
    fill : callable, optional
        Given a writable array, it returns a task (a generator of progress events) that writes all the values into that
        array. It is given only where that is quicker than reading the values part by part, and writers then use it in
        place of `read`.
    """

    shape: tuple[int, ...]
    dtype: Any
    read: Callable[[Key], Any]
    fill: Callable[[Writable], Task[None]] | None = None

    @property
    def ndim(self) -> int:
        return len(self.shape)

    def __getitem__(self, key: Any) -> Array:
        if not isinstance(key, tuple):
            key = (key,)
        # Whole slices take the place of an ellipsis. A key without one has them added at its end.
        ellipsis_position = next((position for position, part in enumerate(key) if part is ...), len(key))
        before = key[:ellipsis_position]
        after = key[ellipsis_position + 1 :]
        whole_axes = (slice(None),) * (self.ndim - len(before) - len(after))
        return np.asarray(self.read(before + whole_axes + after))

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        return np.asarray(self[...], dtype)


def as_complex(parts: Sliceable, axis: int, nodata: float | None = None) -> LazyArray:
    """View an array that has real and imaginary parts along one axis as a complex array without that axis.

    A value whose two parts both equal `nodata` is missing. It becomes ``nodata + 0j``, which still equals `nodata`.
    """
    axis %= len(parts.shape)
    dtype = np.result_type(parts.dtype, np.complex64)

    def read(key: Key) -> Array:
        values = np.asarray(parts[(*key[:axis], slice(None), *key[axis:])])
        axis_in_values = sum(isinstance(part, slice) for part in key[:axis])  # integers have removed their axes
        real, imaginary = np.moveaxis(values, axis_in_values, 0)
        if nodata is not None:
            imaginary = np.where((real == nodata) & (imaginary == nodata), 0, imaginary)
        joined = np.array(real, dtype)
        joined.imag = imaginary
        return joined

    shape = tuple(size for position, size in enumerate(parts.shape) if position != axis)
    return LazyArray(shape, dtype, read)
