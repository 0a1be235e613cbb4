"""Where a medical image's voxels lie in the scanner, and the facts of the NIfTI header that reader and writer share.

The readers of NIfTI and DICOM keep a `VoxelGrid` with the image, so that a result that is written as NIfTI overlays its
input. NIfTI lists its dimensions, the "dims", from the fastest to the slowest: three of space, then time, then any
others. A stack has its axes in the reverse order, and without those of length 1.
"""

from dataclasses import dataclass
from typing import Any

from napari_esure.data.array_types import Array

# A stack's steps are in µm. New headers are written in mm, since many programs assume that every NIfTI file is.
MICROMETRES_PER_MILLIMETRE = 1e3

# These follow the standard's nifti1.h.
MAX_DIMENSIONS = 7  # the most dimensions that a header can list
SPACE_UNIT_MASK = 0x07  # the bits of the field xyzt_units that give the unit of space
TIME_UNIT_MASK = 0x38  # the bits of xyzt_units that give the unit of the fourth dimension


@dataclass(frozen=True)
class VoxelGrid:
    """The position of a stack's voxels, given either by a NIfTI header or by an affine.

    Attributes
    ----------
    dims
        The lengths of the dimensions, in NIfTI's order.
    axes
        The stack's letters for the dimensions that are longer than 1, in the stack's order.
    header
        nibabel's header, if the stack was read from NIfTI.
    affine
        If `header` is None, as for DICOM, the 4 × 4 matrix from voxel indices to millimetres towards right, anterior
        and superior (RAS).
    """

    dims: tuple[int, ...]
    axes: str
    header: Any = None
    affine: Array | None = None


def to_stack_shape(dims: tuple[int, ...]) -> tuple[int, ...]:
    """Return the shape of the stack that has these NIfTI dimensions."""
    return tuple(size for size in reversed(dims) if size > 1)
