"""NumPy's own format, which holds no axes and no calibration."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from napari_esure.data.stack import Stack, Writable
from napari_esure.io.common import Entry
from napari_esure.io.raw import RawArray


def _raw(path: Path, mapped: np.memmap[Any, Any]) -> RawArray:
    return RawArray(path, mapped.offset, mapped.shape, mapped.dtype, "C" if mapped.flags.c_contiguous else "F")


def entries(path: Path) -> list[Entry]:
    data = _raw(path, np.lib.format.open_memmap(path, "r"))
    return [Entry("", data.shape, lambda: Stack.of(data, name=path.name))]


@contextmanager
def create(path: Path, like: Stack, dtype: np.dtype[Any], record: str) -> Iterator[Writable]:
    yield _raw(path, np.lib.format.open_memmap(path, "w+", dtype, like.shape)).allocated()
