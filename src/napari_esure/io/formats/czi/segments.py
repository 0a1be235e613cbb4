"""The segments of a CZI file. Layouts and codes are those of Zeiss's ZISRAW specification, and of libCZI."""

import math
import struct
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from xml.etree import ElementTree

import imagecodecs
import numpy as np

from napari_esure.data.array_types import Array, Sliceable
from napari_esure.errors import InputError
from napari_esure.io.binary import bytes_at, check_length, fields_at, starts_with
from napari_esure.io.common import read_whole
from napari_esure.io.limits import check_claim, check_fits
from napari_esure.io.raw import RawArray

SEGMENT = struct.Struct("<16sqq")  # Id, AllocatedSize, UsedSize
FILE_HEADER = "<16x16s16xiqq"  # PrimaryFileGuid, FilePart, DirectoryPosition, MetadataPosition
DIRECTORY_HEADER = struct.Struct("<i124x")  # EntryCount
ENTRY = struct.Struct("<2xiqiiB5xi")  # PixelType, FilePosition, FilePart, Compression, PyramidType, DimensionCount
DIMENSION = struct.Struct("<4sii4xi")  # Dimension, Start, Size, StoredSize
SUBBLOCK_HEADER = struct.Struct("<i4xq28xi")  # MetadataSize, DataSize, and DimensionCount in its copy of the entry
FIXED_PART = 256  # bytes before the data of a metadata or attachment segment, and at least before a subblock's XML
ATTACHMENTS_POSITION = "<72xq"  # in the file's header: AttachmentDirectoryPosition
ATTACHMENT = struct.Struct("<12xq20x8s80x")  # an entry of that directory: FilePosition, ContentFileType

# The type and number of a pixel's samples, which are in the order BGR(A).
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
UNCOMPRESSED, JPEG, LZW, JPEG_XR, ZSTD0, ZSTD1 = 0, 1, 2, 4, 5, 6  # the format's codes for a subblock's compression


@dataclass(frozen=True)
class Subblock:
    """An entry of the directory. `stored` differs from `size` where the pixels are a resampled copy."""

    pixel_type: int
    position: int
    part: int
    compression: int
    is_pyramid: bool
    start: dict[str, int]
    size: dict[str, int]
    stored: dict[str, int]

    @property
    def order(self) -> list[str]:
        """The dimensions from the slowest to the fastest: X is always the fastest, and Y the next."""
        return [*(name for name in reversed(self.stored) if name not in ("Y", "X")), "Y", "X"]


def contents(path: Path) -> tuple[list[Subblock], ElementTree.Element]:
    """The subblocks, and the metadata."""
    if not starts_with(path, b"ZISRAWFILE"):
        raise InputError(f"{path} is not a CZI file.")
    _, part, directory, metadata = fields_at(path, SEGMENT.size, FILE_HEADER)
    if part:
        raise InputError(f"{path} is part {part} of a set of files. Open the first, whose name has no number.")
    if not directory:
        raise InputError(f"{path} is incomplete: it has no directory, which is written when an acquisition ends.")
    xml = b""
    if metadata:
        start, _ = _segment(path, metadata, "ZISRAWMETADATA")
        xml = bytes_at(path, start + FIXED_PART, *fields_at(path, start, "<i")).rstrip(b"\0")
    subblocks = list(_directory(bytes_at(path, *_segment(path, directory, "ZISRAWDIRECTORY"))))
    return subblocks, ElementTree.fromstring(xml or "<ImageDocument/>")


def file_part(path: Path, part: int) -> Path:
    """The other parts of "a.czi" have names like "a(1).czi" or "a (1).czi", and its GUID."""
    if not part:
        return path
    names = [path.with_name(f"{path.stem}{gap}({part}){path.suffix}") for gap in ("", " ")]
    guid = fields_at(path, SEGMENT.size, FILE_HEADER)[0]
    for name in names:
        if name.exists() and fields_at(name, SEGMENT.size, FILE_HEADER)[:2] == (guid, part):
            return name
    raise InputError(f"{path} is one of a set of files, and its part {names[0].name} is missing.")


def _segment(path: Path, position: int, kind: str) -> tuple[int, int]:
    """Where its data start, and their size."""
    found, allocated, used = fields_at(path, position, SEGMENT.format)
    if found.rstrip(b"\0") != kind.encode():
        raise InputError(f"{path} is damaged: it has no {kind} segment at byte {position}.")
    return position + SEGMENT.size, used or allocated


