"""Find the files on disk that an array is read from, so that a result is never written over them.

A user may pass an array that is really a view of a file. The array's library is recognised by its attributes, so that
Zarr, h5py, Dask and xarray need not be imported.
"""

from os import PathLike
from pathlib import Path
from typing import Any


def find_backing_files(array: Any) -> tuple[Path, ...]:
    """Return the files of a memory map, a Zarr array or an HDF5 dataset, through any views and wrappers of them."""
    if array is None:
        return ()
    files = [file for part in _list_underlying_arrays(array) for file in find_backing_files(part)]
    name = _find_file_name(array)
    if isinstance(name, str | PathLike):
        files.append(Path(name).absolute())
    return tuple(dict.fromkeys(files))


def _find_file_name(array: Any) -> object:
    """Return the file or folder that this array itself names, or None."""
    if _is_xarray(array):
        return array.encoding.get("source")
    holder = getattr(array, "file", array)  # an HDF5 dataset has a file, but a memory map has the name itself
    store = getattr(array, "store", None)  # a Zarr array has a store
    return getattr(holder, "filename", None) or getattr(store, "root", None) or getattr(store, "path", None)


def _list_underlying_arrays(array: Any) -> list[Any]:
    """Return the arrays that this one views, wraps or lists."""
    if isinstance(array, list | tuple):
        return [part for part in array if hasattr(part, "shape")]
    if _is_xarray(array):
        return [getattr(array.variable, "_data", None)]  # the public `data` would load an array that is on disk
    dask_graph = getattr(array, "dask", None)
    layers = getattr(dask_graph, "layers", None)
    if layers:  # Dask keeps an array that it wraps in a layer of its graph, under a name with this prefix
        return [layer[name] for name, layer in layers.items() if str(name).startswith("original-")]
    return [getattr(array, "base", None)]  # what a NumPy view is a view of


def _is_xarray(array: Any) -> bool:
    return hasattr(array, "coords")
