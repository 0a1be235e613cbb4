"""List and open the images in a MATLAB file, of any version.

SciPy reads version 4, `mat5.py` parses version 5, and version 7.3 is HDF5. Every numeric array is listed, also within
cells and structures, with the likeliest image first. An array of version 4 or 5 can only be read whole.
"""

import math
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import scipy.io

from napari_esure.data.array_types import Array
from napari_esure.data.stack import Stack
from napari_esure.io.binary import check_length, starts_with
from napari_esure.io.common import Entry, read_whole
from napari_esure.io.formats import hdf5, mat5
from napari_esure.io.formats.hdf5_sources import SUPERBLOCK_SIZE
from napari_esure.io.limits import check_claim, check_fits

# The major numbers by which SciPy's `matfile_version` reports a file's version. Version 5 is reported as 1.
VERSION_4 = 0
VERSION_7_3 = 2

USER_BLOCK_SIZE = 512  # bytes before the HDF5 part of a file of version 7.3
DOUBLE_SIZE = 8  # bytes of a value in double precision


def list_entries(path: Path) -> list[Entry]:
    """List the arrays of a MATLAB file that may be images, the likeliest first."""
    if starts_with(path, b"MATLAB"):
        check_length(path, mat5.HEADER_SIZE)
    with path.open("rb") as file:
        version, _ = scipy.io.matlab.matfile_version(file)
    if version == VERSION_7_3:
        check_length(path, USER_BLOCK_SIZE + SUPERBLOCK_SIZE)
        return hdf5.list_entries(path)
    if version == VERSION_4:
        return hdf5.rank_candidates(_list_version_4(path))
    return hdf5.rank_candidates(_list_version_5(path))


def _list_version_4(path: Path) -> Iterator[hdf5.Candidate]:
    with path.open("rb") as file:
        variables = scipy.io.whosmat(file)
    for name, shape, matlab_class in variables:
        if matlab_class == "double" and math.prod(shape) > 1:  # version 4 has no other numeric class
            check_claim([path], shape, DOUBLE_SIZE)
            check_fits(path.name, shape, DOUBLE_SIZE)
            dtype = _read_version_4(path, name).dtype  # only reading it tells whether it is complex
            load = partial(_load, path, shape, dtype, _read_version_4, name)
            yield hdf5.Candidate(Entry(name, shape, load), dtype)


def _read_version_4(path: Path, name: str) -> Array:
    """Read a variable in double precision, as MATLAB does even if the file stores it in a smaller type."""
    with path.open("rb") as file:
        values = scipy.io.loadmat(file, variable_names=[name])[name]
    return np.asarray(values, np.result_type(values, float))


def _list_version_5(path: Path) -> Iterator[hdf5.Candidate]:
    for address, matrix in mat5.find_matrices(path):
        load = partial(_load, path, matrix.shape, matrix.dtype, mat5.read_matrix, address)
        yield hdf5.Candidate(Entry(matrix.name, matrix.shape, load), matrix.dtype)


def _load(path: Path, shape: tuple[int, ...], dtype: Any, read: Callable[[Path, Any], Array], address: Any) -> Stack:
    """Return a stack that calls ``read(path, address)`` when its pixels are needed.

    `address` tells `read` which array is wanted: a variable's name in version 4, and a `mat5.Address` in version 5.
    """
    check_fits(path.name, shape, dtype.itemsize)
    return hdf5.make_matlab_stack(read_whole(read, path, address, shape, dtype), path)
