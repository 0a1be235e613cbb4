"""Reading any part of a TIFF image's pixels, without keeping a file open.

tifffile parses the tags. It calls an image a series, and the page whose tags stand for a group of pages their keyframe.
Uncompressed pixels are read straight from the file. Otherwise a page is stored in segments (strips or tiles), and only
the segments that a slice touches are decoded.

A page has the five axes of tifffile's ``shaped``: (separate sample, depth, row, column, contiguous sample). A pixel's
samples, such as red, green and blue, are stored either as separate planes or side by side, so one of those two axes has
length 1. A key is a slicing of an array, with an integer or a slice for every axis.
"""

import itertools
import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from napari_esure.data.array_types import Array, Key, Sliceable
from napari_esure.data.lazy import enclose_key, stack_lazily
from napari_esure.data.lazy_array import LazyArray
from napari_esure.errors import InputError, describe_error
from napari_esure.io.binary import check_length
from napari_esure.io.common import reshape_lazily
from napari_esure.io.formats.tiff.geotiff import read_nodata
from napari_esure.io.limits import check_fits
from napari_esure.io.raw import RawArray


def open_pixels(series: Any) -> Sliceable:
    """Return the pixels of a series as a lazy array of its shape, or raise an InputError if some are missing."""
    keyframe = series.keyframe
    path = get_page_path(keyframe)
    # tifffile gives an offset if all pages lie in one run of bytes, and calls the pages final if they need no decoding.
    if not series.is_multifile and series.dataoffset is not None and keyframe.is_final:
        return RawArray(path, series.dataoffset, series.shape, _get_stored_dtype(keyframe))
    pages = [_open_page(page) for page in series.pages]
    shape = series.shape
    if len(pages) * math.prod(keyframe.shaped) != math.prod(shape):
        raise InputError(f"{path} is incomplete: its {len(pages)} pages do not make {shape}.")
    # The pages lie along the leading axes whose lengths multiply to the number of pages.
    page_axis_count = next(count for count in range(len(shape) + 1) if math.prod(shape[:count]) == len(pages))
    data = stack_lazily(shape[:page_axis_count], keyframe.shaped, series.dtype, lambda number, key: pages[number][key])
    return reshape_lazily(data, shape)


def get_page_path(page: Any) -> Path:
    """Return the file that holds a page. The pages of an OME-TIFF may be in several."""
    return Path(page.parent.filehandle.path)


def _get_stored_dtype(page: Any) -> np.dtype[Any]:
    return np.dtype(page.parent.byteorder + page.dtype.char)


def _open_page(page: Any) -> Sliceable:
    """Return the pixels of one page as a lazy array with five axes."""
    keyframe = page.keyframe
    path = get_page_path(page)
    offsets = np.array(page.dataoffsets, np.int64)
    byte_counts = np.array(page.databytecounts, np.int64)
    segment_shape = _get_segment_shape(keyframe)
    segment_counts = tuple(_divide_up(size, side) for size, side in zip(keyframe.shaped, segment_shape, strict=True))
    expected_count = math.prod(segment_counts)
    if min(len(offsets), len(byte_counts)) < expected_count:
        raise InputError(f"{path} is damaged: it has {len(offsets)} strips or tiles where {expected_count} belong.")
    check_length(path, (offsets + byte_counts).max())

    if keyframe.is_final and offsets[0] and (np.diff(offsets) == byte_counts[:-1]).all():  # one uncompressed run
        return RawArray(path, int(offsets[0]), keyframe.shaped, _get_stored_dtype(keyframe))
    check_fits(f"Each strip of {path.name}", segment_shape, keyframe.dtype.itemsize)
    try:
        keyframe.decode(None, 0)  # decoding no data fails now if the compression is not supported
    except (ValueError, NotImplementedError) as error:
        raise InputError(f"{path} is stored in a way that cannot be decoded ({error}).") from error
    page_reader = _SegmentedPage(path, keyframe, page.jpegtables, offsets, byte_counts, segment_shape, segment_counts)
    return LazyArray(keyframe.shaped, keyframe.dtype, page_reader.read)


def _get_segment_shape(keyframe: Any) -> tuple[int, ...]:
    depth = keyframe.tiledepth if keyframe.is_tiled else 1
    rows = keyframe.tilelength if keyframe.is_tiled else keyframe.rowsperstrip
    columns = keyframe.tilewidth or keyframe.imagewidth
    contiguous_samples = keyframe.shaped[-1]
    return 1, depth, rows, columns, contiguous_samples


def _divide_up(dividend: int, divisor: int) -> int:
    """Divide integers, and round up."""
    return -(-dividend // divisor)


@dataclass(frozen=True)
class _SegmentedPage:
    """A page whose strips or tiles are decoded one by one.

    Attributes
    ----------
    path : Path
        The file that holds the page.
    keyframe : tifffile.TiffPage
        It has the page's shape and its decoder, which works after the file is closed.
    jpegtables : bytes or None
        The tables that JPEG-compressed segments share.
    offsets, byte_counts : array of int
        The position and the length of each segment in the file, in bytes.
    segment_shape : tuple of int
        The size of a segment along each of the page's five axes.
    segment_counts : tuple of int
        The number of segments along each of these axes.
    """

    path: Path
    keyframe: Any
    jpegtables: bytes | None
    offsets: Array
    byte_counts: Array
    segment_shape: tuple[int, ...]
    segment_counts: tuple[int, ...]

    def read(self, key: Key) -> Array:
        """Return ``page[key]``. The box that encloses the key is filled from its segments, and is then sliced."""
        no_margins = [0] * len(key)
        box, cut_key = enclose_key(self.keyframe.shaped, key, no_margins)
        box_start = [part.start for part in box]
        box_shape = [part.stop - part.start for part in box]
        # Pixels of a segment that the file leaves out get the GeoTIFF's no-data value, or else 0.
        block = np.full(box_shape, read_nodata(self.keyframe) or 0, self.keyframe.dtype)
        touched_ranges = [
            range(part.start // side, _divide_up(part.stop, side))
            for part, side in zip(box, self.segment_shape, strict=True)
        ]
        with self.path.open("rb") as file:
            for index in itertools.product(*touched_ranges):
                number = int(np.ravel_multi_index(index, self.segment_counts))
                if not (self.offsets[number] and self.byte_counts[number]):  # a sparse file leaves out empty tiles
                    continue
                file.seek(self.offsets[number])
                encoded = file.read(self.byte_counts[number])
                segment = self._decode(encoded, number)[np.newaxis]  # tifffile leaves out the first axis
                _paste(segment, block, corner=np.multiply(index, self.segment_shape) - box_start)
        return cut_key(block)

    def _decode(self, encoded: bytes, number: int) -> Array:
        keyframe = self.keyframe
        try:
            return keyframe.decode(encoded, number, jpegtables=self.jpegtables, jpegheader=keyframe.jpegheader)[0]
        except (RuntimeError, ValueError) as error:  # the codecs' errors, and tifffile's for a wrong length
            raise InputError(
                f"{self.path} is damaged: a strip or tile does not decode ({describe_error(error)})."
            ) from error


def _paste(segment: Array, block: Array, corner: Array) -> None:
    """Copy a segment into the block where they overlap. `corner` is the block's index of the segment's first pixel."""
    start = corner.clip(min=0)
    stop = np.minimum(corner + segment.shape, block.shape)
    in_block = tuple(map(slice, start, stop))
    in_segment = tuple(map(slice, start - corner, stop - corner))
    block[in_block] = segment[in_segment]
