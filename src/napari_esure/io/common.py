"""Types and helpers that the modules of several file formats share.

A format's module lists the images of a file as `Entry` objects, each of which loads a `Stack`: an array with a letter
for each axis (T, Z, C, Y, X; S for the samples of a colour pixel; Q for anything else). Pixels are read lazily, that is
only where the array is sliced. A key is such a slicing, with an integer or a slice for every axis.
"""

import enum
import functools
import importlib
import math
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from types import ModuleType
from typing import Any, Final, NamedTuple

import numpy as np

from napari_esure.data.array_types import Array, Key, Sliceable, Writable
from napari_esure.data.lazy_array import LazyArray
from napari_esure.data.stack import Stack
from napari_esure.errors import InputError

# The key under which a written header holds metadata that its format has no field for.
OWN_METADATA_KEY = "napari_esure"
ANONYMOUS_NAME_KEY: Final = "anonymous_name"  # the key of `Stack.extras` for a name that cannot identify a patient
MAX_CACHED_ARRAYS = 4  # decoded arrays that stay in memory; more would save decoding, and cost memory
# The largest intercept with which rescaled values are read as float32, in units of the slope. A 16-bit value plus such
# an offset takes 17 of float32's 24 bits. The margin is a judgement: a smaller limit reads more files as float64.
MAX_FLOAT32_OFFSET = 2**16


class Role(enum.Enum):
    """What one of a file's images is to the experiment, which decides whether a batch takes it."""

    POSITION = enum.auto()  # a scene, a series or a field, which is taken unasked
    ALTERNATIVE = enum.auto()  # an image that may be something else, such as a reference, so only --image all takes it
    ACCESSORY = enum.auto()  # a thumbnail, a mask or the like, which is taken only by its name


@dataclass(frozen=True)
class Entry:
    """One of the images in a file, described well enough for the user to choose it before it is loaded.

    Attributes
    ----------
    name : str
        Its name in the file, which may be empty.
    shape : tuple of int
        The shape to show in a list of the file's images.
    load : callable
        Returns the image as a stack.
    in_this_file : bool
        False if the file belongs to a set, and this image's pixels are all in other files of the set.
    details : str
        Text that tells the image from other images of the same name.
    role : Role
        Whether it is one of the file's positions.
    subfolder : str
        In a Zarr folder of several images, the folder that holds this one.
    """

    name: str
    shape: tuple[int, ...]
    load: Callable[[], Stack]
    in_this_file: bool = True
    details: str = ""
    role: Role = Role.POSITION
    subfolder: str = ""


class Part(NamedTuple):
    """A file of one image, which is to be gathered with others into one file.

    Attributes
    ----------
    path : Path
        The file, which has the format of the one that it is gathered into.
    name : str
        The name of its position.
    address : str
        The value of --image that is to find it in the gathered file.
    """

    path: Path
    name: str
    address: str


def assign_array_roles(entries: Sequence[Entry]) -> list[Entry]:
    """Give roles to the arrays of a format that has no notion of positions. The first is the file's main image.

    Another array is a position if it has a like shape, and a name that differs only in its numbers, as "pos2/raw" does
    from "pos1/raw". Stacks may differ in the length of one axis, whereas the levels of a pyramid differ in more.
    """

    def choose_role(entry: Entry) -> Role:
        main = entries[0]
        if entry.role is Role.ACCESSORY or len(entry.shape) != len(main.shape):
            return Role.ACCESSORY
        max_differences = 1 if len(main.shape) > 2 else 0
        if np.count_nonzero(np.subtract(entry.shape, main.shape)) > max_differences:
            return Role.ACCESSORY
        is_named_alike = re.sub(r"\d+", "#", entry.name) == re.sub(r"\d+", "#", main.name)
        return Role.POSITION if is_named_alike else Role.ALTERNATIVE

    return [replace(entry, role=choose_role(entry)) for entry in entries]


def to_stack_axes(names: Sequence[str]) -> str:
    """Return a stack's letters for a library's axis names. Any name but T, Z, C, Y, X and S becomes Q."""
    return "".join(name if name in tuple("TZCYXS") else "Q" for name in names)


