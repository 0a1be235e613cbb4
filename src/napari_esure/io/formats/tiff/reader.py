"""Finding the images in a TIFF, and their axes."""

import json
import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any
from xml.etree import ElementTree
from xml.etree.ElementTree import Element

import numpy as np
import tifffile
from tifffile import EXTRASAMPLE, PHOTOMETRIC

from napari_esure.data.acquisition import Acquisition, acquisition_of, load_acquisition, with_acquisition
from napari_esure.data.array_types import Sliceable
from napari_esure.data.axes import guess_axes
from napari_esure.data.extras import Extras
from napari_esure.data.lazy import stack_lazily
from napari_esure.data.lazy_array import LazyArray
from napari_esure.data.optics import Optics, with_optics
from napari_esure.data.stack import Stack
from napari_esure.errors import InputError
from napari_esure.io.colours import from_bytes, with_colours
from napari_esure.io.common import OWN_KEY, Entry, known_axes, reshape_lazily, without_singletons
from napari_esure.io.formats.tiff import geotiff, imagej, lsm, ome, vendors
from napari_esure.io.formats.tiff.damage import refusing_damage
from napari_esure.io.formats.tiff.pages import ACQUISITION_TAG, ORIENTATION
from napari_esure.io.formats.tiff.pixels import path_of, pixels_of
from napari_esure.io.registry import format_of
from napari_esure.io.scans import as_planes


@contextmanager
def _opened(path: Path) -> Iterator[tuple[Any, Element | None, Path]]:
    """The file with its series; its OME-XML; and the file that holds that."""
    with refusing_damage(path), tifffile.TiffFile(path) as file:
        root = ElementTree.fromstring(file.ome_metadata) if file.ome_metadata else None
        options: dict[str, Any] = {"is_imagej": False} if file.is_stk else {}  # its ImageJ header is stale
        options |= {"is_shaped": False} if _has_stale_shape(file) else {}
    master = path
    if root is not None and (link := root.find("{*}BinaryOnly")) is not None:
        if not (master := path.with_name(Path(link.attrib["MetadataFile"]).name)).exists():
            raise InputError(f"This OME-TIFF keeps its layout in {master}, which is missing.")
        if format_of(master) == "tiff":
            path, root = master, ElementTree.fromstring(tifffile.tiffcomment(master) or "")
        else:
            root = ElementTree.parse(master).getroot()
            options["omexml"] = ElementTree.tostring(root, "unicode")
    if root is not None:
        ome.check_planes(root, master)
    with refusing_damage(path), tifffile.TiffFile(path, **options) as file:
        if not file.series:
            raise InputError(f"{path} holds no image.")
        yield file, root, master


def _has_stale_shape(file: Any) -> bool:
    """GDAL and others copy tifffile's description into a file that they lay out anew."""
    page = file.pages.first
    if not (text := page.shaped_description or "").startswith("{"):
        return False
    about = json.loads(text)
    shape, own = ([size for size in sizes if size > 1] for sizes in (about["shape"], page.shape))
    has_pages = about.get("truncated") or len(file.pages) * page.size >= math.prod(shape)
    return not (shape[len(shape) - len(own) :] == own and has_pages)


def entries(path: Path) -> list[Entry]:
    with _opened(path) as (file, *_):
        shown = [(n, series) for n, series in enumerate(file.series) if n == 0 or not _is_aside(series.keyframe)]
        if _is_one_series_a_plane(file):
            return [Entry("", (len(file.series), *file.series[0].shape), partial(_joined, path))]
        return [Entry(s.name, s.shape, partial(_load, path, n), path.resolve() in _members(s)) for n, s in shown]


def _is_aside(page: Any) -> bool:
    return bool(page.is_reduced or page.is_mask)


def _members(series: Any) -> set[Path]:
    pages = series.pages if series.is_multifile else [series.keyframe]
    return {path_of(page).resolve() for page in pages if page is not None}


def _is_one_series_a_plane(file: Any) -> bool:
    """As when a script appends planes one at a time."""
    first = file.series[0]
    alike = all((s.shape, s.dtype, len(s.pages)) == (first.shape, first.dtype, 1) for s in file.series)
    return len(file.series) > 1 and first.kind == "shaped" and first.axes in ("YX", "YXS") and alike


def _joined(path: Path) -> Stack:
    first = _load(path, 0)
    with _opened(path) as (file, *_):
        planes = [pixels_of(series) for series in file.series]
    data = stack_lazily((len(planes),), first.shape, first.dtype, lambda number, key: planes[number][key])
    return replace(first, data=data, axes="Z" + first.axes, guessed=True)


