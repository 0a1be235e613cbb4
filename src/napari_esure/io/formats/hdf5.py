"""Find the images in an HDF5 file, or in a MATLAB 7.3 file, which is built on HDF5.

HDF5 has no convention for images, so every numeric dataset with two or more axes is listed, the likeliest first. Axes
and calibration are taken from the attributes that common programs write, and the axes are guessed otherwise.
"""

import json
import math
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from napari_esure.data.array_types import Sliceable
from napari_esure.data.axes import axes_from_names
from napari_esure.data.spectral import find_spectral_kind
from napari_esure.data.stack import Stack
from napari_esure.errors import InputError
from napari_esure.io.common import Entry, Role, assign_array_roles, import_optional
from napari_esure.io.fill_values import with_fill_values
from napari_esure.io.formats.hdf5_datasets import Route, as_text, find_numeric_dtype, follow_route, open_dataset
from napari_esure.io.formats.hdf5_sources import open_hdf5
from napari_esure.io.limits import check_claim
from napari_esure.io.units import convert_step

# An array with such a name probably describes an image, and is not the image itself.
ANNOTATION_NAME = re.compile(r"label|mask|seg|metadata", re.IGNORECASE)


class Candidate(NamedTuple):
    """An array that may be the image that the user wants, with the type of its values."""

    entry: Entry
    dtype: np.dtype[Any]


def list_entries(path: Path) -> list[Entry]:
    """List the arrays of a file that may be images, the likeliest first."""
    search = _ImageSearch(path, is_matlab=path.suffix.lower() == ".mat")
    with open_hdf5(path) as file:
        found = rank_candidates(search.visit(file, name="", route=()))
    if not found and search.broken_links:
        raise InputError(search.broken_links[0])
    return found


def rank_candidates(candidates: Iterable[Candidate]) -> list[Entry]:
    """Sort arrays from the largest to the smallest. Those named as annotations come later, and boolean ones last."""

    def rank(candidate: Candidate) -> tuple[bool, bool, int]:
        is_boolean = candidate.dtype.kind == "b"
        is_annotation = bool(ANNOTATION_NAME.search(candidate.entry.name))
        return is_boolean, is_annotation, -math.prod(candidate.entry.shape)

    ranked = sorted(candidates, key=rank)
    entries = []
    for entry, dtype in ranked:
        may_be_position = dtype == ranked[0].dtype and not ANNOTATION_NAME.search(entry.name)
        entries.append(entry if may_be_position else replace(entry, role=Role.ACCESSORY))
    return assign_array_roles(entries)


