"""The formats by suffix. Their modules are imported when they are needed."""

import contextlib
import importlib
from pathlib import Path
from types import ModuleType
from typing import Any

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
ONLY_READ = (".lsm", ".stk")  # of a format that is written
DIALECTS = {("tiff", ".ome"): "tiff.ome", ("nifti", ".nii"): "nifti_gz"}  # by the suffix before the last
DICOM_PREAMBLE, DICOM_PREFIX = 128, b"DICM"  # how a file begins, by PS3.10


def format_of(path: Path) -> str | None:
    return "ome_zarr" if is_zarr(path) else _by_suffix(path) or ("dicom" if _is_dicom(path) else None)


def _is_dicom(path: Path) -> bool:
    """Scanners name files without a suffix, or by a number with dots. A DICOMDIR is only an index of others."""
    with contextlib.suppress(OSError):
        if path.is_file() and path.name.upper() != "DICOMDIR":
            with path.open("rb") as file:
                return file.read(DICOM_PREAMBLE + len(DICOM_PREFIX))[DICOM_PREAMBLE:] == DICOM_PREFIX
    return False


def _by_suffix(path: Path) -> str | None:
    return next((name for name, suffixes in SUFFIXES.items() if _suffix(path) in suffixes), None)


def _suffix(path: Path) -> str:
    return ".nii.gz" if path.name.lower().endswith(".nii.gz") else path.suffix.lower()


def is_zarr(path: Path) -> bool:
    return path.is_dir() and any((path / marker).exists() for marker in (".zgroup", ".zarray", "zarr.json"))


def module(name: str) -> ModuleType:
    return importlib.import_module(f"napari_esure.io.formats.{name}")


def writer_of(path: Path) -> Any:
    """The module that writes this suffix, if there is one."""
    if (name := _by_suffix(path)) is None or path.suffix.lower() in ONLY_READ:
        return None
    found = module(DIALECTS.get((name, Path(path.stem).suffix.lower()), name))
    return found if hasattr(found, "create") else None


def stem(path: Path) -> str:
    return path.stem[:-4] if path.stem.lower().endswith(".ome") or _suffix(path) == ".nii.gz" else path.stem
