"""Reading and writing OME-TIFF, a TIFF that is described by XML in the Open Microscopy Environment's schema.

The XML may describe several images, whose pixels may be in several files. tifffile finds their pages and axes, and
calls each image a series. This module reads the calibration and the channels, and `ome_acquisition.py` the optics and
the planes' times and positions. In the search paths, ``{*}`` matches any version of the schema.
"""

import functools
import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from itertools import zip_longest
from pathlib import Path
from typing import Any
from xml.etree.ElementTree import Element

import numpy as np
import tifffile

from napari_esure.data.acquisition import get_acquisition, with_acquisition
from napari_esure.data.array_types import Writable
from napari_esure.data.axes import order_ending_in
from napari_esure.data.stack import Stack, to_printable
from napari_esure.errors import InputError
from napari_esure.io.colours import get_colours, with_colours
from napari_esure.io.formats.tiff.ome_acquisition import add_acquisition, read_acquisition
from napari_esure.io.formats.tiff.pages import allocate_pages, make_resolution_options, make_sample_options
from napari_esure.io.records import with_stated_record
from napari_esure.io.units import convert_step

# tifffile makes a list of all the planes that the XML claims, so a damaged count could exhaust the memory. A whole day
# at 100 frames a second has fewer planes than this.
MAX_CLAIMED_PLANES = 10_000_000
UNSUPPORTED_DTYPES = (np.int64, np.uint64, np.float16)  # the schema has no pixel type for these


def check_plane_count(root: Element, path: Path) -> None:
    """Raise an InputError if the XML claims more than `MAX_CLAIMED_PLANES`, in all or for one run of pages."""
    claimed = 0
    for pixels in root.iterfind("{*}Image/{*}Pixels"):
        if pixels.find("{*}TiffData") is not None:
            claimed += math.prod(int(pixels.get(f"Size{axis}", 1)) for axis in "TZC")
    for tiff_data in root.iterfind(".//{*}TiffData"):
        claimed = max(claimed, int(tiff_data.get("PlaneCount", 0)), int(tiff_data.get("NumPlanes", 0)))
    if claimed > MAX_CLAIMED_PLANES:
        raise InputError(f"{path} claims {claimed} planes, which is past the limit of {MAX_CLAIMED_PLANES}.")


def with_metadata(stack: Stack, file: Any, series_number: int, root: Element) -> Stack:
    """Return the stack of a series of a `tifffile.TiffFile`, with the metadata from the XML that has this root."""
    series = file.series[series_number]
    images, shared = _split_xml(root, file.filehandle.dirname)
    if len(images) != len(file.series) and series.kind == "ome":
        return replace(stack, remarks=(f"{stack.name} does not say which calibration is its own, so it has none.",))
    image = images[series_number] if images else Element("Image")
    pixels = next(image.iterfind("{*}Pixels"), Element("Pixels"))
    channels = pixels.findall("{*}Channel")

    stack = replace(stack, scale=_read_scale(pixels), channels=tuple(channel.get("Name", "") for channel in channels))
    stack = with_colours(stack, map(_read_colour, channels))
    stack = with_stated_record(stack, image.findtext("{*}Description"))
    return with_acquisition(stack, read_acquisition(shared, image, series.axes, series.shape))


@functools.lru_cache(maxsize=2)  # an input and its second exposure, each of which may have thousands of series
def _split_xml(root: Element, folder: str) -> tuple[list[Element], Element]:
    """Return the images that have a series, and a root with only what they share, such as the instrument.

    tifffile makes a series only of an image whose pixels it finds in the `folder`, so the others must not be counted.
    """
    images = [image for image in root.iterfind("{*}Image") if _has_pixel_file(image, root, folder)]
    shared = Element("OME")
    shared.extend([*root.iterfind("{*}Instrument"), *root.iterfind("{*}StructuredAnnotations")])
    return images, shared


def _has_pixel_file(image: Element, root: Element, folder: str) -> bool:
    """Tell whether any of an image's planes are in this file, or in another that exists."""
    for tiff_data in image.iterfind("{*}Pixels/{*}TiffData"):
        link = tiff_data.find("{*}UUID")
        if link is None or link.text == root.get("UUID"):
            return True
        if Path(folder, link.get("FileName", "")).is_file():
            return True
    return False


