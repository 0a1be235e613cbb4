"""Nikon ND2."""

from __future__ import annotations

import weakref
from pathlib import Path

from napari_esure.data.lazy import one_at_a_time, stacked
from napari_esure.data.stack import Array, Key, Stack
from napari_esure.io.common import Entry, known_axes, optional


def entries(path: Path) -> list[Entry]:
    file = optional("nd2").ND2File(path)
    axes, shape = known_axes(list(file.sizes)), tuple(file.shape)
    lead = sum(axis not in "CYXS" for axis in axes)

    def read(number: int, key: Key) -> Array:
        if number % 64 == 63:  # the library maps the file, and pages that were read would stay in memory
            file.close()
            file.open()
        frame: Array = file.read_frame(number).reshape(shape[lead:])[key].copy()
        return frame

    data = one_at_a_time(stacked(shape[:lead], shape[lead:], file.dtype, read))
    weakref.finalize(data, file.close)
    channels = file.metadata.channels or []
    calibrated = channels[0].volume.axesCalibrated if channels else (False,) * 3
    scale = {axis: size for axis, size, known in zip("XYZ", file.voxel_size(), calibrated, strict=True) if known}
    for loop in file.experiment:
        if loop.type in ("TimeLoop", "NETimeLoop"):
            scale["T"] = (loop.parameters if loop.type == "TimeLoop" else loop.parameters.periods[0]).periodMs / 1000
    stack = Stack(data, axes, scale, tuple(channel.channel.name for channel in channels), path.name)
    return [Entry("", shape, lambda: stack)]
