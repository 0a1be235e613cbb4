"""What the readers and writers share."""

from __future__ import annotations

import functools
import importlib
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np
import psutil

from napari_esure.data.lazy import LazyArray
from napari_esure.data.stack import Array, Key, Sliceable, Stack, Writable
from napari_esure.errors import InputError

MOST_READ_WHOLE = 4 * 2**30  # bytes

_MICROMETRES = {
    ("m", "meter", "metre"): 1e6,
    ("cm", "centimeter"): 1e4,
    ("mm", "millimeter"): 1e3,
    ("um", "µm", "μm", "\\u00b5m", "micron", "microns", "micrometer", "micrometre"): 1.0,
    ("nm", "nanometer"): 1e-3,
    ("å", "\\u00c5", "a", "angstrom"): 1e-4,
    ("pm", "picometer"): 1e-6,
}
_SECONDS = {
    ("h", "hr", "hour", "hours"): 3600.0,
    ("min", "minute", "minutes"): 60.0,
    ("s", "sec", "second", "seconds"): 1.0,
    ("ms", "msec", "millisecond"): 1e-3,
    ("us", "µs", "μs", "microsecond"): 1e-6,
    ("ns", "nanosecond"): 1e-9,
}


@dataclass(frozen=True)
class Entry:
    """One of the images in a file."""

    name: str
    shape: tuple[int, ...]
    load: Callable[[], Stack]
    in_this_file: bool = True  # not so for the other images of a set of files


def step(axis: str, value: Any, unit: str | None) -> float:
    """A step in seconds or micrometres; 0, which a Stack drops, if it is not calibrated."""
    table = _SECONDS if axis == "T" else _MICROMETRES
    factor = next((factor for names, factor in table.items() if str(unit).lower() in names), 0.0)
    return float(value or 0) * factor


def known_axes(names: Sequence[str]) -> str:
    return "".join(name if name in tuple("TZCYXS") else "Q" for name in names)


def optional(module: str) -> ModuleType:
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise InputError(f"This needs the package {module}. Install it with: pip install {module}") from error


def check_fits(what: str, shape: Sequence[int], itemsize: int) -> None:
    size, limit = math.prod(map(int, shape)) * itemsize, min(MOST_READ_WHOLE, psutil.virtual_memory().available // 2)
    if size > limit:
        raise InputError(
            f"{what} can only be read whole, and needs {size / 2**30:.1f} GiB; the limit here is "
            f"{limit / 2**30:.1f} GiB. Save it as tiled or uncompressed TIFF, OME-Zarr, HDF5 or NPY."
        )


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
