"""An array that is computed or read only where it is sliced."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from napari_esure.data.array_types import Array, Key, Sliceable, Writable
from napari_esure.events import Task


@dataclass(frozen=True)
class LazyArray:
    """`read` is given an integer or a slice for every axis.

    `fill` stores the whole array, where there is a quicker way than reading it part by part.
    """

    shape: tuple[int, ...]
    dtype: Any
    read: Callable[[Key], Any]
    fill: Callable[[Writable], Task[None]] | None = None

    @property
    def ndim(self) -> int:
        return len(self.shape)

    def __getitem__(self, key: Any) -> Array:
        key = key if isinstance(key, tuple) else (key,)
        gap = next((place for place, part in enumerate(key) if part is ...), len(key))
        before, after = key[:gap], key[gap + 1 :]
        return np.asarray(self.read(before + (slice(None),) * (self.ndim - len(before) - len(after)) + after))

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        return np.asarray(self[...], dtype)


def as_complex(parts: Sliceable, place: int, nodata: float | None = None) -> LazyArray:
    """From the real and imaginary parts along an axis. A value is missing if both have the mark for no data."""
    place, dtype = place % len(parts.shape), np.result_type(parts.dtype, np.complex64)

    def read(key: Key) -> Array:
        block = np.asarray(parts[(*key[:place], slice(None), *key[place:])])
        real, imaginary = np.moveaxis(block, sum(isinstance(part, slice) for part in key[:place]), 0)
        joined = np.array(real, dtype)
        joined.imag = imaginary if nodata is None else np.where((real == nodata) & (imaginary == nodata), 0, imaginary)
        return joined

    return LazyArray(tuple(size for axis, size in enumerate(parts.shape) if axis != place), dtype, read)