def _directory(data: bytes) -> Iterator[Subblock]:
    at = DIRECTORY_HEADER.size
    for _ in range(*DIRECTORY_HEADER.unpack_from(data)):
        pixel_type, position, part, compression, pyramid, count = ENTRY.unpack_from(data, at)
        start, size, stored = {"X": 0, "Y": 0}, {"X": 1, "Y": 1}, {"X": 1, "Y": 1}
        at += ENTRY.size
        for _ in range(count):
            code, first, length, kept = DIMENSION.unpack_from(data, at)
            name = code.rstrip(b"\0").decode("latin-1")
            start[name], size[name], stored[name] = first, length, kept or length
            at += DIMENSION.size
        yield Subblock(pixel_type, position, part, compression, pyramid != 0, start, size, stored)


def _locate_contents(path: Path, subblock: Subblock) -> tuple[int, int, int]:
    """Return where a subblock's XML starts, its size, and the size of the pixels that follow it."""
    start, _ = _segment(path, subblock.position, "ZISRAWSUBBLOCK")
    xml_size, size, dimensions = fields_at(path, start, SUBBLOCK_HEADER.format)
    return start + max(FIXED_PART, SUBBLOCK_HEADER.size + dimensions * DIMENSION.size), xml_size, size


def read_subblock_xml(path: Path, subblock: Subblock) -> str:
    start, size, _ = _locate_contents(path, subblock)
    return bytes_at(path, start, size).decode(errors="replace")


def read_time_stamps(path: Path) -> Array:
    """Read the time of each time point, in seconds. There are none if their attachment is absent or damaged."""
    (directory,) = fields_at(path, SEGMENT.size, ATTACHMENTS_POSITION)
    with suppress(InputError, struct.error):
        start, _ = _segment(path, directory, "ZISRAWATTDIR")
        (count,) = fields_at(path, start, "<i")
        for position, kind in ATTACHMENT.iter_unpack(bytes_at(path, start + FIXED_PART, count * ATTACHMENT.size)):
            if kind.startswith(b"CZTIMS"):
                start, _ = _segment(path, position, "ZISRAWATTACH")
                (stamps,) = fields_at(path, start + FIXED_PART, "<4xi")
                return np.frombuffer(bytes_at(path, start + FIXED_PART + 8, 8 * stamps), "<f8")
    return np.empty(0)


def pixels(path: Path, subblock: Subblock) -> Sliceable:
    """The stored pixels, in the subblock's order and with the samples last, as BGR(A)."""
    if subblock.pixel_type not in PIXEL_TYPES:
        raise InputError(f"{path} has pixels of CZI type {subblock.pixel_type}, which cannot be read.")
    if subblock.compression not in (UNCOMPRESSED, JPEG, LZW, JPEG_XR, ZSTD0, ZSTD1):
        raise InputError(f"{path} uses CZI compression {subblock.compression}, which cannot be read.")
    code, samples = PIXEL_TYPES[subblock.pixel_type]
    shape, dtype = (*(subblock.stored[name] for name in subblock.order), samples), np.dtype(code)
    start, xml_size, size = _locate_contents(path, subblock)
    start += xml_size
    check_length(path, start + size)
    if subblock.compression == UNCOMPRESSED:
        if size < math.prod(shape) * dtype.itemsize:
            raise InputError(f"{path} is damaged: a subblock claims {math.prod(shape)} values in {size} bytes.")
        return RawArray(path, start, shape, dtype)
    check_claim([path], shape, dtype.itemsize)
    check_fits(f"Each subblock of {path.name}", shape, dtype.itemsize)
    return read_whole(_decode, path, (start, size, subblock.compression, shape, code), shape, dtype)


def _decode(path: Path, part: tuple[int, int, int, tuple[int, ...], str]) -> Array:
    start, size, compression, shape, code = part
    data, nbytes, packed = bytes_at(path, start, size), math.prod(shape) * np.dtype(code).itemsize, False
    if compression in (JPEG, JPEG_XR):
        decode = imagecodecs.jpeg8_decode if compression == JPEG else imagecodecs.jpegxr_decode
        picture = np.empty(shape[-3:] if shape[-1] > 1 else shape[-3:-1], code)  # the decoder refuses another size
        return swap_red_and_blue(decode(data, out=picture).reshape(shape))
    if compression == ZSTD1:  # the header gives its own size; its chunk 1 says whether the low bytes all come first
        packed, data = data[0] == 3 and data[1] == 1 and data[2] & 1 == 1, data[data[0] :]
    expand = imagecodecs.lzw_decode if compression == LZW else imagecodecs.zstd_decode
    values = np.frombuffer(expand(data, out=nbytes), np.uint8)
    if packed and np.dtype(code).itemsize == 2:
        values = np.stack(np.split(values, 2), -1).ravel()
    return values.view(code).reshape(shape)


def swap_red_and_blue(samples: Array) -> Array:
    return samples if samples.shape[-1] < 3 else samples[..., [2, 1, 0, 3][: samples.shape[-1]]]
