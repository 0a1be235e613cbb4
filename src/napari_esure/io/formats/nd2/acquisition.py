"""Read how a Nikon ND2 image was acquired: each channel's optics, and each frame's time and stage position.

A frame holds all channels of one plane. The frames were taken in nested loops, such as over time (T), stage points (P)
and depth (Z). The metadata come from the nd2 library, and the optics are given in the vocabulary of OME (the Open
Microscopy Environment). A `PlaneLog` is the table of the frames' times and positions.
"""

import math
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from napari_esure.data.acquisition import PlaneLog
from napari_esure.data.array_types import Array
from napari_esure.data.optics import Optics
from napari_esure.io.common import to_stack_axes

MILLISECONDS_PER_SECOND = 1000  # the file gives times in milliseconds

# The kind of microscopy for each of nd2's modality flags. A channel has several flags, and the one that comes first in
# this table decides.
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
# The contrast method for each modality flag. Here too, the flag that comes first in the table decides.
CONTRASTS = {
    "phaseContrast": "Phase",
    "diContrast": "DIC",
    "brightfield": "Brightfield",
    "fluorescence": "Fluorescence",
}
TRANSMITTED_LIGHT_FLAGS = {"brightfield", "transmitDetector"}  # either marks a channel of transmitted light

# The names of the file's chunks of metadata that hold a number for each frame.
TIMES_CHUNK = b"CustomData|AcqTimesCache"  # in ms
POSITION_CHUNKS = {"x": b"CustomData|X", "y": b"CustomData|Y", "z": b"CustomData|Z"}  # of the stage, in µm


def read_optics(channel: Any) -> Optics:
    """Read the optics from one of the channels of nd2's metadata.

    In `Optics`, `immersion` is the refractive index of the immersion medium, and `wavelength` is that of the emission.
    """
    microscope = channel.microscope
    flags = microscope.modalityFlags
    return Optics.from_metadata(
        _look_up_first(MODES, flags),
        illumination="Transmitted" if TRANSMITTED_LIGHT_FLAGS & set(flags) else "",
        contrast=_look_up_first(CONTRASTS, flags),
        na=microscope.objectiveNumericalAperture,
        immersion=microscope.immersionRefractiveIndex,
        magnification=microscope.objectiveMagnification,
        objective=microscope.objectiveName,
        wavelength=channel.channel.emissionLambdaNm,
        excitation=channel.channel.excitationLambdaNm,
        pinhole_diameter=microscope.pinholeDiameterUm,
    )


def _look_up_first(table: Mapping[str, str], flags: list[str]) -> str:
    """Return the table's word for its first entry that is among the flags, or "" if none is."""
    return next((word for flag, word in table.items() if flag in flags), "")


def read_plane_log(file: Any, loops: Mapping[str, int], read_numbers: Callable[[bytes], Array]) -> PlaneLog:
    """Read the time and the stage's position for each frame.

    Parameters
    ----------
    file
        An open ``nd2.ND2File``.
    loops
        The length of each loop by its letter, from the outermost to the innermost.
    read_numbers
        Returns the numbers in the chunk of a given name, or an empty array if the file lacks it.

    Returns
    -------
    PlaneLog
        Its times are in seconds and its positions in µm. The positions that the stage was sent to are used only where
        the file has no measured ones.
    """
    grid_shape = (*loops.values(), 1)  # the last axis is C: the channels of a frame share its values
    frame_count = math.prod(grid_shape)
    values: dict[str, Any] = {}
    times = read_numbers(TIMES_CHUNK)[:frame_count]
    if len(times) == frame_count:
        values["time"] = times.reshape(grid_shape) / MILLISECONDS_PER_SECOND
        values |= _read_set_positions(file, loops)
    for name, chunk in POSITION_CHUNKS.items():
        measured = read_numbers(chunk)[:frame_count]
        if len(measured) == frame_count and measured.any():  # it is all zeros where the stage was not read
            values[name] = measured.reshape(grid_shape)
    if "z" in values:  # "stage_z", the depth of the whole stack, is needed only if the planes have none
        values.pop("stage_z", None)
    return PlaneLog.from_values(to_stack_axes([*loops, "C"]), (*loops.values(), file.sizes.get("C", 1)), values)


def _read_set_positions(file: Any, loops: Mapping[str, int]) -> dict[str, Array]:
    """Read the position that the stage was sent to, from the first frame at each of the experiment's points."""
    frame_numbers = np.arange(math.prod(loops.values())).reshape(*loops.values(), 1)
    first_frames = frame_numbers[tuple(slice(None) if axis == "P" else slice(1) for axis in loops)]
    points = []
    for number in first_frames.ravel():
        channels = file.frame_metadata(int(number)).channels
        if channels:
            points.append(channels[0].position.stagePositionUm)
    if not np.any(points):
        return {}
    depth_name = "stage_z" if "Z" in loops else "z"  # with a loop over Z, it is the depth of the stack as a whole
    coordinates = zip(("x", "y", depth_name), np.transpose(points), strict=True)
    return {name: values.reshape(first_frames.shape) for name, values in coordinates}
