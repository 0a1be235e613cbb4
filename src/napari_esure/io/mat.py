"""MATLAB files."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import scipy.io

from napari_esure.data.stack import Array
from napari_esure.io import hdf5
from napari_esure.io.common import Entry, read_whole
from napari_esure.io.limits import check_fits


def entries(path: Path) -> list[Entry]:
    if scipy.io.matlab.matfile_version(path)[0] == 2:
        return hdf5.entries(path)
    sizes = {"double": 8, "single": 4, "int8": 1, "uint8": 1, "int16": 2, "uint16": 2}
    size = sum(int(np.prod(shape, dtype=float)) * sizes.get(kind, 8) for _, shape, kind in scipy.io.whosmat(path))
    check_fits(path.name, [max(size, path.stat().st_size)], 1)
    found = [(name, read_whole(_pixels, path, name, array.shape, array.dtype)) for name, array in _variables(path)]
    return hdf5.ranked([Entry(name, data.shape, partial(hdf5.matlab_stack, data, path)) for name, data in found])


def _variables(path: Path) -> Iterator[tuple[str, Array]]:
    return (found for name, value in scipy.io.loadmat(path).items() for found in _arrays(name, value))


def _pixels(path: Path, name: str) -> Array:
    return dict(_variables(path))[name]


def _arrays(name: str, value: Any) -> Iterator[tuple[str, Array]]:
    if not isinstance(value, np.ndarray) or name.startswith("__"):
        return
    if value.dtype.names:
        for number, member in enumerate(value.ravel("F"), 1):
            for field in value.dtype.names:
                yield from _arrays(f"{name}{f'({number})' * (value.size > 1)}.{field}", member[field])
    elif value.dtype == object:
        for number, cell in enumerate(value.ravel("F"), 1):
            yield from _arrays(f"{name}{{{number}}}", cell)
    elif value.dtype.kind in "iufc" and value.size > 1:
        yield name, value
