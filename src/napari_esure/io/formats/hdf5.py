"""HDF5, and the MATLAB 7.3 files that are built on it."""

import itertools
import json
import math
import operator
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from functools import partial, reduce
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np

from napari_esure.data.array_types import Array, Key, Sliceable
from napari_esure.data.axes import axes_from_names
from napari_esure.data.lazy import stack_lazily
from napari_esure.data.lazy_array import LazyArray
from napari_esure.data.stack import Stack
from napari_esure.errors import InputError
from napari_esure.io.common import Entry, import_optional
from napari_esure.io.fill_values import with_fill_values
from napari_esure.io.formats.hdf5_sources import opened, sources
from napari_esure.io.handles import Handle
from napari_esure.io.limits import check_claim, check_fits
from napari_esure.io.units import step

Route: TypeAlias = tuple[Any, ...]  # the links and references that lead from a file's root to an object

_ABOUT_THE_IMAGE = re.compile(r"label|mask|seg|metadata", re.IGNORECASE)
# MATLAB's numeric classes, as NumPy's types
_MATLAB_CLASSES = {"double": "f8", "single": "f4", "logical": "?"} | {
    f"{sign}int{bits}": f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)
}


def entries(path: Path) -> list[Entry]:
    search = _Search(path, matlab=path.suffix.lower() == ".mat")
    with opened(path) as file:
        found = ranked(search.images(file, "", ()))
    if not found and search.missing:
        raise InputError(search.missing[0])
    return found


def ranked(found: Iterable[tuple[Entry, np.dtype[Any]]]) -> list[Entry]:
    """The likeliest image first: the largest that is neither logical, nor named as labels or metadata."""

    def rank(entry: Entry, dtype: np.dtype[Any]) -> tuple[bool, bool, int]:
        return dtype.kind == "b", bool(_ABOUT_THE_IMAGE.search(entry.name)), -math.prod(entry.shape)

    return [entry for entry, _ in sorted(found, key=lambda pair: rank(*pair))]


@dataclass
class _Search:
    """It keeps no object of h5py's, since each holds its file open."""

    path: Path
    matlab: bool
    seen: set[tuple[Path, int]] = field(default_factory=set)
    missing: list[str] = field(default_factory=list)

    def images(self, node: Any, name: str, route: Route) -> Iterator[tuple[Entry, np.dtype[Any]]]:
        h5py = import_optional("h5py")
        if (identity := (Path(node.file.filename).resolve(), h5py.h5o.get_info(node.id).addr)) in self.seen:
            return
        self.seen.add(identity)
        if isinstance(node, h5py.Group):
            for key in (key for key in node if not as_text(key).startswith("#")):
                inner = f"{name}{'.' if self.matlab else '/'}{as_text(key)}".lstrip("./")
                if (child := node.get(key)) is not None:
                    yield from self.images(child, inner, (*route, key))
                elif isinstance(link := node.get(key, getlink=True), h5py.ExternalLink):
                    self.missing.append(f"{self.path} links {inner} to {link.filename}, which is missing or lacks it.")
        elif not isinstance(node, h5py.Dataset) or node.ndim < 2:
            return
        elif self.matlab and h5py.check_ref_dtype(node.dtype):
            check_claim([self.path], node.shape, node.dtype.itemsize)
            for number, reference in enumerate(node[()].flat, 1):
                if reference:
                    yield from self.images(node.file[reference], f"{name}{{{number}}}", (reference,))
        elif (dtype := _dtype(node)) is not None:
            yield Entry(name, node.shape[:: -1 if self.matlab else 1], partial(self.load, route)), dtype

    def load(self, route: Route) -> Stack:
        with opened(self.path) as file:
            data, files = lazy_dataset(self.path, file, route, self.matlab)
            attributes = reduce(operator.getitem, route, file).attrs
            stack = matlab_stack(data, self.path) if self.matlab else _described(data, attributes, self.path)
            stack = with_fill_values(stack, attributes)
        return replace(stack, files=files, remarks=tuple(self.missing[:1]))


def lazy_dataset(path: Path, file: Any, route: Route, matlab: bool = False) -> tuple[Sliceable, tuple[Path, ...]]:
    """The pixels, which outlast the open `file`; and the files that hold them."""
    *links, dataset = itertools.accumulate(route, operator.getitem, initial=file)
    if (dtype := _dtype(dataset)) is None:
        raise InputError(f"{path} holds {dataset.dtype} values, which are not intensities.")
    others = [*(Path(link.file.filename) for link in links), *sources(dataset, set())]
    files = (path, *{p.resolve(): p for p in others if not p.samefile(path)}.values())
    if dataset.chunks:
        check_claim(files, dataset.chunks, dataset.dtype.itemsize)
        check_fits(f"Each chunk of {path.name}", dataset.chunks, dataset.dtype.itemsize)
    _load_filters(dataset.id.get_create_plist())
    return _pixels(path, route, dataset, dtype, matlab), files