@dataclass
class _ImageSearch:
    """A walk through all the groups of a file. It keeps no h5py object, since each holds its file open.

    Attributes
    ----------
    path
        The file.
    is_matlab
        Whether the file is MATLAB's, whose arrays have reversed axes and are named as in MATLAB, such as ``a.b{2}``.
    seen
        The file and address of each object that was visited, since links may reach an object twice, or form a cycle.
    broken_links
        A message for each link to another file that could not be followed.
    """

    path: Path
    is_matlab: bool
    seen: set[tuple[Path, int]] = field(default_factory=set)
    broken_links: list[str] = field(default_factory=list)

    def visit(self, node: Any, name: str, route: Route) -> Iterator[Candidate]:
        """Yield the images at or below an h5py object.

        `name` is what the object is called in the list of images. `route` holds the names and object references that
        lead to it from the file's root, by which it is found again when it is loaded.
        """
        h5py = import_optional("h5py")
        identity = (Path(node.file.filename).resolve(), h5py.h5o.get_info(node.id).addr)
        if identity in self.seen:
            return
        self.seen.add(identity)
        if isinstance(node, h5py.Group):
            yield from self._visit_group(node, name, route)
        elif not isinstance(node, h5py.Dataset) or node.ndim < 2:
            return
        elif self.is_matlab and h5py.check_ref_dtype(node.dtype):
            yield from self._visit_cell_array(node, name)
        elif (dtype := find_numeric_dtype(node)) is not None:
            shape = node.shape[::-1] if self.is_matlab else node.shape
            yield Candidate(Entry(name, shape, partial(self._load, route)), dtype)

    def _visit_group(self, group: Any, name: str, route: Route) -> Iterator[Candidate]:
        separator = "." if self.is_matlab else "/"
        for key in group:
            if as_text(key).startswith("#"):  # MATLAB's internal groups, such as #refs#
                continue
            child_name = f"{name}{separator}{as_text(key)}".lstrip("./")
            child = group.get(key)
            if child is not None:
                yield from self.visit(child, child_name, (*route, key))
                continue
            link = group.get(key, getlink=True)
            if isinstance(link, import_optional("h5py").ExternalLink):
                message = f"{self.path} links {child_name} to {link.filename}, which is missing or lacks it."
                self.broken_links.append(message)

    def _visit_cell_array(self, cells: Any, name: str) -> Iterator[Candidate]:
        """Visit a MATLAB cell array, which is stored as a dataset of references to its contents."""
        check_claim([self.path], cells.shape, cells.dtype.itemsize)
        for number, reference in enumerate(cells[()].flat, start=1):
            if reference:
                yield from self.visit(cells.file[reference], f"{name}{{{number}}}", (reference,))

    def _load(self, route: Route) -> Stack:
        with open_hdf5(self.path) as file:
            data, files = open_dataset(self.path, file, route, is_matlab=self.is_matlab)
            attributes = follow_route(file, route)[-1].attrs
            stack = make_matlab_stack(data, self.path) if self.is_matlab else _make_stack(data, attributes, self.path)
            # An attribute may give a fill value, which marks the pixels that hold no measurement.
            stack = with_fill_values(stack, attributes)
        return replace(stack, files=files, remarks=tuple(self.broken_links[:1]))


def _make_stack(data: Sliceable, attributes: Any, path: Path) -> Stack:
    """Give a dataset the axes and calibration that its attributes state.

    ilastik and vigra write ``axistags`` and ``axis_units``, HDF5's dimension scales write ``DIMENSION_LABELS``, and
    ImageJ's HDF5 plugin writes ``element_size_um``, which is in the order Z, Y, X.
    """
    ndim = len(data.shape)
    axis_tags = _read_json(attributes, "axistags").get("axes", [])
    if len(axis_tags) != ndim:
        axis_tags = []
    element_sizes = np.ravel(attributes.get("element_size_um", ()))

    if axis_tags:
        names = [as_text(tag.get("key")) for tag in axis_tags]
    else:
        names = [as_text(label) for label in np.ravel(attributes.get("DIMENSION_LABELS", ()))]
    if len(names) != ndim or not any(names):
        names = list("zyx") if len(element_sizes) == ndim == 3 else [""] * ndim
    axes, guessed = axes_from_names(names, data.shape)

    scale = dict(zip("XYZ", element_sizes[::-1], strict=False))
    units = _read_json(attributes, "axis_units")
    for axis, tag in zip(axes, axis_tags, strict=False):
        size = convert_step(axis, tag.get("resolution"), units.get(tag.get("key")))
        if size:
            scale[axis] = size
    stack = Stack(data, axes, scale, name=path.name, guessed=guessed)
    return stack.with_spectral_kinds(map(find_spectral_kind, names))


def _read_json(attributes: Any, name: str) -> dict[str, Any]:
    """Parse an attribute as a JSON object. It is empty if absent, or if a program uses the name for something else."""
    try:
        value = json.loads(as_text(attributes.get(name, "{}")))
    except ValueError:
        return {}
    return value if isinstance(value, dict) else {}


def make_matlab_stack(data: Any, path: Path) -> Stack:
    """Guess the axes of a MATLAB array: rows and columns, then any RGB samples (S), then Z, T and unknown ones (Q)."""
    ndim = len(data.shape)
    is_rgb = ndim > 2 and data.shape[2] == 3 and data.dtype == np.uint8
    letters = "YXSZT" if is_rgb else "YXZT"
    return Stack(data, letters[:ndim].ljust(ndim, "Q"), name=path.name, guessed=True)
