"""Read how an Imaris image was acquired: each channel's optics, and each plane's time and position.

Imaris keeps these as text attributes of HDF5 groups: one group for the image, one for each channel, and one for the
times. The functions here take those attributes as dictionaries. The optics are given in the vocabulary of OME (the Open
Microscopy Environment). A `PlaneLog` is the table of the planes' times and positions.
"""

import re
from contextlib import suppress
from datetime import datetime
from typing import Any

import numpy as np

from napari_esure.data.acquisition import PlaneLog
from napari_esure.data.array_types import Array
from napari_esure.data.optics import Optics
from napari_esure.io.common import to_number
from napari_esure.io.units import convert_step

# Imaris's MicroscopeMode is free text. The first key of this table that occurs in it gives the kind of microscopy.
MODES = {
    "sted": "STED",
    "harmonic": "SecondHarmonicGenerationImaging",
    "photon": "MultiPhotonMicroscopy",
    "sheet": "SPIM",
    "spim": "SPIM",
    "tirf": "TIRF",
    "structured": "StructuredIllumination",
    "bright": "BrightField",
    "transmi": "BrightField",
    "spinning": "SpinningDiskConfocal",
    "slit": "SlitScanConfocal",
    "confocal": "LaserScanningConfocalMicroscopy",
    "wide": "WideField",
}
# In µm. The attribute LSMPinhole is read without a unit. A value below this is ignored, since it is more likely a
# default, or a size in Airy units, than a diameter in µm. The limit is a judgement: a higher one would also discard
# real diameters.
MIN_PINHOLE_DIAMETER = 5
# A number or a range of two, perhaps after "BP" for a band-pass filter, and perhaps before a unit.
NUMBER_OR_BAND = re.compile(r"(?:BP\s*)?(?P<low>[\d.]+)(?:\s*-\s*(?P<high>[\d.]+))?[^\d]*")


def read_optics(image: dict[str, str], channel: dict[str, str]) -> Optics:
    """Read a channel's optics from its attributes. One that is absent or empty is taken from the image's attributes.

    In `Optics`, `immersion` is the refractive index of the immersion medium, and `wavelength` is that of the emission.
    """
    stated = image | {name: text for name, text in channel.items() if text}
    mode_text = stated.get("MicroscopeMode", "")
    mode = next((mode for keyword, mode in MODES.items() if keyword in mode_text.lower()), mode_text)
    pinhole = _parse_quantity(stated.get("LSMPinhole", ""))
    return Optics.from_metadata(
        mode,
        na=_parse_quantity(stated.get("NumericalAperture", "")),
        immersion=_parse_quantity(stated.get("RefractionIndexImmersion", "")),
        magnification=_parse_quantity(stated.get("LensPower", "")),
        wavelength=_parse_quantity(stated.get("LSMEmissionWavelength", "")),
        excitation=_parse_quantity(stated.get("LSMExcitationWavelength", "")),
        pinhole_diameter=pinhole if pinhole >= MIN_PINHOLE_DIAMETER else None,
    )


def _parse_quantity(text: str) -> float:
    """Read text such as "488 nm" or "63x", or the middle of a band such as "BP 500-550". Anything else is NaN."""
    match = NUMBER_OR_BAND.fullmatch(text)
    if match is None:
        return np.nan
    low = to_number(match["low"])
    high = to_number(match["high"] or match["low"])
    return (low + high) / 2


def read_times(time_info: dict[str, str], count: int) -> Array | None:
    """Read the times of `count` time points, in seconds since the first. Return None if any is missing or damaged."""
    with suppress(KeyError, ValueError):
        stamps = [datetime.fromisoformat(time_info[f"TimePoint{index + 1}"]) for index in range(count)]
        return np.array([(stamp - stamps[0]).total_seconds() for stamp in stamps])
    return None


def read_plane_log(image: dict[str, str], seconds: Array | None, shape: tuple[int, ...]) -> PlaneLog:
    """Return the time and position of each plane of an image whose `shape` is TCZYX.

    `seconds` is the result of `read_times`. Positions are in µm: x and y are those of the image's lowest corner
    (ExtMin), and z is that of each slice's lower face. A corner at (0, 0, 0) is taken to mean that the stage's position
    was not recorded, and the log then has no positions.
    """
    values: dict[str, Any] = {}
    if seconds is not None:
        values["time"] = seconds[:, None, None]
    micrometres_per_unit = convert_step("X", 1, image.get("Unit", "um"))
    x = to_number(image.get("ExtMin0")) * micrometres_per_unit
    y = to_number(image.get("ExtMin1")) * micrometres_per_unit
    z_start = to_number(image.get("ExtMin2")) * micrometres_per_unit
    if x or y or z_start:
        z_stop = to_number(image.get("ExtMax2")) * micrometres_per_unit
        values |= {"x": x, "y": y, "z": np.linspace(z_start, z_stop, shape[2], endpoint=False)}
    return PlaneLog.from_values("TCZ", shape[:3], values)
