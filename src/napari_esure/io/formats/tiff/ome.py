"""OME-TIFF, whose XML may describe several images, in several files."""

import math
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from itertools import zip_longest
from pathlib import Path
from typing import Any
from xml.etree.ElementTree import Element

import numpy as np
import tifffile

from napari_esure.data.acquisition import acquisition_of, with_acquisition
from napari_esure.data.array_types import Writable
from napari_esure.data.axes import order_ending_in
from napari_esure.data.stack import Stack, printable
from napari_esure.errors import InputError
from napari_esure.io.colours import colours_of, with_colours
from napari_esure.io.formats.tiff.ome_acquisition import add_acquisition, read_acquisition
from napari_esure.io.formats.tiff.pages import allocated, resolution_options, samples_options
from napari_esure.io.units import step

MAX_PLANES = 10_000_000  # tifffile lists every plane that is claimed; a day at 100 frames a second has fewer
NOT_HELD = (np.int64, np.uint64, np.float16)


def check_planes(root: Element, path: Path) -> None:
    images = [pixels for pixels in root.iterfind("{*}Image/{*}Pixels") if pixels.find("{*}TiffData") is not None]
    claimed = sum(math.prod(int(pixels.get(f"Size{axis}", 1)) for axis in "TZC") for pixels in images)
    counts = (int(data.get(key, 0)) for data in root.iterfind(".//{*}TiffData") for key in ("PlaneCount", "NumPlanes"))
    if (claimed := max(claimed, *counts, 0)) > MAX_PLANES:
        raise InputError(f"{path} claims {claimed} planes, which is past the limit of {MAX_PLANES}.")


def described(stack: Stack, file: Any, number: int, root: Element) -> Stack:
    """tifffile makes a series only of the images whose pixels it finds."""

    def is_found(data: Element) -> bool:
        link = data.find("{*}UUID")
        if link is None or link.text == root.get("UUID"):
            return True
        return Path(file.filehandle.dirname, link.get("FileName", "")).is_file()

    images = [p for p in root.iterfind("{*}Image/{*}Pixels") if any(map(is_found, p.iterfind("{*}TiffData")))]
    if len(images) != len(file.series) and file.series[number].kind == "ome":
        return replace(stack, remarks=(f"{stack.name} does not say which calibration is its own, so it has none.",))
    pixels = images[number] if images else Element("Pixels")
    scale = {a: step(a, pixels.get(f"PhysicalSize{a}"), pixels.get(f"PhysicalSize{a}Unit", "um")) for a in "XYZ"}
    times = [
        step("T", plane.get("DeltaT"), plane.get("DeltaTUnit", "s"))
        for plane in pixels.iterfind("{*}Plane")
        if plane.get("TheC") == plane.get("TheZ") == "0"
    ]
    scale["T"] = step("T", pixels.get("TimeIncrement"), pixels.get("TimeIncrementUnit", "s"))
    if not scale["T"] and len(times) > 1:
        scale["T"] = float(np.median(np.diff(sorted(times))))
    channels = tuple(channel.get("Name", "") for channel in pixels.iterfind("{*}Channel"))
    image = next((image for image in root.iterfind("{*}Image") if pixels in image), Element("Image"))
    stack = with_colours(stack, map(_colour, pixels.iterfind("{*}Channel")))
    acquisition = read_acquisition(root, image, file.series[number].axes, file.series[number].shape)
    return with_acquisition(replace(stack, scale=scale, channels=channels), acquisition)


def _colour(channel: Element) -> str | None:
    """The schema packs RGBA into a signed integer of 32 bits; some programs leave it unsigned."""
    with suppress(ValueError):
        return f"#{int(channel.get('Color', '')) % 2**32 >> 8:06x}"
    return None


def _packed(colour: str | None) -> int | None:
    return int.from_bytes(bytes.fromhex(colour[1:] + "ff"), signed=True) if colour else None


def explain_unsupported(like: Stack, dtype: np.dtype[Any]) -> str | None:
    if dtype in NOT_HELD or sum(axis in "TZCQ" for axis in like.axes) > 3 + ("Q" in like.axes):
        return f"OME-TIFF cannot hold {like.axes} of {dtype}"
    if like.axes.count("Q") > 1 or (like.axes.startswith("Q") and set("TZC") <= set(like.axes)):
        return f"OME-TIFF cannot hold the axes {like.axes}"
    return None


@contextmanager
def create(path: Path, like: Stack, dtype: np.dtype[Any], record: str) -> Iterator[Writable]:
    order = order_ending_in("YXS", like.axes)
    metadata: dict[str, Any] = {"axes": "".join(like.axes[place] for place in order), "Description": printable(record)}
    metadata |= {"TimeIncrement" if axis == "T" else f"PhysicalSize{axis}": size for axis, size in like.scale.items()}
    if like.channels or "colours" in like.extras:
        each = zip_longest(like.channels, colours_of(like))
        metadata["Channel"] = [{"Name": name, "Color": _packed(colour)} for name, colour in each]
    options = samples_options(like, order, like.axes.find("S")) | resolution_options(like)
    target = allocated(path, like, dtype, order, {"ome": True, "metadata": metadata, **options})
    if acquisition := acquisition_of(like):  # tifffile writes no instrument
        tifffile.tiffcomment(path, add_acquisition(tifffile.tiffcomment(path) or "", acquisition))
    yield target
