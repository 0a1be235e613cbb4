"""The acquisition in a Zeiss CZI file. Its words are mostly OME's; the others are those that libCZI lists."""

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
from napari_esure.data.optics import Optics
from napari_esure.io.common import known_axes, to_number
from napari_esure.io.formats.czi import segments
from napari_esure.io.formats.czi.segments import Subblock

IMAGE = "Metadata/Information/Image"
# The modes that OME lacks; and the types of channel, which say more than the mode does.
MODES = {
    "ApoTome": "StructuredIllumination",
    "SEM": "Electron",
    "FIB": "Electron",
    "FIB_SEM": "Electron",
    "PalHR": "PALM",
    "SimHR": "StructuredIllumination",
}
POSITION_TAGS = {"x": "StageXPosition", "y": "StageYPosition", "z": "FocusPosition"}  # of a subblock, in µm


def read_optics(metadata: Element) -> list[Optics]:
    """Read the optics of all the file's channels. The objective is the one that it names, or else the only one."""
    used = [found.get("Id") for found in metadata.iterfind(f"{IMAGE}/ObjectiveSettings/ObjectiveRef")]
    lenses = metadata.findall("Metadata/Information/Instrument/Objectives/Objective")
    lenses = [lens for lens in lenses if lens.get("Id") in used or not used]
    lens = lenses[0] if len(lenses) == 1 else Element("Objective")
    index = metadata.findtext(f"{IMAGE}/ObjectiveSettings/RefractiveIndex")
    objective = {
        "na": lens.findtext("LensNA"),
        "medium": lens.findtext("Immersion"),
        "immersion": index or lens.findtext("ImmersionRefractiveIndex"),
        "magnification": lens.findtext("NominalMagnification"),
        "objective": lens.findtext("Manufacturer/Model") or lens.get("Name"),
    }
    channels = metadata.iterfind(f"{IMAGE}/Dimensions/Channels/Channel")
    return [Optics.stated(**objective, **_read_channel(channel)) for channel in channels]


def _read_channel(channel: Element) -> dict[str, Any]:
    kind = channel.findtext("ChannelType", "")
    mode = channel.findtext("AcquisitionMode", "")
    laser = channel.findtext("LightSourcesSettings/LightSourceSettings/Wavelength")
    facts = {
        "mode": "PhotonReassignment" if kind.startswith("AiryScan") else MODES.get(kind) or MODES.get(mode, mode),
        "illumination": channel.findtext("IlluminationType"),
        "contrast": channel.findtext("ContrastMethod"),
        "wavelength": channel.findtext("EmissionWavelength"),
        "excitation": channel.findtext("ExcitationWavelength") or laser,
        "pinhole": channel.findtext("PinholeSizeAiry"),
        "pinhole_diameter": channel.findtext("PinholeSize"),
    }
    if facts["contrast"] == "MultiPhotonFluorescence":
        facts |= {"contrast": "Fluorescence", "illumination": "NonLinear"}
    if re.match(r"T.PMT|ChD", channel.get("Name", "")):  # ZEN's names for the detector of transmitted light
        facts["illumination"] = "Transmitted"
    return facts


def read_planes(
    files: Mapping[int, Path], scene: Sequence[Subblock], bounds: Mapping[str, range], metadata: Element
) -> PlaneLog:
    """Read the log of a scene whose planes lie along `bounds`. A mosaic has its centre, and its first tile's time."""
    tiles = defaultdict(list)
    for subblock in scene:
        index = tuple(subblock.start.get(name, 0) - span.start for name, span in bounds.items())
        tiles[index].append(_read_tags(files[subblock.part], subblock))
    shape = tuple(map(len, bounds.values()))
    values = {name: np.full(shape, math.nan) for name in ("time", *POSITION_TAGS)}
    for index, tags in tiles.items():
        values["time"][index] = min(_read_time(each.get("AcquisitionTime", "")) for each in tags)
        for name, tag in POSITION_TAGS.items():
            positions = [to_number(each.get(tag)) for each in tags]
            values[name][index] = (min(positions) + max(positions)) / 2

    if np.isfinite(values["time"]).any():
        values["time"] = np.round(values["time"] - np.nanmin(values["time"]), 6)  # as precise as the dates are
    else:
        stamps = segments.read_time_stamps(files[0])[bounds["T"].start : bounds["T"].stop]
        if len(stamps) == len(bounds["T"]):
            values["time"] = (stamps - stamps[0]).reshape([-1 if name == "T" else 1 for name in bounds])
    if np.isnan(values["x"]).all():
        route = f"{IMAGE}/Dimensions/S/Scenes/Scene[@Index='{scene[0].start.get('S', 0)}']/CenterPosition"
        for name, text in zip("xy", metadata.findtext(route, "").split(","), strict=False):
            values[name][...] = to_number(text)
    return PlaneLog.of(known_axes(list(bounds)), shape, values)


def _read_tags(path: Path, subblock: Subblock) -> dict[str, str]:
    return dict(re.findall(r"<(AcquisitionTime|\w+Position)>([^<]*)<", segments.read_subblock_xml(path, subblock)))


def _read_time(text: str) -> float:
    try:
        return datetime.fromisoformat(text).timestamp()
    except (ValueError, OSError):  # Windows has no time stamps before 1970
        return math.nan
