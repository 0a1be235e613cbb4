"""Reading the calibration and channel names from the TIFFs of instruments, and from plain ones.

The instruments' formats are Zeiss LSM, MetaMorph STK, ScanImage, Micro-Manager and those of electron microscopes.
`file` is a `tifffile.TiffFile`, which has parsed their headers. A scale gives the step along each axis, in seconds for
T and in micrometres for the others. A step of 0 means that it is unknown.
"""

import math
from typing import Any

import numpy as np
import tifffile
from tifffile import RESUNIT

from napari_esure.io.formats.tiff import sem
from napari_esure.io.units import convert_step

MICROMETRES_PER_METRE = 1e6
MILLISECONDS_PER_SECOND = 1000

# Instruments
MIN_LSM_VOXEL_SIZE = 1e-15  # metres; a size this far below an atom's stands for no calibration
# In seconds. This is ten ticks of MetaMorph's clock, which counts milliseconds. A shorter interval is measured too
# coarsely, and counts as unknown.
MIN_STK_INTERVAL = 0.01
SCANIMAGE_3_CHANNELS = (1, 2, 3, 4)  # the numbers of ScanImage 3's input channels

# Plain TIFF. Its resolution tags often describe a print or a screen, so only pixels smaller than these limits count as
# a calibration. The limits are a judgement: larger ones would take more print sizes for calibrations, and smaller ones
# would drop more real ones.
MAX_PIXEL_SIZE = 50.0  # micrometres
MAX_PIXEL_SIZE_IF_INCHES = 10.0  # micrometres, or 2540 dpi; stricter, since print sizes are mostly given in inches
MICROMETRES_PER_UNIT = {
    RESUNIT.INCH: 25400.0,
    RESUNIT.CENTIMETER: 1e4,
    RESUNIT.MILLIMETER: 1e3,
    RESUNIT.MICROMETER: 1.0,
}


def read_scale_and_channels(file: Any, kind: str) -> tuple[dict[str, float], tuple[str, ...]]:
    """Return the scale, and the channels' names if the file has any. `kind` is tifffile's kind of the series."""
    if file.is_lsm:
        return _read_lsm(file.lsm_metadata)
    if file.is_stk:
        return _read_stk_scale(file.stk_metadata), ()
    if file.is_scanimage:
        return _read_scanimage(_read_scanimage_settings(file))
    if kind == "mmstack":
        return _read_micromanager(file.micromanager_metadata["Summary"])
    return sem.read_scale(file) or _read_plain_scale(file), ()


def _read_lsm(header: dict[str, Any]) -> tuple[dict[str, float], tuple[str, ...]]:
    scale = {}
    for axis in "XYZ":
        metres = header[f"VoxelSize{axis}"]
        if metres > MIN_LSM_VOXEL_SIZE:
            scale[axis] = metres * MICROMETRES_PER_METRE
    scale["T"] = header["TimeIntervall"]
    return scale, tuple(header.get("ChannelColors", {}).get("ColorNames", ()))


def _read_stk_scale(header: dict[str, Any]) -> dict[str, float]:
    unit = header.get("CalibrationUnits") if header.get("SpatialCalibration", True) else None
    scale = {axis: convert_step(axis, header.get(f"{axis}Calibration"), unit) for axis in "XY"}
    milliseconds_since_midnight = np.array(header.get("TimeCreated", []), float)
    intervals = np.diff(milliseconds_since_midnight) / MILLISECONDS_PER_SECOND
    interval = float(np.median(intervals)) if intervals.size else 0
    scale["T"] = interval if interval >= MIN_STK_INTERVAL else 0
    scale["Z"] = float(np.median(np.abs(header.get("ZDistance", 0))))
    return scale


def _read_micromanager(summary: dict[str, Any]) -> tuple[dict[str, float], tuple[str, ...]]:
    pixel_size = summary.get("PixelSize_um", 0)
    scale = {
        "X": pixel_size,
        "Y": pixel_size,
        "Z": abs(summary.get("z-step_um", 0)),
        "T": summary.get("Interval_ms", 0) / MILLISECONDS_PER_SECOND,
    }
    return scale, tuple(summary.get("ChNames", ()))


def _read_plain_scale(file: Any) -> dict[str, float]:
    unit = file.pages.first.resolutionunit
    unit_size = MICROMETRES_PER_UNIT.get(unit, 0)
    max_size = MAX_PIXEL_SIZE_IF_INCHES if unit == RESUNIT.INCH else MAX_PIXEL_SIZE
    scale = {axis: size * unit_size for axis, size in read_pixel_sizes(file).items()}
    return {axis: size for axis, size in scale.items() if size < max_size}


def read_pixel_sizes(file: Any) -> dict[str, float]:
    """Return the sizes of a pixel along X and Y that the standard's resolution tags give, in the file's own unit."""
    sizes = {}
    for axis in "XY":
        resolution = file.pages.first.tags.valueof(f"{axis}Resolution")  # pixels per unit, as (numerator, denominator)
        if resolution and resolution[0]:
            sizes[axis] = resolution[1] / resolution[0]
    return sizes


def _read_scanimage_settings(file: Any) -> dict[str, Any]:
    """Return ScanImage's settings, from the header of a recent version or else from the first page's description.

    The keys of ScanImage 3 begin with "state.", and those of later versions with "SI.".
    """
    header = (file.scanimage_metadata or {}).get("FrameData")
    return dict(header or tifffile.matlabstr2py(file.pages.first.description))


def _read_scanimage(settings: dict[str, Any]) -> tuple[dict[str, float], tuple[str, ...]]:
    # An unknown rate counts as infinite, which gives a time step of 0.
    frame_rate = settings.get("SI.hRoiManager.scanFrameRate") or settings.get("state.acq.frameRate") or math.inf
    frames_averaged = settings.get("SI.hScan2D.logAverageFactor") or 1
    z_step = settings.get("SI.hStackManager.stackZStepSize") or settings.get("state.acq.zStepSize") or 0
    names = np.ravel(settings.get("SI.hChannels.channelName", [])).tolist()
    saved_numbers = np.ravel(settings.get("SI.hChannels.channelSave", [])).tolist()  # counted from 1
    channels = tuple(names[number - 1] for number in saved_numbers if number <= len(names))
    return {"T": frames_averaged / frame_rate, "Z": abs(z_step)}, channels


def read_scanimage_layout(file: Any) -> tuple[int, int, int] | None:
    """Return the numbers of slices, frames and channels in a file of ScanImage 3, or None for any other file.

    tifffile reads the pages of such a file as one sequence.
    """
    settings = _read_scanimage_settings(file) if file.is_scanimage else {}
    if "state.acq.numberOfZSlices" not in settings:
        return None
    slice_count = settings["state.acq.numberOfZSlices"]
    saved_channels = [number for number in SCANIMAGE_3_CHANNELS if settings.get(f"state.acq.savingChannel{number}")]
    channel_count = len(saved_channels) or 1
    frame_count = len(file.pages) // (slice_count * channel_count)
    return slice_count, frame_count, channel_count


def is_sequence_in_time(file: Any) -> bool:
    """Tell whether pages along an unnamed axis are taken as time, as they are for MetaMorph and ScanImage.

    A MetaMorph z-stack has its axis named Z, so an unnamed axis is not Z.
    """
    return bool(file.is_stk or file.is_scanimage)
