"""Read and write OME-Zarr 0.4 (on Zarr 2) and 0.5 (on Zarr 3). Plain Zarr arrays are read too.

An OME-Zarr image is a folder with an array for each level of a pyramid of ever coarser copies. Its attribute
"multiscales" gives the axes and each level's calibration. Only the full resolution is read, and a whole pyramid is
written. A stack's axes have the letters T, C, Z, Y and X, S for RGB samples, and Q for anything else.

A step is the physical distance or time from one element of an axis to the next. In writing, `like` is the stack whose
shape, axes and calibration the file is to have.
"""

import itertools
import os
import shutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any, Literal, NoReturn

import numpy as np
import zarr

from napari_esure.data.acquisition import dump_acquisition, load_acquisition, with_acquisition
from napari_esure.data.array_types import Array, Writable
from napari_esure.data.axes import LETTER_BY_AXIS_NAME, axes_from_names
from napari_esure.data.extras import Extras
from napari_esure.data.spectral import find_spectral_kind
from napari_esure.data.stack import Stack
from napari_esure.errors import InputError, describe_error
from napari_esure.io.common import OWN_METADATA_KEY, Entry, Part, Role, TransposingWriter, assign_array_roles
from napari_esure.io.formats import omero, plate, pyramid
from napari_esure.io.formats.plate import get_ome_attributes
from napari_esure.io.records import with_stated_record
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
UNKNOWN_SHAPE = (0, 0)  # what is listed for a field that cannot be read
AXIS_TYPES = {"T": "time", "C": "channel", "S": "channel", "Z": "space", "Y": "space", "X": "space"}
AXIS_RANKS = {"T": 0, "C": 1, "S": 1, "Q": 1, "Z": 2, "Y": 3, "X": 4}  # axes are stored as time, channel, space


def list_entries(path: Path) -> list[Entry]:
    """List the images in a Zarr folder."""
    root = zarr.open(path, mode="r")
    if isinstance(root, zarr.Array):
        return [Entry("", root.shape, partial(_load_plain_array, root, path))]
    if is_plate(path):
        return list(_find_fields(root, path))
    images = list(_find_images(root, path))
    has_ome_images = any(entry.role is Role.POSITION for entry in images)
    return images if has_ome_images else assign_array_roles(images)


def is_plate(path: Path) -> bool:
    """Tell whether a Zarr folder is a plate."""
    return "plate" in get_ome_attributes(zarr.open(path, mode="r"))


def _find_fields(root: Any, path: Path) -> Iterator[Entry]:
    """Yield the fields of a plate. A well or a field that is damaged fails only when it is loaded."""
    for well in sorted(set(plate.list_members(root)), key=_to_sort_key):
        try:
            images = get_ome_attributes(root[well])["well"]["images"]
            fields = sorted({f"{well}/{image['path']}" for image in images}, key=_to_sort_key)
        except Exception as error:  # zarr has many kinds of error
            # Some programs list every well of the plate, whether it was imaged or not.
            yield _make_unreadable_entry(path, well, error, Role.POSITION if (path / well).exists() else Role.ACCESSORY)
            continue
        for field in fields:
            try:
                if not plate.FIELD_PATH.fullmatch(field):
                    raise ValueError("that is no path within the plate")
                yield _make_image_entry(root, root[field], path)
            except Exception as error:
                yield _make_unreadable_entry(path, field, error, Role.POSITION)


def _make_unreadable_entry(path: Path, name: str, error: Exception, role: Role) -> Entry:
    reason = "it is missing or incomplete" if isinstance(error, KeyError) else describe_error(error)

    def refuse() -> NoReturn:
        raise InputError(f"{path} lists {name}, which cannot be read: {reason}.")

    return Entry(name, UNKNOWN_SHAPE, refuse, in_this_file=role is Role.POSITION, role=role)


def _find_images(root: Any, path: Path, name: str = "") -> Iterator[Entry]:
    """Yield the images at or below the group of this name. Plain arrays are not yet known to be positions."""
    node = root[name] if name else root
    if isinstance(node, zarr.Array):
        yield Entry(name, node.shape, partial(_load_plain_array, node, path), role=Role.ALTERNATIVE, subfolder=name)
    elif "multiscales" in get_ome_attributes(node):
        yield _make_image_entry(root, node, path)
    else:
        children = {folder.name for folder in (path / name).iterdir() if is_zarr(folder)} - NON_IMAGE_GROUPS
        for child in sorted(children, key=_to_sort_key):
            yield from _find_images(root, path, f"{name}/{child}".lstrip("/"))


def _to_sort_key(name: str) -> list[tuple[int, str]]:
    """Return a key that sorts the paths of groups, with 10 after 9."""
    return [(len(part), part) for part in name.split("/")]


def _make_image_entry(root: Any, group: Any, path: Path) -> Entry:
    """Describe an image. The entry keeps only the group's name, since a plate has thousands of them."""
    load = partial(_load_image, root, group.path, path)
    return Entry(group.path, _open_full_resolution(group).shape, load, subfolder=group.path)


def _open_full_resolution(group: Any) -> Any:
    return group[get_ome_attributes(group)["multiscales"][0]["datasets"][0]["path"]]


def _load_image(root: Any, name: str, path: Path) -> Stack:
    group = root[name] if name else root
    array = _open_full_resolution(group)
    attributes = get_ome_attributes(group)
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
    # The specification allows an axis of a custom type, which may say more than its name does.
    kinds = [find_spectral_kind(axis.get("type")) or find_spectral_kind(axis["name"]) for axis in descriptions]
    stack = stack.with_spectral_kinds(kinds)
    stack = with_stated_record(stack, group.attrs.get(OWN_METADATA_KEY))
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


def gather(path: Path, parts: Sequence[Part], source: Path) -> Iterator[Part]:
    """Write the parts into one Zarr folder, and yield each when it is copied.

    If the input `source` is a plate, the folder is one too. Otherwise it is a collection.
    """
    for part in parts:
        shutil.copytree(part.path, path / part.address, copy_function=_link_or_copy)
        yield part
    if is_zarr(source) and is_plate(source):
        plate.write_plate(path, zarr.open_group(source, mode="r"), [part.address for part in parts])
    else:
        plate.write_collection(path, {part.address: part.name for part in parts})


def _link_or_copy(source: str, target: str) -> None:
    """Give a file a second name, which takes neither time nor space. Where that cannot be done, copy it."""
    try:
        os.link(source, target)
    except OSError:  # as on exFAT, and on many network drives
        shutil.copyfile(source, target)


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
