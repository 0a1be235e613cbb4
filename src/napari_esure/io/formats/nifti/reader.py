"""Open a NIfTI-1 or NIfTI-2 file (.nii or .nii.gz), as the standard's nifti1.h and nifti2.h define it.

NIfTI lists its dimensions, the "dims", from the fastest to the slowest: three of space, then time, then any others. The
stack has them in reverse, and without those of length 1. nibabel parses the header, and the voxels are read here.
"""

import gzip
import math
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from napari_esure.data.array_types import Array, Key, Sliceable
from napari_esure.data.lazy_array import LazyArray
from napari_esure.data.spectral import SpectralAxis
from napari_esure.data.stack import Stack
from napari_esure.errors import InputError
from napari_esure.io.common import Entry, choose_rescaled_dtype, import_optional, read_whole
from napari_esure.io.formats.nifti.diffusion import has_diffusion_weightings
from napari_esure.io.formats.nifti.grid import (
    MAX_DIMENSIONS,
    SPACE_UNIT_MASK,
    TIME_UNIT_MASK,
    VoxelGrid,
    to_stack_shape,
)
from napari_esure.io.limits import check_claim, check_fits
from napari_esure.io.raw import RawArray
from napari_esure.io.records import with_stated_record
from napari_esure.io.units import split_calibration

START_SIZE = 2**16  # bytes that are read first; they hold the header, and the extension with any record of ours
VOLUMES = 3  # the index in the dims of the fourth dimension, along which a series of volumes lies
SPECTRAL_UNITS = ("hz", "ppm", "rads")  # nibabel's names for the units in which the fourth dimension is not time


def list_entries(path: Path) -> list[Entry]:
    """List the one image of a NIfTI file."""
    with _open_gzip(path) if _is_compressed(path) else path.open("rb") as file:
        start = file.read(START_SIZE)
    header = _parse_header(path, start)
    dims = tuple(map(int, header.get_data_shape()))
    if min(dims) < 1 or len(to_stack_shape(dims[:3])) < 2:
        raise InputError(f"{path} is not an image: its dimensions are {dims}.")
    space_unit = _read_unit(header, SPACE_UNIT_MASK)
    time_unit = _read_unit(header, TIME_UNIT_MASK)
    letters = _name_dimensions(dims, time_unit)
    is_diffusion = VOLUMES in letters and has_diffusion_weightings(path, dims[VOLUMES])
    if is_diffusion and not time_unit:  # nothing says that the volumes are a series in time
        letters[VOLUMES] = "Q"

    steps_and_units = {}
    for index, unit in enumerate([space_unit, space_unit, space_unit, time_unit]):
        if index in letters:
            step = float(str(header["pixdim"][index + 1]))  # by way of text, so that single precision's 0.1 stays 0.1
            steps_and_units[letters[index]] = (abs(step), unit)
    # Steps that do not convert to micrometres or seconds are kept with their own units, in `other_steps`.
    scale, other_steps = split_calibration(steps_and_units)

    axes = "".join(reversed(letters.values()))
    stack = Stack(
        _open_voxels(path, header, to_stack_shape(dims)),
        axes,
        scale,
        name=path.name,
        guessed="T" in axes and not time_unit,
        extras={"grid": VoxelGrid(dims, axes, header), "steps": other_steps},
    )
    extensions = start[header.sizeof_hdr : header.get_data_offset()]
    stack = with_stated_record(stack, extensions.decode("latin-1"))
    if is_diffusion:
        position = list(reversed(letters)).index(VOLUMES)
        stack = stack.with_spectral_axis(SpectralAxis(position, "diffusion"))
    return [Entry("", stack.shape, lambda: stack)]


def _parse_header(path: Path, start: bytes) -> Any:
    """Return nibabel's header. It is left unchecked, since nibabel's checks turn an unknown voxel size into 1."""
    nibabel = import_optional("nibabel")
    for header_class in (nibabel.Nifti1Header, nibabel.Nifti2Header):
        if header_class.may_contain_header(start):
            header = header_class(start[: header_class.sizeof_hdr], check=False)
            dimension_count = header["dim"][0]
            if header["magic"] == header_class.single_magic and 0 < dimension_count <= MAX_DIMENSIONS:
                return header
    raise InputError(f"{path} is cut short, or is not a NIfTI file that holds its own voxels.")


def _read_unit(header: Any, mask: int) -> str:
    """Return nibabel's name for the unit in these bits of xyzt_units, or "" if it is not known."""
    names = import_optional("nibabel").nifti1.unit_codes.label
    name = names.get(int(header["xyzt_units"]) & mask, "unknown")
    return "" if name == "unknown" else name


def _name_dimensions(dims: tuple[int, ...], time_unit: str) -> dict[int, str]:
    """Return the stack's letter for each dimension that is longer than 1, by its index in `dims`.

    Of the three dimensions of space, the first two that are longer than 1 are X and Y. So a single slice is the stack's
    plane, whether it is axial, coronal or sagittal. The fourth dimension is time (T) or a spectrum, and the fifth holds
    channels (C). Q is any other kind of axis.
    """
    space_letters = iter("XYZ")
    later_letters = "QCQQ" if time_unit in SPECTRAL_UNITS else "TCQQ"
    letters = {}
    for index, size in enumerate(dims):
        if size > 1:
            letters[index] = next(space_letters) if index < 3 else later_letters[index - 3]
    return letters


def _open_voxels(path: Path, header: Any, shape: tuple[int, ...]) -> Sliceable:
    """Return the voxels as a lazy array, with the header's slope and intercept applied."""
    dtype = header.get_data_dtype()
    # The voxels cannot start within the header, even if the file gives an offset of 0.
    offset = max(header.get_data_offset(), header.single_vox_offset)
    if dtype.kind not in "iufc":
        raise InputError(f"{path} holds {header.get_value_label('datatype')} voxels, which cannot be read.")
    stored: Sliceable
    if _is_compressed(path):
        check_claim([path], shape, dtype.itemsize)
        check_fits(path.name, shape, dtype.itemsize, "Unpack it to .nii.")
        stored = read_whole(_decompress_voxels, path, (offset, shape, dtype), shape, dtype)
    else:
        stored = RawArray(path, offset, shape, dtype)

    slope, intercept = header.get_slope_inter()
    if slope is None or (slope == 1 and intercept == 0):
        return stored
    scaled_dtype = choose_rescaled_dtype(dtype, slope, intercept)
    # The standard rescales the real and the imaginary part alike.
    shift = np.array(intercept * (1 + 1j) if dtype.kind == "c" else intercept)

    def read(key: Key) -> Array:
        return np.asarray(stored[key] * np.float64(slope) + shift, scaled_dtype)

    return LazyArray(shape, scaled_dtype, read)


def _is_compressed(path: Path) -> bool:
    return path.suffix.lower() == ".gz"


@contextmanager
def _open_gzip(path: Path) -> Iterator[Any]:
    try:
        with gzip.open(path) as file:
            yield file
    except EOFError as error:
        raise InputError(f"{path} is cut short: its compressed data have no end.") from error


def _decompress_voxels(path: Path, layout: tuple[int, tuple[int, ...], np.dtype[Any]]) -> Array:
    offset, shape, dtype = layout
    size = math.prod(shape) * dtype.itemsize
    with _open_gzip(path) as file:
        file.seek(offset)
        data = file.read(size + 1)  # one byte more, so that gzip reaches the end and tests its checksum
    if len(data) < size:
        raise InputError(f"{path} is cut short: it has {len(data)} bytes of voxels, of {size}.")
    return np.ndarray(shape, dtype, data).astype(dtype.newbyteorder("="), copy=False)
