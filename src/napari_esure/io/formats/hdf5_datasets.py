"""Read one HDF5 dataset as a lazy array. The readers of HDF5, MATLAB 7.3, HyperSpy and Imaris files share this.

No h5py object outlives the call that made it, since each holds its file open. A dataset is remembered by its `Route`
instead, and a `Handle` opens its file again when pixels are read. A key is a slicing of an array, with an integer or a
slice for every axis.
"""

from functools import partial
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np

from napari_esure.data.array_types import Array, Key, Sliceable
from napari_esure.data.lazy import stack_lazily
from napari_esure.data.lazy_array import LazyArray
from napari_esure.errors import InputError
from napari_esure.io.common import import_optional
from napari_esure.io.formats.hdf5_sources import find_source_files, open_hdf5
from napari_esure.io.handles import Handle
from napari_esure.io.limits import check_claim, check_fits

Route: TypeAlias = tuple[Any, ...]  # the names and object references that lead from a file's root to an object

# HDF5 keeps a complex number as a compound of two fields, which programs name in these ways.
COMPLEX_FIELD_NAMES = (("real", "imag"), ("r", "i"), ("re", "im"))
# NumPy's type for each numeric class that MATLAB names in the attribute MATLAB_class.
MATLAB_CLASSES = {
    "double": "f8",
    "single": "f4",
    "logical": "?",
    "int8": "i1",
    "int16": "i2",
    "int32": "i4",
    "int64": "i8",
    "uint8": "u1",
    "uint16": "u2",
    "uint32": "u4",
    "uint64": "u8",
}


def open_dataset(path: Path, file: Any, route: Route, *, is_matlab: bool = False) -> tuple[Sliceable, tuple[Path, ...]]:
    """Return a dataset's pixels as a lazy array, and the files that hold them.

    Parameters
    ----------
    path, file
        An HDF5 file, and its open ``h5py.File``. The array can still be read once that is closed.
    route
        The way from the file's root to the dataset.
    is_matlab
        Whether to reverse the axes, since MATLAB stores its arrays in column-major order.

    Returns
    -------
    pixels : Sliceable
        The dataset's values, which are read only where they are sliced.
    files : tuple of Path
        `path` is first. The others are files that the route passes through by links, or that hold the dataset's values.
    """
    *groups, dataset = follow_route(file, route)
    dtype = find_numeric_dtype(dataset)
    if dtype is None:
        raise InputError(f"{path} holds {dataset.dtype} values, which are not intensities.")

    involved = [Path(group.file.filename) for group in groups]
    involved += find_source_files(dataset, seen=set())
    distinct_others = {other.resolve(): other for other in involved if not other.samefile(path)}
    files = (path, *distinct_others.values())

    if dataset.chunks:  # HDF5 decompresses a whole chunk to read any of it
        check_claim(files, dataset.chunks, dataset.dtype.itemsize)
        check_fits(f"Each chunk of {path.name}", dataset.chunks, dataset.dtype.itemsize)
    _register_filters(dataset)
    return _make_lazy_array(path, route, dataset, dtype, is_matlab), files


def follow_route(file: Any, route: Route) -> list[Any]:
    """Return every object along a route, from the open file to the object that the route leads to."""
    nodes = [file]
    for link in route:
        nodes.append(nodes[-1][link])
    return nodes


def find_numeric_dtype(dataset: Any) -> np.dtype[Any] | None:
    """Return the type in which a dataset's values are read, or None if they are not numbers."""
    is_compound_complex = dataset.dtype.names in COMPLEX_FIELD_NAMES
    dtype = dataset.dtype[0] if is_compound_complex else dataset.dtype
    matlab_class = dataset.attrs.get("MATLAB_class")
    # MATLAB stores text, among other things, as integers. Its class says what the values really are.
    if matlab_class is not None and dtype.kind in "biuf":
        dtype = np.dtype(MATLAB_CLASSES.get(as_text(matlab_class), object))
    if dtype.kind not in "biufc":
        return None
    return np.result_type(dtype, np.complex64) if is_compound_complex else dtype


def as_text(value: Any) -> str:
    """Return a name or an attribute as a string. h5py gives bytes for some."""
    return value.decode(errors="replace") if isinstance(value, bytes) else str(value)


def _register_filters(dataset: Any) -> None:
    """Import hdf5plugin if the dataset has a compression filter that h5py lacks, such as the LZ4 of Imaris."""
    h5py = import_optional("h5py")
    properties = dataset.id.get_create_plist()
    filter_ids = [properties.get_filter(index)[0] for index in range(properties.get_nfilters())]
    if not all(h5py.h5z.filter_avail(filter_id) for filter_id in filter_ids):
        import_optional("hdf5plugin")


class _OpenDataset:
    """A file with one of its datasets. The dataset stays open between reads, since it owns the cache of chunks."""

    def __init__(self, path: Path, route: Route) -> None:
        self.file = open_hdf5(path)
        self.dataset = follow_route(self.file, route)[-1]

    def close(self) -> None:
        del self.dataset  # closing the file would not close a file that it links to
        self.file.close()


def _make_lazy_array(path: Path, route: Route, dataset: Any, dtype: np.dtype[Any], is_matlab: bool) -> Sliceable:
    handle = Handle(partial(_OpenDataset, path.absolute(), route))
    field_names = dataset.dtype.names

    def read(key: Key) -> Array:
        with handle() as file:
            block = file.dataset[key[::-1]].T if is_matlab else file.dataset[key]
        if field_names in COMPLEX_FIELD_NAMES:
            real, imaginary = field_names
            block = block[real] + 1j * block[imaginary]
        return np.asarray(block, dtype)

    def read_and_close(index: int, key: Key) -> Array:
        try:
            return read((index, *key))
        finally:
            handle.close()

    shape = dataset.shape[::-1] if is_matlab else dataset.shape
    if dataset.is_virtual and len(shape) > 2 and len({source.file_name for source in dataset.virtual_sources()}) > 1:
        # This virtual dataset is a view of several other files. HDF5 keeps each of them open once it is read, and
        # silently gives fill values when no more files can be opened. So the dataset is read one index of its first
        # axis at a time, and is closed in between.
        return stack_lazily(shape[:1], shape[1:], dtype, read_and_close)
    return LazyArray(shape, dtype, read)
