"""Calibration and channel names in the dialects of TIFF."""

from __future__ import annotations

import math
from typing import Any, TypeAlias
from xml.etree import ElementTree

import numpy as np
import tifffile

from napari_esure.io.units import step

Calibration: TypeAlias = tuple[dict[str, float], tuple[str, ...]]
OWN_KEY = "napari_esure"
NODATA_TAG = 42113
GEOTIFF_TAGS = (33550, 33922, 34264, 34735, 34736, 34737, NODATA_TAG, 50844)
COARSEST_RESOLUTION = 50.0  # micrometres; a plain TIFF with larger pixels describes a print or a screen


def calibration(file: Any, number: int, xml: str | None) -> Calibration:
    kind = file.series[number].kind
    if kind == "ome" and xml:
        return _ome(xml, number)
    if kind == "shaped" and (own := file.shaped_metadata[number].get(OWN_KEY)):
        return own["scale"], tuple(own["channels"])
    if file.is_lsm:
        info = file.lsm_metadata
        scale = {axis: info[f"VoxelSize{axis}"] * 1e6 for axis in "XYZ" if info[f"VoxelSize{axis}"] > 1e-15}
        return scale | {"T": info["TimeIntervall"]}, tuple(info.get("ChannelColors", {}).get("ColorNames", ()))
    if file.is_stk:
        info, unit = file.stk_metadata, file.stk_metadata.get("CalibrationUnits")
        scale = {axis: step(axis, info.get(f"{axis}Calibration"), unit) for axis in "XY"}
        return scale | {"Z": float(np.median(np.abs(info.get("ZDistance", 0))))}, ()
    if file.is_scanimage:
        return _scanimage(file)
    if kind == "mmstack":
        info = file.micromanager_metadata["Summary"]
        size, depth = info.get("PixelSize_um", 0), abs(info.get("z-step_um", 0))
        scale = {"X": size, "Y": size, "Z": depth, "T": info.get("Interval_ms", 0) / 1000}
        described = _ome(xml, 0)[0] if xml else {}
        return scale | {axis: value for axis, value in described.items() if value}, tuple(info.get("ChNames", ()))
    if file.is_imagej:
        return _imagej(file)
    unit = {2: 25400.0, 3: 1e4, 4: 1e3, 5: 1.0}.get(file.pages.first.resolutionunit, 0)
    sizes = {axis: size * unit for axis, size in _pixel_sizes(file).items()}
    in_inches = file.pages.first.resolutionunit == 2
    return {axis: size for axis, size in sizes.items() if size < (10 if in_inches else COARSEST_RESOLUTION)}, ()


def _pixel_sizes(file: Any) -> dict[str, float]:
    resolutions = {axis: file.pages.first.tags.valueof(f"{axis}Resolution") for axis in "XY"}
    return {axis: value[1] / value[0] for axis, value in resolutions.items() if value and value[0]}


def _imagej(file: Any) -> Calibration:
    info = file.imagej_metadata
    if "scales" in info:  # SCIFIO, whose resolution tags are in other units than it says
        columns = (str(info.get(key, "")).split(",") for key in ("axes", "scales", "units"))
        letters = {"X": "X", "Y": "Y", "Z": "Z", "Time": "T"}
        return {letters[a]: step(letters[a], s, u) for a, s, u in zip(*columns, strict=False) if a in letters}, ()
    sizes = _pixel_sizes(file) | {"Z": abs(info.get("spacing", 1))}
    scale = {axis: step(axis, size, info.get(f"{axis.lower()}unit", info.get("unit"))) for axis, size in sizes.items()}
    scale["T"] = step("T", info.get("finterval"), info.get("tunit", "s"))
    labels, count = np.atleast_1d(info.get("Labels", [])).tolist(), info.get("channels", 1)
    by_channel = list(labels) == list(labels[:count]) * (len(labels) // count)
    return scale, tuple(labels[:count]) if by_channel else ()


def _ome(xml: str, number: int) -> Calibration:
    pixels = ElementTree.fromstring(xml).findall("{*}Image/{*}Pixels")[number]
    scale = {a: step(a, pixels.get(f"PhysicalSize{a}"), pixels.get(f"PhysicalSize{a}Unit", "um")) for a in "XYZ"}
    times = [
        step("T", plane.get("DeltaT"), plane.get("DeltaTUnit", "s"))
        for plane in pixels.iterfind("{*}Plane")
        if plane.get("TheC") == plane.get("TheZ") == "0"
    ]
    scale["T"] = step("T", pixels.get("TimeIncrement"), pixels.get("TimeIncrementUnit", "s"))
    if not scale["T"] and len(times) > 1:
        scale["T"] = float(np.median(np.diff(sorted(times))))
    return scale, tuple(channel.get("Name", "") for channel in pixels.iterfind("{*}Channel"))


def _scanimage_settings(file: Any) -> dict[str, Any]:
    recent = (file.scanimage_metadata or {}).get("FrameData")
    return dict(recent or tifffile.matlabstr2py(file.pages.first.description))


def _scanimage(file: Any) -> Calibration:
    info = _scanimage_settings(file)
    rate = info.get("SI.hRoiManager.scanFrameRate") or info.get("state.acq.frameRate") or math.inf
    depth = info.get("SI.hStackManager.stackZStepSize") or info.get("state.acq.zStepSize") or 0
    return {"T": (info.get("SI.hScan2D.logAverageFactor") or 1) / rate, "Z": abs(depth)}, ()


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


def extras(file: Any) -> dict[str, Any]:
    tags = [tag for tag in file.pages.first.tags if tag.code in GEOTIFF_TAGS]
    display = {
        key: value for key, value in (file.imagej_metadata or {}).items() if key in ("LUTs", "Ranges", "mode", "Info")
    }
    geotags = [(tag.code, int(tag.dtype), tag.count, tag.value, True) for tag in tags]
    nodata = {"nodata": file.pages.first.nodata} if NODATA_TAG in file.pages.first.tags else {}
    return {"geotags": geotags, "imagej": display, "inverted": file.pages.first.photometric == 0, **nodata}
