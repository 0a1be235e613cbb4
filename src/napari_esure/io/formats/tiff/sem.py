"""Reading the pixel size from the TIFFs of scanning electron microscopes by Zeiss, Thermo (FEI) and Tescan.

Each maker keeps it in a private tag. `file` is a `tifffile.TiffFile`, whose ``is_sem`` means Zeiss only.
"""

import re
from typing import Any

from napari_esure.io.common import to_number
from napari_esure.io.units import convert_step

# In pixels. Zeiss's "Pixel Size" is for a display of this width, whatever the width of the stored image.
ZEISS_DISPLAY_WIDTH = 1024
TESCAN_TAG = 50431  # holds lines of text such as "PixelSizeX=1e-9", in metres


def read_scale(file: Any) -> dict[str, float]:
    """Read the steps along X and Y in µm, of which an unknown one is 0 or NaN. Other TIFFs give an empty result."""
    page = file.pages.first
    if file.is_sem:
        return dict.fromkeys("XY", _read_zeiss_pixel_size(file.sem_metadata, page.imagewidth))
    if file.is_fei:
        scan = file.fei_metadata.get("Scan", {})
        return {"X": _to_micrometres(scan.get("PixelWidth"), "m"), "Y": _to_micrometres(scan.get("PixelHeight"), "m")}
    if TESCAN_TAG in page.tags:
        sizes = re.findall(r"PixelSize([XY])=([-+.\deE]+)", str(page.tags.valueof(TESCAN_TAG)))
        return {axis: _to_micrometres(size, "m") for axis, size in sizes}
    return {}


def _read_zeiss_pixel_size(header: dict[str, Any], width: int) -> float:
    """Read the size of a stored pixel, or else derive it from that of a displayed one. `width` is in stored pixels."""

    def read_length(key: str) -> float:
        entry = header.get(key, ())
        if len(entry) != 3:
            return 0.0
        _label, value, unit = entry
        return _to_micrometres(value, unit)

    return read_length("ap_image_pixel_size") or read_length("ap_pixel_size") * ZEISS_DISPLAY_WIDTH / width


def _to_micrometres(value: Any, unit: str) -> float:
    return convert_step("X", to_number(str(value)), unit)
