"""Imaris 5.5 and later, as Bitplane's ImarisWriter lays it out: a padded HDF5 dataset for each time and channel."""

import re
from contextlib import suppress
from datetime import datetime
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from napari_esure.data.acquisition import Acquisition, PlaneLog, with_acquisition
from napari_esure.data.array_types import Array, Key
from napari_esure.data.extras import Extras
from napari_esure.data.lazy import stack_lazily
from napari_esure.data.optics import Optics
from napari_esure.data.stack import Stack
from napari_esure.errors import InputError
from napari_esure.io.colours import from_bytes
from napari_esure.io.common import Entry, to_number, without_singletons
from napari_esure.io.formats.hdf5 import as_text, lazy_dataset
from napari_esure.io.formats.hdf5_sources import opened
from napari_esure.io.units import calibration, step

FULL, UNNAMED = "ResolutionLevel 0", "(name not specified)"
# OME's mode for a part of Imaris's MicroscopeMode, which is free text. The first that it has decides.
MODES = {
    "sted": "STED",
    "harmonic": "SecondHarmonicGenerationImaging",
    "photon": "MultiPhotonMicroscopy",
    "sheet": "SPIM",
    "spim": "SPIM",
    "tirf": "TIRF",
    "structured": "StructuredIllumination",
    "bright": "BrightField",
    "transmi": "BrightField",
    "spinning": "SpinningDiskConfocal",
    "slit": "SlitScanConfocal",
    "confocal": "LaserScanningConfocalMicroscopy",
    "wide": "WideField",
}
MIN_PINHOLE = 5  # µm; a smaller figure is a default, or is in other units


def entries(path: Path) -> list[Entry]:
    """A file's further images are in DataSet1, DataSet2 and so on."""
    with opened(path) as file:
        numbers = sorted((found[1] for name in file if (found := re.fullmatch(r"DataSet(\d*)", name))), key=len)
        shapes = {number: _shape(path, file, number) for number in numbers}
    return [Entry("", tuple(n for n in s if n > 1), partial(_load, path, number, s)) for number, s in shapes.items()]


def _attributes(group: Any) -> dict[str, str]:
    """Every one is text, stored as an array of single characters."""
    found = {} if group is None else group.attrs
    return {name: as_text(v.tobytes() if isinstance(v, np.ndarray) else v).strip("\0 ") for name, v in found.items()}


def _route(number: str, time: int, channel: int) -> tuple[str, ...]:
    return f"DataSet{number}", FULL, f"TimePoint {time}", f"Channel {channel}", "Data"


def _shape(path: Path, file: Any, number: str) -> tuple[int, ...]:
    """TCZYX, without the padding to whole chunks."""
    times = file.get(f"DataSet{number}/{FULL}", {})
    if (first := times.get("TimePoint 0/Channel 0")) is None:
        raise InputError(f"{path} is incomplete, or links to a file that is missing: it has no first volume.")
    own, image = _attributes(first), _attributes(file.get(f"DataSetInfo{number}/Image"))
    sizes = (int(own.get(f"ImageSize{axis}") or image[axis]) for axis in "ZYX")
    return len(times), max(len(times.get(name, ())) for name in times), *sizes


