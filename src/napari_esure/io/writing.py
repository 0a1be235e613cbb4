"""Writing a stack to a file, block by block, in the format that the file's suffix names.

`write_stack` is the public function. The front ends use `save_stack`, which is a task: a generator that yields
progress events while it works. An `Output` is a file name that `guard.py` has checked and reserved. Throughout, `like`
is the stack whose shape, axes and metadata the new file is to have.
"""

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

COPY_TILE_SIDE = 2048  # pixels; a larger plane is copied in tiles, so that each takes only some megabytes


def explain_unsupported(path: Path, like: Stack, dtype: np.dtype[Any]) -> str | None:
    """Return the reason why the path's format cannot hold such a stack in this type, or None if it can."""
    writer = registry.find_writer(path)
    if writer is None:
        return "the formats that can be written are .tif, .ome.tif, .ome.zarr, .npy, .mrc, .nii, .nii.gz and .png"
    explain = getattr(writer, "explain_unsupported", None)  # a format that holds any stack has no such function
    return explain(like, dtype) if explain else None


def check_format(path: Path, like: Stack, dtype: np.dtype[Any]) -> None:
    """Raise an InputError if the path's format cannot hold such a stack in this type."""
    if reason := explain_unsupported(path, like, dtype):
        raise InputError(f"{path} cannot be written: {reason}. A .tif holds any result.")


@dataclass(frozen=True)
class CastingWriter:
    """A writer that converts each block to the file's type. Integers are rounded and clipped, and never wrap around.

    Attributes
    ----------
    target : Writable
        The array in the file.
    dtype : numpy.dtype
        The type of `target`.
    nodata : float or None
        The value that marks a missing pixel. A valid pixel that would round to it gets the next integer instead.
    """

    target: Writable
    dtype: np.dtype[Any]
    nodata: float | None = None

    def __setitem__(self, key: Key, block: Array) -> None:
        if self.dtype.kind in "iu" and block.dtype != self.dtype:
            block = self._round_and_clip(block.astype(float))
        self.target[key] = block.astype(self.dtype, copy=False)

    def _round_and_clip(self, values: Array) -> Array:
        limits = np.iinfo(self.dtype)
        # As a float, the maximum of a 64-bit integer rounds up and out of the type's range, so take the float below it.
        maximum = np.nextafter(float(limits.max), 0) if self.dtype.itemsize == 8 else limits.max
        rounded: Array = np.clip(np.rint(values), limits.min, maximum)
        nodata = self.nodata
        if nodata is None:
            return rounded
        became_nodata = (rounded == nodata) & (values != nodata)
        # Step towards the unrounded value, unless that would leave the type's range.
        goes_up = (nodata == limits.min) | ((values > nodata) & (nodata != limits.max))
        nearest_valid = np.where(goes_up, nodata + 1.0, nodata - 1.0)
        return np.where(became_nodata, nearest_valid, rounded)


@contextmanager
def create_output(output: Output, like: Stack, dtype: np.dtype[Any]) -> Iterator[Writable]:
    """Create a file with the axes and calibration of `like`, and yield its array to be filled block by block.

    The file gets its name only when the ``with`` block ends without an error.
    """
    check_format(output.path, like, dtype)
    writer = registry.find_writer(output.path)
    record = like.extras.get("record", "")  # JSON that says how a result was made
    with output.write_atomically() as temporary, writer.create(temporary, like, dtype, record) as target:
        yield CastingWriter(target, dtype, like.extras.get("nodata"))


def write_stack(path: str | os.PathLike[str], stack: Stack) -> None:
    """Save a stack, a block at a time. An existing file is replaced, unless the stack is read or computed from it.

    Parameters
    ----------
    path : path
        Its suffix names the format: .tif, .ome.tif, .ome.zarr, .npy, .mrc, .nii, .nii.gz or .png.
    stack : Stack
        The image, whose axes and calibration are saved too. Its ``extras["record"]``, in which a result says how it was
        made, goes into the file's header.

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
    """Write a stack to a granted file name, in `dtype` or else in its own type, and yield the progress."""
    if dtype is None:
        dtype = stack.dtype
    with create_output(output, stack, dtype) as target:
        yield from _copy_pixels(stack, target)


def load_into_memory(stack: Stack) -> Task[Stack]:
    """Read or compute all the pixels of a stack, yield the progress, and return the stack with a NumPy array."""
    data = np.empty(stack.shape, stack.dtype)
    yield from _copy_pixels(stack, data)
    return replace(stack, data=data)


def _copy_pixels(stack: Stack, target: Writable) -> Task[None]:
    """Copy a stack into `target`, one tile of one plane at a time."""
    if isinstance(stack.data, LazyArray) and stack.data.fill is not None:
        # A stack that is computed as it is read, such as a denoised one, may have a `fill` function. It writes all the
        # pixels faster than reading them tile by tile would.
        yield from stack.data.fill(target)
        return
    plane_counts = [1 if axis in "YXS" else size for axis, size in zip(stack.axes, stack.shape, strict=True)]
    tiles = cut_boxes((stack.size("Y"), stack.size("X")), COPY_TILE_SIDE)
    for plane_number, plane_index in enumerate(np.ndindex(*plane_counts)):
        for tile_number, (rows, columns) in enumerate(tiles):
            planes_done = plane_number + tile_number / len(tiles)
            yield Progress("Writing", planes_done / math.prod(plane_counts))
            within_plane = {"Y": rows, "X": columns, "S": slice(None)}
            key = tuple(within_plane.get(axis, index) for axis, index in zip(stack.axes, plane_index, strict=True))
            target[key] = stack.read(key)
