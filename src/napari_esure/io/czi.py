"""Zeiss CZI, which is read whole."""

from __future__ import annotations

from pathlib import Path
from xml.etree import ElementTree

from napari_esure.data.stack import Stack
from napari_esure.io.common import Entry, check_fits, known_axes, optional, without_singletons


def entries(path: Path) -> list[Entry]:
    with optional("czifile").CziFile(path) as file:
        check_fits(path.name, file.shape, file.dtype.itemsize)
        # With more than one worker the library swallows errors, and leaves zeros.
        pixels, metadata = file.asarray(max_workers=1), ElementTree.fromstring(file.metadata())
        data, axes = without_singletons(pixels, known_axes([{"S": "Q", "0": "S"}.get(a, a) for a in file.axes]))
    distances = metadata.iterfind(".//Scaling/Items/Distance")
    scale = {distance.attrib["Id"]: float(distance.findtext("Value") or 0) * 1e6 for distance in distances}
    scale["T"] = float(metadata.findtext(".//Dimensions/T/Positions/Interval/Increment") or 0)
    channels = tuple(c.get("Name", "") for c in metadata.iterfind(".//Information/Image/Dimensions/Channels/Channel"))
    return [Entry("", data.shape, lambda: Stack(data, axes, scale, channels, path.name))]