def _load(path: Path, number: str, shape: tuple[int, ...]) -> Stack:
    volumes, files = [], dict[Path, None]()
    with opened(path) as file:
        for time, channel in np.ndindex(shape[:2]):
            found = file.get("/".join(route := _route(number, time, channel)))
            if found is None or np.less(found.shape, shape[2:]).any():
                raise InputError(f"{path} is incomplete: it lacks some or all of {route[2]}, {route[3]}.")
            volume, holders = lazy_dataset(path, file, route)
            volumes.append(volume)
            files |= dict.fromkeys(holders)
        about = file.get(f"DataSetInfo{number}", {})
        image, times = _attributes(about.get("Image")), _attributes(about.get("TimeInfo"))
        channels = [_attributes(about.get(f"Channel {channel}")) for channel in range(shape[1])]

    def read(place: int, key: Key) -> Array:
        parts = (range(size)[part] for size, part in zip(shape[2:], key, strict=True))
        return volumes[place][tuple(slice(p.start, p.stop, p.step) if isinstance(p, range) else p for p in parts)]

    dtype = np.result_type(*{volume.dtype for volume in volumes})
    data, axes = without_singletons(stack_lazily(shape[:2], shape[2:], dtype, read), "TCZYX")
    sizes = zip("XYZ", range(3), shape[:1:-1], strict=True)
    scale, steps = calibration({axis: (_extent(image, n) / size, image.get("Unit", "um")) for axis, n, size in sizes})
    extras: Extras = {"steps": steps, "colours": tuple(_colour(channel) for channel in channels)}
    extras["default_steps"] = dict.fromkeys("XYZ", 1.0)  # what the writer gives an image with no extent
    names = tuple(channel.get("Name", "").replace(UNNAMED, "") for channel in channels)
    seconds = _read_times(times, shape[0])
    if seconds is not None and len(seconds) > 1:
        scale["T"] = float(np.median(np.diff(seconds)))
    stack = Stack(data, axes, scale, names, path.name, extras=extras, files=(*files,))
    optics = [_read_optics(image, channel) for channel in channels]
    return with_acquisition(stack, Acquisition(optics, _read_planes(image, seconds, shape)))


def _read_optics(image: dict[str, str], channel: dict[str, str]) -> Optics:
    stated = image | {name: text for name, text in channel.items() if text}
    words = stated.get("MicroscopeMode", "")
    pinhole = _read_figure(stated.get("LSMPinhole", ""))
    return Optics.stated(
        next((mode for part, mode in MODES.items() if part in words.lower()), words),
        na=_read_figure(stated.get("NumericalAperture", "")),
        immersion=_read_figure(stated.get("RefractionIndexImmersion", "")),
        magnification=_read_figure(stated.get("LensPower", "")),
        wavelength=_read_figure(stated.get("LSMEmissionWavelength", "")),
        excitation=_read_figure(stated.get("LSMExcitationWavelength", "")),
        pinhole_diameter=pinhole if pinhole >= MIN_PINHOLE else None,
    )


def _read_figure(text: str) -> float:
    """Read text such as "488 nm" or "63x", or the middle of a band such as "BP 500-550". Anything else is NaN."""
    found = re.fullmatch(r"(?:BP\s*)?([\d.]+)(?:\s*-\s*([\d.]+))?[^\d]*", text)
    return (to_number(found[1]) + to_number(found[2] or found[1])) / 2 if found else np.nan


def _read_planes(image: dict[str, str], seconds: Array | None, shape: tuple[int, ...]) -> PlaneLog:
    """The position is the image's first corner. One at the origin shows that the stage's was not recorded."""
    values: dict[str, Any] = {"time": None if seconds is None else seconds[:, None, None]}
    unit = step("X", 1, image.get("Unit", "um"))
    x, y, z = (to_number(image.get(f"ExtMin{number}")) * unit for number in range(3))
    if x or y or z:
        depth = to_number(image.get("ExtMax2")) * unit
        values |= {"x": x, "y": y, "z": np.linspace(z, depth, shape[2], endpoint=False)}
    return PlaneLog.of("TCZ", shape[:3], values)


def _extent(image: dict[str, str], number: int) -> float:
    """Between the outer faces of the outer voxels."""
    with suppress(KeyError, ValueError):
        return abs(float(image[f"ExtMax{number}"]) - float(image[f"ExtMin{number}"]))
    return 0.0


def _read_times(times: dict[str, str], count: int) -> Array | None:
    """Read the seconds from the first time point to each."""
    with suppress(KeyError, ValueError):
        stamps = [datetime.fromisoformat(times[f"TimePoint{number + 1}"]) for number in range(count)]
        return np.array([(stamp - stamps[0]).total_seconds() for stamp in stamps])
    return None


def _colour(channel: dict[str, str]) -> str | None:
    """Red, green and blue from 0 to 1. In the other mode a table is shown."""
    with suppress(KeyError, ValueError):
        if channel.get("ColorMode", "BaseColor") == "BaseColor":
            return from_bytes(round(255 * float(part)) for part in channel["Color"].split())
    return None
