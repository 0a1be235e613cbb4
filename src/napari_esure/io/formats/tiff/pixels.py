"""Parts of a TIFF's pixels, from the strips or tiles that hold them. No file stays open."""

import itertools
import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from napari_esure.data.array_types import Array, Key, Sliceable
from napari_esure.data.lazy import enclose_key, stack_lazily
from napari_esure.data.lazy_array import LazyArray
from napari_esure.errors import InputError, cause
from napari_esure.io.binary import check_length
from napari_esure.io.common import reshape_lazily
from napari_esure.io.formats.tiff.geotiff import nodata_of
from napari_esure.io.limits import check_fits
from napari_esure.io.raw import RawArray


def pixels_of(series: Any) -> Sliceable:
    first = series.keyframe
    if not series.is_multifile and series.dataoffset is not None and first.is_final:
        return RawArray(path_of(first), series.dataoffset, series.shape, _stored_type(first))
    pages = [_page(page) for page in series.pages]
    if len(pages) * math.prod(first.shaped) != math.prod(series.shape):
        raise InputError(f"{path_of(first)} is incomplete: its {len(pages)} pages do not make {series.shape}.")
    shape = series.shape
    count = next(count for count in range(len(shape) + 1) if math.prod(shape[:count]) == len(pages))
    data = stack_lazily(shape[:count], first.shaped, series.dtype, lambda number, key: pages[number][key])
    return reshape_lazily(data, shape)


def path_of(page: Any) -> Path:
    return Path(page.parent.filehandle.path)


def _stored_type(page: Any) -> np.dtype[Any]:
    return np.dtype(page.parent.byteorder + page.dtype.char)


def _page(page: Any) -> Sliceable:
    """As (separate sample, depth, row, column, contiguous sample)."""
    layout, path = page.keyframe, path_of(page)
    offsets, lengths = (np.array(values, np.int64) for values in (page.dataoffsets, page.databytecounts))
    depth, rows = (layout.tiledepth, layout.tilelength) if layout.is_tiled else (1, layout.rowsperstrip)
    sides = 1, depth, rows, layout.tilewidth or layout.imagewidth, layout.shaped[-1]
    grid = tuple(-(-size // side) for size, side in zip(layout.shaped, sides, strict=True))
    if min(len(offsets), len(lengths)) < math.prod(grid):
        raise InputError(f"{path} is damaged: it has {len(offsets)} strips or tiles where {math.prod(grid)} belong.")
    check_length(path, (offsets + lengths).max())
    if layout.is_final and offsets[0] and (np.diff(offsets) == lengths[:-1]).all():
        return RawArray(path, int(offsets[0]), layout.shaped, _stored_type(layout))
    check_fits(f"Each strip of {path.name}", sides, layout.dtype.itemsize)
    try:
        layout.decode(None, 0)
    except (ValueError, NotImplementedError) as error:
        raise InputError(f"{path} is stored in a way that cannot be decoded ({error}).") from error
    return LazyArray(
        layout.shaped, layout.dtype, _Segments(path, layout, page.jpegtables, offsets, lengths, sides, grid)
    )


@dataclass(frozen=True)
class _Segments:
    path: Path
    layout: Any  # tifffile's page, which decodes without its file
    jpegtables: bytes | None
    offsets: Array
    lengths: Array
    sides: tuple[int, ...]
    grid: tuple[int, ...]

    def __call__(self, key: Key) -> Array:
        box, cut = enclose_key(self.layout.shaped, key, [0] * len(key))
        block = np.full([part.stop - part.start for part in box], nodata_of(self.layout) or 0, self.layout.dtype)
        cells = (range(part.start // side, -(-part.stop // side)) for part, side in zip(box, self.sides, strict=True))
        with self.path.open("rb") as file:
            for cell in itertools.product(*cells):
                number = int(np.ravel_multi_index(cell, self.grid))
                if not (self.offsets[number] and self.lengths[number]):  # a sparse file leaves out empty tiles
                    continue
                file.seek(self.offsets[number])
                segment = self._decoded(file.read(self.lengths[number]), number)[None]
                start = np.multiply(cell, self.sides) - [part.start for part in box]
                low, high = start.clip(0), np.minimum(start + segment.shape, block.shape)
                block[*map(slice, low, high)] = segment[*map(slice, low - start, high - start)]
        return cut(block)

    def _decoded(self, data: bytes, number: int) -> Array:
        try:
            return self.layout.decode(data, number, jpegtables=self.jpegtables, jpegheader=self.layout.jpegheader)[0]
        except (RuntimeError, ValueError) as error:  # the codecs' errors, and tifffile's for a wrong length
            raise InputError(f"{self.path} is damaged: a strip or tile does not decode ({cause(error)}).") from error
