"""Writing a .tif file, in the metadata convention (dialect) that suits the stack.

That is an ImageJ hyperstack where one can hold the stack, or else OME-TIFF, or else a plain TIFF with a JSON
description. A GeoTIFF, and a single picture without metadata, are always plain. Throughout, `like` is the stack whose
shape and metadata the file is to have, and `record` is the text that says how a result was made.
"""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from napari_esure.data.array_types import Writable
from napari_esure.data.axes import order_ending_in
from napari_esure.data.stack import Stack
from napari_esure.io.colours import get_colours
from napari_esure.io.common import OWN_METADATA_KEY
from napari_esure.io.formats.tiff import geotiff, imagej, ome
from napari_esure.io.formats.tiff.pages import (
    MAX_CLASSIC_BYTES,
    allocate_pages,
    is_big,
    make_resolution_options,
    make_sample_options,
    needs_inverted_table,
)


@contextmanager
def create(path: Path, like: Stack, dtype: np.dtype[Any], record: str) -> Iterator[Writable]:
    """Create a TIFF with pixels of `dtype`, and yield them as an array to be filled."""
    imagej_axes = imagej.choose_hyperstack_axes(like, dtype)
    plane_bytes = like.size("Y") * like.size("X") * like.size("S") * dtype.itemsize
    if geotiff.make_tags(like) or not _needs_dialect(like, dtype):
        yield _create_plain(path, like, dtype, record)
    elif imagej_axes and plane_bytes < MAX_CLASSIC_BYTES:
        order = order_ending_in(imagej.AXIS_ORDER, imagej_axes)
        options = imagej.make_options(like, dtype, imagej_axes, record)
        # ImageJ cannot open BigTIFF. Past 4 GB its own files list only the first page, which tifffile calls truncated.
        options |= {"truncate": is_big(like, dtype), "bigtiff": False}
        yield allocate_pages(path, like, dtype, order, options)
    elif dtype.kind != "c" and "Q" not in like.axes and not ome.explain_unsupported(like, dtype):
        with ome.create(path, like, dtype, record) as target:
            yield target
    else:
        yield _create_plain(path, like, dtype, record)


def _needs_dialect(like: Stack, dtype: np.dtype[Any]) -> bool:
    """Tell whether a plain TIFF would lose something in other programs: axes, metadata, or the way to show it."""
    plane_count = math.prod(size for axis, size in zip(like.axes, like.shape, strict=True) if axis not in "YXS")
    has_metadata = like.scale or like.channels or like.origin or like.extras.get("steps") or "colours" in like.extras
    # ImageJ could open the input as a colour picture, but it opens floats only as separate channels.
    input_dtype = like.extras.get("dtype", like.dtype)
    colour_became_float = "S" in like.axes and dtype.kind == "f" and input_dtype.kind != "f"
    return bool(plane_count > 1 or has_metadata or colour_became_float or needs_inverted_table(like, dtype))


def _create_plain(path: Path, like: Stack, dtype: np.dtype[Any], record: str) -> Writable:
    """Create a TIFF with a page for each plane. A pixel's samples stay before or after Y and X, as in the stack."""
    sample_axis = like.axes.index("S") if "S" in like.axes else geotiff.find_band_axis(like)
    page_axes = [like.axes.index("Y"), like.axes.index("X")]
    if sample_axis is not None:
        if sample_axis > min(page_axes):
            page_axes.append(sample_axis)
        else:
            page_axes.insert(0, sample_axis)
    other_axes = [position for position in range(len(like.axes)) if position not in page_axes]
    order = other_axes + page_axes

    own = {"scale": dict(like.scale), "channels": like.channels, "colours": get_colours(like), "record": record}
    metadata: dict[str, Any] = {OWN_METADATA_KEY: own}
    if not like.guessed:
        metadata["axes"] = "".join(like.axes[position] for position in order)
    options = {
        "metadata": metadata,
        "ome": False,
        **make_sample_options(like, order, sample_axis),
        **make_resolution_options(like),
    }
    return allocate_pages(path, like, dtype, order, options)
