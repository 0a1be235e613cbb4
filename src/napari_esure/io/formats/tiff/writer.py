"""Writing TIFF: ImageJ's dialect where it fits, else OME, else plain with a JSON description."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from napari_esure.data.array_types import Writable
from napari_esure.data.axes import order_ending_in
from napari_esure.data.stack import Stack
from napari_esure.io.colours import colours_of
from napari_esure.io.common import OWN_KEY
from napari_esure.io.formats.tiff import geotiff, imagej, ome
from napari_esure.io.formats.tiff.pages import (
    LARGEST_CLASSIC,
    allocated,
    is_big,
    needs_inverted_table,
    resolution_options,
    samples_options,
)


@contextmanager
def create(path: Path, like: Stack, dtype: np.dtype[Any], record: str) -> Iterator[Writable]:
    axes = imagej.hyperstack_axes(like, dtype)
    if geotiff.tags(like) or not _needs_dialect(like, dtype):
        yield _plain(path, like, dtype, record)
    elif axes and like.size("Y") * like.size("X") * like.size("S") * dtype.itemsize < LARGEST_CLASSIC:
        order = order_ending_in(imagej.ORDER, axes)
        # Past 4 GB ImageJ itself lists only the first page; it cannot open BigTIFF.
        options = imagej.options(like, dtype, axes, record) | {"truncate": is_big(like, dtype), "bigtiff": False}
        yield allocated(path, like, dtype, order, options)
    elif dtype.kind != "c" and "Q" not in like.axes and not ome.explain_unsupported(like, dtype):
        with ome.create(path, like, dtype, record) as target:
            yield target
    else:
        yield _plain(path, like, dtype, record)


def _needs_dialect(like: Stack, dtype: np.dtype[Any]) -> bool:
    """Not so for one bare picture; unless it is in colour, and ImageJ could open it only before it became float."""
    lead = math.prod(size for axis, size in zip(like.axes, like.shape, strict=True) if axis not in "YXS")
    became_float = "S" in like.axes and dtype.kind == "f" and like.extras.get("dtype", like.dtype).kind != "f"
    is_described = like.scale or like.channels or like.origin or like.extras.get("steps") or "colours" in like.extras
    return bool(lead > 1 or is_described or became_float or needs_inverted_table(like, dtype))


def _plain(path: Path, like: Stack, dtype: np.dtype[Any], record: str) -> Writable:
    """Pages are planes. Their samples stay before or after the pixels, as they were."""
    samples = like.axes.find("S") if "S" in like.axes else geotiff.band_axis(like)
    page = [like.axes.index(axis) for axis in "YX"]
    if samples is not None:
        page.insert(2 * (samples > min(page)), samples)
    order = [place for place in range(len(like.axes)) if place not in page] + page
    own = {"scale": dict(like.scale), "channels": like.channels, "colours": colours_of(like), "record": record}
    metadata: dict[str, Any] = {OWN_KEY: own}
    metadata |= {} if like.guessed else {"axes": "".join(like.axes[place] for place in order)}
    options = {"metadata": metadata, "ome": False} | samples_options(like, order, samples) | resolution_options(like)
    return allocated(path, like, dtype, order, options)
