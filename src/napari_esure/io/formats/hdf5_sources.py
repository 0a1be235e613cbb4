"""Open an HDF5 file, and find the other files that hold a dataset's values.

A dataset may keep its values in raw files beside it (external storage), or be a view of datasets in other HDF5 files
(a virtual dataset). Where such a source is missing, HDF5 itself may silently read fill values. This module raises an
error instead.
"""

import itertools
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from napari_esure.errors import InputError
from napari_esure.io.binary import check_length, starts_with
from napari_esure.io.common import import_optional

SIGNATURE = b"\x89HDF\r\n\x1a\n"  # the first bytes of an HDF5 file
SUPERBLOCK_SIZE = 96  # bytes of the file's header, in the format's first version; a shorter file is cut short


def open_hdf5(path: Path) -> Any:
    """Return an ``h5py.File`` that is open for reading. A file that is cut short gets a plain message."""
    if starts_with(path, SIGNATURE):
        check_length(path, SUPERBLOCK_SIZE)
    try:
        return import_optional("h5py").File(path, "r")
    except OSError as error:
        if "truncated file" in str(error):  # HDF5's words for a file that is shorter than its superblock says
            size = path.stat().st_size
            raise InputError(f"{path} is cut short: its {size} bytes are fewer than it states.") from error
        raise


def find_source_files(dataset: Any, seen: set[tuple[Path, str]]) -> Iterator[Path]:
    """Yield a dataset's own file, the files of its external storage, and the sources of a virtual dataset.

    `seen` gathers the file and name of each dataset that was visited, since virtual datasets may refer to each other.
    """
    own_file = Path(dataset.file.filename)
    identity = (own_file.resolve(), dataset.name)
    if identity in seen:
        return
    seen.add(identity)
    yield own_file
    yield from _find_external_files(dataset, own_file)
    for file_name, dataset_name in _list_virtual_sources(dataset, own_file):
        source = _locate_source(file_name, own_file)
        if source is None:
            raise InputError(f"{own_file} keeps pixels in {file_name}, which is missing.")
        with open_hdf5(source) as file:
            source_dataset = file.get(dataset_name)
            if source_dataset is None:
                raise InputError(
                    f"{own_file} keeps pixels in the dataset {dataset_name} of {source}, which is missing."
                )
            yield from find_source_files(source_dataset, seen)


def _find_external_files(dataset: Any, own_file: Path) -> Iterator[Path]:
    """Yield as many of the raw files as the dataset's values fill, and check that each is long enough."""
    remaining_bytes = dataset.nbytes
    for name, offset, size in dataset.external or ():
        if remaining_bytes <= 0:
            return
        prefix = dataset.id.get_access_plist().get_efile_prefix()
        raw_file = Path(os.fsdecode(prefix), name)
        if not raw_file.is_file():
            raise InputError(f"{own_file} keeps pixels in {raw_file}, which is missing.")
        check_length(raw_file, offset + min(size, remaining_bytes))
        yield raw_file
        remaining_bytes -= size


def _list_virtual_sources(dataset: Any, own_file: Path) -> Iterator[tuple[str, str]]:
    """Yield the names of the file and of the dataset, for each source of a virtual dataset.

    A file name with %b stands for a series that is numbered from 0, and that ends before the first missing file.
    """
    if not dataset.is_virtual:
        return
    patterns = dict.fromkeys((source.file_name, source.dset_name) for source in dataset.virtual_sources())
    for file_pattern, dataset_pattern in patterns:
        yield _expand_pattern(file_pattern, 0), _expand_pattern(dataset_pattern, 0)
        is_series = "%b" in file_pattern.replace("%%", "")
        if not is_series:
            continue
        for number in itertools.count(1):
            file_name = _expand_pattern(file_pattern, number)
            if _locate_source(file_name, own_file) is None:
                break
            yield file_name, _expand_pattern(dataset_pattern, number)


def _expand_pattern(pattern: str, number: int) -> str:
    """Replace %b by the number, and %% by %."""
    return "%".join(part.replace("%b", str(number)) for part in pattern.split("%%"))


def _locate_source(name: str, own_file: Path) -> Path | None:
    """Search for a virtual dataset's source file, in the order that HDF5 documents for H5Pset_virtual."""
    # HDF5 writes "." for a source in the same file as the virtual dataset.
    if name == ".":
        return own_file
    given = Path(name)
    candidates = []
    if given.is_absolute():
        candidates.append(given)
    prefixes = os.environ.get("HDF5_VDS_PREFIX", "").replace("${ORIGIN}", str(own_file.parent)).split(os.pathsep)
    folders = [Path(prefix) for prefix in prefixes if prefix]
    folders += [own_file.parent, Path.cwd(), own_file.resolve().parent]
    relative = given.name if given.is_absolute() else given
    candidates += [folder / relative for folder in folders]
    return next((candidate for candidate in candidates if candidate.is_file()), None)
