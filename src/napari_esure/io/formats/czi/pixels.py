"""Read and decompress the pixels of one subblock of a Zeiss CZI file.

A subblock is a piece of the image, usually one tile of one plane. A pixel's samples are its stored values: one for
grey, and three or four for colour. The codes are those of Zeiss's ZISRAW specification, and of its library libCZI.
"""

import math
from enum import IntEnum
from pathlib import Path
from typing import NamedTuple

import imagecodecs
import numpy as np

from napari_esure.data.array_types import Array, Sliceable
from napari_esure.errors import InputError
from napari_esure.io.binary import check_length, read_bytes_at
from napari_esure.io.common import read_whole
from napari_esure.io.formats.czi.segments import Subblock, locate_subblock_contents
from napari_esure.io.limits import check_claim, check_fits
from napari_esure.io.raw import RawArray

# For each code of PixelType: the NumPy type of a sample, and the samples in a pixel. Colours are in the order BGR(A).
PIXEL_TYPES = {
    0: ("u1", 1),
    1: ("<u2", 1),
    2: ("<f4", 1),
    3: ("u1", 3),
    4: ("<u2", 3),
    8: ("<f4", 3),
    9: ("u1", 4),
    10: ("<c8", 1),
    11: ("<c8", 3),
    12: ("<i4", 1),
    13: ("<f8", 1),
}

# ZSTD1 data begin with a header, whose first byte is the header's size. The header may hold one option, as a byte for
# its code and a byte for its value.
ZSTD1_HEADER_SIZE_WITH_OPTION = 3  # bytes
# The code of the option whose value, in bit 0, says that the low bytes of all 16-bit values come before the high bytes.
ZSTD1_BYTE_PACKING_OPTION = 1


class Compression(IntEnum):
    """The format's codes for the compressions that can be read."""

    NONE = 0
    JPEG = 1
    LZW = 2
    JPEG_XR = 4
    ZSTD0 = 5
    ZSTD1 = 6


class _CompressedPixels(NamedTuple):
    """The position and size in bytes of a subblock's compressed data, and the array that they decode to."""

    start: int
    size: int
    compression: int
    shape: tuple[int, ...]
    dtype: np.dtype[np.generic]


def count_samples(subblock: Subblock) -> int:
    """Return the number of samples in a pixel. An unknown type counts as grey here; `open_pixels` refuses it."""
    if subblock.pixel_type not in PIXEL_TYPES:
        return 1
    _, samples = PIXEL_TYPES[subblock.pixel_type]
    return samples


def open_pixels(path: Path, subblock: Subblock) -> Sliceable:
    """Return a subblock's stored pixels as a lazy array, with the axes of `Subblock.order` and then BGR(A) samples."""
    if subblock.pixel_type not in PIXEL_TYPES:
        raise InputError(f"{path} has pixels of CZI type {subblock.pixel_type}, which cannot be read.")
    if subblock.compression not in list(Compression):
        raise InputError(f"{path} uses CZI compression {subblock.compression}, which cannot be read.")
    type_code, samples = PIXEL_TYPES[subblock.pixel_type]
    dtype = np.dtype(type_code)
    shape = (*(subblock.stored_size[name] for name in subblock.order), samples)

    xml_start, xml_size, size = locate_subblock_contents(path, subblock)
    start = xml_start + xml_size
    check_length(path, start + size)
    if subblock.compression == Compression.NONE:
        if size < math.prod(shape) * dtype.itemsize:
            raise InputError(f"{path} is damaged: a subblock claims {math.prod(shape)} values in {size} bytes.")
        return RawArray(path, start, shape, dtype)
    # Refuse a size that the file could not hold, or that would not fit in memory, before anything is decompressed.
    check_claim([path], shape, dtype.itemsize)
    check_fits(f"Each subblock of {path.name}", shape, dtype.itemsize)
    return read_whole(_decode, path, _CompressedPixels(start, size, subblock.compression, shape, dtype), shape, dtype)


def swap_red_and_blue(pixels: Array) -> Array:
    """Turn BGR(A) into RGB(A) along the last axis, or the reverse. Grey pixels are returned as they are."""
    samples = pixels.shape[-1]
    if samples < 3:
        return pixels
    return pixels[..., [2, 1, 0, 3][:samples]]


def _decode(path: Path, compressed: _CompressedPixels) -> Array:
    data = read_bytes_at(path, compressed.start, compressed.size)
    if compressed.compression in (Compression.JPEG, Compression.JPEG_XR):
        return _decode_picture(data, compressed)

    is_byte_packed = False
    if compressed.compression == Compression.ZSTD1:
        header_size = data[0]
        if header_size == ZSTD1_HEADER_SIZE_WITH_OPTION and data[1] == ZSTD1_BYTE_PACKING_OPTION:
            is_byte_packed = bool(data[2] & 1)
        data = data[header_size:]
    decompress = imagecodecs.lzw_decode if compressed.compression == Compression.LZW else imagecodecs.zstd_decode
    nbytes = math.prod(compressed.shape) * compressed.dtype.itemsize
    values = np.frombuffer(decompress(data, out=nbytes), np.uint8)
    if is_byte_packed and compressed.dtype.itemsize == 2:
        low_bytes, high_bytes = np.split(values, 2)
        values = np.stack([low_bytes, high_bytes], axis=-1).ravel()
    return values.view(compressed.dtype).reshape(compressed.shape)


def _decode_picture(data: bytes, compressed: _CompressedPixels) -> Array:
    """Decode JPEG or JPEG XR. The decoders give RGB, which is turned into BGR like all other subblocks."""
    decode = imagecodecs.jpeg8_decode if compressed.compression == Compression.JPEG else imagecodecs.jpegxr_decode
    height, width, samples = compressed.shape[-3:]
    # Given an array to fill, the decoder refuses a picture of another size.
    picture = np.empty((height, width, samples) if samples > 1 else (height, width), compressed.dtype)
    return swap_red_and_blue(decode(data, out=picture).reshape(compressed.shape))
