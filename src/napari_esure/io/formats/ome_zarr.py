"""Read and write OME-Zarr 0.4 (on Zarr 2) and 0.5 (on Zarr 3). Plain Zarr arrays are read too.

An OME-Zarr image is a folder with an array for each level of a pyramid of ever coarser copies. Its attribute
"multiscales" gives the axes and each level's calibration. Only the full resolution is read, and a whole pyramid is
written. A stack's axes have the letters T, C, Z, Y and X, S for RGB samples, and Q for anything else.

A step is the physical distance or time from one element of an axis to the next. In writing, `like` is the stack whose
shape, axes and calibration the file is to have.
"""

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
from napari_esure.data.axes import LETTER_BY_AXIS_NAME, axes_from_names
from napari_esure.data.extras import Extras
from napari_esure.data.stack import Stack
from napari_esure.io.common import OWN_METADATA_KEY, Entry, TransposingWriter
from napari_esure.io.formats import omero, pyramid
from napari_esure.io.registry import is_zarr
from napari_esure.io.units import get_step_and_unit, split_calibration

# Pixels along each side of a written chunk, which is one file. That is 2.4 MB of float32: smaller chunks make many
# files, and larger ones make a viewer read much that it does not show.
CHUNK_SIDE = 768
# This package's own attribute for the optics and the planes' times and positions, which the specification lacks.
ACQUISITION_KEY = f"{OWN_METADATA_KEY}_acquisition"

# These follow the OME-Zarr specification.
TRANSFORMATIONS_KEY = "coordinateTransformations"  # the list of scales and translations from pixels to physical units
DEFAULT_AXES = "tczyx"  # the axes of an image that states none, as in the specification's early versions
NON_IMAGE_GROUPS = {"labels", "OME"}  # they hold segmentations and OME-XML
AXIS_TYPES = {"T": "time", "C": "channel", "S": "channel", "Z": "space", "Y": "space", "X": "space"}
AXIS_RANKS = {"T": 0, "C": 1, "S": 1, "Q": 1, "Z": 2, "Y": 3, "X": 4}  # axes are stored as time, channel, space


def list_entries(path: Path) -> list[Entry]:
    """List the images in a Zarr folder."""
    root = zarr.open(path, mode="r")
    if isinstance(root, zarr.Array):
        return [Entry("", root.shape, partial(_load_plain_array, root, path))]
    return list(_find_images(root, path))


def _find_images(group: Any, path: Path) -> Iterator[Entry]:
    """Yield the images at or below a group. Plates and bioformats2raw's layout keep theirs below the root."""
    attributes = _get_ome_attributes(group)
    if "multiscales" in attributes:
        full_resolution = group[attributes["multiscales"][0]["datasets"][0]["path"]]
        yield Entry(group.path, full_resolution.shape, partial(_load_image, group, full_resolution, path))
        return
    names = {folder.name for folder in (path / group.path).iterdir() if is_zarr(folder)} - NON_IMAGE_GROUPS
    for name in sorted(names, key=lambda name: (len(name), name)):  # so that 10 comes after 9
        child = group[name]
        if isinstance(child, zarr.Array):
            yield Entry(child.path, child.shape, partial(_load_plain_array, child, path))
        else:
            yield from _find_images(child, path)


def _get_ome_attributes(group: Any) -> Any:
    """Return a group's OME attributes, which version 0.5 nests under "ome"."""
    return group.attrs.get("ome", group.attrs)


