"""Open the images of a Leica LIF file, with their calibration, colours and acquisition.

An image is one block of bytes in the file, in which each channel has an offset and each dimension a stride.

The liffile library parses the file, lists its images, and finds their blocks and time stamps. The pixels are
memory-mapped here, so that a part of a plane can be read. liffile offers two ways, and neither will do. One reads whole
frames. The other maps a whole image, but cannot handle channels of different types, nor reorder blue, green and red in
a read-only file. liffile keeps the offsets and strides private, so `layout.py` takes them from the XML.
"""

import struct
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any
from xml.etree.ElementTree import Element

import numpy as np

from napari_esure.data.acquisition import with_acquisition
from napari_esure.data.array_types import Array, Key, Sliceable
from napari_esure.data.lazy import stack_lazily, transpose_lazily
from napari_esure.data.stack import Stack
from napari_esure.errors import InputError
from napari_esure.io.binary import check_length, read_fields_at, starts_with
from napari_esure.io.colours import with_colours
from napari_esure.io.common import Entry, import_optional
from napari_esure.io.formats.lif.acquisition import read_acquisition
from napari_esure.io.formats.lif.layout import SPECTRAL_KINDS_BY_DIM_ID, Layout, read_layout
from napari_esure.io.scans import as_planes

# The start of a file, as liffile documents it.
MAGIC = b"\x70\0\0\0"  # the first bytes of every file
HEADER = struct.Struct("<9xI")  # it ends with the length of the XML that follows, in characters
BYTES_PER_CHARACTER = 2  # the XML is in UTF-16


def list_entries(path: Path) -> list[Entry]:
    """List the images of a LIF file, except those of fluorescence lifetime (FLIM)."""
    liffile = import_optional("liffile")
    if starts_with(path, MAGIC):
        (xml_length,) = read_fields_at(path, 0, HEADER.format)
        check_length(path, HEADER.size + BYTES_PER_CHARACTER * xml_length)
    with liffile.LifFile(path) as file:
        images = [image for image in file.images if not image.is_flim]
        return [
            Entry(image.name, _read_shape(image.xml_element), partial(_load, path, image, _find_block(image)))
            for image in images
        ]


def _find_block(image: Any) -> range | None:
    """Return the bytes of the file that hold the pixels of one of liffile's images, or None if it lacks them."""
    try:
        block = image.memory_block
    except LookupError:  # the file's other images may still be whole
        return None
    return range(block.offset, block.offset + block.size)


def _read_shape(element: Element) -> tuple[int, ...]:
    """Return an image's shape in the order of storage, without axes of length 1."""
    layout = read_layout(element)
    dimensions = sorted(layout.channel_dimensions + layout.dimensions, key=lambda dimension: -dimension.stride)
    return tuple(dimension.size for dimension in dimensions if dimension.size > 1)


def _load(path: Path, image: Any, block: range | None) -> Stack:
    """Open one of liffile's images as a stack, whose axes are in the order of storage."""
    element = image.xml_element
    layout = read_layout(element)
    if block is None:
        raise InputError(f"{path} is cut short or incomplete: it lacks the pixels of {element.get('Name')}.")
    _check_block(path, block, layout, element.get("Name"))

    dimensions = layout.channel_dimensions + layout.dimensions
    stack = Stack(
        _map_pixels(path, block, layout),
        axes="".join(dimension.axis for dimension in dimensions),
        scale={dimension.axis: dimension.step for dimension in layout.dimensions},
        name=path.name,
    )
    stack = stack.with_spectral_kinds(SPECTRAL_KINDS_BY_DIM_ID.get(dimension.dim_id) for dimension in dimensions)
    storage_order = sorted(range(len(dimensions)), key=lambda index: -dimensions[index].stride)
    # `as_planes` drops the axes of length 1, and gives a line scan another axis as its Y.
    stack = as_planes(transpose_lazily(stack, storage_order))
    acquisition = read_acquisition(element, _read_time_stamps(image), [dimensions[index] for index in storage_order])
    stack = with_acquisition(stack, acquisition)
    return with_colours(stack, (channel.colour for channel in layout.channels))


def _check_block(path: Path, block: range, layout: Layout, name: str | None) -> None:
    """Refuse an image whose block runs past the end of the file, or is too small for its layout."""
    check_length(path, block.stop)
    last_pixel_offset = sum((dimension.size - 1) * dimension.stride for dimension in layout.dimensions)
    needed = last_pixel_offset + max(channel.offset + channel.dtype.itemsize for channel in layout.channels)
    if needed > len(block):
        raise InputError(f"{path} is incomplete: {name} has {len(block)} bytes of {needed}.")


def _map_pixels(path: Path, block: range, layout: Layout) -> Sliceable:
    """Return a lazy array with the axes C (channels) and S (red, green and blue), and then the other dimensions."""
    shape = tuple(dimension.size for dimension in layout.dimensions)
    strides = tuple(dimension.stride for dimension in layout.dimensions)

    def read_channel(number: int, key: Key) -> Array:
        channel = layout.channels[number]
        mapped = np.memmap(path, np.uint8, "r", block.start, len(block))  # anew each time, so that nothing stays open
        return np.ndarray(shape, channel.dtype, mapped, channel.offset, strides)[key]

    channels_shape = tuple(dimension.size for dimension in layout.channel_dimensions)
    dtype = np.result_type(*{channel.dtype for channel in layout.channels})
    return stack_lazily(channels_shape, shape, dtype, read_channel)


def _read_time_stamps(image: Any) -> Array | None:
    with suppress(KeyError, ValueError, OverflowError):  # damaged stamps do not spoil the pixels
        return image.timestamps
    return None
