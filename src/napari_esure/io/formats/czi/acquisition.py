"""Read how a Zeiss CZI image was acquired: each channel's optics, and each plane's time and stage position.

The optics come from the file's XML metadata, and are given in the vocabulary of OME (the Open Microscopy Environment).
CZI mostly uses the same words, and the rest are listed by Zeiss's library libCZI. Times and positions come from the
subblocks, which are the pieces in which the image is stored, usually one for each tile of each plane.

A scene is one imaged region, such as a well. A `PlaneLog` is the table of a scene's times and positions.
"""

import math
import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from datetime import datetime
from pathlib import Path
from typing import Any
from xml.etree.ElementTree import Element

import numpy as np

from napari_esure.data.acquisition import PlaneLog
from napari_esure.data.array_types import Array
from napari_esure.data.optics import Optics
from napari_esure.io.common import to_number, to_stack_axes
from napari_esure.io.formats.czi.segments import Subblock, read_subblock_xml, read_time_stamps

IMAGE_XPATH = "Metadata/Information/Image"  # the element of the metadata that describes the image
CHANNELS_XPATH = f"{IMAGE_XPATH}/Dimensions/Channels/Channel"  # the element of each of its channels
# Our name for each of CZI's values of AcquisitionMode and of ChannelType that OME lacks.
MODES = {
    "ApoTome": "StructuredIllumination",
    "SEM": "Electron",
    "FIB": "Electron",
    "FIB_SEM": "Electron",
    "PalHR": "PALM",
    "SimHR": "StructuredIllumination",
}
# The tag in a subblock's XML that gives each coordinate of the stage, in µm.
POSITION_TAGS = {"x": "StageXPosition", "y": "StageYPosition", "z": "FocusPosition"}
TRANSMISSION_DETECTOR = re.compile(r"T.PMT|ChD")  # how Zeiss's program ZEN names a channel of transmitted light
# Times in seconds are rounded to this many decimals. Dates are parsed to a microsecond, so further digits are only
# rounding errors.
TIME_DECIMALS = 6


def read_optics(metadata: Element) -> list[Optics]:
    """Read the optics of all the file's channels."""
    objective = _read_objective(metadata)
    return [
        Optics.from_metadata(**objective, **_read_channel(channel)) for channel in metadata.iterfind(CHANNELS_XPATH)
    ]


def _read_objective(metadata: Element) -> dict[str, Any]:
    """Describe the objective that the image refers to, or else the instrument's only one.

    The keys are fields of `Optics`, in which "immersion" is the refractive index of the medium.
    """
    used_ids = [reference.get("Id") for reference in metadata.iterfind(f"{IMAGE_XPATH}/ObjectiveSettings/ObjectiveRef")]
    lenses = metadata.findall("Metadata/Information/Instrument/Objectives/Objective")
    if used_ids:
        lenses = [lens for lens in lenses if lens.get("Id") in used_ids]
    lens = lenses[0] if len(lenses) == 1 else Element("Objective")  # an empty element answers None to everything
    refractive_index = metadata.findtext(f"{IMAGE_XPATH}/ObjectiveSettings/RefractiveIndex")
    return {
        "na": lens.findtext("LensNA"),
        "medium": lens.findtext("Immersion"),
        "immersion": refractive_index or lens.findtext("ImmersionRefractiveIndex"),
        "magnification": lens.findtext("NominalMagnification"),
        "objective": lens.findtext("Manufacturer/Model") or lens.get("Name"),
    }


def _read_channel(channel: Element) -> dict[str, Any]:
    """Describe one channel's light path, as keyword arguments of `Optics.from_metadata`.

    "wavelength" is that of the emission. "pinhole" is in Airy units, and "pinhole_diameter" in µm.
    """
    laser = channel.findtext("LightSourcesSettings/LightSourceSettings/Wavelength")
    facts = {
        "mode": _read_mode(channel),
        "illumination": channel.findtext("IlluminationType"),
        "contrast": channel.findtext("ContrastMethod"),
        "wavelength": channel.findtext("EmissionWavelength"),
        "excitation": channel.findtext("ExcitationWavelength") or laser,
        "pinhole": channel.findtext("PinholeSizeAiry"),
        "pinhole_diameter": channel.findtext("PinholeSize"),
    }
    if facts["contrast"] == "MultiPhotonFluorescence":
        facts["contrast"] = "Fluorescence"
        facts["illumination"] = "NonLinear"
    if TRANSMISSION_DETECTOR.match(channel.get("Name", "")):
        facts["illumination"] = "Transmitted"
    return facts


