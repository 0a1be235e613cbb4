"""Listing the images in a TIFF, and loading one as a stack whose pixels stay on disk.

tifffile groups a file's pages into series, each of which is one image, and a series' keyframe is the page whose tags
stand for all of them. Loading joins the series' pixels (`pixels.py`), axes (`axes.py`) and metadata (`metadata.py`).

A stack's axis S holds the samples of a colour pixel, and its `extras` are its further metadata. A key is a slicing of
an array, with an integer or a slice for every axis.
"""

from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from tifffile import PHOTOMETRIC

from napari_esure.data.array_types import Array, Key, Sliceable
from napari_esure.data.extras import Extras
from napari_esure.data.lazy import stack_lazily
from napari_esure.data.lazy_array import LazyArray
from napari_esure.data.stack import Stack
from napari_esure.errors import InputError
from napari_esure.io.common import Entry, Role, drop_singletons, reshape_lazily
from napari_esure.io.formats.tiff import geotiff, vendors
from napari_esure.io.formats.tiff.axes import find_axes, find_spectral_kinds
from napari_esure.io.formats.tiff.metadata import with_metadata
from napari_esure.io.formats.tiff.opening import OpenTiff, open_tiff, reopen_tiff
from napari_esure.io.formats.tiff.pages import DEFAULT_ORIENTATION, ORIENTATION_TAG
from napari_esure.io.formats.tiff.pixels import get_page_path, open_pixels
from napari_esure.io.scans import as_planes

POSITION_KINDS = ("ome", "mmstack")  # the kinds of series whose metadata say that each is an image of its own


def list_entries(path: Path) -> list[Entry]:
    """List the images of a TIFF, without its thumbnails and masks."""
    with open_tiff(path) as tiff:
        all_series = tiff.file.series
        if _has_one_series_per_plane(all_series):
            return [Entry("", (len(all_series), *all_series[0].shape), partial(_load_as_one_stack, path, tiff))]
        images = []
        for number, series in enumerate(all_series):
            if number > 0 and (series.keyframe.is_reduced or series.keyframe.is_mask):
                continue
            in_this_file = path.resolve() in _find_pixel_files(series)
            load = partial(_load_series, path, tiff, number)
            images.append(Entry(series.name, series.shape, load, in_this_file, role=_find_role(series, all_series[0])))
        return images


def _find_role(series: Any, first: Any) -> Role:
    """Tell what a series is. Without metadata, one whose pages are unlike the first one's may well be a preview."""
    has_like_pages = series.keyframe.shape == first.keyframe.shape and series.dtype == first.dtype
    return Role.POSITION if series.kind in POSITION_KINDS or has_like_pages else Role.ALTERNATIVE


def _find_pixel_files(series: Any) -> set[Path]:
    pages = series.pages if series.is_multifile else [series.keyframe]
    return {get_page_path(page).resolve() for page in pages if page is not None}


def _has_one_series_per_plane(all_series: Any) -> bool:
    """Tell whether the series are really the planes of one image, as when a script appends them with tifffile."""
    first = all_series[0]
    are_alike = all(
        series.shape == first.shape and series.dtype == first.dtype and len(series.pages) == 1 for series in all_series
    )
    return len(all_series) > 1 and first.kind == "shaped" and first.axes in ("YX", "YXS") and are_alike


def _load_as_one_stack(path: Path, tiff: OpenTiff) -> Stack:
    """Load a file that has a series for each plane, with the planes along Z."""
    first = _load_series(path, tiff, series_number=0)
    with reopen_tiff(path, tiff):
        planes = [open_pixels(series) for series in tiff.file.series]
    data = stack_lazily((len(planes),), first.shape, first.dtype, lambda number, key: planes[number][key])
    return replace(first, data=data, axes="Z" + first.axes, guessed=True)


def _load_series(path: Path, tiff: OpenTiff, series_number: int) -> Stack:
    with reopen_tiff(path, tiff):
        file = tiff.file
        series = file.series[series_number]
        keyframe = series.keyframe
        if any(page is None for page in series.pages):
            raise InputError(f"{path} is incomplete: some of its planes, or of the files of its set, are missing.")
        data = open_pixels(series)
        axes, is_guess = find_axes(file, series_number)

        # ScanImage 3 stores slices, frames and channels as one sequence of pages. `layout` is None for other files.
        layout = vendors.read_scanimage_layout(file)
        if layout and is_guess and np.prod(layout) == data.shape[0]:
            data, axes = drop_singletons(_split_first_axis(data, layout), "ZTCYX")
            is_guess = False
        is_line_scan = file.is_lsm and "Y" not in axes
        if is_line_scan:  # it gets a Y of length 1, until `as_planes` makes the axis of repeats its Y
            data = reshape_lazily(data, (*data.shape[:-1], 1, data.shape[-1]))
            axes = axes[:-1] + "YX"
        if _holds_palette_indices(file, keyframe):
            data = _apply_palette(data, keyframe.colormap)
            axes += "S"

        other_files = (_find_pixel_files(series) | {tiff.metadata_path.resolve()}) - {path.resolve()}
        extras: Extras = {
            "inverted": keyframe.photometric == PHOTOMETRIC.MINISWHITE,
            **geotiff.read_extras(keyframe),
            "orientation": int(keyframe.tags.valueof(ORIENTATION_TAG, DEFAULT_ORIENTATION)),
        }
        stack = Stack(data, axes, name=path.name, guessed=is_guess, extras=extras, files=(path, *sorted(other_files)))
        stack = stack.with_spectral_kinds(find_spectral_kinds(file, series_number))
        stack = with_metadata(stack, file, series_number, tiff.ome_root)
        stack = geotiff.with_sidecars(stack, file)
        return as_planes(stack) if is_line_scan else stack


def _split_first_axis(data: Sliceable, sizes: tuple[int, ...]) -> LazyArray:
    return stack_lazily(sizes, data.shape[1:], data.dtype, lambda number, key: data[(number, *key)])


def _holds_palette_indices(file: Any, page: Any) -> bool:
    """Tell whether the stored values are indices that mean nothing without the page's palette.

    A palette that only rises or only falls is just a way to show intensities. So is any palette of ImageJ. So too is
    that of a Zeiss electron microscope, which is grey except for some entries that are set aside for annotations.
    """
    if page.photometric != PHOTOMETRIC.PALETTE or file.is_imagej or file.is_sem:
        return False
    palette = page.colormap  # of shape (3, entries), with the unused entries at its end black
    last_used = max(np.flatnonzero(palette.any(axis=0)), default=0)
    steps = np.diff(palette[:, : last_used + 1].astype(int))
    return not ((steps >= 0).all() or (steps <= 0).all())


def _apply_palette(indices: Sliceable, palette: Any) -> LazyArray:
    """Return the colour of each index, along a new last axis of red, green and blue."""
    colours = palette.T

    def read(key: Key) -> Array:
        wanted_samples = colours[:, key[-1]]
        return np.asarray(wanted_samples[indices[key[:-1]]])

    return LazyArray((*indices.shape, 3), colours.dtype, read)