def _read_scale(pixels: Element) -> dict[str, float]:
    """Read the steps in micrometres and seconds. Without a stated time step, take the median between the frames."""
    scale = {
        axis: convert_step(axis, pixels.get(f"PhysicalSize{axis}"), pixels.get(f"PhysicalSize{axis}Unit", "um"))
        for axis in "XYZ"
    }
    frame_times = [
        convert_step("T", plane.get("DeltaT"), plane.get("DeltaTUnit", "s"))
        for plane in pixels.iterfind("{*}Plane")
        if plane.get("TheC") == plane.get("TheZ") == "0"
    ]
    scale["T"] = convert_step("T", pixels.get("TimeIncrement"), pixels.get("TimeIncrementUnit", "s"))
    if not scale["T"] and len(frame_times) > 1:
        scale["T"] = float(np.median(np.diff(sorted(frame_times))))
    return scale


def _read_colour(channel: Element) -> str | None:
    """Read a channel's colour as "#rrggbb". The schema packs RGBA into a signed integer of 32 bits."""
    try:
        rgba = int(channel.get("Color", "")) % 2**32  # some programs write it unsigned
    except ValueError:
        return None
    return f"#{rgba >> 8:06x}"


def _pack_colour(colour: str | None) -> int | None:
    """Convert "#rrggbb" to the schema's signed integer, with an opaque alpha."""
    return int.from_bytes(bytes.fromhex(colour[1:] + "ff"), signed=True) if colour else None


def explain_unsupported(like: Stack, dtype: np.dtype[Any]) -> str | None:
    """Return the reason why OME-TIFF cannot hold such a stack in this type, or None if it can.

    The schema has only T, Z and C besides the plane. One further axis (Q) can be stored: it is folded into the axis
    before it, or else takes the place of one that is absent.
    """
    max_axis_count = len("TZCQ") if "Q" in like.axes else len("TZC")
    if dtype in UNSUPPORTED_DTYPES or sum(axis in "TZCQ" for axis in like.axes) > max_axis_count:
        return f"OME-TIFF cannot hold {like.axes} of {dtype}"
    if like.axes.count("Q") > 1 or (like.axes.startswith("Q") and set("TZC") <= set(like.axes)):
        return f"OME-TIFF cannot hold the axes {like.axes}"
    return None


@contextmanager
def create(path: Path, like: Stack, dtype: np.dtype[Any], record: str) -> Iterator[Writable]:
    """Create an OME-TIFF with the shape and metadata of `like`, and yield its pixels as an array to be filled.

    `record`, which says how a result was made, becomes the image's description.
    """
    order = order_ending_in("YXS", like.axes)
    sample_axis = like.axes.index("S") if "S" in like.axes else None
    # tifffile refuses an axis of one sample. Leaving it out moves no byte.
    declared = [position for position in order if position != sample_axis or like.size("S") > 1]
    options = {
        "ome": True,
        "shape": tuple(like.shape[position] for position in declared),
        "metadata": _make_metadata(like, declared, record),
        **make_sample_options(like, order, sample_axis),
        **make_resolution_options(like),
    }
    target = allocate_pages(path, like, dtype, order, options)
    if acquisition := get_acquisition(like):  # tifffile writes no instrument, so its XML is amended
        xml = tifffile.tiffcomment(path) or ""
        tifffile.tiffcomment(path, add_acquisition(xml, acquisition))
    yield target


def _make_metadata(like: Stack, order: list[int], record: str) -> dict[str, Any]:
    """Return the metadata from which tifffile writes the XML."""
    metadata: dict[str, Any] = {
        "axes": "".join(like.axes[position] for position in order),
        "Description": to_printable(record),
    }
    for axis, size in like.scale.items():
        attribute = "TimeIncrement" if axis == "T" else f"PhysicalSize{axis}"
        metadata[attribute] = size
    if like.channels or "colours" in like.extras:
        names_and_colours = zip_longest(like.channels, get_colours(like))
        metadata["Channel"] = [{"Name": name, "Color": _pack_colour(colour)} for name, colour in names_and_colours]
    return metadata
