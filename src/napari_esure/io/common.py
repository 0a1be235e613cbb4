"""What the readers and writers share."""

from __future__ import annotations

import functools
import importlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np

from napari_esure.data.lazy import LazyArray
from napari_esure.data.stack import Array, Key, Sliceable, Stack, Writable
from napari_esure.errors import InputError


@dataclass(frozen=True)
class Entry:
    """One of the images in a file."""

    name: str
    shape: tuple[int, ...]
    load: Callable[[], Stack]
    in_this_file: bool = True  # not so for the other images of a set of files


def known_axes(names: Sequence[str]) -> str:
    return "".join(name if name in tuple("TZCYXS") else "Q" for name in names)


def optional(module: str) -> ModuleType:
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise InputError(f"This needs the package {module}. Install it with: pip install {module}") from error


@functools.lru_cache(4)
def _decoded(load: Callable[[Path, Any], Array], path: Path, part: Any, modified: int) -> Array:
    return load(path, part)


def read_whole(
    load: Callable[[Path, Any], Array], path: Path, part: Any, shape: Sequence[int], dtype: Any
) -> LazyArray:
    """An array that is decoded when it is read. Only the last few are kept, so a folder of them fits in memory."""
    modified = path.stat().st_mtime_ns
    return LazyArray(tuple(map(int, shape)), dtype, lambda key: _decoded(load, path, part, modified)[key].copy())


def without_singletons(data: Sliceable, axes: str) -> tuple[Sliceable, str]:
    kept = [size > 1 or axis in "YX" for axis, size in zip(axes, data.shape, strict=True)]

    def read(key: Key) -> Any:
        parts = iter(key)
        return data[tuple(next(parts) if keep else 0 for keep in kept)]

    shape = tuple(int(size) for size, keep in zip(data.shape, kept, strict=True) if keep)
    return LazyArray(shape, data.dtype, read), "".join(axis for axis, keep in zip(axes, kept, strict=True) if keep)


@dataclass(frozen=True)
class Reordered:
    """Writes to a target whose axes are the stack's in another order."""

    target: Writable
    order: Sequence[int]

    def __setitem__(self, key: Key, block: Array) -> None:
        sliced = [axis for axis in self.order if isinstance(key[axis], slice)]
        self.target[tuple(key[axis] for axis in self.order)] = block.transpose(np.argsort(np.argsort(sliced)))
