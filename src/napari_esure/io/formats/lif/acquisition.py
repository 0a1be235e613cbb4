"""Read how a Leica LIF image was acquired: each channel's optics, and each plane's time and stage position.

They come from the hardware settings that Leica's program LAS X writes into the image's XML. One main setting describes
the objective and the scan. A sequential scan records its channels in several steps, and adds a setting with the lasers
and detectors of each step. What is found is gathered as "facts": keyword arguments of `Optics.from_metadata`, in the
vocabulary of OME (the Open Microscopy Environment). Among them, "immersion" is a refractive index, "wavelength" is that
of the emission, and "pinhole" is in Airy units.

A `PlaneLog` is the table of the planes' times and positions.
"""

import math
from collections.abc import Iterator, Sequence
from typing import Any
from xml.etree.ElementTree import Element

import numpy as np

from napari_esure.data.acquisition import Acquisition, PlaneLog
from napari_esure.data.array_types import Array
from napari_esure.data.optics import Optics, choose_laser, find_common_optics
from napari_esure.io.common import to_number
from napari_esure.io.formats.lif.layout import DESCRIPTION_XPATH, Dimension

MICROMETRES_PER_METRE = 1e6  # the file gives lengths in metres

# The format's DimID of each axis that matters here.
Z_DIM_ID = "3"
EMISSION_SWEEP_DIM_ID = "5"  # a series of detection wavelengths
EXCITATION_SWEEP_DIM_ID = "9"  # a series of laser wavelengths
TILE_DIM_ID = "10"  # the stage positions of a tile scan

# OME's word for each of a camera's contrasting methods. They may have the prefix TL- (transmitted light) or IL-
# (incident light).
CONTRASTS = {
    "FLUO": "Fluorescence",
    "BF": "Brightfield",
    "PH": "Phase",
    "DIC": "DIC",
    "DF": "Darkfield",
    "POL": "PolarizedLight",
    "IMC": "HoffmanModulation",
}


def read_acquisition(image: Element, stamps: Array | None, dimensions: Sequence[Dimension]) -> Acquisition:
    """Read the optics of an image's channels, and the log of its planes.

    Parameters
    ----------
    image
        The image's XML element.
    stamps
        The date and time of each plane in the order of storage, or None if they are not known.
    dimensions
        All the image's axes, in the order of storage.
    """
    # An empty element stands in for a missing one, and answers None to everything.
    hardware = next(image.iterfind("Data/Image/Attachment[@Name='HardwareSetting']"), Element("Attachment"))
    main = next(hardware.iterfind("*[@NumericalAperture]"), Element("Setting"))
    return Acquisition(_read_optics(hardware, main, dimensions), _read_plane_log(image, main, stamps, dimensions))


def _read_optics(hardware: Element, main: Element, dimensions: Sequence[Dimension]) -> list[Optics]:
    """Return the optics of each channel.

    If the settings list another number of channels than the image has, they cannot be matched. Every channel then gets
    only the facts that all the listed channels share.
    """
    instrument = {
        "mode": "LaserScanningConfocalMicroscopy" if hardware.get("DataSourceTypeName") == "Confocal" else "",
        "na": main.get("NumericalAperture"),
        "immersion": main.get("RefractionIndex"),
        "medium": main.get("Immersion"),
        "magnification": main.get("Magnification"),
        "objective": main.get("ObjectiveName"),
    }
    channels = [_read_camera_channel(info) for info in main.iter("WideFieldChannelInfo")]
    sequential_steps = hardware.findall("LDM_Block_Sequential/LDM_Block_Sequential_List/*")
    for setting in sequential_steps or [main]:
        channels += _read_scanned_channels(setting, main)

    channel_count = math.prod(dimension.size for dimension in dimensions if dimension.axis == "C")
    are_channels_matched = len(channels) == channel_count
    dim_ids = {dimension.dim_id for dimension in dimensions}
    # `unknown` overrides facts that would mislead. The settings hold only the last wavelength of a sweep, and the
    # emission of an unmatched channel is not known.
    unknown: dict[str, Any] = {}
    if EMISSION_SWEEP_DIM_ID in dim_ids or not are_channels_matched:
        unknown["wavelength"] = None
    if EXCITATION_SWEEP_DIM_ID in dim_ids:
        unknown["excitation"] = None

    if are_channels_matched:
        return [Optics.from_metadata(**(instrument | facts | unknown)) for facts in channels]
    candidates = [Optics.from_metadata(**(instrument | facts)) for facts in channels or [_read_scan(main, main)]]
    shared = Optics.from_metadata(**(find_common_optics(candidates).facts | unknown))
    return [shared] * channel_count


def _read_camera_channel(info: Element) -> dict[str, Any]:
    prefix, _, method = info.get("ContrastingMethodName", "").upper().rpartition("-")
    return {
        "mode": "TIRF" if method == "TIRF" else "WideField",
        "illumination": "Transmitted" if prefix == "TL" else "",
        "contrast": CONTRASTS.get(method),
        "wavelength": info.get("EmissionWavelength"),
        "excitation": info.get("ExcitationWavelength"),
    }


def _read_scanned_channels(setting: Element, main: Element) -> Iterator[dict[str, Any]]:
    """Read the channel of each active detector, in one step of a sequential scan or in a simultaneous one."""
    bands = {element.get("Channel"): element for element in setting.iterfind("Spectro/MultiBand")}
    for detector in setting.iterfind("DetectorList/Detector[@IsActive='1']"):
        facts = _read_scan(setting, main)
        band = _read_band(bands.get(detector.get("Channel"), Element("MultiBand")))
        facts["wavelength"] = sum(band) / 2 if band else None
        facts["excitation"] = _read_excitation(setting, band)
        if detector.get("ScanType") == "TLD" or "Trans" in detector.get("Name", ""):  # a transmitted-light detector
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
    if _is_sted(setting, attributes.get("IsSTEDActive")):
        facts["mode"] = "STED"
    return facts


