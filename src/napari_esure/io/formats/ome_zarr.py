"""OME-Zarr 0.4 and 0.5. The full resolution is read, and a pyramid is written."""

import itertools
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any, Literal

import numpy as np
import zarr

from napari_esure.data.acquisition import dump_acquisition, load_acquisition, with_acquisition
from napari_esure.data.array_types import Array, Writable
from napari_esure.data.axes import LETTERS, axes_from_names
from napari_esure.data.extras import Extras
from napari_esure.data.stack import Stack
from napari_esure.io.common import OWN_KEY, Entry, Reordered
from napari_esure.io.formats import omero, pyramid
from napari_esure.io.registry import is_zarr
from napari_esure.io.units import calibration, step_and_unit

CHUNK = 768  # pixels a side; 2.4 MB of float32, a compromise between many files and reading too much
ACQUISITION_KEY = f"{OWN_KEY}_acquisition"  # the specification has no place for the optics
TRANSFORMATIONS = "coordinateTransformations"
_TYPES = {"T": "time", "C": "channel", "S": "channel", "Z": "space", "Y": "space", "X": "space"}
_RANKS = {"T": 0, "C": 1, "S": 1, "Q": 1, "Z": 2, "Y": 3, "X": 4}  # OME-Zarr's order: time, channels, space


def entries(path: Path) -> list[Entry]:
    root = zarr.open(path, mode="r")
    if isinstance(root, zarr.Array):
        return [Entry("", root.shape, partial(_plain, root, path))]
    return list(_images(root, path))


def _images(group: Any, path: Path) -> Iterator[Entry]:
    """Plates and bioformats2raw's layout keep their images in groups below the root."""
    attributes = group.attrs.get("ome", group.attrs)
    if "multiscales" in attributes:
        array = group[attributes["multiscales"][0]["datasets"][0]["path"]]
        yield Entry(group.path, array.shape, partial(_load, group, array, path))
        return
    names = {folder.name for folder in (path / group.path).iterdir() if is_zarr(folder)} - {"labels", "OME"}
    for child in (group[name] for name in sorted(names, key=lambda name: (len(name), name))):
        if isinstance(child, zarr.Array):
            yield Entry(child.path, child.shape, partial(_plain, child, path))
        else:
            yield from _images(child, path)


def _load(group: Any, array: Any, path: Path) -> Stack:
    attributes = group.attrs.get("ome", group.attrs)
    image = attributes["multiscales"][0]
    described = [axis if isinstance(axis, dict) else {"name": axis} for axis in image.get("axes", "tczyx")]
    axes = _name_axes(described, array.shape)
    sizes, origin = np.ones(len(axes)), np.zeros(len(axes))
    # The level's own transformations come first, and then those that all levels share.
    for change in (change for part in (image["datasets"][0], image) for change in part.get(TRANSFORMATIONS, [])):
        factor = change.get("scale", 1)
        sizes, origin = sizes * factor, origin * factor + change.get("translation", 0)
    units = [axis.get("unit") for axis in described]
    scale, other_steps = calibration({a: (float(size), unit) for a, size, unit in zip(axes, sizes, units, strict=True)})
    shown = attributes.get("omero", {}).get("channels", ())
    channels = tuple(channel.get("label", "") for channel in shown)
    extras: Extras = {
        "zarr_format": group.metadata.zarr_format,
        "omero": attributes.get("omero"),
        "steps": other_steps,
        "colours": tuple(omero.colour_of(channel) for channel in shown),
    }
    in_steps = {axis: at / size for axis, at, size in zip(axes, origin, sizes, strict=True) if size}
    stack = Stack(array, axes, scale, channels, path.name, extras=extras, origin=in_steps)
    if acquisition := group.attrs.get(ACQUISITION_KEY):
        return with_acquisition(stack, load_acquisition(acquisition))
    return stack


def _plain(array: Any, path: Path) -> Stack:
    """Zarr 3 and xarray each have a place for the names of dimensions."""
    names = getattr(array.metadata, "dimension_names", None) or array.attrs.get("_ARRAY_DIMENSIONS")
    return Stack.of(array, names=names, name=path.name)


