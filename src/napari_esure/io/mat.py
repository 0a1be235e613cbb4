"""MATLAB files."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import scipy.io

from napari_esure.io import hdf5
from napari_esure.io.common import Entry, check_fits


def entries(path: Path) -> list[Entry]:
    if scipy.io.matlab.matfile_version(path)[0] == 2:
        return hdf5.entries(path)
    sizes = {"double": 8, "single": 4, "int8": 1, "uint8": 1, "int16": 2, "uint16": 2}
    size = sum(int(np.prod(shape, dtype=float)) * sizes.get(kind, 8) for _, shape, kind in scipy.io.whosmat(path))
    check_fits(path.name, [max(size, path.stat().st_size)], 1)
    variables = scipy.io.loadmat(path)
    return hdf5.ranked([entry for name, value in variables.items() for entry in _arrays(name, value, path)])


def _arrays(name: str, value: Any, path: Path) -> Iterator[Entry]:
    if not isinstance(value, np.ndarray) or name.startswith("__"):
        return
    if value.dtype.names:
        for number, member in enumerate(value.ravel("F"), 1):
            for field in value.dtype.names:
                yield from _arrays(f"{name}{f'({number})' * (value.size > 1)}.{field}", member[field], path)
    elif value.dtype == object:
        for number, cell in enumerate(value.ravel("F"), 1):
            yield from _arrays(f"{name}{{{number}}}", cell, path)
    elif value.dtype.kind in "iufc" and value.size > 1:
        yield Entry(name, value.shape, partial(hdf5.matlab_stack, value, path))
