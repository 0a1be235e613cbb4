"""Reading the TIFF family. Writing is in tiff_writer, and calibration in tiff_metadata."""

from __future__ import annotations

import logging
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

import numpy as np
import tifffile
from tifffile import EXTRASAMPLE, PHOTOMETRIC

from napari_esure.data.axes import guess_axes
from napari_esure.data.lazy import LazyArray, stacked
from napari_esure.data.stack import Sliceable, Stack
from napari_esure.errors import InputError
from napari_esure.io import tiff_metadata
from napari_esure.io.common import Entry, known_axes, without_singletons
from napari_esure.io.formats import format_of
from napari_esure.io.limits import check_fits
from napari_esure.io.raw import RawArray

# tifffile only logs these, and then returns fewer planes or zeros.
_SIGNS_OF_DAMAGE = ("invalid page offset", "corrupted", "invalid offset to first page", "failed to reshape")


@contextmanager
def _opened(path: Path) -> Iterator[tuple[Any, str | None]]:
    """The file with its series, and its OME-XML."""

    def refuse_damage(record: logging.LogRecord) -> bool:
        if record.thread == thread and any(sign in record.getMessage() for sign in _SIGNS_OF_DAMAGE):
            complaints.append(record.getMessage())
        return record.thread != thread

    complaints: list[str] = []
    thread, logger = threading.get_ident(), logging.getLogger("tifffile")
    logger.addFilter(refuse_damage)
    try:
        with tifffile.TiffFile(path) as file:
            xml = file.ome_metadata
            options: dict[str, Any] = {"is_imagej": False} if file.is_stk else {}  # its ImageJ header is stale
        if xml and (link := ElementTree.fromstring(xml).find("{*}BinaryOnly")) is not None:
            if not (master := path.with_name(Path(link.attrib["MetadataFile"]).name)).exists():
                raise InputError(f"This OME-TIFF keeps its layout in {master}, which is missing.")
            if format_of(master) == "tiff":
                path = master
            else:
                options["omexml"] = ElementTree.tostring(ElementTree.parse(master).getroot(), "unicode")
        with tifffile.TiffFile(path, **options) as file:
            xml = options.get("omexml") or file.ome_metadata
            if not file.series or complaints:
                raise InputError(f"{path} is damaged or cut short: {(complaints or ['it holds no image'])[0]}.")
            yield file, xml
    finally:
        logger.removeFilter(refuse_damage)


def entries(path: Path) -> list[Entry]:
    with _opened(path) as (file, _):
        shown = [(n, series) for n, series in enumerate(file.series) if n == 0 or not series.keyframe.is_reduced]
        if _is_one_series_a_plane(file):
            return [Entry("", (len(file.series), *file.series[0].shape), partial(_joined, path))]
        return [Entry(s.name, s.shape, partial(_load, path, n), path.resolve() in _members(s)) for n, s in shown]


def _members(series: Any) -> set[Path]:
    pages = series.pages if series.is_multifile else [series.keyframe]
    return {Path(page.parent.filehandle.path) for page in pages if page is not None}


def _is_one_series_a_plane(file: Any) -> bool:
    """As when a script appends planes one at a time."""
    first = file.series[0]
    alike = all((s.shape, s.dtype, len(s.pages)) == (first.shape, first.dtype, 1) for s in file.series)
    return len(file.series) > 1 and first.kind == "shaped" and first.axes in ("YX", "YXS") and alike


def _joined(path: Path) -> Stack:
    first = _load(path, 0)
    with _opened(path) as (file, _):
        planes = [_pixels(series, path) for series in file.series]
    data = stacked((len(planes),), first.shape, first.dtype, lambda number, key: planes[number][key])
    return Stack(data, "Z" + first.axes, first.scale, name=first.name, guessed=True, files=first.files)


def _load(path: Path, number: int) -> Stack:
    with _opened(path) as (file, xml):
        series = file.series[number]
        if any(page is None for page in series.pages):
            raise InputError(f"{path} is one of a set of files, and some of its planes are missing.")
        scale, channels = tiff_metadata.calibration(file, number, xml)
        data, (axes, guessed) = _pixels(series, path), _axes(file, number)
        if (layout := tiff_metadata.scanimage_layout(file)) and guessed and np.prod(layout) == data.shape[0]:
            frames = data
            data = stacked(layout, data.shape[1:], data.dtype, lambda frame, key: frames[(frame, *key)])
            (data, axes), guessed = without_singletons(data, "ZTCYX"), False
        if series.keyframe.photometric == PHOTOMETRIC.PALETTE and not file.is_imagej:
            data, axes = _through_palette(data, axes, series.keyframe.colormap)
        files = (path, *sorted(_members(series) - {path.resolve()}))
        return Stack(data, axes, scale, channels, path.name, guessed, extras=tiff_metadata.extras(file), files=files)


def _pixels(series: Any, path: Path) -> Sliceable:
    if not series.is_multifile and series.dataoffset is not None and series.keyframe.is_memmappable:
        holder = Path(series.keyframe.parent.filehandle.path)
        return RawArray(holder, series.dataoffset, series.shape, np.dtype(series.parent.byteorder + series.dtype.char))
    last = series.pages[-1]
    if max(np.add(last.dataoffsets, last.databytecounts)) > last.parent.filehandle.size:
        raise InputError(f"{path} is cut short.")
    check_fits(f"Each strip of {path.name}", series.keyframe.chunks, series.dtype.itemsize)
    import zarr  # slow to import, and most files do without it

    array: Any = zarr.open(series.aszarr(level=0), mode="r")
    return LazyArray(series.shape, series.dtype, array.__getitem__)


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
        if series.kind == "shaped" and place < len(names) - 1:
            names[place] = "Q"  # tifffile saves any array of three or four planes as colour
        elif not pictorial:
            names[place] = "Q" if "C" in names else "C"
    unnamed = [place for place, name in enumerate(names) if name in "IQ" and series.kind != "ome"]
    if unnamed and series.kind == "shaped" and "S" not in names:
        return guess_axes(series.shape), True
    guesses = guess_axes((*(series.shape[place] for place in unnamed), 99, 99, *[3] * ("S" in names)))
    for place, guess in zip(unnamed, guesses, strict=False):
        names[place] = tiff_metadata.sequence_axis(file) or (guess if guess not in names else "Q")
    return known_axes(names), bool(unnamed)


def _through_palette(data: Sliceable, axes: str, colormap: Any) -> tuple[Sliceable, str]:
    """A ramp is only a way to show intensities. The indices of any other palette mean nothing."""
    used = colormap[:, : max(np.flatnonzero(colormap.any(0)), default=0) + 1].astype(int)
    if (np.diff(used) >= 0).all() or (np.diff(used) <= 0).all():
        return data, axes
    colours = colormap.T
    return LazyArray((*data.shape, 3), colours.dtype, lambda key: colours[:, key[-1]][data[key[:-1]]]), axes + "S"
