"""NIfTI-1 and NIfTI-2, as nifti1.h defines them. The first dimension runs fastest, so a stack has them in reverse."""

import gzip
import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from napari_esure.data.array_types import Array, Key, Sliceable, Writable
from napari_esure.data.axes import order_ending_in
from napari_esure.data.lazy_array import LazyArray
from napari_esure.data.stack import Stack
from napari_esure.errors import InputError
from napari_esure.io.common import Entry, Reordered, import_optional, read_whole, rescaled_type
from napari_esure.io.limits import check_claim, check_fits
from napari_esure.io.raw import RawArray
from napari_esure.io.units import calibration

# nifti1.h and nifti2.h
LONGEST_HEADER, MAX_DIMENSIONS, LONGEST_SIDE = 540, 7, 32767  # the last holds for NIfTI-1 only
SPACE_BITS, TIME_BITS = 0x07, 0x38  # of xyzt_units
SPECTRAL_UNITS = ("hz", "ppm", "rads")
MILLIMETRE = 1e3  # micrometres; many programs take every NIfTI to be in millimetres


@dataclass(frozen=True)
class Grid:
    """Where a stack's voxels lie: by its NIfTI header, or by an affine to RAS millimetres.

    `dims` are in NIfTI's order, and `axes` are the stack's letters for those that are longer than 1.
    """

    dims: tuple[int, ...]
    axes: str
    header: Any = None
    affine: Array | None = None


