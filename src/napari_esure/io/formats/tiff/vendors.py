"""Calibration and channel names in the TIFFs of instruments, and in plain ones."""

import math
from typing import Any

import numpy as np
import tifffile

from napari_esure.io.formats.tiff import sem
from napari_esure.io.units import step

# In micrometres. A plain TIFF with larger pixels describes a print or a screen, and these are mostly given in inches.
COARSEST_RESOLUTION, COARSEST_IN_INCHES = 50.0, 10.0
SHORTEST_TIMED = 0.01  # seconds; ten ticks of MetaMorph's clock


def scale_and_channels(file: Any, kind: str) -> tuple[dict[str, float], tuple[str, ...]]:
    if file.is_lsm:
        info = file.lsm_metadata
        scale = {axis: info[f"VoxelSize{axis}"] * 1e6 for axis in "XYZ" if info[f"VoxelSize{axis}"] > 1e-15}
        return scale | {"T": info["TimeIntervall"]}, tuple(info.get("ChannelColors", {}).get("ColorNames", ()))
    if file.is_stk:
        info = file.stk_metadata
        unit = info.get("CalibrationUnits") if info.get("SpatialCalibration", True) else None
        scale = {axis: step(axis, info.get(f"{axis}Calibration"), unit) for axis in "XY"}
        intervals = np.diff(np.array(info.get("TimeCreated", []), float)) / 1000  # milliseconds since midnight
        interval = float(np.median(intervals)) if intervals.size else 0
        scale["T"] = interval * (interval >= SHORTEST_TIMED)
        return scale | {"Z": float(np.median(np.abs(info.get("ZDistance", 0))))}, ()
    if file.is_scanimage:
        return _scanimage(file)
    if kind == "mmstack":
        info = file.micromanager_metadata["Summary"]
        size, depth = info.get("PixelSize_um", 0), abs(info.get("z-step_um", 0))
        scale = {"X": size, "Y": size, "Z": depth, "T": info.get("Interval_ms", 0) / 1000}
        return scale, tuple(info.get("ChNames", ()))
    if scale := sem.read_scale(file):
        return scale, ()
    unit = {2: 25400.0, 3: 1e4, 4: 1e3, 5: 1.0}.get(file.pages.first.resolutionunit, 0)
    sizes = {axis: size * unit for axis, size in pixel_sizes(file).items()}
    coarsest = COARSEST_IN_INCHES if file.pages.first.resolutionunit == 2 else COARSEST_RESOLUTION
    return {axis: size for axis, size in sizes.items() if size < coarsest}, ()


def pixel_sizes(file: Any) -> dict[str, float]:
    resolutions = {axis: file.pages.first.tags.valueof(f"{axis}Resolution") for axis in "XY"}
    return {axis: value[1] / value[0] for axis, value in resolutions.items() if value and value[0]}


def _scanimage_settings(file: Any) -> dict[str, Any]:
    recent = (file.scanimage_metadata or {}).get("FrameData")
    return dict(recent or tifffile.matlabstr2py(file.pages.first.description))


def _scanimage(file: Any) -> tuple[dict[str, float], tuple[str, ...]]:
    info = _scanimage_settings(file)
    rate = info.get("SI.hRoiManager.scanFrameRate") or info.get("state.acq.frameRate") or math.inf
    depth = info.get("SI.hStackManager.stackZStepSize") or info.get("state.acq.zStepSize") or 0
    names, saved = (np.ravel(info.get(f"SI.hChannels.{key}", [])).tolist() for key in ("channelName", "channelSave"))
    channels = tuple(names[number - 1] for number in saved if number <= len(names))
    return {"T": (info.get("SI.hScan2D.logAverageFactor") or 1) / rate, "Z": abs(depth)}, channels


def scanimage_layout(file: Any) -> tuple[int, int, int] | None:
    """Slices, frames and channels of ScanImage 3, whose pages tifffile reads as one sequence."""
    info = _scanimage_settings(file) if file.is_scanimage else {}
    if "state.acq.numberOfZSlices" not in info:
        return None
    slices = info["state.acq.numberOfZSlices"]
    channels = sum(bool(info.get(f"state.acq.savingChannel{number}")) for number in range(1, 5)) or 1
    return slices, len(file.pages) // (slices * channels), channels


def sequence_axis(file: Any) -> str | None:
    """MetaMorph names the axis of a z-stack, so its other stacks are taken as time."""
    return "T" if file.is_stk or file.is_scanimage else None
