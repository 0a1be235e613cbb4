"""The acquisition in a Nikon ND2 file."""

import math
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from napari_esure.data.acquisition import PlaneLog
from napari_esure.data.array_types import Array
from napari_esure.data.optics import Optics
from napari_esure.io.common import known_axes

# The mode for each of nd2's modality flags. A channel has several, and the first in this list decides.
MODES = {
    "SIM": "StructuredIllumination",
    "VCS": "StructuredIllumination",
    "iSIM": "PhotonReassignment",
    "RCM": "PhotonReassignment",
    "sora": "PhotonReassignment",
    "liveSR": "PhotonReassignment",
    "multiphoton": "MultiPhotonMicroscopy",
    "nonDescannedDetector": "MultiPhotonMicroscopy",
    "TIRF": "TIRF",
    "sweptFieldConfocalSlit": "SlitScanConfocal",
    "sweptFieldConfocalPinhole": "SweptFieldConfocal",
    "spinningDiskConfocal": "SpinningDiskConfocal",
    "dsdConfocal": "SpinningDiskConfocal",
    "laserScanConfocal": "LaserScanningConfocalMicroscopy",
    "camera": "WideField",
    "fluorescence": "WideField",
}
CONTRASTS = {
    "phaseContrast": "Phase",
    "diContrast": "DIC",
    "brightfield": "Brightfield",
    "fluorescence": "Fluorescence",
}
# The chunks with a number for each frame: its time in ms, and the stage's position in µm.
TIMES_CHUNK = b"CustomData|AcqTimesCache"
POSITION_CHUNKS = {"x": b"CustomData|X", "y": b"CustomData|Y", "z": b"CustomData|Z"}


def read_optics(described: Any) -> Optics:
    """Read one of the channels of nd2's metadata."""
    microscope = described.microscope
    flags = microscope.modalityFlags
    mode = next((word for flag, word in MODES.items() if flag in flags), "")
    return Optics.stated(
        mode,
        illumination="Transmitted" if {"brightfield", "transmitDetector"} & set(flags) else "",
        contrast=next((word for flag, word in CONTRASTS.items() if flag in flags), ""),
        na=microscope.objectiveNumericalAperture,
        immersion=microscope.immersionRefractiveIndex,
        magnification=microscope.objectiveMagnification,
        objective=microscope.objectiveName,
        wavelength=described.channel.emissionLambdaNm,
        excitation=described.channel.excitationLambdaNm,
        pinhole_diameter=microscope.pinholeDiameterUm,
    )


def read_planes(file: Any, loops: Mapping[str, int], read_numbers: Callable[[bytes], Array]) -> PlaneLog:
    """Read the log of the frames, which `loops` lays out. `read_numbers` gives a chunk, or nothing if it is absent."""
    grid = (*loops.values(), 1)  # the channels of a frame share its entry
    count = math.prod(grid)
    values: dict[str, Any] = {}
    times = read_numbers(TIMES_CHUNK)[:count]
    if len(times) == count:
        values["time"] = times.reshape(grid) / 1000
        values |= _read_set_positions(file, loops)
    for name, chunk in POSITION_CHUNKS.items():
        measured = read_numbers(chunk)[:count]
        if len(measured) == count and measured.any():  # it is all zeros where the stage was not read
            values[name] = measured.reshape(grid)
    if "z" in values:
        values.pop("stage_z", None)
    return PlaneLog.of(known_axes([*loops, "C"]), (*loops.values(), file.sizes.get("C", 1)), values)


def _read_set_positions(file: Any, loops: Mapping[str, int]) -> dict[str, Array]:
    """Read the position that the stage was sent to, for each of the experiment's points."""
    frames = np.arange(math.prod(loops.values())).reshape(*loops.values(), 1)
    firsts = frames[tuple(slice(None if axis == "P" else 1) for axis in loops)]
    described = [file.frame_metadata(int(number)).channels for number in firsts.ravel()]
    points = [channels[0].position.stagePositionUm for channels in described if channels]
    if not np.any(points):
        return {}
    names = "x", "y", "stage_z" if "Z" in loops else "z"
    return {name: column.reshape(firsts.shape) for name, column in zip(names, np.transpose(points), strict=True)}
