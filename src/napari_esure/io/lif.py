"""Leica LIF."""

from __future__ import annotations

import weakref
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from napari_esure.data.lazy import one_at_a_time, stacked
from napari_esure.data.stack import Key, Stack
from napari_esure.io.common import Entry, known_axes, optional


def entries(path: Path) -> list[Entry]:
    with optional("liffile").LifFile(path) as file:
        return [Entry(image.name, image.shape, partial(_load, path, n)) for n, image in enumerate(file.images)]


def _load(path: Path, number: int) -> Stack:
    file = optional("liffile").LifFile(path)
    image = file.images[number]
    dims, shape, dtype = image.dims, image.shape, image.dtype
    steps = {axis: abs(at[1] - at[0]) for axis, at in image.coords.items() if axis in "TZYX" and len(at) > 1}
    lead = len(dims) - 2 - (dims[-1] == "S")

    def read(frame: int, key: Key) -> Any:
        place = dict(zip(dims, map(int, np.unravel_index(frame, shape[:lead])), strict=False))
        return image.frame(**place)[key]

    data = one_at_a_time(stacked(shape[:lead], shape[lead:], dtype, read))
    weakref.finalize(data, file.close)
    scale = {axis: size * (1 if axis == "T" else 1e6) for axis, size in steps.items()}
    return Stack(data, known_axes(dims), scale, name=path.name)
