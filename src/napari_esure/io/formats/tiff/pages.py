"""Creating an empty, uncompressed TIFF whose pixels can then be written in any order.

This is shared by all the metadata conventions (dialects) that are written: ImageJ, OME and plain TIFF. tifffile writes
the tags and leaves one contiguous run of bytes for the pixels of all pages. Throughout, `like` is the stack whose
shape and metadata the file is to have, and options are keyword arguments of `tifffile.imwrite`.
"""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import tifffile

from napari_esure.data.acquisition import dump_acquisition
from napari_esure.data.array_types import Writable
from napari_esure.data.stack import Stack
from napari_esure.io.common import TransposingWriter
from napari_esure.io.formats.tiff import geotiff
from napari_esure.io.raw import RawArray

SOFTWARE = "napari-esure"  # the Software tag, by which the reader knows these files
MICROMETRES_PER_CENTIMETRE = 1e4

# A classic TIFF has 32-bit offsets, so a larger file has to be a BigTIFF.
MAX_CLASSIC_BYTES = 2**32 - 2**26  # 4 GiB, less 64 MiB of room for the metadata
PAGE_OVERHEAD_BYTES = 512  # an allowance for each page's tags, and for its entry in the metadata

ORIENTATION_TAG = 274  # the standard's tag for how viewers are to rotate or flip the picture
DEFAULT_ORIENTATION = 1  # the picture is shown as it is stored
# A private tag for the microscope's optics and the planes' times and positions, from the range that the standard leaves
# free. Programs that crop or reorder an image drop such a tag, so it does not go out of date.
ACQUISITION_TAG = 65461


def make_sample_options(like: Stack, order: Sequence[int], sample_axis: int | None) -> dict[str, Any]:
    """Return the options that store one axis as the samples of each pixel: colour, alpha, or a GeoTIFF's bands.

    Parameters
    ----------
    like : Stack
    order : sequence of int
        For each axis of the file, its position in `like`.
    sample_axis : int or None
        The position in `like` of the axis to store as samples, if there is one.
    """
    if sample_axis is None or like.shape[sample_axis] == 1:
        return {}
    sample_count = like.shape[sample_axis]
    is_picture = like.axes[sample_axis] == "S"
    is_rgb = sample_count >= 3 and (is_picture or like.extras["geotiff"]["colour"])
    extra_count = sample_count - 3 if is_rgb else sample_count - 1
    extra_kind = "unassalpha" if is_picture else "unspecified"
    options = {
        "planarconfig": "contig" if order[-1] == sample_axis else "separate",
        "extrasamples": [extra_kind] * extra_count,
    }
    if is_rgb:
        options["photometric"] = "rgb"
    return options


def make_resolution_options(like: Stack) -> dict[str, Any]:
    """Return the options that store the pixel size in the standard's tags, as pixels per centimetre."""
    if "X" not in like.scale or "Y" not in like.scale:
        return {}
    resolution = tuple(MICROMETRES_PER_CENTIMETRE / like.scale[axis] for axis in "XY")
    return {"resolution": resolution, "resolutionunit": "CENTIMETER"}


def is_big(like: Stack, dtype: np.dtype[Any]) -> bool:
    """Tell whether the file would be too large for a classic TIFF."""
    value_count = math.prod(like.shape)
    page_count = value_count // (like.size("Y") * like.size("X"))
    return bool(value_count * dtype.itemsize + PAGE_OVERHEAD_BYTES * page_count > MAX_CLASSIC_BYTES)


def needs_inverted_table(like: Stack, dtype: np.dtype[Any]) -> bool:
    """Tell whether zero is to be shown as white, and only an inverted lookup table can say so.

    That is the case for floats. If their photometric tag said that white is zero, Bio-Formats would invert their bits.
    """
    return bool(like.extras.get("inverted")) and dtype.kind in "fc"


def allocate_pages(
    path: Path, like: Stack, dtype: np.dtype[Any], order: Sequence[int], options: dict[str, Any]
) -> Writable:
    """Create a TIFF full of zeros, and return its pixels as an array to be filled.

    Parameters
    ----------
    path : Path
    like : Stack
    dtype : numpy.dtype
        The type of the stored pixels.
    order : sequence of int
        For each axis of the file, its position in `like`.
    options : dict
        The dialect's options, which override the defaults here.

    Returns
    -------
    target : Writable
        It is indexed in the order of the axes of `like`.
    """
    shape = tuple(like.shape[position] for position in order)
    # tifffile takes a tag as (code, type, count, value, whether to write it on the first page only).
    tags = geotiff.make_tags(like)
    orientation = like.extras.get("orientation", DEFAULT_ORIENTATION)
    if orientation != DEFAULT_ORIENTATION:
        tags.append((ORIENTATION_TAG, "H", 1, orientation, False))
    if not options.get("ome") and (acquisition := dump_acquisition(like, order)):  # OME-TIFF has it in its XML
        tags.append((ACQUISITION_TAG, "s", 0, acquisition, True))
    is_white_zero = like.extras.get("inverted") and not needs_inverted_table(like, dtype)
    defaults: dict[str, Any] = {
        "shape": shape,
        "bigtiff": is_big(like, dtype),
        "photometric": "miniswhite" if is_white_zero else "minisblack",
        "extratags": tags,
    }
    extent = tifffile.imwrite(path, dtype=dtype, software=SOFTWARE, returnoffset=True, **(defaults | options))
    assert extent is not None
    offset, _ = extent
    return TransposingWriter(RawArray(path, offset, shape, dtype).allocate(), order)
