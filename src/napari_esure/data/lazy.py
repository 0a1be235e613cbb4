"""An array that is computed or read only where it is sliced."""

from __future__ import annotations

import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from napari_esure.data.stack import Array, Key


@dataclass(frozen=True)
class LazyArray:
    """`read` is given an integer or a slice for every axis."""

    shape: tuple[int, ...]
    dtype: Any
    read: Callable[[Key], Any]

    @property
    def ndim(self) -> int:
        return len(self.shape)

    def __getitem__(self, key: Any) -> Array:
        key = key if isinstance(key, tuple) else (key,)
        return np.asarray(self.read(key + (slice(None),) * (self.ndim - len(key))))


def one_at_a_time(data: LazyArray) -> LazyArray:
    """For libraries that are not thread-safe: napari reads a layer while a worker does."""
    lock = threading.Lock()

    def read(key: Key) -> Any:
        with lock:
            return data.read(key)

    return LazyArray(data.shape, data.dtype, read)


def stacked(lead: tuple[int, ...], shape: tuple[int, ...], dtype: Any, read: Callable[[int, Key], Any]) -> LazyArray:
    """Arrays of one shape, laid out along leading axes. `read` slices the one with a given number."""
    numbers = np.arange(np.prod(lead, dtype=int)).reshape(lead)

    def read_all(key: Key) -> Array:
        chosen = np.asarray(numbers[key[: len(lead)]])
        parts = np.array([read(int(number), key[len(lead) :]) for number in chosen.flat], dtype)
        return parts.reshape(chosen.shape + parts.shape[1:])

    return LazyArray(lead + shape, dtype, read_all)


def enclosing(
    shape: tuple[int, ...], key: Key, margins: Sequence[int]
) -> tuple[tuple[slice, ...], Callable[[Array], Array]]:
    """The box around a key, with a margin along each axis; and the function that cuts the key from that box."""
    wanted = [np.arange(size)[part] for size, part in zip(shape, key, strict=True)]
    box = tuple(
        slice(max(int(np.min(at)) - margin, 0), min(int(np.max(at)) + 1 + margin, size)) if np.size(at) else slice(0, 1)
        for at, margin, size in zip(wanted, margins, shape, strict=True)
    )

    def cut(block: Array) -> Array:
        for axis in reversed(range(len(shape))):
            block = block.take(wanted[axis] - box[axis].start, axis)
        return block

    return box, cut
