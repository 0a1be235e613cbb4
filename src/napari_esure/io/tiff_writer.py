"""Writing TIFF: ImageJ's dialect where it fits, else OME, else plain with a JSON description."""

from __future__ import annotations

import math
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import tifffile

from napari_esure.data.stack import Stack, Writable
from napari_esure.io.common import Reordered
from napari_esure.io.raw import RawArray
from napari_esure.io.tiff_metadata import OWN_KEY

LARGEST_CLASSIC = 2**32 - 2**26  # bytes
IMAGEJ_TYPES = (np.uint8, np.uint16, np.float32)
NOT_OME_TYPES = (np.int64, np.uint64, np.float16)


@contextmanager
def create(path: Path, like: Stack, dtype: np.dtype[Any], record: str) -> Iterator[Writable]:
    described = like.scale or like.channels or (like.axes not in ("YX", "YXS") and 1 not in like.shape)
    standard = re.fullmatch("[TZC]*YXS?", like.axes) and not like.extras.get("geotags") and dtype.kind != "c"
    rgb_fits = "S" not in like.axes or (dtype == np.uint8 and like.size("S") == 3)
    imagej_fits = re.fullmatch("T?Z?C?YXS?", like.axes) and dtype in IMAGEJ_TYPES and rgb_fits
    if standard and described and imagej_fits and not _is_big(like, dtype):
        yield _imagej(path, like, dtype, record)
    elif standard and described and not ome_obstacle(like, dtype):
        yield _ome(path, like, dtype, record)
    else:
        own = {"scale": dict(like.scale), "channels": like.channels, "record": record}
        metadata = {OWN_KEY: own} | ({} if like.guessed else {"axes": like.axes})
        yield _allocate(path, like, dtype, like.axes, like.shape, metadata=metadata, ome=False, **_resolution(like))


@contextmanager
def create_ome(path: Path, like: Stack, dtype: np.dtype[Any], record: str) -> Iterator[Writable]:
    yield _ome(path, like, dtype, record)


def ome_obstacle(like: Stack, dtype: np.dtype[Any]) -> str | None:
    if dtype in NOT_OME_TYPES or sum(axis in "TZCQ" for axis in like.axes) > 3 + ("Q" in like.axes):
        return f"OME-TIFF cannot hold {like.axes} of {dtype}"
    if like.axes.count("Q") > 1 or (like.axes.startswith("Q") and set("TZC") <= set(like.axes)):
        return f"OME-TIFF cannot hold the axes {like.axes}"
    return None


def _is_big(like: Stack, dtype: np.dtype[Any]) -> bool:
    pages = math.prod(like.shape) // (like.size("Y") * like.size("X"))
    return bool(math.prod(like.shape) * dtype.itemsize + 256 * pages > LARGEST_CLASSIC)


def _resolution(like: Stack) -> dict[str, Any]:
    if not {"X", "Y"} <= set(like.scale):
        return {}
    return {"resolution": (1e4 / like.scale["X"], 1e4 / like.scale["Y"]), "resolutionunit": "CENTIMETER"}


def _imagej(path: Path, like: Stack, dtype: np.dtype[Any], record: str) -> Writable:
    scale, metadata = like.scale, {"axes": like.axes, **like.extras.get("imagej", {})}
    metadata["Info"] = "\n".join(filter(None, (metadata.get("Info"), record)))
    options = {}
    if {"X", "Y"} & set(scale):
        metadata |= {"unit": "um"} | {f"{axis.lower()}unit": "pixel" for axis in "XYZ" if axis not in scale}
        options["resolution"] = tuple(1 / scale.get(axis, 1) for axis in "XY")
    if "Z" in scale:
        metadata |= {"spacing": scale["Z"]} | ({} if options else {"zunit": "um"})
    if "T" in scale:
        metadata["finterval"] = scale["T"]
    if like.channels:
        metadata["Labels"] = list(like.channels) * (like.size("T") * like.size("Z"))
    return _allocate(path, like, dtype, like.axes, like.shape, imagej=True, metadata=metadata, **options)


def _ome(path: Path, like: Stack, dtype: np.dtype[Any], record: str) -> Writable:
    order = sorted(range(len(like.axes)), key=lambda place: "YXS".find(like.axes[place]))
    axes, shape = "".join(like.axes[place] for place in order), tuple(like.shape[place] for place in order)
    metadata: dict[str, Any] = {"axes": axes, "Description": record}
    metadata |= {"TimeIncrement" if axis == "T" else f"PhysicalSize{axis}": size for axis, size in like.scale.items()}
    if like.channels:
        metadata["Channel"] = {"Name": list(like.channels)}
    return Reordered(_allocate(path, like, dtype, axes, shape, ome=True, metadata=metadata, **_resolution(like)), order)


def _allocate(
    path: Path, like: Stack, dtype: np.dtype[Any], axes: str, shape: tuple[int, ...], **options: Any
) -> RawArray:
    samples = like.size("S") if axes.endswith(("YXS", "SYX")) else 1
    if samples > 1:
        options["planarconfig"] = "contig" if axes[-1] == "S" else "separate"
        options["extrasamples"] = ["unassalpha"] * (samples % 2 == 0)
    place = tifffile.imwrite(
        path,
        shape=shape,
        dtype=dtype,
        bigtiff=_is_big(like, dtype),
        photometric="rgb" if samples > 2 else "miniswhite" if like.extras.get("inverted") else "minisblack",
        extratags=like.extras.get("geotags"),
        software="napari-esure",
        returnoffset=True,
        **options,
    )
    assert place is not None
    return RawArray(path, place[0], shape, dtype).allocated()
