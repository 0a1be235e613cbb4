"""Writing results so that a file is either whole or absent, and no input is ever replaced."""

from __future__ import annotations

import math
import os
import shutil
import uuid
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from napari_esure.data.sampling import boxes
from napari_esure.data.stack import Array, Key, Stack, Writable
from napari_esure.errors import InputError
from napari_esure.events import Progress, Work, finish
from napari_esure.io import formats, tiff_writer

PARTIAL = ".partial"
WRITTEN = (".tif", ".tiff", ".btf", ".tf8", ".png", ".npy", ".zarr", *formats.SUFFIXES["mrc"])


def check_output(path: Path, overwrite: bool, inputs: Iterable[Path] = ()) -> None:
    for source in inputs:
        inside = formats.is_zarr(source) and path.resolve().is_relative_to(source.resolve())
        holds = path.exists() and (path.samefile(source) or source.resolve().is_relative_to(path.resolve()))
        if inside or holds:
            raise InputError(f"{path} is an input, and inputs are never replaced.")
    if path.is_dir() and not (formats.is_zarr(path) and path.suffix.lower() == ".zarr"):
        raise InputError(f"{path} is a folder; give a file name.")
    if path.exists() and not overwrite:
        raise InputError(f"{path} exists. Choose another name, or use --overwrite.")
    if not path.parent.is_dir():
        raise InputError(f"The folder {path.parent} does not exist.")
    with whole_or_absent(path, keep=False) as trial:
        trial.touch()


@contextmanager
def whole_or_absent(path: Path, keep: bool = True) -> Iterator[Path]:
    """A hidden name beside `path`, which takes its place if all goes well."""
    temporary = path.with_name(f".{uuid.uuid4().hex[:12]}{PARTIAL}")
    old = temporary.with_suffix(".old")
    try:
        yield temporary
        if keep:
            if temporary.is_file():
                with temporary.open("r+b") as file:
                    os.fsync(file.fileno())
            elif path.exists():
                path.rename(old)
            temporary.replace(path)
            remove(old)
    except OSError as error:
        raise InputError(f"{path} cannot be written: {error.strerror or error}.") from error
    finally:
        remove(temporary)


def remove(path: Path) -> None:
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    elif os.path.lexists(path):
        path.unlink()


def obstacle(path: Path, like: Stack, dtype: np.dtype[Any]) -> str | None:
    """Why the path's format cannot hold the result, if it cannot."""
    if path.suffix.lower() not in WRITTEN:
        return "the formats that can be written are .tif, .ome.tif, .ome.zarr, .npy, .mrc and .png"
    name = formats.format_of(path)
    if name == "tiff":
        return tiff_writer.ome_obstacle(like, dtype) if _is_ome(path) else None
    return None if name in (None, "npy") else formats.module(name).obstacle(like, dtype)


def check_format(path: Path, like: Stack, dtype: np.dtype[Any]) -> None:
    if reason := obstacle(path, like, dtype):
        raise InputError(f"{path} cannot be written: {reason}. A .tif holds any result.")


def _is_ome(path: Path) -> bool:
    return path.stem.lower().endswith(".ome")


@dataclass(frozen=True)
class Converting:
    """Integers are rounded and clipped, never wrapped."""

    target: Writable
    dtype: np.dtype[Any]

    def __setitem__(self, key: Key, block: Array) -> None:
        if self.dtype.kind in "iu":
            limits = np.iinfo(self.dtype)
            top = np.nextafter(float(limits.max), 0) if self.dtype.itemsize == 8 else limits.max
            block = np.clip(np.rint(block.astype(float)), limits.min, top)
        self.target[key] = block.astype(self.dtype, copy=False)


@contextmanager
def created(path: Path, like: Stack, dtype: np.dtype[Any], record: str = "") -> Iterator[Writable]:
    """A new file with the axes and calibration of `like`, to be filled block by block."""
    check_format(path, like, dtype)
    name = formats.format_of(path)
    assert name is not None
    tiff = tiff_writer.create_ome if _is_ome(path) else tiff_writer.create
    create = tiff if name == "tiff" else formats.module(name).create
    with whole_or_absent(path) as temporary, create(temporary, like, dtype, record) as target:
        yield Converting(target, dtype)


def write_stack(path: str | os.PathLike[str], stack: Stack, *, record: str = "") -> None:
    """Save a stack, in the format that the suffix names."""
    with created(Path(path), stack, stack.dtype, record) as target:
        finish(copying(stack, target))


def copying(stack: Stack, target: Writable) -> Work[None]:
    sizes = [size if axis not in "YXS" else 1 for axis, size in zip(stack.axes, stack.shape, strict=True)]
    tiles = boxes((stack.size("Y"), stack.size("X")), 832)
    for tile, (y, x) in enumerate(tiles):
        for number, index in enumerate(np.ndindex(*sizes)):
            yield Progress("Writing", (tile + number / math.prod(sizes)) / len(tiles))
            whole = {"Y": y, "X": x, "S": slice(None)}
            key = tuple(whole.get(axis, place) for axis, place in zip(stack.axes, index, strict=True))
            target[key] = stack.read(key)
