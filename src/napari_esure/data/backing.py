"""The files that an array is read from, which no result may replace."""

from os import PathLike
from pathlib import Path
from typing import Any


def files_behind(array: Any) -> tuple[Path, ...]:
    """Return the files of a memory map, a Zarr array or an HDF5 dataset, through any views and wrappers of them."""
    if array is None:
        return ()
    files = [file for part in _made_from(array) for file in files_behind(part)]
    if isinstance(name := _file_name(array), str | PathLike):
        files.append(Path(name).absolute())
    return tuple(dict.fromkeys(files))


def _file_name(array: Any) -> object:
    if _is_xarray(array):
        return array.encoding.get("source")
    holder = getattr(array, "file", array)  # an HDF5 dataset has a file, and a memory map is its own
    store = getattr(array, "store", None)
    return getattr(holder, "filename", None) or getattr(store, "root", None) or getattr(store, "path", None)


def _made_from(array: Any) -> list[Any]:
    """Return the arrays that this one views, wraps or lists."""
    if isinstance(array, list | tuple):
        return [part for part in array if hasattr(part, "shape")]
    if _is_xarray(array):
        return [getattr(array.variable, "_data", None)]  # the public `data` would load an array that is on disk
    if layers := getattr(getattr(array, "dask", None), "layers", None):
        return [layer[name] for name, layer in layers.items() if str(name).startswith("original-")]
    return [getattr(array, "base", None)]


def _is_xarray(array: Any) -> bool:
    return hasattr(array, "coords")
