"""The descriptions of a DICOM file, and of one frame (one plane) in it.

`headers.py` fills them in from a file's header. They hold all that is needed to sort frames into images, and to decode
the pixels later.
"""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from napari_esure.data.array_types import Array
from napari_esure.io.formats.dicom.acquisition import Acquisition


@dataclass(frozen=True, eq=False)
class File:
    """What the frames of one DICOM file share.

    Attributes
    ----------
    path : Path
        Where the file is.
    uid : str
        Its SOP Instance UID, an identifier that only a copy of the file shares.
    syntax : pydicom.uid.UID
        Its transfer syntax, which says how the pixels are encoded.
    offset : int
        The position of the pixels in the file, in bytes.
    options : dict
        The size, type and number of the frames, as keyword arguments of pydicom's decoder.
    series : str
        The series' name for messages, such as "series 3".
    description : str
        The scanner's description of the series.
    number : int or None
        The file's Instance Number, if it has one.
    frame_time : float or None
        The milliseconds between frames. It is None if the file is not a movie, and 0 if it is a movie that states no
        single interval.
    has_table : bool
        Whether the stored values go through a lookup table or a colour palette.
    is_lossy : bool
        Whether the pixels have been through lossy compression.
    """

    path: Path
    uid: str
    syntax: Any
    offset: int
    options: dict[str, Any]
    series: str
    description: str
    number: int | None
    frame_time: float | None
    has_table: bool
    is_lossy: bool

    @property
    def frame_shape(self) -> tuple[int, int]:
        """The rows and columns of a stored frame."""
        return self.options["rows"], self.options["columns"]


@dataclass(frozen=True, eq=False)
class Frame:
    """One plane of an image.

    Lengths are in millimetres, and the three coordinates increase towards the patient's left, back and head. A
    position, orientation or spacing that the header lacks is empty.

    Attributes
    ----------
    file : File
        The file that holds it.
    index : int
        Its index among the frames that the file stores.
    shape : tuple of int
        Its rows and columns.
    kind : tuple of str
        The values of the attributes in `attributes.IMAGE_KIND`. Frames of different kinds belong to different images.
    acquisition : Acquisition
        When and how it was recorded.
    position : tuple of float
        The three coordinates of the centre of its first pixel.
    orientation : tuple of float
        Six direction cosines: three along a row, and then three down a column.
    spacing : tuple of float
        The distance between rows, and then that between columns.
    slice_spacing : float
        The distance between slices that the header states, or 0.
    slope, intercept : float
        A pixel's physical value is ``slope * stored + intercept``.
    corner : tuple of int
        The row and column at which it starts in the stored frame, which in a Siemens mosaic holds many slices.
    may_be_mirrored : bool
        Whether the slices may really run against `normal`, as in a mosaic whose header does not give their direction.
    remarks : tuple of str
        Warnings for the user, each worded to follow the image's name.
    """

    file: File
    index: int
    shape: tuple[int, int]
    kind: tuple[str, ...]
    acquisition: Acquisition
    position: tuple[float, ...]
    orientation: tuple[float, ...]
    spacing: tuple[float, ...]
    slice_spacing: float
    slope: float
    intercept: float
    corner: tuple[int, int] = (0, 0)
    may_be_mirrored: bool = False
    remarks: tuple[str, ...] = ()

    @property
    def normal(self) -> Array:
        """The unit vector that is perpendicular to the plane."""
        normal = np.cross(self.orientation[:3], self.orientation[3:])
        return np.asarray(normal / np.linalg.norm(normal))
