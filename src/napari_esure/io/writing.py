"""Writing stacks, in the format that a suffix names."""

import math
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from napari_esure.data.array_types import Array, Key, Writable
from napari_esure.data.boxes import cut_boxes
from napari_esure.data.lazy_array import LazyArray
from napari_esure.data.stack import Stack
from napari_esure.errors import InputError
from napari_esure.events import Progress, Task, run_task
from napari_esure.io import registry
from napari_esure.io.guard import Guard, Output

COPIED_SIDE = 2048  # pixels; a block of some megabytes


def explain_unsupported(path: Path, like: Stack, dtype: np.dtype[Any]) -> str | None:
    """Why the path's format cannot hold the result, if it cannot."""
    if registry.writer_of(path) is None:
        return "the formats that can be written are .tif, .ome.tif, .ome.zarr, .npy, .mrc, .nii, .nii.gz and .png"
    check = getattr(registry.writer_of(path), "explain_unsupported", None)
    return check(like, dtype) if check else None


def check_format(path: Path, like: Stack, dtype: np.dtype[Any]) -> None:
    if reason := explain_unsupported(path, like, dtype):
        raise InputError(f"{path} cannot be written: {reason}. A .tif holds any result.")


@dataclass(frozen=True)
class CastingWriter:
    """Integers are rounded and clipped, never wrapped; and no measurement becomes the mark for no data."""

    target: Writable
    dtype: np.dtype[Any]
    nodata: float | None = None

    def __setitem__(self, key: Key, block: Array) -> None:
        if self.dtype.kind in "iu" and block.dtype != self.dtype:
            limits, exact = np.iinfo(self.dtype), block.astype(float)
            top = np.nextafter(float(limits.max), 0) if self.dtype.itemsize == 8 else limits.max
            block = np.clip(np.rint(exact), limits.min, top)
            if (mark := self.nodata) is not None:
                upwards = (mark == limits.min) | ((exact > mark) & (mark != limits.max))
                block = np.where((block == mark) & (exact != mark), np.where(upwards, mark + 1.0, mark - 1.0), block)
        self.target[key] = block.astype(self.dtype, copy=False)


@contextmanager
def create_output(output: Output, like: Stack, dtype: np.dtype[Any]) -> Iterator[Writable]:
    """A new file with the axes and calibration of `like`, to be filled block by block."""
    check_format(output.path, like, dtype)
    create = registry.writer_of(output.path).create
    with output.whole_or_absent() as temporary, create(temporary, like, dtype, like.extras.get("record", "")) as target:
        yield CastingWriter(target, dtype, like.extras.get("nodata"))


def write_stack(path: str | os.PathLike[str], stack: Stack) -> None:
    """Save a stack, a block at a time. An existing file is replaced, unless the stack is read or computed from it.

    Parameters
    ----------
    path : path
        Its suffix names the format: .tif, .ome.tif, .ome.zarr, .npy, .mrc, .nii, .nii.gz or .png.
    stack : Stack
        With the axes and calibration to keep. Its ``extras["record"]``, in which a result says how it was made, goes
        into the file's header.

    Examples
    --------
    >>> import numpy as np, tempfile, napari_esure as ne
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     ne.write_stack(f"{folder}/movie.tif", ne.Stack(np.ones((5, 8, 8), "uint16"), "TYX", {"T": 0.5}))
    ...     ne.open_stack(f"{folder}/movie.tif").scale
    {'T': 0.5}
    """
    output = Guard(stack.inputs, overwrite=True).claim(Path(path))
    run_task(save_stack(output, stack))


def save_stack(output: Output, stack: Stack, dtype: np.dtype[Any] | None = None) -> Task[None]:
    with create_output(output, stack, stack.dtype if dtype is None else dtype) as target:
        yield from copying(stack, target)


def load_into_memory(stack: Stack) -> Task[Stack]:
    yield from copying(stack, data := np.empty(stack.shape, stack.dtype))
    return replace(stack, data=data)


def copying(stack: Stack, target: Writable) -> Task[None]:
    if isinstance(stack.data, LazyArray) and stack.data.fill is not None:
        yield from stack.data.fill(target)
        return
    sizes = [size if axis not in "YXS" else 1 for axis, size in zip(stack.axes, stack.shape, strict=True)]
    tiles = cut_boxes((stack.size("Y"), stack.size("X")), COPIED_SIDE)
    for number, index in enumerate(np.ndindex(*sizes)):
        for tile, (y, x) in enumerate(tiles):
            yield Progress("Writing", (number + tile / len(tiles)) / math.prod(sizes))
            whole = {"Y": y, "X": x, "S": slice(None)}
            key = tuple(whole.get(axis, place) for axis, place in zip(stack.axes, index, strict=True))
            target[key] = stack.read(key)
