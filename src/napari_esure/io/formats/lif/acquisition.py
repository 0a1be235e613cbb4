"""The acquisition in a Leica LIF file, from the hardware settings as LAS X writes them."""

import math
from collections.abc import Iterator, Sequence
from typing import Any
from xml.etree.ElementTree import Element

import numpy as np

from napari_esure.data.acquisition import Acquisition, PlaneLog
from napari_esure.data.array_types import Array
from napari_esure.data.optics import Optics, choose_laser, shared_optics
from napari_esure.io.common import to_number

MICROMETRES_PER_METRE = 1e6
# The format's DimID of each axis that matters here.
Z_AXIS = "3"
EMISSION_SWEEP = "5"
EXCITATION_SWEEP = "9"
TILES = "10"
# OME's word for each of a camera's contrasting methods, which may have the prefix TL- or IL-.
CONTRASTS = {
    "FLUO": "Fluorescence",
    "BF": "Brightfield",
    "PH": "Phase",
    "DIC": "DIC",
    "DF": "Darkfield",
    "POL": "PolarizedLight",
    "IMC": "HoffmanModulation",
}


def read_acquisition(image: Element, stamps: Array | None, axes: Sequence[tuple[str, str, int]]) -> Acquisition:
    """Read the acquisition of an image, given its time stamps and each stored axis's letter, DimID and size."""
    hardware = next(image.iterfind("Data/Image/Attachment[@Name='HardwareSetting']"), Element("Attachment"))
    main = next(hardware.iterfind("*[@NumericalAperture]"), Element("Setting"))
    count = math.prod(size for letter, _, size in axes if letter == "C")
    optics = _read_optics(hardware, main, count, {code for _, code, _ in axes})
    return Acquisition(optics, _read_planes(image, main, stamps, axes))


def _read_optics(hardware: Element, main: Element, count: int, dimensions: set[str]) -> list[Optics]:
    instrument = {
        "mode": "LaserScanningConfocalMicroscopy" if hardware.get("DataSourceTypeName") == "Confocal" else "",
        "na": main.get("NumericalAperture"),
        "immersion": main.get("RefractionIndex"),
        "medium": main.get("Immersion"),
        "magnification": main.get("Magnification"),
        "objective": main.get("ObjectiveName"),
    }
    channels = [_read_camera_channel(info) for info in main.iter("WideFieldChannelInfo")]
    for setting in hardware.findall("LDM_Block_Sequential/LDM_Block_Sequential_List/*") or [main]:
        channels += _read_scanned_channels(setting, main)

    unknown: dict[str, Any] = {}  # the settings hold only the last step of a sweep
    if EMISSION_SWEEP in dimensions or len(channels) != count:
        unknown["wavelength"] = None
    if EXCITATION_SWEEP in dimensions:
        unknown["excitation"] = None
    if len(channels) == count:
        return [Optics.stated(**instrument | facts | unknown) for facts in channels]
    candidates = [Optics.stated(**instrument | facts) for facts in channels or [_read_scan(main, main)]]
    return [Optics.stated(**shared_optics(candidates).facts | unknown)] * count


def _read_camera_channel(info: Element) -> dict[str, Any]:
    side, _, method = info.get("ContrastingMethodName", "").upper().rpartition("-")
    return {
        "mode": "TIRF" if method == "TIRF" else "WideField",
        "illumination": "Transmitted" if side == "TL" else "",
        "contrast": CONTRASTS.get(method),
        "wavelength": info.get("EmissionWavelength"),
        "excitation": info.get("ExcitationWavelength"),
    }


def _read_scanned_channels(setting: Element, main: Element) -> Iterator[dict[str, Any]]:
    """Read the channel of each active detector, in one step of a sequential scan or in a simultaneous one."""
    bands = {found.get("Channel"): found for found in setting.iterfind("Spectro/MultiBand")}
    for detector in setting.iterfind("DetectorList/Detector[@IsActive='1']"):
        facts = _read_scan(setting, main)
        band = _read_band(bands.get(detector.get("Channel"), Element("MultiBand")))
        facts["wavelength"] = sum(band) / 2 if band else None
        facts["excitation"] = _read_laser(setting, band)
        if detector.get("ScanType") == "TLD" or "Trans" in detector.get("Name", ""):
            facts["illumination"] = "Transmitted"
        elif detector.get("ScanType") == "RLD":  # a non-descanned detector, which has no pinhole
            facts.setdefault("mode", "MultiPhotonMicroscopy")
        yield facts