def _load_image(group: Any, array: Any, path: Path) -> Stack:
    attributes = _get_ome_attributes(group)
    image = attributes["multiscales"][0]
    # Older versions give only a name for each axis.
    descriptions = [axis if isinstance(axis, dict) else {"name": axis} for axis in image.get("axes", DEFAULT_AXES)]
    axes = _name_axes(descriptions, array.shape)

    steps, offsets = _compose_transformations(image, len(axes))
    steps_and_units = {}
    origin = {}
    for axis, description, step, offset in zip(axes, descriptions, steps, offsets, strict=True):
        steps_and_units[axis] = (float(step), description.get("unit"))
        if step:
            origin[axis] = offset / step  # a stack gives its first pixel's position in steps
    # Steps that do not convert to micrometres or seconds are kept with their own units, in `other_steps`.
    scale, other_steps = split_calibration(steps_and_units)

    channels = attributes.get("omero", {}).get("channels", ())
    names = tuple(channel.get("label", "") for channel in channels)
    extras: Extras = {
        "zarr_format": group.metadata.zarr_format,
        "omero": attributes.get("omero"),
        "steps": other_steps,
        "colours": tuple(omero.read_colour(channel) for channel in channels),
    }
    stack = Stack(array, axes, scale, channels=names, name=path.name, extras=extras, origin=origin)
    if acquisition := group.attrs.get(ACQUISITION_KEY):
        return with_acquisition(stack, load_acquisition(acquisition))
    return stack


def _compose_transformations(image: dict[str, Any], ndim: int) -> tuple[Array, Array]:
    """Return the step along each axis and the first pixel's position, at full resolution and in the axes' units."""
    level_transformations = image["datasets"][0].get(TRANSFORMATIONS_KEY, [])
    shared_transformations = image.get(TRANSFORMATIONS_KEY, [])
    steps = np.ones(ndim)
    offsets = np.zeros(ndim)
    for transformation in [*level_transformations, *shared_transformations]:
        factor = transformation.get("scale", 1)
        steps = steps * factor
        offsets = offsets * factor + transformation.get("translation", 0)
    return steps, offsets


def _load_plain_array(array: Any, path: Path) -> Stack:
    """Open an array without OME attributes. Zarr 3 and xarray each have a way to name its dimensions."""
    names = getattr(array.metadata, "dimension_names", None) or array.attrs.get("_ARRAY_DIMENSIONS")
    return Stack.from_array(array, names=names, name=path.name)


def _name_axes(descriptions: list[dict[str, str]], shape: tuple[int, ...]) -> str:
    """Return a letter for each axis. An axis's type counts for more than its name, which may be anything.

    Axes of space that are not named like Z, Y or X take the remaining ones of those letters, in that order.
    """
    letters = [LETTER_BY_AXIS_NAME.get(axis["name"].lower(), "Q") for axis in descriptions]
    types = [axis.get("type") for axis in descriptions]
    untyped_letters = {letter for letter, axis_type in zip(letters, types, strict=True) if axis_type is None}
    free_letters = [letter for letter in "ZYX" if letter not in untyped_letters]
    free_letters = free_letters[-types.count("space") :]  # two axes of space are Y and X
    unnamed_indices = []
    for index, axis_type in enumerate(types):
        if axis_type == "time":
            letters[index] = "T"
        elif axis_type == "channel" and letters[index] != "S":
            letters[index] = "C"
        elif axis_type == "space" and letters[index] in free_letters:
            free_letters.remove(letters[index])
        elif axis_type == "space":
            unnamed_indices.append(index)
    for index in reversed(unnamed_indices):
        letters[index] = free_letters.pop() if free_letters else "Q"
    axes, _ = axes_from_names(letters, shape)
    return axes


def explain_unsupported(like: Stack, dtype: np.dtype[Any]) -> str | None:
    """Return why an OME-Zarr cannot hold a result like this stack, or None if it can."""
    if sum(axis in "CSQ" for axis in like.axes) > 1:
        return f"OME-Zarr holds one axis besides time and space, and the result is {like.axes}"
    return None


