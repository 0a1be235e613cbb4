"""Write the report on a deconvolved image: one self-contained HTML page.

It shows any warnings, each channel before and after in XY and XZ with its residual, and how it was solved. This file
gathers those for the Jinja template beside it.
"""

from typing import NamedTuple

import numpy as np
from scipy import ndimage

from napari_esure.data.array_types import Array
from napari_esure.data.channel import Channel, replace_coordinate, separate_channels
from napari_esure.data.stack import Stack
from napari_esure.io.guard import Output
from napari_esure.io.records import read_record
from napari_esure.workflows.figures import Picture, make_picture
from napari_esure.workflows.report_page import (
    MAX_REPORTED_CHANNELS,
    PICTURE_SIDE,
    describe_position,
    find_shown_window,
    write_page,
)


class _ChannelSection(NamedTuple):
    """The part of the page that is about one channel."""

    name: str
    psf: str  # in words
    position: str  # which plane, rows and columns are shown, in words
    pictures: dict[str, Picture]  # by their captions


def write_deconvolution_report(output: Output, raw: Stack, result: Stack, residual: Stack) -> None:
    """Write the report on a result, which must still have its record."""
    record = read_record(result)
    sections = [
        _ChannelSection(channel.name, psf, describe_position(channel), _make_pictures(channel, result, residual))
        for channel, psf in zip(separate_channels(raw)[:MAX_REPORTED_CHANNELS], record["psf"], strict=False)
    ]
    write_page(output, "deconvolution_report.html", raw, record=record, channels=sections)


def _make_pictures(raw: Channel, result: Stack, residual: Stack) -> dict[str, Picture]:
    index, box = find_shown_window(raw)
    sides = {"Before": raw, "After": raw.in_stack(result)}
    planes = {caption: channel.read(index, box) for caption, channel in sides.items()}
    if raw.stack.size("Z") > 1:
        planes |= {f"{caption}, XZ through the middle row": _read_xz(channel) for caption, channel in sides.items()}
    planes["The input less the result, blurred again"] = raw.in_stack(residual).read(index, box)
    return {caption: make_picture(raw.encoding.to_display(plane)) for caption, plane in planes.items()}


def _read_xz(channel: Channel) -> Array:
    """Return a section through the middle of the shown window as (component, z, x), with Z on the scale of X."""
    index, (rows, columns) = find_shown_window(channel)
    row = (rows.start + rows.stop) // 2
    z_axis = channel.grid_axes.index("Z")
    depth = channel.grid[z_axis]
    lines = [channel.read(replace_coordinate(index, z_axis, z), (slice(row, row + 1), columns)) for z in range(depth)]
    scale = channel.stack.scale
    stretch = scale["Z"] / scale["X"] if {"Z", "X"} <= scale.keys() else 1
    height = np.clip(round(depth * stretch), 1, PICTURE_SIDE)
    return np.asarray(ndimage.zoom(np.concatenate(lines, axis=1), (1, height / depth, 1), order=0))
