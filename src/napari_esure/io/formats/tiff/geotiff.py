"""Carrying a GeoTIFF's georeferencing and its no-data value from an input to its result.

A GeoTIFF, as from a satellite, has one page whose samples are the spectral bands. Its tags give its position on the
ground. They are not interpreted here, only kept in the stack's `extras` (its further metadata) and written again. The
no-data value marks the pixels without a measurement. GDAL is the library with which most such files are written. A
`page` is a `tifffile.TiffPage`. In writing, `like` is the stack whose metadata the file is to have.
"""

import os
import re
from dataclasses import replace
from typing import Any
from xml.etree import ElementTree

import numpy as np
from tifffile import DATATYPE, PHOTOMETRIC

from napari_esure.data.extras import Extras
from napari_esure.data.stack import Stack
from napari_esure.errors import InputError

GDAL_METADATA_TAG = 42112  # XML with the bands' names, scales, offsets and statistics
GDAL_NODATA_TAG = 42113  # the no-data value, as text
# The tags that are copied to a result
COPIED_TAGS = (
    33550,  # ModelPixelScale
    33922,  # ModelTiepoint
    34264,  # ModelTransformation
    34735,  # GeoKeyDirectory
    34736,  # GeoDoubleParams
    34737,  # GeoAsciiParams
    50844,  # RPCCoefficient, the model of a satellite's camera
    GDAL_METADATA_TAG,
)
GEOTIFF_TAGS = (*COPIED_TAGS, GDAL_NODATA_TAG)  # any of these makes a file a GeoTIFF
TEXT_TYPE = int(DATATYPE.ASCII)  # the TIFF type of a tag that holds text
TEXT_COUNT = 0  # the count to give for such a tag, since tifffile counts the characters itself


def is_geotiff(page: Any) -> bool:
    """Tell whether a page has georeferencing, or any of GDAL's tags."""
    return any(code in page.tags for code in GEOTIFF_TAGS)


def is_colour(page: Any) -> bool:
    """Tell whether a page's first three samples are read as red, green and blue."""
    return page.photometric in (PHOTOMETRIC.RGB, PHOTOMETRIC.YCBCR)


def read_nodata(page: Any, text: str | None = None) -> float | None:
    """Return the no-data value in `text` or else in the page's tag, rounded as the pixels hold it.

    The result is None if no value is stated, or if the pixels' type cannot hold it. tifffile's own ``nodata`` is not
    used, since it is 0 in those cases, and 0 is a valid pixel value.
    """
    text = text or page.tags.valueof(GDAL_NODATA_TAG)
    if text in (None, ""):
        return None
    text = str(text).strip().replace(",", ".")  # it may be written with a decimal comma
    value = int(text) if text.lstrip("-").isdecimal() else float(text)  # a float would round a 64-bit integer
    if page.dtype.kind in "fc":
        with np.errstate(over="ignore"):
            return float(np.real(page.dtype.type(value)))
    if value % 1 == 0 and np.iinfo(page.dtype).min <= value <= np.iinfo(page.dtype).max:
        return int(value)
    return None


def read_extras(page: Any) -> Extras:
    """Read a page's georeferencing and its no-data value, if it has them, as entries of `Stack.extras`."""
    tags = {tag.code: (int(tag.dtype), tag.count, tag.value) for tag in page.tags if tag.code in COPIED_TAGS}
    if GDAL_METADATA_TAG in tags:  # the bands' names, scales and offsets hold for a result, but not their statistics
        _, _, xml = tags[GDAL_METADATA_TAG]
        xml = re.sub(r'<Item name="STATISTICS_.*?</Item>', "", xml)
        tags[GDAL_METADATA_TAG] = (TEXT_TYPE, TEXT_COUNT, xml.encode())
    extras: Extras = {}
    if is_geotiff(page):
        extras["geotiff"] = {"tags": tags, "bands": page.samplesperpixel, "colour": is_colour(page)}
    nodata = read_nodata(page)
    if nodata is not None:
        extras["nodata"] = nodata
    return extras


def with_sidecars(stack: Stack, file: Any) -> Stack:
    """Return the stack with the no-data value from the .aux.xml file that GDAL may keep beside a TIFF.

    Of all that GDAL keeps outside the tags, only that value changes the result. A mask, and georeferencing in another
    file, are not carried over, and the stack gets a remark that says so. `file` is the open `tifffile.TiffFile`.
    """
    path = stack.files[0]
    not_carried = []
    if any(series.keyframe.is_mask for series in file.series):
        not_carried.append("its mask")
    sidecar = path.with_name(f"{path.name}.aux.xml")
    if os.path.isfile(sidecar):  # noqa: PTH113  Path.is_file raises if the suffix makes the name too long
        try:
            root = ElementTree.parse(sidecar).getroot()
        except ElementTree.ParseError as error:
            raise InputError(f"{sidecar}, which may mark no data, is damaged ({error}). Mend or remove it.") from error
        nodata = read_nodata(file.pages.first, root.findtext(".//NoDataValue"))
        if nodata is not None:
            stack = replace(stack, extras={**stack.extras, "nodata": nodata}, files=(*stack.files, sidecar))
        if root.find("SRS") is not None:  # the spatial reference system
            not_carried.append(f"its georeferencing in {sidecar.name}")
    world_file = path.with_suffix(".tfw")
    if world_file.is_file():
        not_carried.append(f"its georeferencing in {world_file.name}")
    remarks = [f"{stack.name}: {part} is not carried into a result." for part in not_carried]
    return replace(stack, remarks=(*stack.remarks, *remarks))


def make_tags(like: Stack) -> list[tuple[Any, ...]]:
    """Return the tags for a stack's georeferencing and no-data value, as tifffile's ``extratags`` takes them."""
    first_page_only = True
    copied = like.extras.get("geotiff", {}).get("tags", {})
    tags: list[tuple[Any, ...]] = [
        (code, tag_type, count, value, first_page_only) for code, (tag_type, count, value) in copied.items()
    ]
    if "nodata" in like.extras:
        tags.append((GDAL_NODATA_TAG, TEXT_TYPE, TEXT_COUNT, repr(like.extras["nodata"]), first_page_only))
    return tags


def find_band_axis(like: Stack) -> int | None:
    """Return the position of the axis that holds a GeoTIFF's bands, or None if there are not several.

    The axis is recognised by its length, since the user may have given it another letter.
    """
    band_count = like.extras.get("geotiff", {}).get("bands", 1)
    if band_count <= 1:
        return None
    for position in reversed(range(len(like.axes))):
        if like.axes[position] not in "YX" and like.shape[position] == band_count:
            return position
    return None