@contextmanager
def create(path: Path, like: Stack, dtype: np.dtype[Any], record: str) -> Iterator[Writable]:
    """Create an image like this stack, and yield its full resolution to be filled.

    The coarser levels and the attributes are written on exit. They include `record`, the text that says how the result
    was made. The version is 0.5 if the stack was read from Zarr 3, and otherwise 0.4.
    """
    order = _find_storage_order(like)
    axes = [like.axes[index] for index in order]
    levels = list(pyramid.plan_levels(tuple(like.shape[index] for index in order)))
    image = _describe_multiscale(like, axes, levels)
    zarr_format: Literal[2, 3] = 3 if like.extras.get("zarr_format") == 3 else 2
    group = zarr.create_group(path, zarr_format=zarr_format)
    arrays = _create_arrays(group, axes, levels, dtype)

    yield reopen(path, like)

    # Each level is computed from what is on disk, since other processes may have written parts of the image.
    for fine, coarse in itertools.pairwise(arrays):
        pyramid.fill_level(coarse, fine, like.extras.get("nodata"))
    channel_axis = next((index for index, axis in enumerate(axes) if axis in "CS"), None)
    display = omero.describe_display(like, arrays[0], channel_axis)
    attributes: dict[str, Any] = {"omero": display} if display else {}
    if zarr_format == 3:
        attributes = {"ome": {"version": "0.5", "multiscales": [image], **attributes}}
    else:
        attributes["multiscales"] = [{"version": "0.4", **image}]
    if acquisition := dump_acquisition(like, order):
        attributes[ACQUISITION_KEY] = acquisition
    attributes[OWN_METADATA_KEY] = record
    group.attrs.update(attributes)


def reopen(path: Path, like: Stack) -> Writable:
    """Open the full resolution of an image that `create` has begun. Several processes may each write whole chunks."""
    return TransposingWriter(zarr.open_array(path / "0", mode="r+"), _find_storage_order(like))


def _find_storage_order(like: Stack) -> list[int]:
    return sorted(range(len(like.axes)), key=lambda index: AXIS_RANKS[like.axes[index]])


def _create_arrays(group: Any, axes: list[str], levels: list[pyramid.Level], dtype: np.dtype[Any]) -> list[Any]:
    """Create an empty array for each level, whose chunks each lie within one plane."""
    options: dict[str, Any]
    if group.metadata.zarr_format == 3:
        options = {"dimension_names": [axis.lower() for axis in axes]}
    else:
        options = {"chunk_key_encoding": {"name": "v2", "separator": "/"}}  # nested folders, as version 0.4 asks
    arrays = []
    for number, level in enumerate(levels):
        *leading_shape, height, width = level.shape
        chunks = (1,) * len(leading_shape) + (min(CHUNK_SIDE, height), min(CHUNK_SIDE, width))
        arrays.append(group.create_array(str(number), shape=level.shape, dtype=dtype, chunks=chunks, **options))
    return arrays


def _describe_multiscale(like: Stack, axes: list[str], levels: list[pyramid.Level]) -> dict[str, Any]:
    """Return the entry of "multiscales" that describes the stored `axes`, and the calibration of each level."""
    descriptions = []
    steps = np.empty(len(axes))
    for index, axis in enumerate(axes):
        steps[index], unit = get_step_and_unit(like, axis, "micrometer", "second")
        description = {"name": axis.lower()}
        if axis in AXIS_TYPES:
            description["type"] = AXIS_TYPES[axis]
        if unit:
            description["unit"] = unit
        descriptions.append(description)

    origin = np.array([like.origin.get(axis, 0.0) for axis in axes])  # the first pixel's position, in steps
    datasets = []
    for number, level in enumerate(levels):
        transformations = [{"type": "scale", "scale": (steps * level.factors).tolist()}]
        # A coarse pixel's centre is the middle of the full-resolution pixels that it covers.
        translation = steps * (origin + (level.factors - 1) / 2)
        if translation.any():
            transformations.append({"type": "translation", "translation": translation.tolist()})
        datasets.append({"path": str(number), TRANSFORMATIONS_KEY: transformations})
    return {"axes": descriptions, "datasets": datasets, "type": "local_mean"}
