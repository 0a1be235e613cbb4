"""Write a result as an uncompressed NIfTI file (.nii).

If the result has the voxels of a NIfTI or DICOM input, it keeps their position in the scanner, which the input's
`VoxelGrid` holds. Otherwise it gets a new header, with voxel sizes but no position. NIfTI lists its dimensions, the
"dims", from the fastest to the slowest: X, Y, Z, time, channels, and up to two others, which a stack calls Q.

`like` is the stack whose shape, axes and calibration the file is to have. An affine is the matrix from voxel indices to
the scanner's coordinates. A header holds it twice: in full as the sform, and without any shear as the qform.
"""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from napari_esure.data.array_types import Writable
from napari_esure.data.axes import order_ending_in
from napari_esure.data.stack import Stack
from napari_esure.io.common import TransposingWriter, import_optional
from napari_esure.io.formats.nifti.grid import (
    MAX_DIMENSIONS,
    MICROMETRES_PER_MILLIMETRE,
    SPACE_UNIT_MASK,
    VoxelGrid,
    to_stack_shape,
)
from napari_esure.io.raw import RawArray

MAX_NIFTI1_LENGTH = 32767  # NIfTI-1 gives each dimension 16 signed bits, so a longer one needs NIfTI-2
MAX_OTHER_AXES = 2  # the sixth and seventh dimensions are all that is left after space, time and channels
QFORM_TOLERANCE = 1e-3  # mm; a qform that differs more from the affine has lost a shear, and not merely been rounded


def explain_unsupported(like: Stack, dtype: np.dtype[Any]) -> str | None:
    """Return why a NIfTI file cannot hold a result like this stack, or None if it can."""
    has_channels_and_rgb = "C" in like.axes and "S" in like.axes
    if dtype.kind == "b" or dtype == np.float16 or has_channels_and_rgb or like.axes.count("Q") > MAX_OTHER_AXES:
        return f"NIfTI cannot hold {like.axes} of {dtype}"
    import_optional("nibabel")  # so that its absence is reported before the work, and not after it
    return None


@contextmanager
def create(path: Path, like: Stack, dtype: np.dtype[Any], record: str) -> Iterator[Writable]:
    """Create a file like this stack, and yield its array to be filled.

    `record`, the text that says how the result was made, is stored as a comment in an extension of the header.
    """
    order, header = _plan_on_input_grid(like) or _plan_by_axes(like)
    header.set_data_dtype(dtype)
    header.set_slope_inter(1, 0)
    header["cal_min"] = header["cal_max"] = 0  # no range is set for display
    header["vox_offset"] = 0  # nibabel then works out where the voxels start
    if record:
        header.extensions.append(import_optional("nibabel").nifti1.Nifti1Extension("comment", record.encode()))
    shape = tuple(like.shape[index] for index in order)
    with path.open("wb") as file:
        header.write_to(file)
        file.truncate(header.get_data_offset() + math.prod(shape) * dtype.itemsize)
    yield TransposingWriter(RawArray(path, header.get_data_offset(), shape, header.get_data_dtype()).allocate(), order)


def _plan_on_input_grid(like: Stack) -> tuple[list[int], Any] | None:
    """Return the order to store the axes in, and a header with the input's position in the scanner.

    Return None if the input had no such position, or if the result does not have the input's voxels. The user may have
    given the axes other letters than they were read with.
    """
    grid: VoxelGrid | None = like.extras.get("grid")
    # If the stack was transposed after reading, its extras have each axis's first position, and this order undoes that.
    order = np.argsort(like.extras.get("order", range(len(like.axes)))).tolist()
    if grid is None or len(order) != len(like.axes):
        return None
    shape = tuple(like.shape[index] for index in order)
    dims = _adapt_dims(grid, shape, like.axes)
    if dims[:3] != grid.dims[:3] or to_stack_shape(dims) != shape:
        return None

    if grid.header is None:  # the input was DICOM, which gives an affine but no NIfTI header
        header = _make_header(dims, like)
        _set_affine(header, grid.affine)
        return order, header
    header = type(grid.header)(grid.header.binaryblock, check=False)
    unused_dims = [1] * (MAX_DIMENSIONS - len(dims))
    header["dim"] = [len(dims), *dims, *unused_dims]
    if _is_one_volume(grid.dims) and not _is_one_volume(dims):
        # The result joins volumes from several files, and one volume's header says nothing of the time between them. So
        # the unit of time is cleared.
        header["xyzt_units"] &= SPACE_UNIT_MASK
    return order, header


