"""Reading how an image was acquired from a Zeiss LSM file, the TIFF of Zeiss's confocal microscopes.

The acquisition is each channel's optics, from which a point spread function can be computed, and the time of each
frame. The keys are tifffile's names for the fields of the header. A track is Zeiss's word for a set of lasers and
detectors that are used together, and each detector that records gives one channel. What is read is gathered as "facts":
keyword arguments of `Optics.from_metadata`, with wavelengths in nanometres. Among them, "wavelength" is that of the
emission.
"""

import re
from collections.abc import Iterator
from typing import Any

import numpy as np

from napari_esure.data.acquisition import Acquisition, PlaneLog
from napari_esure.data.optics import Optics, choose_laser, find_common_optics
from napari_esure.data.stack import Stack

TRANSMITTED_DETECTORS = ("ChD", "T PMT")  # how the names of the detectors of transmitted light begin
# How the name of a non-descanned detector begins. Such a detector is used for multiphoton imaging.
MULTIPHOTON_DETECTOR = "NDD"
# OME's name for each immersion medium, by the word that is engraved on an objective
MEDIA = {"Oil": "Oil", "W": "Water", "Water": "Water", "Glyc": "Glycerol", "Imm": "Multi"}


def read_acquisition(header: dict[str, Any], stack: Stack) -> Acquisition:
    """Read the optics of the stack's channels and the times of its frames from tifffile's ``lsm_metadata``."""
    scan = header.get("ScanInformation", {})
    objective = _read_objective(scan.get("Objective", ""))
    optics = [Optics.from_metadata(**objective, **facts) for facts in _read_channels(scan)]
    if len(optics) != stack.size("C"):  # as in a spectral scan, or with a ratio channel
        # Detectors cannot be matched to channels, so each channel gets what all the detectors have in common.
        optics = [find_common_optics(optics or [Optics.from_metadata(**objective)])] * stack.size("C")
    values = {}
    time_stamps = np.asarray(header.get("TimeStamps", ()), float)  # seconds
    if stack.size("T") > 1 and len(time_stamps) == stack.size("T"):
        along_time = [-1 if axis == "T" else 1 for axis in stack.axes]
        values["time"] = (time_stamps - time_stamps[0]).reshape(along_time)
    return Acquisition(optics, PlaneLog.from_values(stack.axes, stack.shape, values))


def _read_objective(name: str) -> dict[str, Any]:
    """Read the magnification, numerical aperture and medium from a name such as "Plan-Apochromat 100x/1.4 Oil Ph3"."""
    facts = {"objective": name, "medium": next((MEDIA[word] for word in name.split() if word in MEDIA), "")}
    if match := re.search(r"(?P<magnification>[\d.]+)x/(?P<na>[\d.]+)", name):
        facts |= match.groupdict()
    return facts


def _read_channels(scan: dict[str, Any]) -> Iterator[dict[str, Any]]:
    """Yield the facts of each detector that recorded an image, track by track."""
    for track in scan.get("Tracks", ()):
        if not track.get("Acquire") or track.get("IsBleachTrack"):
            continue
        laser_lines = [light.get("Wavelength", 0) for light in track.get("IlluminationChannels", ())]
        for detector in track.get("DetectionChannels", ()):
            if detector.get("Acquire"):
                yield _read_detector(detector, laser_lines)


def _read_detector(detector: dict[str, Any], laser_lines: list[float]) -> dict[str, Any]:
    name = detector.get("ChannelName", "")
    band = _read_band(detector)
    return {
        "mode": "MultiPhotonMicroscopy" if name.startswith(MULTIPHOTON_DETECTOR) else "LaserScanningConfocalMicroscopy",
        "illumination": "Transmitted" if name.startswith(TRANSMITTED_DETECTORS) else "",
        "wavelength": sum(band) / 2 if band else None,
        "excitation": choose_laser(laser_lines, band),
        "pinhole_diameter": detector.get("PinholeDiameter"),
    }


def _read_band(detector: dict[str, Any]) -> tuple[float, float] | None:
    """Read the shortest and longest wavelength that a detector sees, in nm.

    They come from a spectral detector's settings, or from the name of a filter such as "BP 505-530". A long-pass filter
    has no such band, and gives None.
    """
    if detector.get("SpiWavelengthStart") and detector.get("SpiWavelengthStop"):
        return detector["SpiWavelengthStart"], detector["SpiWavelengthStop"]
    edges = re.search(r"(\d{3})\s*-\s*(\d{3})", detector.get("FilterName", ""))
    return (float(edges[1]), float(edges[2])) if edges else None
