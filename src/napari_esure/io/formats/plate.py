"""The layout of an OME-Zarr that holds several images: a plate, or else a plain collection.

A plate's root lists its wells, each of which is the group ROW/COLUMN. A well lists its fields, each of which is an
ordinary image in a group below the well. A collection has the layout of bioformats2raw: its images are numbered groups,
which the group "OME" lists.
"""

import re
from collections import defaultdict
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import zarr

# These follow the OME-Zarr specification.
COLLECTION_KEY = "bioformats2raw.layout"  # the attribute that marks a collection
COLLECTION_LAYOUT = 3  # its only allowed value
COLLECTION_INDEX = "OME"  # the group whose attribute "series" lists a collection's images

# The specification allows only letters and digits in the name of a row, a column or a field, but programs add other
# characters. What matters is that no name leads out of its folder, as ".." and "C:" do.
_NAME = r"[^./\\:][^/\\:]*"
FIELD_PATH = re.compile(f"{_NAME}/{_NAME}/{_NAME}")


def get_ome_attributes(group: Any) -> Any:
    """Return a group's OME attributes, which version 0.5 nests under "ome"."""
    return group.attrs.get("ome", group.attrs)


def list_members(group: Any) -> list[str]:
    """List the paths of a plate's wells, a well's fields, or a collection's images and index. An image has none."""
    attributes = get_ome_attributes(group)
    if "plate" in attributes:
        return [well["path"] for well in attributes["plate"]["wells"]]
    if "well" in attributes:
        return [field["path"] for field in attributes["well"]["images"]]
    if COLLECTION_KEY in attributes:
        return [COLLECTION_INDEX, *get_ome_attributes(group[COLLECTION_INDEX])["series"]]
    return []


def write_plate(path: Path, source: Any, fields: Iterable[str]) -> None:
    """Describe the images in a folder as a plate that is laid out like the group `source`.

    `fields` are their paths, such as "A/1/0". The source's other wells and fields are not listed, so that the metadata
    name nothing that is absent.
    """
    fields_by_well = defaultdict(set)
    for field in fields:
        well_path, _, name = field.rpartition("/")
        fields_by_well[well_path].add(name)

    zarr_format = source.metadata.zarr_format
    plate = get_ome_attributes(source)["plate"]
    wells = [well for well in plate["wells"] if well["path"] in fields_by_well]
    _write_group(path, zarr_format, {"plate": _with_version({**plate, "wells": wells}, zarr_format)})
    for row in {well_path.partition("/")[0] for well_path in fields_by_well}:
        zarr.create_group(path / row, zarr_format=zarr_format)
    for well_path, names in fields_by_well.items():
        well = get_ome_attributes(source[well_path])["well"]
        images = [image for image in well["images"] if image["path"] in names]
        _write_group(path / well_path, zarr_format, {"well": _with_version({**well, "images": images}, zarr_format)})


def write_collection(path: Path, names: Mapping[str, str]) -> None:
    """Describe the images in a folder as a collection. `names` has the name of each image, by its path."""
    for image_path, name in names.items():
        image = zarr.open_group(path / image_path, mode="r+")
        attributes: Any = image.attrs.asdict()
        attributes.get("ome", attributes)["multiscales"][0]["name"] = name
        image.attrs.put(attributes)
    zarr_format = image.metadata.zarr_format
    _write_group(path, zarr_format, {COLLECTION_KEY: COLLECTION_LAYOUT})
    _write_group(path / COLLECTION_INDEX, zarr_format, {"series": list(names)})


def _with_version(description: dict[str, Any], zarr_format: int) -> dict[str, Any]:
    """Give a plate or a well the version that its images are written in. Version 0.5 states it a level higher."""
    return {**description, "version": "0.4"} if zarr_format == 2 else description


def _write_group(path: Path, zarr_format: Any, attributes: dict[str, Any]) -> None:
    if zarr_format == 3:
        attributes = {"ome": {"version": "0.5", **attributes}}
    zarr.create_group(path, zarr_format=zarr_format, attributes=attributes)
