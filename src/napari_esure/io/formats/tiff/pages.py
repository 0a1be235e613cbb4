"""Laying out the uncompressed pages of a new TIFF, in any dialect."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import tifffile

from napari_esure.data.acquisition import dump_acquisition
from napari_esure.data.array_types import Writable
from napari_esure.data.stack import Stack
from napari_esure.io.common import Reordered
from napari_esure.io.formats.tiff import geotiff
from napari_esure.io.raw import RawArray

LARGEST_CLASSIC = 2**32 - 2**26  # bytes; TIFF's offsets have 32 bits, and the metadata need room
ORIENTATION = 274  # the standard's tag for how viewers are to turn the picture; 1 is as stored
PAGE_OVERHEAD = 512  # bytes; a page's tags, and its entry in the metadata
# From the range that the standard leaves free. Programs that crop or reorder an image drop it, so it does not go stale.
ACQUISITION_TAG = 65461


def samples_options(like: Stack, order: Sequence[int], place: int | None) -> dict[str, Any]:
    if place is None or place < 0 or (count := like.shape[place]) == 1:
        return {}
    is_picture = like.axes[place] == "S"
    colour = count > 2 and (is_picture or like.extras["geotiff"]["colour"])
    return {
        "planarconfig": "contig" if order[-1] == place else "separate",
        "extrasamples": ["unassalpha" if is_picture else "unspecified"] * (count - (3 if colour else 1)),
        **({"photometric": "rgb"} if colour else {}),
    }


def resolution_options(like: Stack) -> dict[str, Any]:
    if not {"X", "Y"} <= set(like.scale):
        return {}
    return {"resolution": (1e4 / like.scale["X"], 1e4 / like.scale["Y"]), "resolutionunit": "CENTIMETER"}


def is_big(like: Stack, dtype: np.dtype[Any]) -> bool:
    pages = math.prod(like.shape) // (like.size("Y") * like.size("X"))
    return bool(math.prod(like.shape) * dtype.itemsize + PAGE_OVERHEAD * pages > LARGEST_CLASSIC)


def needs_inverted_table(like: Stack, dtype: np.dtype[Any]) -> bool:
    """Tell whether white is zero, but the file may not say so: Bio-Formats would invert the bits of floats."""
    return bool(like.extras.get("inverted")) and dtype.kind in "fc"


def allocated(path: Path, like: Stack, dtype: np.dtype[Any], order: Sequence[int], options: dict[str, Any]) -> Writable:
    shape = tuple(like.shape[place] for place in order)
    tags = geotiff.tags(like)
    if (turn := like.extras.get("orientation", 1)) != 1:
        tags.append((ORIENTATION, "H", 1, turn, False))
    if not options.get("ome") and (acquisition := dump_acquisition(like, order)):
        tags.append((ACQUISITION_TAG, "s", 0, acquisition, True))
    is_white_zero = like.extras.get("inverted") and not needs_inverted_table(like, dtype)
    usual: dict[str, Any] = {
        "shape": shape,
        "bigtiff": is_big(like, dtype),
        "photometric": "miniswhite" if is_white_zero else "minisblack",
        "extratags": tags,
    }
    place = tifffile.imwrite(path, dtype=dtype, software="napari-esure", returnoffset=True, **usual | options)
    assert place is not None
    return Reordered(RawArray(path, place[0], shape, dtype).allocated(), order)
