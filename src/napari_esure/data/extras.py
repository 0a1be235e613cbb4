"""The keys of `Stack.extras`, which holds an image's metadata beyond its axes, scale and channel names.

File readers fill it, and writers use it to give a result its input's metadata. It is a plain dictionary, from which any
key may be absent; the classes here only type and describe the keys. A few values are typed `Any`, because their classes
are defined in modules that build on `Stack`.
"""

from collections.abc import Mapping, Sequence
from typing import Any, TypedDict

import numpy as np

from napari_esure.data.spectral import SpectralMark


class CoreExtras(TypedDict, total=False):
    """What is known of an image, whatever format it came from.

    Attributes
    ----------
    nodata : float
        The value that marks a missing pixel.
    dtype : numpy.dtype
        In a result, the type of the original input, from which the result was derived.
    record : str
        In a result, JSON that says how it was made. Writers put it in the file's header.
    stated_record : str
        In a result that was opened again, its file's text from the record on. `io.records.read_record` reads either.
    colours : tuple
        Each channel's colour as "#rrggbb", or None. It is absent if no channel has a colour.
    inverted : bool
        Whether the lowest value is shown as white.
    optics : tuple of Optics
        What the file says of the microscope, for each channel. Read it with `optics.get_optics`.
    plane_log : PlaneLog
        The time and stage position of each plane. `data/acquisition.py` reads and sets it.
    steps : mapping
        The step (the spacing of pixels or planes) and the unit of each axis whose unit is absent, or does not convert
        to micrometres or seconds.
    default_steps : mapping
        For each axis, the step that the format gives when none was stated. A step that equals this default does not
        count as a calibration.
    order : sequence of int
        For each axis of a transposed stack, the position that it had at first. A writer uses it to tell axes that
        were moved from axes that were renamed.
    parts_axis : int
        In a stack that was joined from real and imaginary parts, the position that their axis had, as a negative index.
        Arrays that go with the stack, such as a second exposure, are joined in the same way.
    spectral_mark : SpectralMark
        Which axis the file names as wavelength, lifetime, energy, echo or diffusion. Read it with
        `Stack.spectral_axis`, and set it with `Stack.with_spectral_axis`.
    is_line_scan : bool
        Whether one line was scanned repeatedly, so that the stack's Y is really depth, time or another axis.
    anonymous_name : str
        The name to keep, whatever the file or layer is called, since either may be named after a patient.
    """

    nodata: float
    dtype: np.dtype[Any]
    record: str
    stated_record: str
    colours: tuple[str | None, ...]
    inverted: bool
    optics: tuple[Any, ...]
    plane_log: Any
    steps: Mapping[str, tuple[float, str]]
    default_steps: Mapping[str, float | None]
    order: Sequence[int]
    parts_axis: int
    spectral_mark: SpectralMark
    is_line_scan: bool
    anonymous_name: str


class GeoTiffExtras(TypedDict):
    """What a result keeps of a GeoTIFF.

    Attributes
    ----------
    tags : dict
        The TIFF type, count and value of each georeferencing tag, by its code.
    bands : int
        The number of samples in each pixel.
    colour : bool
        Whether the first three bands are red, green and blue.
    """

    tags: dict[int, tuple[int, int, Any]]
    bands: int
    colour: bool


class FormatExtras(TypedDict, total=False):
    """What a reader leaves for a writer, so that a result keeps its input's header. Only `io` looks at these.

    Attributes
    ----------
    geotiff : GeoTiffExtras
        TIFF: the georeferencing and the bands.
    imagej : dict
        TIFF: ImageJ's lookup tables, display ranges, labels and notes, under tifffile's names for them.
    orientation : int
        TIFF: the Orientation tag, which is 1 if the first pixel is at the top left.
    omero : dict or None
        OME-Zarr: the "omero" attribute, which says how the channels are shown.
    zarr_format : int
        OME-Zarr: the version of Zarr, 2 or 3.
    mrc : Any
        MRC: the header and the extended header, as `io/formats/mrc/` keeps them.
    grid : Any
        NIfTI and DICOM: where the voxels lie in space, for a result that is written as NIfTI.
    """

    geotiff: GeoTiffExtras
    imagej: dict[str, Any]
    orientation: int
    omero: dict[str, Any] | None
    zarr_format: int
    mrc: Any
    grid: Any


class Extras(CoreExtras, FormatExtras, total=False):
    """All the keys that `Stack.extras` may have."""
