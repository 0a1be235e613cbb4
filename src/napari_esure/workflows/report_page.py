"""What the reports on a denoised and on a deconvolved image share: the page, and the part of an image that it shows."""

import math
from typing import Any, NamedTuple

import jinja2

from napari_esure.data.channel import Channel, Index
from napari_esure.data.stack import Box, Stack
from napari_esure.io.guard import Output
from napari_esure.noise.model import format_number

MAX_REPORTED_CHANNELS = 12  # each adds a megabyte to the page
PICTURE_SIDE = 512  # pixels; the middle of the middle plane is cropped to this, the width at which it is drawn
MAX_SCALE_BAR_FRACTION = 0.25  # of a picture's width, so that the bar hides little


class _ScaleBar(NamedTuple):
    percent: float  # of a picture's width
    label: str


def write_page(output: Output, template: str, stack: Stack, **values: Any) -> None:
    """Write the report on a stack, from a template that extends `report_page.html` and the values that it needs."""
    templates = jinja2.Environment(loader=jinja2.PackageLoader("napari_esure", "workflows"), autoescape=True)
    templates.filters["number"] = format_number
    page = templates.get_template(template).render(name=stack.name, scale_bar=_choose_scale_bar(stack), **values)
    output.write_bytes(page.encode(errors="replace"))


def find_shown_window(channel: Channel) -> tuple[Index, Box]:
    """Return the index of a channel's middle plane, and the box in the middle of that."""
    rows, columns = (
        slice(max((side - PICTURE_SIDE) // 2, 0), min((side + PICTURE_SIDE) // 2, side)) for side in channel.plane_shape
    )
    return tuple(size // 2 for size in channel.grid), (rows, columns)


def describe_position(channel: Channel) -> str:
    """Say which part of a channel is shown. Planes and pixels count from 0, as in napari."""
    stack = channel.stack
    index, (rows, columns) = find_shown_window(channel)
    phrases = []
    # A channel may cover only a range of the stack's planes along an axis, and `index` counts within that range.
    for axis, planes, coordinate in zip(channel.grid_axes, channel.ranges, index, strict=True):
        plane = planes[coordinate]
        phrase = f"{axis} = {plane}"
        unit = stack.units.get(axis, "").replace("um", "µm")
        if unit:
            phrase += f" ({plane * stack.scale[axis]:.4g} {unit})"
        phrases.append(phrase)
    phrases.append(f"rows {rows.start} to {rows.stop - 1}")
    phrases.append(f"columns {columns.start} to {columns.stop - 1}")
    return ", ".join(phrases)


def _choose_scale_bar(stack: Stack) -> _ScaleBar:
    """Return the longest bar that fits, of 1, 2 or 5 times a power of ten."""
    width = min(stack.size("X"), PICTURE_SIDE) * stack.scale.get("X", 1)
    max_length = width * MAX_SCALE_BAR_FRACTION
    decade = 10.0 ** math.floor(math.log10(max_length))
    length = decade
    for factor in (2, 5):
        if factor * decade <= max_length:
            length = factor * decade
    unit = "µm" if "X" in stack.scale else "pixels"
    return _ScaleBar(percent=100 * length / width, label=f"{length:g} {unit}")
