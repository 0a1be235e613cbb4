"""The acquisition in a Zeiss LSM file, from the scan information as tifffile names it."""

import re
from collections.abc import Iterator
from typing import Any

import numpy as np

from napari_esure.data.acquisition import Acquisition, PlaneLog
from napari_esure.data.optics import Optics, choose_laser, shared_optics
from napari_esure.data.stack import Stack

TRANSMITTED_DETECTORS = ("ChD", "T PMT")
MEDIA = {"Oil": "Oil", "W": "Water", "Water": "Water", "Glyc": "Glycerol", "Imm": "Multi"}  # as objectives are engraved


def read_acquisition(info: dict[str, Any], stack: Stack) -> Acquisition:
    scan = info.get("ScanInformation", {})
    objective = _read_objective(scan.get("Objective", ""))
    optics = [Optics.stated(**objective, **facts) for facts in _read_channels(scan)]
    if len(optics) != stack.size("C"):  # as in a spectral scan, or with a ratio channel
        optics = [shared_optics(optics or [Optics.stated(**objective)])] * stack.size("C")
    values = {}
    stamps = np.asarray(info.get("TimeStamps", ()), float)
    if len(stamps) == stack.size("T") > 1:
        values["time"] = (stamps - stamps[0]).reshape([-1 if axis == "T" else 1 for axis in stack.axes])
    return Acquisition(optics, PlaneLog.of(stack.axes, stack.shape, values))


def _read_objective(name: str) -> dict[str, Any]:
    """Read a name such as "Plan-Apochromat 100x/1.4 Oil Ph3"."""
    facts = {"objective": name, "medium": next((MEDIA[word] for word in name.split() if word in MEDIA), "")}
    if figures := re.search(r"([\d.]+)x/([\d.]+)", name):
        facts |= {"magnification": figures[1], "na": figures[2]}
    return facts


def _read_channels(scan: dict[str, Any]) -> Iterator[dict[str, Any]]:
    for track in scan.get("Tracks", ()):
        if not track.get("Acquire") or track.get("IsBleachTrack"):
            continue
        lines = [light.get("Wavelength", 0) for light in track.get("IlluminationChannels", ())]
        for detector in track.get("DetectionChannels", ()):
            if detector.get("Acquire"):
                yield _read_detector(detector, lines)


def _read_detector(detector: dict[str, Any], lines: list[float]) -> dict[str, Any]:
    name = detector.get("ChannelName", "")
    band = _read_band(detector)
    return {
        "mode": "MultiPhotonMicroscopy" if name.startswith("NDD") else "LaserScanningConfocalMicroscopy",
        "illumination": "Transmitted" if name.startswith(TRANSMITTED_DETECTORS) else "",
        "wavelength": sum(band) / 2 if band else None,
        "excitation": choose_laser(lines, band),
        "pinhole_diameter": detector.get("PinholeDiameter"),
    }


def _read_band(detector: dict[str, Any]) -> tuple[float, float] | None:
    """Read the range of a spectral detector, or of a filter such as "BP 505-530". A long-pass filter has none."""
    if detector.get("SpiWavelengthStart") and detector.get("SpiWavelengthStop"):
        return detector["SpiWavelengthStart"], detector["SpiWavelengthStop"]
    edges = re.search(r"(\d{3})\s*-\s*(\d{3})", detector.get("FilterName", ""))
    return (float(edges[1]), float(edges[2])) if edges else None
