"""Opening files and folders. Pixels are read later, and only where they are needed."""

from __future__ import annotations

import math
import re
from dataclasses import replace
from os import PathLike
from pathlib import Path

import numpy as np

from napari_esure.data.lazy import stacked
from napari_esure.data.stack import Stack
from napari_esure.errors import InputError, cause
from napari_esure.io import formats
from napari_esure.io.common import Entry
from napari_esure.io.limits import check_claim


def open_stack(path: str | PathLike[str], *, axes: str | None = None, image: str | int | None = None) -> Stack:
    """Open an image file, or a folder of numbered files as one stack.

    Parameters
    ----------
    axes
        Overrides the file's axes.
    image
        The name or number of an image, in a file that holds several. The default is the first.
    """
    path = Path(path)
    if not path.exists():
        raise InputError(f"{path} does not exist.")
    if is_folder(path):
        return _sequence(path, image).with_axes(axes)
    if (name := formats.format_of(path)) is None:
        known = ", ".join(suffixes[0] for suffixes in formats.SUFFIXES.values())
        raise InputError(f"{path} is not in a format that can be read ({known}).")
    if path.is_file() and path.stat().st_size == 0:
        raise InputError(f"{path} is empty.")
    try:
        entries: list[Entry] = formats.module(name).entries(path)
        listed = tuple(f"{n}: {entry.name} {entry.shape}".replace("  ", " ") for n, entry in enumerate(entries))
        stack = _chosen(entries, image, path, listed).load()
    except InputError:
        raise
    except Exception as error:  # each format's library has errors of its own
        raise InputError(f"{path} cannot be read: {cause(error)}.") from error
    others = listed if len(entries) > 1 and image is None else ()
    stack = replace(stack, images=others, files=stack.files or (path,))
    check_claim(stack.files, stack.shape, stack.dtype.itemsize)
    return stack.with_axes(axes)


def _chosen(entries: list[Entry], image: str | int | None, path: Path, listed: tuple[str, ...]) -> Entry:
    if not entries:
        raise InputError(f"{path} holds no image.")
    if image is None:
        return next((entry for entry in entries if entry.in_this_file), entries[0])
    by_name = {str(number): entry for number, entry in enumerate(entries)} | {e.name: e for e in reversed(entries)}
    if (wanted := str(image).lstrip("/")) not in by_name:
        raise InputError(f"{path} has no image {image!r}. It holds {'; '.join(listed)}.")
    return by_name[wanted]


def is_folder(path: Path) -> bool:
    return path.is_dir() and not formats.is_zarr(path)


def image_files(folder: Path) -> list[Path]:
    """In natural order, without hidden and stray files."""
    files = [p for p in folder.iterdir() if not p.name.startswith(".") and not is_folder(p) and formats.format_of(p)]
    if not files:
        raise InputError(f"{folder} holds no image files.")
    return sorted(files, key=_natural)


def _natural(path: Path) -> list[tuple[int, str]]:
    return [(int(part), "") if part.isdecimal() else (-1, part.lower()) for part in re.split(r"(\d+)", path.name)]


def _sequence(folder: Path, image: str | int | None) -> Stack:
    files = image_files(folder)
    patterns = [re.sub(r"\d+", "#", file.name.lower()) for file in files]
    if len(numbered := sorted({pattern for pattern in patterns if "#" in pattern})) != 1:
        raise InputError(
            f"{folder} is not one numbered series of files; its names are like {', '.join(numbered or patterns[:3])}."
        )
    remarks = [f"{file.name} is not numbered, so it is left out." for file in files if not re.search(r"\d", file.name)]
    files = [file for file, pattern in zip(files, patterns, strict=True) if pattern == numbered[0]]
    first = open_stack(files[0], image=image)
    if len(first.files) >= len(files):  # an OME set, which knows its own layout
        return first
    counters = list(zip(*(re.findall(r"([a-z]?)(\d+)", file.name.lower()) for file in files), strict=True))
    varying = [counter for counter in counters if len(set(counter)) > 1]
    lead = tuple(len(set(counter)) for counter in varying)
    if len(varying) > 1 and math.prod(lead) != len(files):
        varying, lead = varying[-1:], (len(files),)
    if any(len(set(np.diff(sorted({int(number) for _, number in counter})))) > 1 for counter in varying):
        remarks.append(f"The numbers of the files in {folder.name} have gaps; the files are stacked without them.")
    axes = ""
    for counter in varying:
        named = {"t": "T", "z": "Z", "c": "C", "w": "C", "p": "Q", "s": "Q"}.get(counter[0][0], "")
        axes += next(axis for axis in named + "ZTQ" if axis == "Q" or axis not in axes + first.axes)
    stacks = [first, *(open_stack(file, image=image) for file in files[1:])]
    for stack in stacks:
        if (stack.shape, stack.dtype) != (first.shape, first.dtype):
            raise InputError(
                f"{stack.name} is {stack.shape} of {stack.dtype}, but {first.name} is {first.shape} of {first.dtype}."
            )
    data = stacked(lead, first.shape, first.dtype, lambda number, key: stacks[number].read(key))
    return Stack(
        data,
        axes + first.axes,
        first.scale,
        first.channels,
        folder.name,
        True,
        first.images,
        remarks=tuple(remarks),
        files=(folder, *files),
    )