def _is_sted(setting: Element, sted_flag: str | None) -> bool:
    """Tell whether a depletion laser was on.

    `sted_flag` is the attribute IsSTEDActive. A "0" rules STED out. Otherwise the power of the depletion lasers
    decides, and a "1" is trusted only if the setting lists no such laser.
    """
    if sted_flag == "0":
        return False
    lines = _list_laser_lines(setting, depleting=True)
    if lines:
        return any(_has_power(line) for line in lines)
    return sted_flag == "1"


def _list_laser_lines(setting: Element, *, depleting: bool) -> list[Element]:
    """List the lines of the STED depletion lasers if `depleting` is true, and otherwise those of all other lasers."""
    lines = []
    for source in setting.iter("Aotf"):  # the acousto-optic tunable filter, which sets the power of each line
        is_depleting = "STED" in source.get("LightSourceName", "")
        if is_depleting == depleting:
            lines += source.findall("LaserLineSetting")
    return lines


def _has_power(line: Element) -> bool:
    return to_number(line.get("IntensityDev")) > 0


def _read_excitation(setting: Element, band: tuple[float, float] | None) -> float | None:
    """Return the wavelength in nm of the laser that excites what a detector sees in `band`, if that is clear."""
    powered = [line for line in _list_laser_lines(setting, depleting=False) if _has_power(line)]
    ticked = [line for line in powered if line.get("IsLineChecked") == "1"]
    multiphoton = _read_multiphoton_wavelengths(setting)
    # Lines that are ticked in LAS X are tried first. Only some lasers have a box to tick, so if that gives no answer,
    # all lines with power are tried.
    for lines in (ticked, powered):
        wavelengths = [to_number(line.get("LaserLine")) for line in lines]
        if wavelength := choose_laser(wavelengths + multiphoton, band):
            return wavelength
    return None


def _read_multiphoton_wavelengths(setting: Element) -> list[float]:
    """Return the wavelengths in nm of the multiphoton lasers that were on.

    They are found by their open shutters, since a laser that is dimmed by a filter wheel is not listed among the lines.
    """
    open_sources = {shutter.get("LightSourceName", "") for shutter in setting.iterfind("ShutterList/*[@IsActive='1']")}
    multiphoton = {name for name in open_sources if name.startswith("MP")}
    lasers = [laser for laser in setting.iterfind("LaserArray/Laser") if laser.get("LightSourceName") in multiphoton]
    return [to_number(laser.get("Wavelength")) for laser in lasers]


def _read_band(band: Element) -> tuple[float, float] | None:
    """Return the shortest and longest wavelength that a detector sees, in nm, if both are given."""
    low = to_number(band.get("LeftWorld"))
    high = to_number(band.get("RightWorld"))
    return (low, high) if math.isfinite(low + high) else None


def _read_plane_log(image: Element, main: Element, stamps: Array | None, dimensions: Sequence[Dimension]) -> PlaneLog:
    positions = _read_stage_positions(image, main, dimensions)
    values = {name: metres * MICROMETRES_PER_METRE for name, metres in positions.items()}
    # One entry for each plane: Y, X and the colour samples (S) lie within a plane.
    grid_shape = [1 if dimension.axis in "YXS" else dimension.size for dimension in dimensions]
    if stamps is not None and stamps.size == math.prod(grid_shape):
        seconds = (stamps - stamps.min()) / np.timedelta64(1, "s")
        values["time"] = seconds.reshape(grid_shape)
    return PlaneLog.from_values([dimension.axis for dimension in dimensions], grid_shape, values)


def _read_stage_positions(image: Element, main: Element, dimensions: Sequence[Dimension]) -> dict[str, Any]:
    """Return x, y and z in metres, each as a number or as an array that broadcasts against the image."""
    sizes = {dimension.dim_id: dimension.size for dimension in dimensions if dimension.axis not in "YXS"}

    def lay_along(dim_id: str, values: Any) -> Array:
        return np.reshape(values, [-1 if dimension.dim_id == dim_id else 1 for dimension in dimensions])

    positions: dict[str, Any] = {}
    tiles = image.findall("Data/Image/Attachment[@Name='TileScanInfo']/Tile")
    if len(tiles) == sizes.get(TILE_DIM_ID, 1):
        positions["x"] = lay_along(TILE_DIM_ID, [to_number(tile.get("PosX")) for tile in tiles])
        positions["y"] = lay_along(TILE_DIM_ID, [to_number(tile.get("PosY")) for tile in tiles])
    elif TILE_DIM_ID not in sizes:  # one position cannot stand for several tiles
        positions["x"] = to_number(main.get("StagePosX"))
        positions["y"] = to_number(main.get("StagePosY"))

    if Z_DIM_ID in sizes:
        (z_element,) = image.iterfind(f"{DESCRIPTION_XPATH}/Dimensions/*[@DimID='{Z_DIM_ID}']")
        offsets = np.linspace(0, to_number(z_element.get("Length")), sizes[Z_DIM_ID])
        positions["z"] = lay_along(Z_DIM_ID, to_number(z_element.get("Origin")) + offsets)
    else:
        positions["z"] = to_number(main.get("ZPosition"))
    return positions