def _read_scan(setting: Element, main: Element) -> dict[str, Any]:
    """Read what the detectors of one step share. A step lists only some attributes, and has the rest from `main`."""
    attributes = main.attrib | setting.attrib
    facts: dict[str, Any] = {
        "pinhole": attributes.get("PinholeAiry"),
        "pinhole_wavelength": attributes.get("EmissionWavelengthForPinholeAiryCalculation"),
        "pinhole_diameter": to_number(attributes.get("Pinhole")) * MICROMETRES_PER_METRE,
    }
    flag = attributes.get("IsSTEDActive")
    powers = [to_number(line.get("IntensityDev")) for line in _list_lines(setting, depleting=True)]
    is_depleted = any(power > 0 for power in powers) if powers else flag == "1"
    if is_depleted and flag != "0":
        facts["mode"] = "STED"
    return facts


def _list_lines(setting: Element, *, depleting: bool) -> list[Element]:
    """List the lines of the STED lasers, or those of all the others."""
    sources = [aotf for aotf in setting.iter("Aotf") if ("STED" in aotf.get("LightSourceName", "")) == depleting]
    return [line for source in sources for line in source.iterfind("LaserLineSetting")]


def _read_laser(setting: Element, band: tuple[float, float] | None) -> float | None:
    lit = [line for line in _list_lines(setting, depleting=False) if to_number(line.get("IntensityDev")) > 0]
    # A multiphoton laser may be dimmed by a filter wheel, and then has no line.
    opened = {shutter.get("LightSourceName", "") for shutter in setting.iterfind("ShutterList/*[@IsActive='1']")}
    multiphoton = {name for name in opened if name.startswith("MP")}
    lasers = [laser for laser in setting.iterfind("LaserArray/Laser") if laser.get("LightSourceName") in multiphoton]
    infrared = [to_number(laser.get("Wavelength")) for laser in lasers]
    # Only some lasers have a box to tick, so a line without a tick may be on as well.
    ticked = [line for line in lit if line.get("IsLineChecked") == "1"]
    for lines in (ticked, lit):
        if laser := choose_laser([to_number(line.get("LaserLine")) for line in lines] + infrared, band):
            return laser
    return None


def _read_band(band: Element) -> tuple[float, float] | None:
    edges = to_number(band.get("LeftWorld")), to_number(band.get("RightWorld"))
    return edges if math.isfinite(sum(edges)) else None


def _read_planes(image: Element, main: Element, stamps: Array | None, axes: Sequence[tuple[str, str, int]]) -> PlaneLog:
    grid = [1 if letter in "YXS" else size for letter, _, size in axes]
    sizes = {code: size for letter, code, size in axes if letter not in "YXS"}

    def along(code: str, figures: Any) -> Array:
        return np.reshape(figures, [-1 if own == code else 1 for _, own, _ in axes])

    metres: dict[str, Any] = {"x": to_number(main.get("StagePosX")), "y": to_number(main.get("StagePosY"))}
    tiles = image.findall("Data/Image/Attachment[@Name='TileScanInfo']/Tile")
    if len(tiles) == sizes.get(TILES, 1):
        metres = {name: along(TILES, [to_number(tile.get(f"Pos{name.upper()}")) for tile in tiles]) for name in "xy"}
    elif TILES in sizes:
        metres = {}
    if Z_AXIS in sizes:
        (depth,) = image.iterfind(f"Data/Image/ImageDescription/Dimensions/*[@DimID='{Z_AXIS}']")
        offsets = np.linspace(0, to_number(depth.get("Length")), sizes[Z_AXIS])
        metres["z"] = along(Z_AXIS, to_number(depth.get("Origin")) + offsets)
    else:
        metres["z"] = to_number(main.get("ZPosition"))

    values = {name: position * MICROMETRES_PER_METRE for name, position in metres.items()}
    if stamps is not None and stamps.size == math.prod(grid):
        values["time"] = ((stamps - stamps.min()) / np.timedelta64(1, "s")).reshape(grid)
    return PlaneLog.of([letter for letter, _, _ in axes], grid, values)
