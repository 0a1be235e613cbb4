"""MRC, of electron microscopy."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from napari_esure.data.stack import Stack, Writable
from napari_esure.io.common import Entry, Reordered, optional
from napari_esure.io.raw import RawArray

ANGSTROM = 1e-4  # micrometres
TYPES = (np.int8, np.int16, np.uint16, np.float32, np.complex64)


def _raw(path: Path, file: Any) -> RawArray:
    return RawArray(path, file.header.nbytes + int(file.header.nsymbt), file.data.shape, file.data.dtype)


def entries(path: Path) -> list[Entry]:
    with optional("mrcfile").mmap(path, permissive=True) as file:  # many programs bend the header's rules
        if file.data is None:
            raise ValueError("its header does not match its size")
        data, header = _raw(path, file), file.header
        stored = "".join({1: "X", 2: "Y", 3: "Z"}.get(int(header[key]), "?") for key in ("maps", "mapr", "mapc"))
        axes = stored if len(data.shape) > 2 and sorted(stored) == list("XYZ") else "ZYX"
        axes = ("Q" + axes)[-len(data.shape) :]
        scale = {axis: float(file.voxel_size[axis.lower()]) * ANGSTROM for axis in "XYZ"}
        extras = {"mrc": {key: header[key].copy() for key in ("origin", "nxstart", "nystart", "nzstart", "ispg")}}
    return [Entry("", data.shape, lambda: Stack(data, axes, scale, name=path.name, extras=extras))]


def obstacle(like: Stack, dtype: np.dtype[Any]) -> str | None:
    if len(like.axes) > 3 or set(like.axes) & set("CS") or dtype not in TYPES:
        return f"MRC holds one channel in up to three dimensions, and the result is {like.axes} of {dtype}"
    return None


@contextmanager
def create(path: Path, like: Stack, dtype: np.dtype[Any], record: str) -> Iterator[Writable]:
    mrcfile, original = optional("mrcfile"), like.extras.get("mrc")
    order = sorted(range(len(like.axes)), key=lambda place: 0 if original else "YX".find(like.axes[place]))
    shape = tuple(like.shape[place] for place in order)
    with mrcfile.new_mmap(path, shape, mrcfile.utils.mode_from_dtype(dtype)) as file:
        for key, value in (original or {}).items():
            file.header[key] = value
        if original and sorted(like.axes) == list("XYZ"):
            file.header.maps, file.header.mapr, file.header.mapc = ("XYZ".index(axis) + 1 for axis in like.axes)
        file.voxel_size = tuple(like.scale.get(axis, 0) / ANGSTROM for axis in "XYZ")
        for start in range(0, min(len(record), 9 * 80), 80):
            file.add_label(record[start : start + 80])
        raw = _raw(path, file)
    yield Reordered(raw.allocated(), order)