def _load_filters(properties: Any) -> None:
    """h5py lacks some, such as the LZ4 of Imaris. Importing hdf5plugin registers them."""
    codes = (properties.get_filter(number)[0] for number in range(properties.get_nfilters()))
    if not all(map(import_optional("h5py").h5z.filter_avail, codes)):
        import_optional("hdf5plugin")


def as_text(value: Any) -> str:
    return value.decode(errors="replace") if isinstance(value, bytes) else str(value)


def _parts(dtype: np.dtype[Any]) -> tuple[str, ...] | None:
    return dtype.names if dtype.names in (("real", "imag"), ("r", "i"), ("re", "im")) else None


def _dtype(dataset: Any) -> np.dtype[Any] | None:
    """None if the dataset does not hold numbers."""
    dtype = dataset.dtype[0] if _parts(dataset.dtype) else dataset.dtype
    if (kind := dataset.attrs.get("MATLAB_class")) is not None:
        dtype = np.dtype(_MATLAB_CLASSES.get(as_text(kind), object)) if dtype.kind in "biuf" else dtype
    if dtype.kind not in "biufc":
        return None
    return np.result_type(dtype, np.complex64) if _parts(dataset.dtype) else dtype


class _OpenDataset:
    """The dataset stays open with its file, since it owns the cache of chunks."""

    def __init__(self, path: Path, route: Route) -> None:
        self.file = opened(path)
        self.dataset = reduce(operator.getitem, route, self.file)

    def close(self) -> None:
        del self.dataset  # closing the file would not close a file that it links to
        self.file.close()


def _pixels(path: Path, route: Route, dataset: Any, dtype: np.dtype[Any], matlab: bool) -> Sliceable:
    handle, parts = Handle(partial(_OpenDataset, path.absolute(), route)), _parts(dataset.dtype)

    def read(key: Key) -> Array:
        with handle() as file:
            block = file.dataset[key[::-1]].T if matlab else file.dataset[key]
        return np.asarray(block[parts[0]] + 1j * block[parts[1]] if parts else block, dtype)

    def read_and_close(number: int, key: Key) -> Array:
        """HDF5 keeps every source open, and reads fill values for those that it then cannot open."""
        try:
            return read((number, *key))
        finally:
            handle.close()

    shape = dataset.shape[:: -1 if matlab else 1]
    if dataset.is_virtual and len(shape) > 2 and len({m.file_name for m in dataset.virtual_sources()}) > 1:
        return stack_lazily(shape[:1], shape[1:], dtype, read_and_close)
    return LazyArray(shape, dtype, read)


def _described(data: Sliceable, attributes: Any, path: Path) -> Stack:
    """By the attributes of ilastik and vigra, of HDF5's dimension scales, and of ImageJ's HDF5 plugin."""
    tags = _json(attributes, "axistags").get("axes", [])
    tags = tags if len(tags) == len(data.shape) else []
    names = [
        as_text(name) for name in [tag.get("key") for tag in tags] or np.ravel(attributes.get("DIMENSION_LABELS", ()))
    ]
    sizes = np.ravel(attributes.get("element_size_um", ()))
    if len(names) != len(data.shape) or not any(names):
        names = list("zyx") if len(sizes) == len(data.shape) == 3 else [""] * len(data.shape)
    axes, guessed = axes_from_names(names, data.shape)
    scale, units = dict(zip("XYZ", sizes[::-1], strict=False)), _json(attributes, "axis_units")
    for axis, tag in zip(axes, tags, strict=False):
        if size := step(axis, tag.get("resolution"), units.get(tag.get("key"))):
            scale[axis] = size
    return Stack(data, axes, scale, name=path.name, guessed=guessed)


def _json(attributes: Any, name: str) -> dict[str, Any]:
    """Empty if another program uses the name for something else."""
    try:
        value = json.loads(as_text(attributes.get(name, "{}")))
    except ValueError:
        return {}
    return value if isinstance(value, dict) else {}


def matlab_stack(data: Any, path: Path) -> Stack:
    """MATLAB keeps the plane first."""
    rest = "S" if data.shape[2:3] == (3,) and data.dtype == np.uint8 else ""
    return Stack(data, ("YX" + rest + "ZT" + "Q" * len(data.shape))[: len(data.shape)], name=path.name, guessed=True)
