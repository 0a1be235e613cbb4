"""HDF5, and the MATLAB 7.3 files that are built on it."""

from __future__ import annotations

import math
import re
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from napari_esure.data.lazy import LazyArray
from napari_esure.data.stack import Array, Key, Stack
from napari_esure.io.common import Entry, known_axes, optional

_ABOUT_THE_IMAGE = re.compile(r"label|mask|seg|metadata", re.IGNORECASE)


def entries(path: Path) -> list[Entry]:
    found: list[Entry] = []
    _collect(optional("h5py").File(path, "r"), "", path, found, set())
    return ranked(found)


def ranked(found: list[Entry]) -> list[Entry]:
    """The likeliest image first: the largest that is not named as labels or metadata."""
    return sorted(found, key=lambda entry: (bool(_ABOUT_THE_IMAGE.search(entry.name)), -math.prod(entry.shape)))


def _collect(node: Any, name: str, path: Path, found: list[Entry], seen: set[Any]) -> None:
    h5py, matlab = optional("h5py"), path.suffix.lower() == ".mat"
    if node is None or node.id in seen:  # a broken link, or one that leads back
        return
    seen.add(node.id)
    if isinstance(node, h5py.Group):
        for key in node:
            if not key.startswith("#"):
                _collect(node.get(key), f"{name}{'.' if matlab else '/'}{key}".lstrip("./"), path, found, seen)
    elif not isinstance(node, h5py.Dataset) or node.ndim < 2:
        return
    elif matlab and h5py.check_ref_dtype(node.dtype):
        for number, reference in enumerate(node[()].flat, 1):
            _collect(node.file[reference], f"{name}{{{number}}}", path, found, seen)
    elif node.attrs.get("MATLAB_class") not in (b"char", b"logical") and (node.dtype.kind in "iufc" or _parts(node)):
        found.append(Entry(name, node.shape[:: -1 if matlab else 1], partial(_load, node, path, matlab)))


def _parts(dataset: Any) -> tuple[str, str] | None:
    names = dataset.dtype.names
    return names if names in (("real", "imag"), ("r", "i"), ("re", "im")) else None


def _load(dataset: Any, path: Path, matlab: bool) -> Stack:
    parts = _parts(dataset)
    dtype = np.result_type(dataset.dtype[0], np.complex64) if parts else dataset.dtype

    def read(key: Key) -> Array:
        block = dataset[key[::-1]].T if matlab else dataset[key]
        return np.asarray(block[parts[0]] + 1j * block[parts[1]] if parts else block, dtype)

    data = LazyArray(dataset.shape[:: -1 if matlab else 1], dtype, read)
    if matlab:
        return matlab_stack(data, path)
    axes, sizes = (
        known_axes([dimension.label.upper() for dimension in dataset.dims]),
        dataset.attrs.get("element_size_um", ()),
    )
    stated = axes if {"Y", "X"} <= set(axes) else "ZYX" if len(sizes) == dataset.ndim == 3 else None
    return Stack.of(data, stated, scale=dict(zip("XYZ", sizes[::-1], strict=False)), name=path.name)


def matlab_stack(data: Any, path: Path) -> Stack:
    """MATLAB keeps the plane first."""
    rest = "S" if data.shape[2:3] == (3,) and data.dtype == np.uint8 else ""
    return Stack(data, ("YX" + rest + "ZT" + "Q" * len(data.shape))[: len(data.shape)], name=path.name, guessed=True)
