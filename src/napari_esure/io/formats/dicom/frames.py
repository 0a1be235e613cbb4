"""One DICOM file, and one frame of it."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from napari_esure.data.array_types import Array
from napari_esure.io.formats.dicom.acquisition import Acquisition


@dataclass(frozen=True, eq=False)
class File:
    """What the frames of a file share. `options` are for pydicom's decoder, which reads from `offset`."""

    path: Path
    uid: str
    syntax: Any
    offset: int
    options: dict[str, Any]
    series: str
    description: str
    number: int | None
    frame_time: float | None  # milliseconds; None if its frames do not run in time, and 0 if they do so unevenly
    has_table: bool
    is_lossy: bool

    @property
    def frame_shape(self) -> tuple[int, int]:
        return self.options["rows"], self.options["columns"]


@dataclass(frozen=True, eq=False)
class Frame:
    """One plane of an image.

    Lengths are in millimetres, and directions towards the patient's left, back and head. A position, orientation or
    spacing that the header lacks is empty.
    """

    file: File
    index: int  # among the frames that the file stores
    shape: tuple[int, int]
    kind: tuple[str, ...]  # frames of different kinds belong to different images
    acquisition: Acquisition
    position: tuple[float, ...]
    orientation: tuple[float, ...]  # along a row, and then down a column
    spacing: tuple[float, ...]  # between rows, and then between columns
    slice_spacing: float  # 0 if it is not known
    slope: float
    intercept: float
    corner: tuple[int, int] = (0, 0)  # within the stored frame, which in a mosaic holds many
    may_be_mirrored: bool = False  # the slices may run against the normal
    remarks: tuple[str, ...] = ()

    @property
    def normal(self) -> Array:
        normal = np.cross(self.orientation[:3], self.orientation[3:])
        return np.asarray(normal / np.linalg.norm(normal))
