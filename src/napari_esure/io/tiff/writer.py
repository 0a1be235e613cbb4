"""Writing TIFF: ImageJ's dialect where it fits, else OME, else plain with a JSON description."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import tifffile

from napari_esure.data.stack import Stack, Writable
from napari_esure.io.common import OWN_KEY, Reordered
from napari_esure.io.raw import RawArray
from napari_esure.io.tiff import geotiff, imagej, ome

LARGEST_CLASSIC = 2**32 - 2**26  # bytes; TIFF's offsets have 32 bits, and the metadata need room


@contextmanager
def create(path: Path, like: Stack, dtype: np.dtype[Any], record: str) -> Iterator[Writable]:
    axes = imagej.hyperstack_axes(like, dtype)
    if geotiff.tags(like) or not _needs_dialect(like, dtype):
        yield _plain(path, like, dtype, record)
    elif axes and like.size("Y") * like.size("X") * like.size("S") * dtype.itemsize < LARGEST_CLASSIC:
        order = sorted(range(len(axes)), key=lambda place: imagej.ORDER.find(axes[place]))
        # Past 4 GB ImageJ itself lists only the first page; it cannot open BigTIFF.
        options = imagej.options(like, axes, record) | {"truncate": _is_big(like, dtype), "bigtiff": False}
        yield _allocated(path, like, dtype, order, options)
    elif dtype.kind != "c" and "Q" not in like.axes and not ome.obstacle(like, dtype):
        yield _ome(path, like, dtype, record)
    else:
        yield _plain(path, like, dtype, record)


@contextmanager
def create_ome(path: Path, like: Stack, dtype: np.dtype[Any], record: str) -> Iterator[Writable]:
    yield _ome(path, like, dtype, record)


def _needs_dialect(like: Stack, dtype: np.dtype[Any]) -> bool:
    """Not so for one bare picture; unless it is in colour, and ImageJ could open it only before it became float."""
    lead = math.prod(size for axis, size in zip(like.axes, like.shape, strict=True) if axis not in "YXS")
    became_float = "S" in like.axes and dtype.kind == "f" and like.extras.get("dtype", like.dtype).kind != "f"
    return bool(lead > 1 or like.scale or like.channels or like.origin or like.extras.get("steps") or became_float)


def _ome(path: Path, like: Stack, dtype: np.dtype[Any], record: str) -> Writable:
    order = sorted(range(len(like.axes)), key=lambda place: "YXS".find(like.axes[place]))
    options = ome.options(like, "".join(like.axes[place] for place in order), record)
    return _allocated(
        path, like, dtype, order, options | _samples(like, order, like.axes.find("S")) | _resolution(like)
    )


def _plain(path: Path, like: Stack, dtype: np.dtype[Any], record: str) -> Writable:
    """Pages are planes. Their samples stay before or after the pixels, as they were."""
    samples = like.axes.find("S") if "S" in like.axes else geotiff.band_axis(like)
    page = [like.axes.index(axis) for axis in "YX"]
    if samples is not None:
        page.insert(2 * (samples > min(page)), samples)
    order = [place for place in range(len(like.axes)) if place not in page] + page
    metadata: dict[str, Any] = {OWN_KEY: {"scale": dict(like.scale), "channels": like.channels, "record": record}}
    metadata |= {} if like.guessed else {"axes": "".join(like.axes[place] for place in order)}
    options = {"metadata": metadata, "ome": False} | _samples(like, order, samples) | _resolution(like)
    return _allocated(path, like, dtype, order, options)


def _samples(like: Stack, order: Sequence[int], place: int | None) -> dict[str, Any]:
    if place is None or place < 0 or (count := like.shape[place]) == 1:
        return {}
    is_picture = like.axes[place] == "S"
    colour = count > 2 and (is_picture or like.extras["geotiff"]["colour"])
    return {
        "planarconfig": "contig" if order[-1] == place else "separate",
        "extrasamples": ["unassalpha" if is_picture else "unspecified"] * (count - (3 if colour else 1)),
        **({"photometric": "rgb"} if colour else {}),
    }


def _resolution(like: Stack) -> dict[str, Any]:
    if not {"X", "Y"} <= set(like.scale):
        return {}
    return {"resolution": (1e4 / like.scale["X"], 1e4 / like.scale["Y"]), "resolutionunit": "CENTIMETER"}


def _is_big(like: Stack, dtype: np.dtype[Any]) -> bool:
    pages = math.prod(like.shape) // (like.size("Y") * like.size("X"))
    return bool(math.prod(like.shape) * dtype.itemsize + 256 * pages > LARGEST_CLASSIC)


def _allocated(
    path: Path, like: Stack, dtype: np.dtype[Any], order: Sequence[int], options: dict[str, Any]
) -> Writable:
    shape = tuple(like.shape[place] for place in order)
    usual: dict[str, Any] = {
        "shape": shape,
        "bigtiff": _is_big(like, dtype),
        "photometric": "miniswhite" if like.extras.get("inverted") else "minisblack",
        "extratags": geotiff.tags(like),
    }
    place = tifffile.imwrite(path, dtype=dtype, software="napari-esure", returnoffset=True, **usual | options)
    assert place is not None
    return Reordered(RawArray(path, place[0], shape, dtype).allocated(), order)
