"""The pixel size in the TIFFs of scanning electron microscopes."""

import re
from typing import Any

from napari_esure.io.common import to_number
from napari_esure.io.units import step

ZEISS_DISPLAY_WIDTH = 1024  # pixels; Zeiss's "Pixel Size" is that of its display, whatever size is stored
TESCAN_TAG = 50431


def read_scale(file: Any) -> dict[str, float]:
    """Read the steps along X and Y in µm, of which an unknown one is 0 or NaN. Any other TIFF gives none."""
    page = file.pages.first
    if file.is_sem:
        return dict.fromkeys("XY", _zeiss_pixel_size(file.sem_metadata, page.imagewidth))
    if file.is_fei:
        scan = file.fei_metadata.get("Scan", {})
        return {"X": _micrometres(scan.get("PixelWidth"), "m"), "Y": _micrometres(scan.get("PixelHeight"), "m")}
    if TESCAN_TAG in page.tags:
        sizes = re.findall(r"PixelSize([XY])=([-+.\deE]+)", str(page.tags.valueof(TESCAN_TAG)))
        return {axis: _micrometres(size, "m") for axis, size in sizes}
    return {}


def _zeiss_pixel_size(header: dict[str, Any], width: int) -> float:
    def read(key: str) -> float:
        entry = header.get(key, ())  # a label, a value and a unit
        return _micrometres(*entry[1:]) if len(entry) == 3 else 0.0

    return read("ap_image_pixel_size") or read("ap_pixel_size") * ZEISS_DISPLAY_WIDTH / width


def _micrometres(value: Any, unit: str) -> float:
    return step("X", to_number(str(value)), unit)