def _shape(dims: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(size for size in reversed(dims) if size > 1)


def _is_compressed(path: Path) -> bool:
    return path.suffix.lower() == ".gz"


def entries(path: Path) -> list[Entry]:
    header = _header(path)
    dims = tuple(map(int, header.get_data_shape()))
    if min(dims) < 1 or len(_shape(dims[:3])) < 2:
        raise InputError(f"{path} is not an image: its dimensions are {dims}.")
    labels = import_optional("nibabel").nifti1.unit_codes.label
    space, time = (labels.get(int(header["xyzt_units"]) & bits, "unknown") for bits in (SPACE_BITS, TIME_BITS))
    held = [place for place, size in enumerate(dims) if size > 1]
    letters = iter("XYZ")  # a single slice is the plane, however it is turned
    others = "QCQQ" if time in SPECTRAL_UNITS else "TCQQ"
    axes = {place: next(letters) if place < 3 else others[place - 3] for place in held}
    units = dict(enumerate(unit.replace("unknown", "") for unit in (space, space, space, time)))
    # By way of text, so that single precision's 0.1 stays 0.1.
    sizes = [abs(float(str(size))) for size in header["pixdim"][1:]]
    scale, steps = calibration({axis: (sizes[place], units[place]) for place, axis in axes.items() if place in units})
    grid = Grid(dims, "".join(reversed(axes.values())), header)
    stack = Stack(
        _pixels(path, header, _shape(dims)),
        grid.axes,
        scale,
        name=path.name,
        guessed="T" in grid.axes and time == "unknown",
        extras={"grid": grid, "steps": steps},
    )
    return [Entry("", stack.shape, lambda: stack)]


def _header(path: Path) -> Any:
    """Unchecked, since nibabel's checks turn a voxel size that is not known into 1."""
    nibabel = import_optional("nibabel")
    with _gzip(path) if _is_compressed(path) else path.open("rb") as file:
        start = file.read(LONGEST_HEADER)
    for kind in (nibabel.Nifti1Header, nibabel.Nifti2Header):
        if kind.may_contain_header(start):
            header = kind(start[: kind.sizeof_hdr], check=False)
            if header["magic"] == kind.single_magic and 0 < header["dim"][0] <= MAX_DIMENSIONS:
                return header
    raise InputError(f"{path} is cut short, or is not a NIfTI file that holds its own voxels.")


@contextmanager
def _gzip(path: Path) -> Iterator[Any]:
    try:
        with gzip.open(path) as file:
            yield file
    except EOFError as error:
        raise InputError(f"{path} is cut short: its compressed data have no end.") from error


def _inflated(path: Path, part: tuple[int, tuple[int, ...], np.dtype[Any]]) -> Array:
    offset, shape, dtype = part
    with _gzip(path) as file:
        file.seek(offset)
        data = file.read((size := math.prod(shape) * dtype.itemsize) + 1)  # past the end, where the checksum is tested
    if len(data) < size:
        raise InputError(f"{path} is cut short: it has {len(data)} bytes of voxels, of {size}.")
    return np.ndarray(shape, dtype, data).astype(dtype.newbyteorder("="), copy=False)


def _pixels(path: Path, header: Any, shape: tuple[int, ...]) -> Sliceable:
    dtype, offset = header.get_data_dtype(), max(header.get_data_offset(), header.single_vox_offset)
    if dtype.kind not in "iufc":
        raise InputError(f"{path} holds {header.get_value_label('datatype')} voxels, which cannot be read.")
    stored: Sliceable
    if _is_compressed(path):
        check_claim([path], shape, dtype.itemsize)
        check_fits(path.name, shape, dtype.itemsize, "Unpack it to .nii.")
        stored = read_whole(_inflated, path, (offset, shape, dtype), shape, dtype)
    else:
        stored = RawArray(path, offset, shape, dtype)
    slope, intercept = header.get_slope_inter()
    if slope is None or (slope, intercept) == (1, 0):
        return stored
    scaled = rescaled_type(dtype, slope, intercept)
    shift = np.array(intercept * (1 + 1j) if dtype.kind == "c" else intercept)  # the standard scales both parts

    def read(key: Key) -> Array:
        return np.asarray(stored[key] * np.float64(slope) + shift, scaled)

    return LazyArray(shape, scaled, read)


def explain_unsupported(like: Stack, dtype: np.dtype[Any]) -> str | None:
    if dtype.kind == "b" or dtype == np.float16 or {"C", "S"} <= set(like.axes) or like.axes.count("Q") > 2:
        return f"NIfTI cannot hold {like.axes} of {dtype}"
    import_optional("nibabel")  # before the work
    return None


@contextmanager
def create(path: Path, like: Stack, dtype: np.dtype[Any], record: str) -> Iterator[Writable]:
    order, header = _on_its_grid(like) or _by_its_axes(like)
    header.set_data_dtype(dtype)
    header.set_slope_inter(1, 0)
    header["cal_min"] = header["cal_max"] = header["vox_offset"] = 0  # nibabel works out an offset of 0
    header.extensions += [import_optional("nibabel").nifti1.Nifti1Extension("comment", record.encode())] * bool(record)
    shape = tuple(like.shape[place] for place in order)
    with path.open("wb") as file:
        header.write_to(file)
        file.truncate(header.get_data_offset() + math.prod(shape) * dtype.itemsize)
    yield Reordered(RawArray(path, header.get_data_offset(), shape, header.get_data_dtype()).allocated(), order)


def _on_its_grid(like: Stack) -> tuple[list[int], Any] | None:
    """The order to store the axes in, and the header, if the voxels are the input's. Their letters may be others."""
    grid: Grid | None = like.extras.get("grid")
    order = np.argsort(like.extras.get("order", range(len(like.axes)))).tolist()
    if grid is None or len(order) != len(like.axes):
        return None
    shape, dims = tuple(like.shape[place] for place in order), grid.dims
    if len(shape) < len(grid.axes):  # repeats were merged, or I and Q joined
        letters = reversed(grid.axes)
        dims = tuple(size if size > 1 and next(letters) in like.axes else 1 for size in dims)
        dims = dims[:3] if math.prod(dims[3:]) == 1 else dims
    elif len(shape) > len(grid.axes) and grid.axes == "ZYX":  # a folder of volumes
        dims = (*dims[:3], *shape[-4::-1])
    if dims[:3] != grid.dims[:3] or _shape(dims) != shape:
        return None
    if grid.header is None:
        return order, _placed(_new(dims, like), grid.affine)
    header = type(grid.header)(grid.header.binaryblock, check=False)
    header["dim"] = [len(dims), *dims, *[1] * (MAX_DIMENSIONS - len(dims))]
    if math.prod(grid.dims[3:]) == 1 < math.prod(dims[3:]):  # a volume says nothing of the time between files
        header["xyzt_units"] &= SPACE_BITS
    return order, header


def _by_its_axes(like: Stack) -> tuple[list[int], Any]:
    """Unrelated images take the fourth dimension if it is free, since many programs read no others."""
    axes = like.axes.replace("S", "C")
    axes = axes if "T" in axes else axes.replace("Q", "T", 1)
    order = order_ending_in("CTZYX", axes)
    sizes = dict(zip(axes, like.shape, strict=True))
    dims = [sizes.get(axis, 1) for axis in "XYZTC"] + [like.shape[at] for at in reversed(order) if axes[at] == "Q"]
    while len(dims) > 3 and dims[-1] == 1:
        dims.pop()
    return order, _new(tuple(dims), like)


def _new(dims: tuple[int, ...], like: Stack) -> Any:
    """With no place in space. One unit serves X, Y and Z, so beside a known step one that is not known is 0."""
    nibabel = import_optional("nibabel")
    header = (nibabel.Nifti1Header if max(dims) <= LONGEST_SIDE else nibabel.Nifti2Header)()
    header.set_data_shape(dims)
    if is_calibrated := bool(set("XYZ") & set(like.scale)):
        header["pixdim"][1:4] = [like.scale.get(a, MILLIMETRE * (like.size(a) == 1)) / MILLIMETRE for a in "XYZ"]
    header["pixdim"][4] = like.scale.get("T", 1)
    header.set_xyzt_units("mm" if is_calibrated else None, "sec" if "T" in like.scale else None)
    return header


def _placed(header: Any, affine: Any) -> Any:
    """Only the sform can hold the shear of a tilted gantry."""
    header.set_sform(affine, "scanner")
    header.set_qform(affine, "scanner")
    if not np.allclose(header.get_qform(), affine, atol=1e-3):
        header["qform_code"] = 0
    return header
