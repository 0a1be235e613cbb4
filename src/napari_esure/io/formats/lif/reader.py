"""Leica LIF. An image is one block of the file, in which each channel has an offset and each dimension a stride.

liffile parses the file, lists its images, and finds their blocks and time stamps. The pixels are mapped here, so that
a part of a plane can be read: liffile reads whole frames, or maps a whole image but then cannot handle channels of
different types, or reorder blue, green and red in a read-only file. It keeps the offsets and strides private, so they
are taken from the XML.
"""

from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple
from xml.etree.ElementTree import Element

import numpy as np

from napari_esure.data.acquisition import with_acquisition
from napari_esure.data.array_types import Array, Key
from napari_esure.data.lazy import stack_lazily, transpose_lazily
from napari_esure.data.stack import Stack
from napari_esure.errors import InputError
from napari_esure.io.binary import check_length, fields_at, starts_with
from napari_esure.io.colours import with_colours
from napari_esure.io.common import Entry, import_optional
from napari_esure.io.formats.lif.acquisition import read_acquisition
from napari_esure.io.scans import as_planes
from napari_esure.io.units import step

# The header, and the codes of the XML, as liffile documents them.
MAGIC = b"\x70\0\0\0"
HEADER, HEADER_SIZE = "<9xI", 13  # it ends with the length of the XML, in UTF-16 characters
DIMENSION_IDS = {"1": "X", "2": "Y", "3": "Z", "4": "T"}
RGB_TAGS = [1, 2, 3]  # the format's channel tags for red, green and blue
FLOAT = "1"
# Those of LAS X's lookup tables that are ramps
COLOURS = {"red": "#ff0000", "green": "#00ff00", "blue": "#0000ff", "gray": "#ffffff"}
COLOURS |= {"cyan": "#00ffff", "magenta": "#ff00ff", "yellow": "#ffff00"}

_DESCRIPTION = "Data/Image/ImageDescription"


class _Dimension(NamedTuple):
    axis: str
    size: int
    stride: int
    step: float = 0.0
    code: str = ""  # the format's DimID


class _Channel(NamedTuple):
    offset: int
    tag: int
    dtype: np.dtype[Any]
    colour: str | None


def entries(path: Path) -> list[Entry]:
    liffile = import_optional("liffile")
    if starts_with(path, MAGIC):
        check_length(path, HEADER_SIZE + 2 * fields_at(path, 0, HEADER)[0])
    with liffile.LifFile(path) as file:
        images = [image for image in file.images if not image.is_flim]
        return [
            Entry(image.name, _shape(image.xml_element), partial(_load, path, image, _find_block(image)))
            for image in images
        ]


def _find_block(image: Any) -> range | None:
    """Return the bytes of the file that hold the pixels of one of liffile's images, or None if it lacks them."""
    try:
        block = image.memory_block
    except LookupError:  # the file's other images may still be whole
        return None
    return range(block.offset, block.offset + block.size)


def _shape(image: Element) -> tuple[int, ...]:
    lead, dimensions, _ = _layout(image)
    return tuple(d.size for d in sorted(lead + dimensions, key=lambda d: -d.stride) if d.size > 1)


def _layout(image: Element) -> tuple[list[_Dimension], list[_Dimension], list[_Channel]]:
    """The axes that the channels make up; the axes of each channel; and the channels in the order of the first."""
    dimensions = [_dimension(found.attrib) for found in image.iterfind(f"{_DESCRIPTION}/Dimensions/*")]
    dimensions = [dimension for dimension in dimensions if dimension.size != 1 or dimension.axis in "YX"]
    if all(dimension.axis != "Y" for dimension in dimensions):
        dimensions.insert(0, _Dimension("Y", 1, max((dimension.stride for dimension in dimensions), default=0)))
    channels = sorted(
        (_channel(found.attrib) for found in image.iterfind(f"{_DESCRIPTION}/Channels/*")), key=lambda c: c.offset
    )
    triples = [sorted(channels[at : at + 3], key=lambda channel: channel.tag) for at in range(0, len(channels), 3)]
    samples = 1
    if triples and all([channel.tag for channel in triple] == RGB_TAGS for triple in triples):
        interleaved = channels[1].offset - channels[0].offset == channels[0].dtype.itemsize
        channels, samples = ([channel for triple in triples for channel in triple], 3) if interleaved else (channels, 1)
    stride = channels[samples].offset - channels[0].offset if len(channels) > samples else 0
    return [_Dimension("C", len(channels) // samples, stride), _Dimension("S", samples, -1)], dimensions, channels


def _dimension(found: dict[str, str]) -> _Dimension:
    axis, size = DIMENSION_IDS.get(found["DimID"], "Q"), int(found["NumberOfElements"])
    length = abs(float(found["Length"])) if size > 1 and axis != "Q" else 0  # from the first element to the last
    unit = found.get("Unit") or ("s" if axis == "T" else "m")
    return _Dimension(axis, size, int(found["BytesInc"]), step(axis, length / max(size - 1, 1), unit), found["DimID"])


def _channel(found: dict[str, str]) -> _Channel:
    itemsize = next((size for size in (1, 2, 4) if int(found["Resolution"]) <= 8 * size), 8)
    kind = "f" if found["DataType"] == FLOAT else "u"
    colour = COLOURS.get(found.get("LUTName", "").lower())
    return _Channel(int(found["BytesInc"]), int(found["ChannelTag"]), np.dtype(f"<{kind}{itemsize}"), colour)


def _load(path: Path, series: Any, block: range | None) -> Stack:
    image = series.xml_element
    lead, dimensions, channels = _layout(image)
    if block is None:
        raise InputError(f"{path} is cut short or incomplete: it lacks the pixels of {image.get('Name')}.")
    check_length(path, block.stop)
    shape, strides = tuple(d.size for d in dimensions), tuple(d.stride for d in dimensions)
    last = sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
    if (needed := last + max(channel.offset + channel.dtype.itemsize for channel in channels)) > len(block):
        raise InputError(f"{path} is incomplete: {image.get('Name')} has {len(block)} bytes of {needed}.")

    def read(number: int, key: Key) -> Array:
        mapped = np.memmap(path, np.uint8, "r", block.start, len(block))  # anew, so that nothing stays open
        return np.ndarray(shape, channels[number].dtype, mapped, channels[number].offset, strides)[key]

    data = stack_lazily(tuple(d.size for d in lead), shape, np.result_type(*{c.dtype for c in channels}), read)
    axes = lead + dimensions
    stack = Stack(data, "".join(d.axis for d in axes), {d.axis: d.step for d in dimensions}, name=path.name)
    order = sorted(range(len(axes)), key=lambda place: -axes[place].stride)
    stored = [(axes[place].axis, axes[place].code, axes[place].size) for place in order]
    stack = with_acquisition(
        as_planes(transpose_lazily(stack, order)), read_acquisition(image, _time_stamps(series), stored)
    )
    return with_colours(stack, (each.colour for each in channels))


def _time_stamps(series: Any) -> Array | None:
    with suppress(KeyError, ValueError, OverflowError):  # damaged stamps do not spoil the pixels
        return series.timestamps
    return None
