"""What the readers and writers share."""

import functools
import importlib
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from types import ModuleType
from typing import Any, Final

import numpy as np

from napari_esure.data.array_types import Array, Key, Sliceable, Writable
from napari_esure.data.lazy_array import LazyArray
from napari_esure.data.stack import Stack
from napari_esure.errors import InputError

OWN_KEY = "napari_esure"  # under which a header holds what its format has no place for
ANONYMOUS_NAME: Final = "anonymous_name"  # a key of `Stack.extras`


@dataclass(frozen=True)
class Entry:
    """One of the images in a file."""

    name: str
    shape: tuple[int, ...]
    load: Callable[[], Stack]
    in_this_file: bool = True  # not so for the other images of a set of files
    details: str = ""  # what tells it from others of the same name


def known_axes(names: Sequence[str]) -> str:
    return "".join(name if name in tuple("TZCYXS") else "Q" for name in names)


def to_number(text: str | None) -> float:
    """Read a figure of a header, which is NaN if it is absent or is no number."""
    try:
        return float(text or "nan")
    except ValueError:
        return math.nan


def with_anonymous_name(stack: Stack, name: str) -> Stack:
    """Name a stack whose file may be named after a patient. Its name goes into the record of each result."""
    return replace(stack, name=name, extras={**stack.extras, ANONYMOUS_NAME: name})


def import_optional(module: str) -> ModuleType:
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


def rescaled_type(stored: np.dtype[Any], slope: float, intercept: float) -> np.dtype[Any]:
    """Single precision, if it still tells the stored values well apart: it has 24 bits, and they take 16."""
    return np.result_type(stored, np.float32 if abs(intercept) <= 2**16 * abs(slope) else np.float64)


def reshape_lazily(data: Sliceable, shape: tuple[int, ...]) -> LazyArray:
    """With axes of length 1 added or taken away."""
    if [size for size in shape if size > 1] != [size for size in data.shape if size > 1]:
        raise ValueError(f"its pages of shape {data.shape} do not make {shape}")

    def read(key: Key) -> Array:
        parts = (part for part, size in zip(key, shape, strict=True) if size > 1)
        block = data[tuple(next(parts) if size > 1 else 0 for size in data.shape)]
        return np.reshape(block, np.broadcast_to(False, shape)[key].shape)

    return LazyArray(shape, data.dtype, read)


def without_singletons(data: Sliceable, axes: str) -> tuple[Sliceable, str]:
    kept = [(axis, int(size)) for axis, size in zip(axes, data.shape, strict=True) if size > 1 or axis in "YX"]
    return reshape_lazily(data, tuple(size for _, size in kept)), "".join(axis for axis, _ in kept)


@dataclass(frozen=True)
class Reordered:
    """Writes to a target whose axes are the stack's in another order."""

    target: Writable
    order: Sequence[int]

    def __setitem__(self, key: Key, block: Array) -> None:
        sliced = [axis for axis in self.order if isinstance(key[axis], slice)]
        self.target[tuple(key[axis] for axis in self.order)] = block.transpose(np.argsort(np.argsort(sliced)))
