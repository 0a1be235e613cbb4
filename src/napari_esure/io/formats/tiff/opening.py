"""Opening a TIFF with tifffile, so that it groups the pages into the right images.

tifffile calls an image a series, and finds the series from whichever metadata it meets first. If those metadata are out
of date, tifffile is told here to ignore them. An OME-TIFF may also be one of a set of files, and keep its OME-XML in
another of them.
"""

import json
import math
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple
from xml.etree import ElementTree
from xml.etree.ElementTree import Element

import tifffile

from napari_esure.errors import InputError
from napari_esure.io.formats.tiff import ome
from napari_esure.io.formats.tiff.damage import refuse_damage
from napari_esure.io.registry import detect_format


class OpenTiff(NamedTuple):
    """An open TIFF and its OME-XML.

    Attributes
    ----------
    file : tifffile.TiffFile
        The open file, which has at least one series.
    ome_root : Element or None
        The root of its OME-XML, if it has any.
    metadata_path : Path
        The file that holds the metadata. In a set of OME-TIFFs this may not be the one that was asked for.
    """

    file: Any
    ome_root: Element | None
    metadata_path: Path


@contextmanager
def open_tiff(path: Path) -> Iterator[OpenTiff]:
    """Open a TIFF for a ``with`` block. Damage that tifffile meets within the block raises an InputError."""
    # The first look at the file decides how it is to be opened.
    with refuse_damage(path), tifffile.TiffFile(path) as file:
        ome_root = ElementTree.fromstring(file.ome_metadata) if file.ome_metadata else None
        options = _turn_off_stale_metadata(file)

    metadata_path = path
    link = None if ome_root is None else ome_root.find("{*}BinaryOnly")
    if link is not None:  # this file has only pixels, and names the one with the XML of its set
        metadata_path = path.with_name(Path(link.attrib["MetadataFile"]).name)
        if not metadata_path.exists():
            raise InputError(f"This OME-TIFF keeps its layout in {metadata_path}, which is missing.")
        if detect_format(metadata_path) == "tiff":
            path = metadata_path
            with refuse_damage(metadata_path):
                ome_root = ElementTree.fromstring(tifffile.tiffcomment(metadata_path) or "")
        else:  # a companion file of plain XML
            ome_root = ElementTree.parse(metadata_path).getroot()
            options["omexml"] = ElementTree.tostring(ome_root, "unicode")
    if ome_root is not None:
        ome.check_plane_count(ome_root, metadata_path)

    with refuse_damage(path), tifffile.TiffFile(path, **options) as file:
        if not file.series:
            raise InputError(f"{path} holds no image.")
        yield OpenTiff(file, ome_root, metadata_path)


@contextmanager
def reopen_tiff(path: Path, tiff: OpenTiff) -> Iterator[None]:
    """Open a TIFF again for a ``with`` block. What was parsed is kept, since a file may have thousands of series."""
    with refuse_damage(path), tiff.file:
        tiff.file.filehandle.open()
        yield


def _turn_off_stale_metadata(file: Any) -> dict[str, Any]:
    """Return the options of `tifffile.TiffFile` that make it ignore metadata that no longer describe the file."""
    options: dict[str, Any] = {}
    if file.is_stk:  # any ImageJ header in a MetaMorph stack is out of date
        options["is_imagej"] = False
    if _has_stale_shape(file):
        options["is_shaped"] = False
    return options


def _has_stale_shape(file: Any) -> bool:
    """Tell whether the array shape in tifffile's own JSON description disagrees with the pages.

    GDAL and other programs copy that description into a file that they lay out anew.
    """
    page = file.pages.first
    text = page.shaped_description or ""
    if not text.startswith("{"):
        return False
    description = json.loads(text)
    stated_shape = [size for size in description["shape"] if size > 1]
    page_shape = [size for size in page.shape if size > 1]
    ends_in_page_shape = stated_shape[len(stated_shape) - len(page_shape) :] == page_shape
    # A file that tifffile calls truncated holds all its planes, but lists only the first page.
    has_enough_pages = description.get("truncated") or len(file.pages) * page.size >= math.prod(stated_shape)
    return not (ends_in_page_shape and has_enough_pages)