def _name_axes(described: list[dict[str, str]], shape: tuple[int, ...]) -> str:
    """Return a letter for each axis. Its type says what it is, since its name may be anything.

    Axes of space that are not named like Z, Y or X take the remaining ones of those letters, in that order.
    """
    letters = [LETTERS.get(axis["name"].lower(), "Q") for axis in described]
    types = [axis.get("type") for axis in described]
    taken = {letter for letter, kind in zip(letters, types, strict=True) if kind is None}
    spare = [letter for letter in "ZYX" if letter not in taken][-types.count("space") :]
    unnamed = []
    for place, kind in enumerate(types):
        if kind == "time":
            letters[place] = "T"
        elif kind == "channel" and letters[place] != "S":
            letters[place] = "C"
        elif kind == "space" and letters[place] in spare:
            spare.remove(letters[place])
        elif kind == "space":
            unnamed.append(place)
    for place in reversed(unnamed):
        letters[place] = spare.pop() if spare else "Q"
    return axes_from_names(letters, shape)[0]


def explain_unsupported(like: Stack, dtype: np.dtype[Any]) -> str | None:
    if sum(axis in "CSQ" for axis in like.axes) > 1:
        return f"OME-Zarr holds one axis besides time and space, and the result is {like.axes}"
    return None


@contextmanager
def create(path: Path, like: Stack, dtype: np.dtype[Any], record: str) -> Iterator[Writable]:
    order = _order(like)
    axes, shape = [like.axes[place] for place in order], tuple(like.shape[place] for place in order)
    steps = [step_and_unit(like, axis, "micrometer", "second") for axis in axes]
    described = [
        {"name": axis.lower()} | ({"type": _TYPES[axis]} if axis in _TYPES else {}) | ({"unit": unit} if unit else {})
        for axis, (_, unit) in zip(axes, steps, strict=True)
    ]
    sizes, origin = np.array([size for size, _ in steps]), np.array([like.origin.get(axis, 0.0) for axis in axes])
    shapes, factors = zip(*pyramid.levels(shape), strict=True)
    # A coarse pixel's centre is the middle of those that it spans.
    placements = [_placement(sizes * factor, sizes * (origin + (factor - 1) / 2)) for factor in factors]
    datasets = [{"path": str(level), TRANSFORMATIONS: placement} for level, placement in enumerate(placements)]
    image = {"axes": described, "datasets": datasets, "type": "local_mean"}
    zarr_format: Literal[2, 3] = 3 if like.extras.get("zarr_format") == 3 else 2
    group = zarr.create_group(path, zarr_format=zarr_format)
    options: dict[str, Any] = {"chunk_key_encoding": {"name": "v2", "separator": "/"}}
    if zarr_format == 3:
        options = {"dimension_names": [axis.lower() for axis in axes]}
    arrays = [
        group.create_array(str(level), shape=shape, dtype=dtype, chunks=_chunks(shape), **options)
        for level, shape in enumerate(shapes)
    ]
    yield reopen(path, like)
    for fine, coarse in itertools.pairwise(arrays):  # from what is on disk, since other processes may have written it
        pyramid.fill(coarse, fine, like.extras.get("nodata"))

    channel_axis = next((place for place, axis in enumerate(axes) if axis in "CS"), None)
    display = omero.describe_display(like, arrays[0], channel_axis)
    attributes: dict[str, Any] = {"omero": display} if display else {}
    if zarr_format == 3:
        attributes = {"ome": {"version": "0.5", "multiscales": [image], **attributes}}
    else:
        attributes["multiscales"] = [{"version": "0.4", **image}]
    if acquisition := dump_acquisition(like, order):
        attributes[ACQUISITION_KEY] = acquisition
    group.attrs.update({**attributes, OWN_KEY: record})


def _placement(steps: Array, origin: Array) -> list[dict[str, Any]]:
    moved = [{"type": "translation", "translation": origin.tolist()}] * bool(origin.any())
    return [{"type": "scale", "scale": steps.tolist()}, *moved]


def _chunks(shape: tuple[int, ...]) -> tuple[int, ...]:
    return (1,) * (len(shape) - 2) + tuple(min(CHUNK, size) for size in shape[-2:])


def reopen(path: Path, like: Stack) -> Writable:
    """For other processes, which may each write whole chunks."""
    return Reordered(zarr.open_array(path / "0", mode="r+"), _order(like))


def _order(like: Stack) -> list[int]:
    return sorted(range(len(like.axes)), key=lambda place: _RANKS[like.axes[place]])