def _read_mode(channel: Element) -> str:
    """Return the kind of microscopy. ChannelType is more specific than AcquisitionMode, and so is tried first."""
    channel_type = channel.findtext("ChannelType", "")
    if channel_type.startswith("AiryScan"):
        return "PhotonReassignment"
    if channel_type in MODES:
        return MODES[channel_type]
    mode = channel.findtext("AcquisitionMode", "")
    return MODES.get(mode, mode)


def read_plane_log(
    files: Mapping[int, Path], scene: Sequence[Subblock], bounds: Mapping[str, range], metadata: Element
) -> PlaneLog:
    """Read the time and the stage's position for each plane of a scene.

    Parameters
    ----------
    files
        The file of each numbered part of the acquisition. The main file is 0.
    scene
        The subblocks of one imaged region.
    bounds
        The coordinates that the scene covers along each axis outside the plane, such as T, C and Z.
    metadata
        The root of the file's XML, which is used where the subblocks give no position.

    Returns
    -------
    PlaneLog
        Its times are in seconds since the scene's first plane, and its positions in µm.
    """
    values = _read_subblock_values(files, scene, bounds)

    if np.isfinite(values["time"]).any():
        values["time"] = np.round(values["time"] - np.nanmin(values["time"]), TIME_DECIMALS)
    else:
        # No subblock gives a time, so the file's list of one time stamp for each time point is used.
        stamps = read_time_stamps(files[0])[bounds["T"].start : bounds["T"].stop]
        if len(stamps) == len(bounds["T"]):
            values["time"] = (stamps - stamps[0]).reshape([-1 if name == "T" else 1 for name in bounds])

    if np.isnan(values["x"]).all():
        scene_number = scene[0].start.get("S", 0)
        centre = metadata.findtext(
            f"{IMAGE_XPATH}/Dimensions/S/Scenes/Scene[@Index='{scene_number}']/CenterPosition", ""
        )
        for name, text in zip("xy", centre.split(","), strict=False):
            values[name][...] = to_number(text)
    return PlaneLog.from_values(to_stack_axes(list(bounds)), tuple(map(len, bounds.values())), values)


def _read_subblock_values(
    files: Mapping[int, Path], scene: Sequence[Subblock], bounds: Mapping[str, range]
) -> dict[str, Array]:
    """Return arrays of each plane's time, x, y and z, with NaN where its subblocks do not say.

    A plane of several tiles gets the time of its earliest tile, and the position midway between its outermost tiles.
    """
    tags_by_plane = defaultdict(list)
    for subblock in scene:
        index = tuple(subblock.start.get(name, 0) - bound.start for name, bound in bounds.items())
        tags_by_plane[index].append(_read_tags(files[subblock.part], subblock))

    shape = tuple(map(len, bounds.values()))
    values = {name: np.full(shape, math.nan) for name in ("time", *POSITION_TAGS)}
    for index, tiles in tags_by_plane.items():
        values["time"][index] = min(_parse_time(tags.get("AcquisitionTime", "")) for tags in tiles)
        for name, tag in POSITION_TAGS.items():
            positions = [to_number(tags.get(tag)) for tags in tiles]
            values[name][index] = (min(positions) + max(positions)) / 2
    return values


def _read_tags(path: Path, subblock: Subblock) -> dict[str, str]:
    """Return the text of the tags of time and position in a subblock's XML, by their names."""
    return dict(re.findall(r"<(AcquisitionTime|\w+Position)>([^<]*)<", read_subblock_xml(path, subblock)))


def _parse_time(text: str) -> float:
    """Convert an ISO date and time to seconds since 1970, or to NaN if that fails."""
    try:
        return datetime.fromisoformat(text).timestamp()
    except (ValueError, OSError):  # Windows has no time stamps before 1970
        return math.nan
