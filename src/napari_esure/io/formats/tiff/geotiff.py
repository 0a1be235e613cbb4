"""GeoTIFF: one page whose samples are the bands, with its place on the ground and its mark for no data."""

import os
import re
from dataclasses import replace
from typing import Any
from xml.etree import ElementTree

import numpy as np
from tifffile import PHOTOMETRIC

from napari_esure.data.extras import Extras
from napari_esure.data.stack import Stack
from napari_esure.errors import InputError

NODATA = 42113  # GDAL's tags
METADATA = 42112  # GDAL's XML
TAGS = (33550, 33922, 34264, 34735, 34736, 34737, 50844, METADATA, NODATA)  # those of the GeoTIFF standard, and RPC


def is_geotiff(page: Any) -> bool:
    return any(code in page.tags for code in TAGS)


def nodata_of(page: Any, text: str | None = None) -> float | None:
    """As the pixels hold it; None if they cannot. tifffile makes that 0, which is a valid pixel."""
    if (text := text or page.tags.valueof(NODATA)) in (None, ""):
        return None
    text = str(text).strip().replace(",", ".")
    value = int(text) if text.lstrip("-").isdecimal() else float(text)
    if page.dtype.kind in "fc":
        with np.errstate(over="ignore"):
            return float(np.real(page.dtype.type(value)))
    return int(value) if value % 1 == 0 and np.iinfo(page.dtype).min <= value <= np.iinfo(page.dtype).max else None


def extras(page: Any) -> Extras:
    """Read the georeferencing of a page and its mark for no data, if it has them."""
    tags = {tag.code: (int(tag.dtype), tag.count, tag.value) for tag in page.tags if tag.code in TAGS[:-1]}
    if METADATA in tags:  # the bands' names, scales and offsets still hold for a result, but not their statistics
        tags[METADATA] = 2, 0, re.sub(r'<Item name="STATISTICS_.*?</Item>', "", tags[METADATA][2]).encode()
    colour = page.photometric in (PHOTOMETRIC.RGB, PHOTOMETRIC.YCBCR)
    found: Extras = {}
    if is_geotiff(page):
        found["geotiff"] = {"tags": tags, "bands": page.samplesperpixel, "colour": colour}
    nodata = nodata_of(page)
    if nodata is not None:
        found["nodata"] = nodata
    return found


def with_sidecars(stack: Stack, file: Any) -> Stack:
    """GDAL keeps in other files what a TIFF's profile has no place for. Of that, only no data changes the result."""
    path, left = stack.files[0], ["its mask"] * any(series.keyframe.is_mask for series in file.series)
    notes = path.with_name(f"{path.name}.aux.xml")
    if os.path.isfile(notes):  # noqa: PTH113  Path.is_file raises if the suffix makes the name too long
        try:
            root = ElementTree.parse(notes).getroot()
        except ElementTree.ParseError as error:
            raise InputError(f"{notes}, which may mark no data, is damaged ({error}). Mend or remove it.") from error
        if (nodata := nodata_of(file.pages.first, root.findtext(".//NoDataValue"))) is not None:
            stack = replace(stack, extras={**stack.extras, "nodata": nodata}, files=(*stack.files, notes))
        left += [f"its georeferencing in {notes.name}"] * (root.find("SRS") is not None)
    left += [f"its georeferencing in {path.stem}.tfw"] * path.with_suffix(".tfw").is_file()
    remarks = (f"{stack.name}: {each} is not carried into a result." for each in left)
    return replace(stack, remarks=(*stack.remarks, *remarks))


def tags(like: Stack) -> list[tuple[Any, ...]]:
    kept = [(code, *tag, True) for code, tag in like.extras.get("geotiff", {}).get("tags", {}).items()]
    return kept + ([(NODATA, 2, 0, repr(like.extras["nodata"]), True)] if "nodata" in like.extras else [])


def band_axis(like: Stack) -> int | None:
    """The place of the axis that is written as the samples of a page."""
    bands = like.extras.get("geotiff", {}).get("bands", 1)
    places = [place for place, axis in enumerate(like.axes) if axis not in "YX" and like.shape[place] == bands > 1]
    return places[-1] if places else None
