"""Read and write NIfTI-1 and NIfTI-2 files, of medical imaging. `nifti_gz.py` adds the writing of compressed ones."""

from napari_esure.io.formats.nifti.grid import MILLIMETRE, Grid
from napari_esure.io.formats.nifti.reader import entries
from napari_esure.io.formats.nifti.writer import create, explain_unsupported

__all__ = ["MILLIMETRE", "Grid", "create", "entries", "explain_unsupported"]
