"""Read and write the "omero" block of an OME-Zarr's attributes, which tells viewers how to show each channel.

It gives a channel's name, its colour and its window. Here a window is the range of values that is shown from black to
full brightness. A result keeps the display of its input, as far as that still suits it.
"""

import math
from typing import Any

import numpy as np

from napari_esure.data.array_types import Array
from napari_esure.data.stack import Stack, to_printable
from napari_esure.io.colours import WHITE, get_colours

# At most this many chunks of each channel are read to find its range of values, so that the cost does not grow with the
# image. The number is a judgement: more would find rare extremes, and take longer.
MAX_SAMPLED_CHUNKS = 12
# This fraction of the values is left outside each end of a new window, so that outliers do not set the window.
CLIPPED_FRACTION = 0.001

# The input's window is kept if it passes both of these tests. The values are empirical; with higher ones it is replaced
# more often.
MIN_WINDOW_FILLED = 0.2  # the fraction of the window that the result's values must cover, or they would look flat
MIN_RANGE_SHOWN = 0.6  # the fraction of the result's range that must lie in the window, or much would be cut off


def read_colour(channel: dict[str, Any]) -> str:
    """Return the colour of one of the block's channels as "#rrggbb"."""
    return "#" + str(channel.get("color")).removeprefix("#").lower()


def describe_display(like: Stack, written: Any, channel_axis: int | None) -> dict[str, Any]:
    """Return the "omero" block for a result.

    Parameters
    ----------
    like
        The stack that was written. It has the channels' names and colours, and the input's "omero" block if there was
        one.
    written
        The Zarr array of the result at full resolution, from whose values the windows are chosen.
    channel_axis
        The index of that array's axis of channels, or None if it has none.

    Returns
    -------
    dict
        It is empty if nothing is known about the channels.
    """
    omero = _describe_channels(like)
    for number, channel in enumerate(omero.get("channels", ())):
        values = _sample_values(written, channel_axis, number, like.extras.get("nodata"))
        channel["window"] = _choose_window(values, channel.get("window"))
    return omero


def _describe_channels(like: Stack) -> dict[str, Any]:
    """Return a copy of the input's block, or a new one if the channels have changed, with the stack's colours."""
    omero = dict(like.extras.get("omero") or {})
    channels = [dict(channel) for channel in omero.get("channels", ())]
    labels = tuple(to_printable(channel.get("label", "")) for channel in channels)
    is_renamed = bool(like.channels) and like.channels != labels
    if is_renamed or len(channels) != like.size("C") * like.size("S"):
        omero = {}
        channels = []

    is_rgb = like.size("S") > 1
    if not is_rgb and (like.channels or "colours" in like.extras):
        if not channels:
            names = like.channels or ("",) * like.size("C")
            channels = [{"label": name, "color": _format_colour(WHITE)} for name in names]
        for channel, colour in zip(channels, get_colours(like), strict=True):
            if colour and colour != read_colour(channel):
                channel["color"] = _format_colour(colour)
                # A lookup table or the greyscale rendering model would hide the colour.
                channel.pop("lut", None)
                omero["rdefs"] = {**omero.get("rdefs", {}), "model": "color"}
    if not channels:
        return {}
    return omero | {"channels": channels}


def _format_colour(colour: str) -> str:
    """Turn "#rrggbb" into the block's "RRGGBB"."""
    return colour[1:].upper()


def _sample_values(array: Any, channel_axis: int | None, channel: int, nodata: float | None) -> Array:
    """Read the valid values of some randomly chosen chunks of a channel: those that are finite and are not `nodata`.

    The chunks are at full resolution, since the means in a coarser level of the pyramid would hide the extremes.
    """
    chunk_counts = list(array.cdata_shape)
    if channel_axis is not None:
        chunk_counts[channel_axis] = 1
    total = math.prod(chunk_counts)
    # Evenly spaced chunks could all be in the first plane of a volume, so they are drawn at random. The fixed seed
    # gives the same file each time.
    numbers = np.random.default_rng(0).choice(total, min(total, MAX_SAMPLED_CHUNKS), replace=False)
    parts = []
    for number in numbers:
        index = [int(position) for position in np.unravel_index(number, chunk_counts)]
        if channel_axis is not None:
            index[channel_axis] = channel
        chunk = array.blocks[tuple(index)]
        is_valid = np.isfinite(chunk)
        if nodata is not None:
            is_valid &= chunk != nodata
        parts.append(chunk[is_valid])
    values = np.concatenate(parts)
    if values.dtype.kind == "c":
        values = np.abs(values)
    return values.astype(float)


def _choose_window(values: Array, inherited: dict[str, Any] | None) -> dict[str, Any]:
    """Return the input's window, `inherited`, if it suits the values, or else one that spans nearly all of them.

    A window runs from "start" to "end". Its "min" and "max" are the limits of the data.
    """
    if not values.size:
        return inherited or {"min": 0, "max": 1, "start": 0, "end": 1}
    minimum, start, end, maximum = np.quantile(values, [0, CLIPPED_FRACTION, 1 - CLIPPED_FRACTION, 1]).tolist()
    if minimum == maximum:  # a flat image is shown against zero
        minimum, maximum = sorted([0.0, maximum or 1.0])
    if start == end:  # as for a few spots on an empty field
        start = minimum
        end = maximum
    if inherited and not _is_unsuitable(inherited, start, end):
        return inherited
    return {"min": minimum, "max": maximum, "start": start, "end": end}


def _is_unsuitable(window: dict[str, Any], low: float, high: float) -> bool:
    """Tell whether values from `low` to `high` would look flat in a window, or be largely cut off."""
    start = window.get("start")
    end = window.get("end")
    if not isinstance(start, int | float) or not isinstance(end, int | float):
        return False  # viewers then choose for themselves
    overlap = min(high, end) - max(low, start)
    return overlap < MIN_WINDOW_FILLED * (end - start) or overlap < MIN_RANGE_SHOWN * (high - low)