def _load(path: Path, number: int) -> Stack:
    with _opened(path) as (file, root, master):
        series, page = file.series[number], file.series[number].keyframe
        if any(page is None for page in series.pages):
            raise InputError(f"{path} is incomplete: some of its planes, or of the files of its set, are missing.")
        data, (axes, guessed) = pixels_of(series), _axes(file, number)
        if (layout := vendors.scanimage_layout(file)) and guessed and np.prod(layout) == data.shape[0]:
            frames = data
            data = stack_lazily(layout, data.shape[1:], data.dtype, lambda frame, key: frames[(frame, *key)])
            (data, axes), guessed = without_singletons(data, "ZTCYX"), False
        if is_line_scan := file.is_lsm and "Y" not in axes:
            data, axes = reshape_lazily(data, (*data.shape[:-1], 1, data.shape[-1])), axes[:-1] + "YX"
        # The palette of a Zeiss SEM is grey, but for some entries that it sets aside for annotations.
        if page.photometric == PHOTOMETRIC.PALETTE and not (file.is_imagej or file.is_sem):
            data, axes = _through_palette(data, axes, page.colormap)
        files = (path, *sorted((_members(series) | {master.resolve()}) - {path.resolve()}))
        extras: Extras = {
            "inverted": page.photometric == PHOTOMETRIC.MINISWHITE,
            **geotiff.extras(page),
            "orientation": int(page.tags.valueof(ORIENTATION, 1)),
        }
        stack = Stack(data, axes, name=path.name, guessed=guessed, extras=extras, files=files)
        stack = _with_stated_acquisition(_described(stack, file, number, root), file, page)
        stack = geotiff.with_sidecars(stack, file)
        return as_planes(stack) if is_line_scan else stack


def _described(stack: Stack, file: Any, number: int, root: Element | None) -> Stack:
    """With the calibration and channel names of the file's dialect."""
    kind = file.series[number].kind
    if kind == "ome" and root is not None:
        return ome.described(stack, file, number, root)
    if kind == "shaped" and (own := file.shaped_metadata[number].get(OWN_KEY)):
        return with_colours(replace(stack, scale=own["scale"], channels=tuple(own["channels"])), own.get("colours", ()))
    if file.is_imagej and kind != "mmstack" and not (file.is_lsm or file.is_scanimage):
        return imagej.described(stack, file)
    scale, channels = vendors.scale_and_channels(file, kind)
    if kind == "mmstack" and root is not None:  # its summary holds what was planned, and its XML what was measured
        measured = ome.described(stack, file, 0, root)
        scale |= measured.scale
        acquisition = acquisition_of(measured)
        if "Q" in stack.axes:  # that was the first of several positions
            acquisition = Acquisition(acquisition.optics)
        stack = with_acquisition(stack, acquisition)
    rgbas = file.lsm_metadata.get("ChannelColors", {}).get("Colors", ()) if file.is_lsm else ()
    return with_colours(replace(stack, scale=scale, channels=channels), (from_bytes(rgba[:3]) for rgba in rgbas))


def _with_stated_acquisition(stack: Stack, file: Any, page: Any) -> Stack:
    """Add the acquisition that the file holds outside any OME-XML."""
    if ACQUISITION_TAG in page.tags and page.software == "napari-esure":
        return with_acquisition(stack, load_acquisition(page.tags.valueof(ACQUISITION_TAG)))
    if file.is_lsm:
        return with_acquisition(stack, lsm.read_acquisition(file.lsm_metadata, stack))
    if file.is_scanimage:
        return with_optics(stack, [Optics.stated("MultiPhotonMicroscopy")] * stack.size("C"))
    return stack


def _axes(file: Any, number: int) -> tuple[str, bool]:
    series = file.series[number]
    names, page = list(series.axes), series.keyframe
    if series.kind == "shaped" and "axes" in file.shaped_metadata[number]:
        stated = known_axes(file.shaped_metadata[number]["axes"].upper())
        if len(stated) == len(names) and "Y" in stated and "X" in stated:
            return stated, False
    if "S" in names:
        place = names.index("S")
        alpha = bool(page.extrasamples) and page.extrasamples[-1] != EXTRASAMPLE.UNSPECIFIED
        colour = page.photometric in (PHOTOMETRIC.RGB, PHOTOMETRIC.YCBCR) or series.kind == "ome"
        pictorial = {2: alpha, 3: colour, 4: alpha or series.kind == "ome"}.get(series.shape[place], False)
        if series.kind == "shaped" and place < len(names) - 1 and not geotiff.is_geotiff(page):
            names[place] = "Q"  # tifffile saves any array of three or four planes as colour
        elif not pictorial:
            names[place] = "Q" if "C" in names else "C"
    unnamed = [place for place, name in enumerate(names) if name in "IQ" and series.kind != "ome"]
    if unnamed and series.kind == "shaped" and "S" not in names:
        return guess_axes(series.shape), True
    guesses = guess_axes((*(series.shape[place] for place in unnamed), 99, 99, *[3] * ("S" in names)))
    for place, guess in zip(unnamed, guesses, strict=False):
        names[place] = vendors.sequence_axis(file) or (guess if guess not in names else "Q")
    return known_axes(names), bool(unnamed)


def _through_palette(data: Sliceable, axes: str, colormap: Any) -> tuple[Sliceable, str]:
    """A ramp is only a way to show intensities. The indices of any other palette mean nothing."""
    used = colormap[:, : max(np.flatnonzero(colormap.any(0)), default=0) + 1].astype(int)
    if (np.diff(used) >= 0).all() or (np.diff(used) <= 0).all():
        return data, axes
    colours = colormap.T
    return LazyArray((*data.shape, 3), colours.dtype, lambda key: colours[:, key[-1]][data[key[:-1]]]), axes + "S"
