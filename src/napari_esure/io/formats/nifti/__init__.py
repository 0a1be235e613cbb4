"""Read and write NIfTI-1 and NIfTI-2 files, of medical imaging. `nifti_gz.py` adds the writing of compressed ones."""

from napari_esure.io.formats.nifti.grid import MICROMETRES_PER_MILLIMETRE, VoxelGrid
from napari_esure.io.formats.nifti.reader import list_entries
from napari_esure.io.formats.nifti.writer import create, explain_unsupported

__all__ = ["MICROMETRES_PER_MILLIMETRE", "VoxelGrid", "create", "explain_unsupported", "list_entries"]
