"""Gathering OME-TIFFs of one image each into one OME-TIFF, in which each is a series.

The parts were written by `ome.py`, so the pixels of each are one uncompressed run of bytes, which is copied as it is.
Their XML is joined, with new identifiers so that those of two parts do not collide.
"""

import itertools
import uuid
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any
from xml.etree import ElementTree
from xml.etree.ElementTree import Element

import tifffile

from napari_esure.io.common import Part
from napari_esure.io.formats.tiff.ome_acquisition import dump_xml, parse_own_xml
from napari_esure.io.formats.tiff.pages import MAX_CLASSIC_BYTES, ORIENTATION_TAG, SOFTWARE

COPY_BYTES = 2**24  # the bytes that are copied at a time, which bounds the memory


def gather(path: Path, parts: Sequence[Part], source: Path) -> Iterator[Part]:
    """Write the parts into one OME-TIFF, and yield each when it is copied. Nothing is needed of the input `source`."""
    is_big = sum(part.path.stat().st_size for part in parts) > MAX_CLASSIC_BYTES
    xml = _JoinedXml()
    # For each part: where its pixels lie in it, where in the new file, and how many bytes they take.
    runs: list[tuple[int, int, int]] = []
    with tifffile.TiffWriter(path, bigtiff=is_big, ome=False, shaped=False) as writer:
        for part in parts:
            with tifffile.TiffFile(part.path) as file:
                # Only the first page has a description, which the XML replaces once it is complete.
                description = None if runs else "OME-XML"
                offset, size = _allocate_like(writer, file, description)
                runs.append((file.pages.first.dataoffsets[0], offset, size))
                xml.add(parse_own_xml(file.ome_metadata or ""), part.name, len(file.pages))

    with path.open("r+b") as target:
        for part, (part_offset, offset, size) in zip(parts, runs, strict=True):
            target.seek(offset)
            with part.path.open("rb") as pixels:
                pixels.seek(part_offset)
                for start in range(0, size, COPY_BYTES):
                    target.write(pixels.read(min(COPY_BYTES, size - start)))
            yield part
    tifffile.tiffcomment(path, xml.dump())


def _allocate_like(writer: Any, file: Any, description: str | None) -> tuple[int, int]:
    """Add empty pages like those of a `tifffile.TiffFile`, and return the offset and the length of their pixels."""
    page = file.pages.first
    orientation = page.tags.valueof(ORIENTATION_TAG)
    offset, _ = writer.write(  # the length that tifffile gives is that of one page
        shape=(len(file.pages), *page.shape),
        dtype=page.dtype,
        photometric=page.photometric,
        planarconfig=page.planarconfig if page.samplesperpixel > 1 else None,
        extrasamples=page.extrasamples,
        resolution=page.resolution,
        resolutionunit=page.resolutionunit,
        extratags=[(ORIENTATION_TAG, "H", 1, orientation, False)] if orientation else [],
        description=description,
        software=SOFTWARE,
        metadata=None,
        returnoffset=True,
    )
    return offset, len(file.pages) * page.nbytes


class _JoinedXml:
    """The OME-XML of several images. An instrument or an annotation that they have in common is written once."""

    def __init__(self) -> None:
        self._root_attributes: dict[str, str] = {}
        self._images: list[Element] = []
        self._shared: dict[bytes, Element] = {}  # the instruments and annotations, by their text in the parts
        self._page_count = 0
        self._numbers = itertools.count()

    def add(self, root: Element, name: str, page_count: int) -> None:
        """Add the one image of a part's XML, whose pages follow those of the images so far."""
        self._root_attributes = root.attrib
        new_ids: dict[str, str] = {}
        for element in [*root.findall("Instrument"), *root.findall("StructuredAnnotations/*")]:
            old_ids = [owner.attrib["ID"] for owner in _list_identified(element)]
            shared = self._shared.setdefault(ElementTree.tostring(element), element)
            if shared is element:
                for owner in _list_identified(element):
                    kind = owner.attrib["ID"].partition(":")[0]
                    owner.set("ID", f"{kind}:{next(self._numbers)}")
            new_ids |= dict(zip(old_ids, (owner.attrib["ID"] for owner in _list_identified(shared)), strict=True))

        (image,) = root.findall("Image")
        image.set("Name", name)
        for element in _list_identified(image):
            # Any identifier that is no reference to a shared element has the image's number, as "Channel:0:2" does.
            old_id = element.attrib["ID"]
            element.set("ID", new_ids.get(old_id, old_id.replace(":0", f":{len(self._images)}", 1)))
        for pages in image.iter("TiffData"):
            pages.set("IFD", str(self._page_count + int(pages.get("IFD", 0))))
        self._images.append(image)
        self._page_count += page_count

    def dump(self) -> bytes:
        """Return the XML as text, with its elements in the order that the schema asks for."""
        root = Element("OME", self._root_attributes, UUID=uuid.uuid4().urn)
        root.extend(element for element in self._shared.values() if element.tag == "Instrument")
        root.extend(self._images)
        annotations = [element for element in self._shared.values() if element.tag != "Instrument"]
        if annotations:
            ElementTree.SubElement(root, "StructuredAnnotations").extend(annotations)
        return dump_xml(root)


def _list_identified(element: Element) -> list[Element]:
    """List the elements that have an identifier, at or below this one."""
    return [each for each in element.iter() if "ID" in each.attrib]
