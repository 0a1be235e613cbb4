"""The other files that hold an HDF5 dataset's values. HDF5 itself reads fill values where one is missing."""

import itertools
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from napari_esure.errors import InputError
from napari_esure.io.binary import check_length, starts_with
from napari_esure.io.common import import_optional

SIGNATURE, SUPERBLOCK = b"\x89HDF\r\n\x1a\n", 96  # the start of a file, and the bytes of the first version's superblock


def opened(path: Path) -> Any:
    if starts_with(path, SIGNATURE):
        check_length(path, SUPERBLOCK)
    try:
        return import_optional("h5py").File(path, "r")
    except OSError as error:
        if "truncated file" in str(error):  # HDF5's words for a file that is shorter than its superblock says
            raise InputError(
                f"{path} is cut short: its {path.stat().st_size} bytes are fewer than it states."
            ) from error
        raise


def sources(dataset: Any, seen: set[tuple[Path, str]]) -> Iterator[Path]:
    """The dataset's own file, its external storage, and the sources of a virtual dataset."""
    holder = Path(dataset.file.filename)
    if (holder.resolve(), dataset.name) in seen:
        return
    seen.add((holder.resolve(), dataset.name))
    yield holder
    left = dataset.nbytes
    for name, offset, size in dataset.external or ():
        if left > 0:
            prefix = dataset.id.get_access_plist().get_efile_prefix()
            if not (raw := Path(os.fsdecode(prefix), name)).is_file():
                raise InputError(f"{holder} keeps pixels in {raw}, which is missing.")
            check_length(raw, offset + min(size, left))
            yield raw
        left -= size
    for name, inner in _mappings(dataset, holder):
        if (source := _located(name, holder)) is None:
            raise InputError(f"{holder} keeps pixels in {name}, which is missing.")
        with opened(source) as file:
            if (found := file.get(inner)) is None:
                raise InputError(f"{holder} keeps pixels in the dataset {inner} of {source}, which is missing.")
            yield from sources(found, seen)


def _mappings(dataset: Any, holder: Path) -> Iterator[tuple[str, str]]:
    """The file and dataset of each source. In their names, %b counts the blocks of a series, and %% is %."""
    mappings = dataset.virtual_sources() if dataset.is_virtual else ()
    for names in dict.fromkeys((mapping.file_name, mapping.dset_name) for mapping in mappings):
        for block in itertools.count():
            name, inner = ("%".join(p.replace("%b", str(block)) for p in text.split("%%")) for text in names)
            if block and not ("%b" in names[0].replace("%%", "") and _located(name, holder)):
                break
            yield name, inner


def _located(name: str, holder: Path) -> Path | None:
    """In the order in which H5Pset_virtual says that HDF5 searches."""
    if name == ".":
        return holder
    given = Path(name)
    relative = given.name if given.is_absolute() else given
    prefixes = os.environ.get("HDF5_VDS_PREFIX", "").replace("${ORIGIN}", str(holder.parent)).split(os.pathsep)
    folders = [*(Path(prefix) for prefix in prefixes if prefix), holder.parent, Path.cwd(), holder.resolve().parent]
    places = [given] * given.is_absolute() + [folder / relative for folder in folders]
    return next((place for place in places if place.is_file()), None)
