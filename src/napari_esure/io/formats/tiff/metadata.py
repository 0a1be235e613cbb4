"""Adding a TIFF's metadata to its stack, from whichever program's convention (dialect) the file follows.

The metadata are the pixel sizes and time step, the channels' names and colours, and the acquisition: the microscope's
optics, and each plane's time and stage position. This module only chooses among the dialects' own modules.

`file` is a `tifffile.TiffFile`, and a series is one of its images. A series is of the kind "shaped" if tifffile wrote
it from an array, and "mmstack" if Micro-Manager wrote it.
"""

from dataclasses import replace
from typing import Any
from xml.etree.ElementTree import Element

from napari_esure.data.acquisition import Acquisition, get_acquisition, load_acquisition, with_acquisition
from napari_esure.data.optics import Optics, with_optics
from napari_esure.data.stack import Stack
from napari_esure.io.colours import from_bytes, with_colours
from napari_esure.io.common import OWN_METADATA_KEY
from napari_esure.io.formats.tiff import imagej, lsm, ome, vendors
from napari_esure.io.formats.tiff.pages import ACQUISITION_TAG, SOFTWARE
from napari_esure.io.records import with_stated_record


def with_metadata(stack: Stack, file: Any, series_number: int, ome_root: Element | None) -> Stack:
    """Return the stack of a series with all its metadata. `ome_root` is the root of the file's OME-XML, if any."""
    stack = _with_dialect_metadata(stack, file, series_number, ome_root)
    return _with_acquisition_from_tags(stack, file, file.series[series_number].keyframe)


def _with_dialect_metadata(stack: Stack, file: Any, series_number: int, ome_root: Element | None) -> Stack:
    kind = file.series[series_number].kind
    if kind == "ome" and ome_root is not None:
        return ome.with_metadata(stack, file, series_number, ome_root)
    # A plain TIFF from `writer.py` has this package's own entry in tifffile's description.
    if kind == "shaped" and (own := file.shaped_metadata[series_number].get(OWN_METADATA_KEY)):
        stack = replace(stack, scale=own["scale"], channels=tuple(own["channels"]))
        stack = with_stated_record(stack, own.get("record"))
        return with_colours(stack, own.get("colours", ()))
    # An instrument's file may have an ImageJ header too, but the instrument's own metadata come first.
    if file.is_imagej and kind != "mmstack" and not (file.is_lsm or file.is_scanimage):
        return with_stated_record(imagej.with_metadata(stack, file), file.imagej_metadata.get("Info"))
    return _with_vendor_metadata(stack, file, kind, ome_root)


def _with_vendor_metadata(stack: Stack, file: Any, kind: str, ome_root: Element | None) -> Stack:
    scale, channels = vendors.read_scale_and_channels(file, kind)
    if kind == "mmstack" and ome_root is not None:
        # Micro-Manager's summary holds what was planned, and its XML what was measured.
        measured = ome.with_metadata(stack, file, series_number=0, root=ome_root)
        scale |= measured.scale
        acquisition = get_acquisition(measured)
        # The axis Q holds several stage positions. The planes' times and positions were read only for the first of
        # them, so they are left out.
        if "Q" in stack.axes:
            acquisition = Acquisition(acquisition.optics)
        stack = with_acquisition(stack, acquisition)
    colours = []
    if file.is_lsm:
        rgbas = file.lsm_metadata.get("ChannelColors", {}).get("Colors", ())
        colours = [from_bytes(rgba[:3]) for rgba in rgbas]
    return with_colours(replace(stack, scale=scale, channels=channels), colours)


def _with_acquisition_from_tags(stack: Stack, file: Any, page: Any) -> Stack:
    """Add the acquisition from this package's own tag, or from an instrument's header. OME-XML is read elsewhere."""
    if ACQUISITION_TAG in page.tags and page.software == SOFTWARE:
        return with_acquisition(stack, load_acquisition(page.tags.valueof(ACQUISITION_TAG)))
    if file.is_lsm:
        return with_acquisition(stack, lsm.read_acquisition(file.lsm_metadata, stack))
    if file.is_scanimage:
        return with_optics(stack, [Optics.from_metadata("MultiPhotonMicroscopy")] * stack.size("C"))
    return stack
