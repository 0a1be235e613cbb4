"""Telling a file's format from its name, and finding the module that reads or writes it.

A format's name is that of its module in `formats/`, which is imported only when it is needed. Such a module defines

- ``list_entries(path)``, which lists the file's images as `common.Entry` objects;
- ``create(path, like, dtype, record)``, if the format can be written: a context manager that makes a file
  with the shape, axes and metadata of the stack `like`, puts the text `record` (how the result was made) in its
  header, and yields the array to fill;
- ``explain_unsupported(like, dtype)``, if there are stacks that the format cannot hold: it returns the reason, or
  None for a stack that it can hold.
"""

import contextlib
import importlib
from pathlib import Path
from types import ModuleType
from typing import Any

# The suffixes of each format, in lower case. Messages name a format by its first suffix.
SUFFIXES = {
    "tiff": (".tif", ".tiff", ".btf", ".tf8", ".lsm", ".stk"),
    "png": (".png",),
    "npy": (".npy",),
    "ome_zarr": (".zarr",),
    "hdf5": (".h5", ".hdf5", ".hdf", ".he5"),
    "imaris": (".ims",),
    "hyperspy": (".hspy",),
    "mat": (".mat",),
    "nd2": (".nd2",),
    "czi": (".czi",),
    "lif": (".lif",),
    "mrc": (".mrc", ".mrcs", ".map", ".rec", ".st"),
    "nifti": (".nii", ".nii.gz"),
    "dicom": (".dcm", ".dicom", ".ima"),
}
READ_ONLY_SUFFIXES = (".lsm", ".stk")  # vendors' kinds of TIFF, which are not written although TIFF is
# The modules that write a variant of a format, by the format and the suffix before the last: .ome.tif and .nii.gz.
VARIANT_WRITERS = {("tiff", ".ome"): "tiff.ome", ("nifti", ".nii"): "nifti_gz"}
ZARR_MARKERS = (".zgroup", ".zarray", "zarr.json")  # a Zarr folder has one of these metadata files
DICOM_PREAMBLE_BYTES = 128  # a DICOM file begins with this many bytes of any content (PS3.10 of the standard)
DICOM_PREFIX = b"DICM"  # the magic number that follows the preamble


def detect_format(path: Path) -> str | None:
    """Return the name of a file's format, or None if it is unknown. Zarr and DICOM are also known by their contents."""
    if is_zarr(path):
        return "ome_zarr"
    if format_name := _find_format_by_suffix(path):
        return format_name
    return "dicom" if _is_dicom(path) else None


def _is_dicom(path: Path) -> bool:
    """Tell a DICOM file by its magic number, since scanners name files without a suffix, or by a number with dots."""
    with contextlib.suppress(OSError):
        if path.is_file() and path.name.upper() != "DICOMDIR":  # a DICOMDIR is only an index of other files
            with path.open("rb") as file:
                start = file.read(DICOM_PREAMBLE_BYTES + len(DICOM_PREFIX))
            return start[DICOM_PREAMBLE_BYTES:] == DICOM_PREFIX
    return False


def _find_format_by_suffix(path: Path) -> str | None:
    suffix = _get_suffix(path)
    for format_name, suffixes in SUFFIXES.items():
        if suffix in suffixes:
            return format_name
    return None


def _get_suffix(path: Path) -> str:
    return ".nii.gz" if path.name.lower().endswith(".nii.gz") else path.suffix.lower()


def is_zarr(path: Path) -> bool:
    """Tell whether the path is a folder that holds a Zarr array or group."""
    return path.is_dir() and any((path / marker).exists() for marker in ZARR_MARKERS)


def import_format(name: str) -> ModuleType:
    """Import the module of the format with this name."""
    return importlib.import_module(f"napari_esure.io.formats.{name}")


def find_writer(path: Path) -> Any:
    """Return the module that writes files with this path's suffix, or None if there is none."""
    format_name = _find_format_by_suffix(path)
    if format_name is None or path.suffix.lower() in READ_ONLY_SUFFIXES:
        return None
    inner_suffix = Path(path.stem).suffix.lower()
    writer = import_format(VARIANT_WRITERS.get((format_name, inner_suffix), format_name))
    return writer if hasattr(writer, "create") else None


def strip_suffix(path: Path) -> str:
    """Return a file's name without its suffix, which may be a double one such as .ome.tif or .nii.gz."""
    if path.stem.lower().endswith(".ome") or _get_suffix(path) == ".nii.gz":
        return path.stem.rpartition(".")[0]
    return path.stem