def _adapt_dims(grid: VoxelGrid, shape: tuple[int, ...], axes: str) -> tuple[int, ...]:
    """Return the input's dims, adapted to a result of this shape and these axes, which may have lost or gained axes."""
    if len(shape) < len(grid.axes):  # repeats were merged, or real and imaginary parts were joined
        letters = reversed(grid.axes)
        dims = []
        for size in grid.dims:
            is_kept = size > 1 and next(letters) in axes  # only a dimension that is longer than 1 has a letter
            dims.append(size if is_kept else 1)
        return tuple(dims[:3] if _is_one_volume(dims) else dims)
    if len(shape) > len(grid.axes) and grid.axes == "ZYX":  # a folder of volumes
        return (*grid.dims[:3], *reversed(shape[:-3]))
    return grid.dims


def _is_one_volume(dims: Sequence[int]) -> bool:
    return math.prod(dims[3:]) == 1


def _plan_by_axes(like: Stack) -> tuple[list[int], Any]:
    """Return the order to store the axes in, and a new header in which each axis's letter decides its dimension."""
    axes = like.axes.replace("S", "C")  # red, green and blue are stored as channels
    if "T" not in axes:  # many programs read only four dimensions, so another axis takes the fourth if it is free
        axes = axes.replace("Q", "T", 1)
    order = order_ending_in("CTZYX", axes)
    sizes = dict(zip(axes, like.shape, strict=True))
    dims = [sizes.get(axis, 1) for axis in "XYZTC"]
    dims += [like.shape[index] for index in reversed(order) if axes[index] == "Q"]
    while len(dims) > 3 and dims[-1] == 1:
        dims.pop()
    return order, _make_header(tuple(dims), like)


def _make_header(dims: tuple[int, ...], like: Stack) -> Any:
    """Make a header with the stack's steps in millimetres and seconds, and with no position in space."""
    nibabel = import_optional("nibabel")
    header = nibabel.Nifti1Header() if max(dims) <= MAX_NIFTI1_LENGTH else nibabel.Nifti2Header()
    header.set_data_shape(dims)
    is_calibrated = any(axis in like.scale for axis in "XYZ")
    if is_calibrated:
        header["pixdim"][1:4] = [_find_step_in_mm(like, axis) for axis in "XYZ"]
    header["pixdim"][4] = like.scale.get("T", 1)
    header.set_xyzt_units("mm" if is_calibrated else None, "sec" if "T" in like.scale else None)
    return header


def _find_step_in_mm(like: Stack, axis: str) -> float:
    """Return an axis's step in millimetres.

    X, Y and Z share one unit, so an unknown step is written as 0: a 1 would be read as 1 mm. Along an axis of length 1
    the step does not matter, and is 1.
    """
    if axis in like.scale:
        return like.scale[axis] / MICROMETRES_PER_MILLIMETRE
    return 1.0 if like.size(axis) == 1 else 0.0


def _set_affine(header: Any, affine: Any) -> None:
    """Store an affine in both of NIfTI's forms. Only the sform can hold the shear of a tilted gantry."""
    header.set_sform(affine, "scanner")
    header.set_qform(affine, "scanner")
    if not np.allclose(header.get_qform(), affine, atol=QFORM_TOLERANCE):
        header["qform_code"] = 0  # this marks the qform as unknown, so that only the sform is used
