"""Work out from a Leica LIF image's XML how its pixels are laid out in the file.

An image is one block of bytes, in which each channel has an offset and each dimension a stride. The codes of the XML
are as the liffile library documents them.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple
from xml.etree.ElementTree import Element

import numpy as np

from napari_esure.data.spectral import SpectralKind
from napari_esure.io.units import convert_step

DESCRIPTION_XPATH = "Data/Image/ImageDescription"  # the element of an image that lists its dimensions and channels
AXES_BY_DIM_ID = {"1": "X", "2": "Y", "3": "Z", "4": "T"}  # any other dimension gets the letter Q
SPECTRAL_KINDS_BY_DIM_ID: dict[str, SpectralKind] = {"5": "wavelength", "9": "wavelength"}  # emission, excitation
RGB_TAGS = [1, 2, 3]  # the values of ChannelTag for red, green and blue
FLOAT_DATA_TYPE = "1"  # the value of DataType for floating point; other pixels are unsigned integers
SAMPLES_STRIDE = -1  # not a real stride: it sorts the axis of red, green and blue after all others
# The colour of each lookup table, in Leica's program LAS X, that runs evenly from black to one colour.
LUT_COLOURS = {
    "red": "#ff0000",
    "green": "#00ff00",
    "blue": "#0000ff",
    "gray": "#ffffff",
    "cyan": "#00ffff",
    "magenta": "#ff00ff",
    "yellow": "#ffff00",
}


class Dimension(NamedTuple):
    """An axis of an image.

    Attributes
    ----------
    axis
        Its letter: T, Z, C, Y or X; S for red, green and blue; Q for anything else.
    size
        The number of elements along it.
    stride
        The bytes from one element to the next.
    step
        The micrometres or seconds from one element to the next, or 0 if that is not known.
    dim_id
        The format's DimID, or "" for an axis that the file does not list as a dimension.
    """

    axis: str
    size: int
    stride: int
    step: float = 0.0
    dim_id: str = ""


class StoredChannel(NamedTuple):
    """A channel as the file lists it. Red, green and blue count as three.

    Attributes
    ----------
    offset
        The bytes from the start of the image's block to the channel's first pixel.
    tag
        The format's ChannelTag, which tells red, green and blue from grey.
    dtype
        The type of its pixels.
    colour
        The "#rrggbb" in which it is shown, if it has one.
    """

    offset: int
    tag: int
    dtype: np.dtype[Any]
    colour: str | None


class Layout(NamedTuple):
    """The arrangement of an image's pixels.

    Attributes
    ----------
    channel_dimensions
        The axes C (channels) and S (red, green and blue), along which the stored channels are arranged.
    dimensions
        The axes within each stored channel.
    channels
        The stored channels, in row-major order along C and S.
    """

    channel_dimensions: list[Dimension]
    dimensions: list[Dimension]
    channels: list[StoredChannel]


def read_layout(image: Element) -> Layout:
    """Read the layout from an image's XML element."""
    dimensions = _read_dimensions(image)
    channels = [_parse_channel(element.attrib) for element in image.iterfind(f"{DESCRIPTION_XPATH}/Channels/*")]
    channels.sort(key=lambda channel: channel.offset)

    samples = 1
    rgb_channels = _order_as_rgb(channels)
    if rgb_channels is not None:
        channels = rgb_channels
        samples = len(RGB_TAGS)
    channel_stride = channels[samples].offset - channels[0].offset if len(channels) > samples else 0
    channel_dimensions = [
        Dimension("C", len(channels) // samples, channel_stride),
        Dimension("S", samples, SAMPLES_STRIDE),
    ]
    return Layout(channel_dimensions, dimensions, channels)


def _read_dimensions(image: Element) -> list[Dimension]:
    """Read the dimensions, without those of length 1 outside the plane. A line scan is given a Y of length 1."""
    listed = [_parse_dimension(element.attrib) for element in image.iterfind(f"{DESCRIPTION_XPATH}/Dimensions/*")]
    dimensions = [dimension for dimension in listed if dimension.size != 1 or dimension.axis in "YX"]
    if all(dimension.axis != "Y" for dimension in dimensions):
        # The stride of an axis of length 1 only decides its place in the order, and the largest puts it first.
        max_stride = max((dimension.stride for dimension in dimensions), default=0)
        dimensions.insert(0, Dimension("Y", size=1, stride=max_stride))
    return dimensions


def _order_as_rgb(channels: list[StoredChannel]) -> list[StoredChannel] | None:
    """Put each three channels in the order red, green, blue. Return None unless they are interleaved colour pixels."""
    if not channels:
        return None
    ordered = []
    for start in range(0, len(channels), len(RGB_TAGS)):
        triple = sorted(channels[start : start + len(RGB_TAGS)], key=lambda channel: channel.tag)
        if [channel.tag for channel in triple] != RGB_TAGS:
            return None
        ordered += triple
    is_interleaved = channels[1].offset - channels[0].offset == channels[0].dtype.itemsize
    return ordered if is_interleaved else None


def _parse_dimension(attributes: Mapping[str, str]) -> Dimension:
    axis = AXES_BY_DIM_ID.get(attributes["DimID"], "Q")
    size = int(attributes["NumberOfElements"])
    spacing = 0.0
    if size > 1 and axis != "Q":
        spacing = abs(float(attributes["Length"])) / (size - 1)  # Length is from the first element to the last
    default_unit = "s" if axis == "T" else "m"
    unit = attributes.get("Unit") or default_unit
    return Dimension(axis, size, int(attributes["BytesInc"]), convert_step(axis, spacing, unit), attributes["DimID"])


def _parse_channel(attributes: Mapping[str, str]) -> StoredChannel:
    bits = int(attributes["Resolution"])
    itemsize = next((size for size in (1, 2, 4) if bits <= 8 * size), 8)
    kind = "f" if attributes["DataType"] == FLOAT_DATA_TYPE else "u"
    return StoredChannel(
        offset=int(attributes["BytesInc"]),
        tag=int(attributes["ChannelTag"]),
        dtype=np.dtype(f"<{kind}{itemsize}"),
        colour=LUT_COLOURS.get(attributes.get("LUTName", "").lower()),
    )