def to_number(text: str | None) -> float:
    """Convert a header's text to a number, which is NaN if the text is absent or is no number."""
    try:
        return float(text or "nan")
    except ValueError:
        return math.nan


def with_anonymous_name(stack: Stack, name: str) -> Stack:
    """Rename a stack whose file may be named after a patient, since a stack's name is saved in its results."""
    return replace(stack, name=name, extras={**stack.extras, ANONYMOUS_NAME_KEY: name})


def import_optional(module: str) -> ModuleType:
    """Import an optional dependency, or raise an InputError that says how to install it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise InputError(f"This needs the package {module}. Install it with: pip install {module}") from error


@functools.lru_cache(MAX_CACHED_ARRAYS)
def _load_cached(load: Callable[[Path, Any], Array], path: Path, part: Any, modified_ns: int) -> Array:
    """Call `load`. The time of modification is an argument only so that a rewritten file misses the cache."""
    return load(path, part)


def read_whole(
    load: Callable[[Path, Any], Array], path: Path, part: Any, shape: Sequence[int], dtype: Any
) -> LazyArray:
    """Return a lazy array for pixels that can only be decoded all at once, as those of a PNG.

    They are decoded when they are first sliced. Only the last `MAX_CACHED_ARRAYS` decoded arrays are kept, so that a
    folder of such files fits in memory.

    Parameters
    ----------
    load : callable
        ``load(path, part)`` decodes the whole array.
    path : Path
        The file.
    part : hashable
        Tells `load` which of the file's arrays is wanted.
    shape, dtype
        Those of the array that `load` returns.
    """
    modified_ns = path.stat().st_mtime_ns

    def read(key: Key) -> Array:
        return _load_cached(load, path, part, modified_ns)[key].copy()

    return LazyArray(tuple(map(int, shape)), dtype, read)


def choose_rescaled_dtype(stored: np.dtype[Any], slope: float, intercept: float) -> np.dtype[Any]:
    """Choose the type for ``slope * value + intercept``: float32, unless its rounding could merge stored values."""
    if abs(intercept) <= MAX_FLOAT32_OFFSET * abs(slope):
        return np.result_type(stored, np.float32)
    return np.result_type(stored, np.float64)


def reshape_lazily(data: Sliceable, shape: tuple[int, ...]) -> LazyArray:
    """Return a lazy view of `data` in a shape that differs from its own only by axes of length 1."""
    if [size for size in shape if size > 1] != [size for size in data.shape if size > 1]:
        raise ValueError(f"its pages of shape {data.shape} do not make {shape}")

    def read(key: Key) -> Array:
        parts_of_long_axes = (part for part, size in zip(key, shape, strict=True) if size > 1)
        data_key = tuple(next(parts_of_long_axes) if size > 1 else 0 for size in data.shape)
        block = data[data_key]
        block_shape = np.broadcast_to(False, shape)[key].shape  # a broadcast array takes no memory
        return np.reshape(block, block_shape)

    return LazyArray(shape, data.dtype, read)


def drop_singletons(data: Sliceable, axes: str) -> tuple[Sliceable, str]:
    """Drop the axes of length 1, other than Y and X. Return the lazy array and the letters of its axes."""
    kept_axes = ""
    kept_shape = []
    for axis, size in zip(axes, data.shape, strict=True):
        if size > 1 or axis in "YX":
            kept_axes += axis
            kept_shape.append(int(size))
    return reshape_lazily(data, tuple(kept_shape)), kept_axes


@dataclass(frozen=True)
class TransposingWriter:
    """A writer that takes blocks in a stack's order of axes, and stores them in a file's order.

    Attributes
    ----------
    target : Writable
        The array in the file.
    order : sequence of int
        For each axis of `target`, its position in the stack, as `numpy.transpose` takes it.
    """

    target: Writable
    order: Sequence[int]

    def __setitem__(self, key: Key, block: Array) -> None:
        # The block lacks the axes that the key indexes by an integer, so the remaining axes are renumbered from 0. The
        # double argsort gives the rank of each.
        sliced_axes = [axis for axis in self.order if isinstance(key[axis], slice)]
        block_order = np.argsort(np.argsort(sliced_axes))
        target_key = tuple(key[axis] for axis in self.order)
        self.target[target_key] = block.transpose(block_order)
