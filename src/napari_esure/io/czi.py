"""Zeiss CZI, which is read whole."""

from __future__ import annotations

from functools import partial
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

from napari_esure.data.stack import Array, Stack
from napari_esure.io.common import Entry, known_axes, optional, read_whole, without_singletons
from napari_esure.io.limits import check_fits


def _scenes(file: Any) -> list[Any]:
    """Python 3.11 gets the czifile of 2019, in which the file is one image with an axis of scenes."""
    return list(file.scenes.values()) if hasattr(file, "scenes") else [file]


def _pixels(path: Path, number: int) -> Array:
    with optional("czifile").CziFile(path) as file:
        scene = _scenes(file)[number]
        # With more than one worker, that version swallows errors and leaves zeros.
        return scene.asarray(max_workers=1) if scene is file else scene.asarray()


def entries(path: Path) -> list[Entry]:
    with optional("czifile").CziFile(path) as file:
        return [
            Entry("", tuple(map(int, scene.shape)), partial(_load, path, n)) for n, scene in enumerate(_scenes(file))
        ]


def _load(path: Path, number: int) -> Stack:
    with optional("czifile").CziFile(path) as file:
        scene, metadata = _scenes(file)[number], ElementTree.fromstring(file.metadata())
        check_fits(path.name, scene.shape, scene.dtype.itemsize)
        letters = {"S": "Q", "0": "S"} if scene is file else {}
        axes = known_axes([letters.get(axis, axis) for axis in scene.axes])
        data, axes = without_singletons(read_whole(_pixels, path, number, scene.shape, scene.dtype), axes)
    distances = metadata.iterfind(".//Scaling/Items/Distance")
    scale = {distance.attrib["Id"]: float(distance.findtext("Value") or 0) * 1e6 for distance in distances}
    scale["T"] = float(metadata.findtext(".//Dimensions/T/Positions/Interval/Increment") or 0)
    channels = tuple(c.get("Name", "") for c in metadata.iterfind(".//Information/Image/Dimensions/Channels/Channel"))
    return Stack(data, axes, scale, channels, path.name)
