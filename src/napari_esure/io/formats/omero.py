"""The "omero" block of an OME-Zarr, which tells viewers each channel's name, colour and window of values."""

import math
from typing import Any

import numpy as np

from napari_esure.data.array_types import Array
from napari_esure.data.stack import Stack, printable
from napari_esure.io.colours import WHITE, colours_of

MAX_SAMPLED_CHUNKS = 12  # of each channel, so that the cost does not grow with the image
CLIPPED_FRACTION = 0.001  # of the values, at each end of a new window
# The input's window still suits if the values fill this much of it, and this much of their range lies inside it.
MIN_WINDOW_FILLED = 0.2
MIN_RANGE_SHOWN = 0.6


def colour_of(channel: dict[str, Any]) -> str:
    return "#" + str(channel.get("color")).removeprefix("#").lower()


def describe_display(like: Stack, written: Any, channel_axis: int | None) -> dict[str, Any]:
    """Return the input's display, with the stack's colours, and with windows that suit the `written` Zarr array."""
    omero = _name_and_colour(like)
    for number, channel in enumerate(omero.get("channels", ())):
        values = _sample(written, channel_axis, number, like.extras.get("nodata"))
        channel["window"] = _choose_window(values, channel.get("window"))
    return omero


def _name_and_colour(like: Stack) -> dict[str, Any]:
    omero = dict(like.extras.get("omero") or {})
    channels = [dict(channel) for channel in omero.get("channels", ())]
    labels = tuple(printable(channel.get("label", "")) for channel in channels)
    is_renamed = bool(like.channels) and like.channels != labels
    if is_renamed or len(channels) != like.size("C") * like.size("S"):
        omero = {}
        channels = []
    if like.size("S") == 1 and (like.channels or "colours" in like.extras):
        names = like.channels or ("",) * like.size("C")
        channels = channels or [{"label": name, "color": WHITE[1:].upper()} for name in names]
        for channel, colour in zip(channels, colours_of(like), strict=True):
            if colour and colour != colour_of(channel):
                channel["color"] = colour[1:].upper()
                channel.pop("lut", None)  # which, like the greyscale model, would hide the colour
                omero["rdefs"] = {**omero.get("rdefs", {}), "model": "color"}
    return omero | {"channels": channels} if channels else {}


def _sample(array: Any, channel_axis: int | None, channel: int, nodata: float | None) -> Array:
    """Read the values of some chunks of a channel. Coarser levels would not do, since their means hide the extremes."""
    counts = list(array.cdata_shape)
    if channel_axis is not None:
        counts[channel_axis] = 1
    total = math.prod(counts)
    # A fixed seed gives the same file each time; even steps could land on the first plane of every volume.
    numbers = np.random.default_rng(0).choice(total, min(total, MAX_SAMPLED_CHUNKS), replace=False)
    parts = []
    for number in numbers:
        index = [int(at) for at in np.unravel_index(number, counts)]
        if channel_axis is not None:
            index[channel_axis] = channel
        chunk = array.blocks[tuple(index)]
        is_data = np.isfinite(chunk)
        if nodata is not None:
            is_data &= chunk != nodata
        parts.append(chunk[is_data])
    values = np.concatenate(parts)
    return (np.abs(values) if values.dtype.kind == "c" else values).astype(float)


def _choose_window(values: Array, inherited: dict[str, Any] | None) -> dict[str, Any]:
    if not values.size:
        return inherited or {"min": 0, "max": 1, "start": 0, "end": 1}
    lowest, start, end, highest = np.quantile(values, [0, CLIPPED_FRACTION, 1 - CLIPPED_FRACTION, 1]).tolist()
    if lowest == highest:  # a flat image is shown against zero
        lowest, highest = sorted([0.0, highest or 1.0])
    if start == end:  # as for a few spots on an empty field
        start, end = lowest, highest
    if inherited and not _hides(inherited, start, end):
        return inherited
    return {"min": lowest, "max": highest, "start": start, "end": end}


def _hides(window: dict[str, Any], low: float, high: float) -> bool:
    """Tell whether values from `low` to `high` would look flat, or be largely cut off."""
    start, end = window.get("start"), window.get("end")
    if not isinstance(start, int | float) or not isinstance(end, int | float):
        return False  # viewers then choose for themselves
    shown = min(high, end) - max(low, start)
    return shown < MIN_WINDOW_FILLED * (end - start) or shown < MIN_RANGE_SHOWN * (high - low)
