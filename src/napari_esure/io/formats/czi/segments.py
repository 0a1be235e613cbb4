"""Parse the binary structure of a Zeiss CZI file.

A CZI file is a chain of segments, each with a name and a size. The first is the file's header, which gives the
positions of the metadata (XML), of the attachments, and of the directory. The directory lists the subblocks. A subblock
is a segment that holds a piece of the image, usually one tile of one plane. A large acquisition may be split into
several files, which are called its parts.

Layouts, codes and the capitalised names of fields are those of Zeiss's ZISRAW specification, and of libCZI.
"""

import struct
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple
from xml.etree import ElementTree

import numpy as np

from napari_esure.data.array_types import Array
from napari_esure.errors import InputError
from napari_esure.io.binary import read_bytes_at, read_fields_at, starts_with

MAGIC = b"ZISRAWFILE"  # the name of the first segment, with which every file begins

# Binary layouts, each with the fields that are read from it. An "x" skips a byte.
SEGMENT_HEADER = struct.Struct("<16sqq")  # Id, AllocatedSize, UsedSize
FILE_HEADER = struct.Struct("<16x16s16xiqq")  # PrimaryFileGuid, FilePart, DirectoryPosition, MetadataPosition
FILE_HEADER_ATTACHMENTS = struct.Struct("<72xq")  # AttachmentDirectoryPosition, further on in the file's header
METADATA_HEADER = struct.Struct("<i")  # XmlSize
DIRECTORY_HEADER = struct.Struct("<i124x")  # EntryCount
# PixelType, FilePosition, FilePart, Compression, PyramidType, DimensionCount
DIRECTORY_ENTRY = struct.Struct("<2xiqiiB5xi")
DIMENSION_ENTRY = struct.Struct("<4sii4xi")  # Dimension, Start, Size, StoredSize
SUBBLOCK_HEADER = struct.Struct("<i4xq28xi")  # MetadataSize, DataSize, DimensionCount
ATTACHMENT_DIRECTORY_HEADER = struct.Struct("<i")  # EntryCount
ATTACHMENT_ENTRY = struct.Struct("<12xq20x8s80x")  # FilePosition, ContentFileType
TIME_STAMPS_HEADER = struct.Struct("<4xi")  # the number of time stamps that follow
TIME_STAMP_DTYPE = np.dtype("<f8")  # in seconds

# Bytes. The headers of metadata and attachment segments are padded to this size, and a subblock's to at least this.
PADDED_HEADER_SIZE = 256


@dataclass(frozen=True)
class Subblock:
    """The directory's entry for one piece of the image.

    Attributes
    ----------
    pixel_type, compression
        The format's codes, which `pixels.py` lists.
    position
        The byte at which the subblock's segment starts.
    part
        The number of the file that holds it. The main file is 0.
    is_pyramid
        Whether it is marked as a downsampled copy for display.
    start, size
        The range of the image that it covers, by the letter of each dimension.
    stored_size
        The number of stored pixels along each dimension. It differs from `size` if the pixels are resampled.
    """

    pixel_type: int
    position: int
    part: int
    compression: int
    is_pyramid: bool
    start: dict[str, int]
    size: dict[str, int]
    stored_size: dict[str, int]

    @property
    def order(self) -> list[str]:
        """The dimensions in the order of storage, from the slowest to the fastest. The last two are Y and X."""
        leading = [name for name in reversed(self.stored_size) if name not in ("Y", "X")]
        return [*leading, "Y", "X"]

    @property
    def is_resampled(self) -> bool:
        """Whether the pixels are stored on another grid than the image's."""
        return self.stored_size != self.size


class SubblockContents(NamedTuple):
    """The byte at which a subblock's XML starts, and the sizes in bytes of the XML and of the pixels that follow it."""

    xml_start: int
    xml_size: int
    pixels_size: int


class _FileHeader(NamedTuple):
    """The fields of `FILE_HEADER`. All parts of an acquisition have the same `guid`."""

    guid: bytes
    part: int
    directory_position: int
    metadata_position: int


def read_contents(path: Path) -> tuple[list[Subblock], ElementTree.Element]:
    """Return the subblocks that a file's directory lists, and the root of its XML metadata."""
    if not starts_with(path, MAGIC):
        raise InputError(f"{path} is not a CZI file.")
    header = _read_file_header(path)
    if header.part:
        raise InputError(f"{path} is part {header.part} of a set of files. Open the first, whose name has no number.")
    if not header.directory_position:
        raise InputError(f"{path} is incomplete: it has no directory, which is written when an acquisition ends.")

    xml = b""
    if header.metadata_position:
        start, _ = _locate_segment(path, header.metadata_position, "ZISRAWMETADATA")
        (xml_size,) = read_fields_at(path, start, METADATA_HEADER.format)
        xml = read_bytes_at(path, start + PADDED_HEADER_SIZE, xml_size).rstrip(b"\0")

    start, size = _locate_segment(path, header.directory_position, "ZISRAWDIRECTORY")
    subblocks = list(_parse_directory(read_bytes_at(path, start, size)))
    return subblocks, ElementTree.fromstring(xml or "<ImageDocument/>")


def find_file_part(path: Path, part: int) -> Path:
    """Return the file that holds a numbered part of the acquisition whose main file is `path`.

    The other parts of "a.czi" have names like "a(1).czi" or "a (1).czi", and their headers repeat its GUID (its unique
    identifier).
    """
    if part == 0:
        return path
    candidates = [path.with_name(f"{path.stem}{gap}({part}){path.suffix}") for gap in ("", " ")]
    guid = _read_file_header(path).guid
    for candidate in candidates:
        if candidate.exists():
            header = _read_file_header(candidate)
            if header.guid == guid and header.part == part:
                return candidate
    raise InputError(f"{path} is one of a set of files, and its part {candidates[0].name} is missing.")


def locate_subblock_contents(path: Path, subblock: Subblock) -> SubblockContents:
    """Return where a subblock's XML and pixels lie in the file."""
    start, _ = _locate_segment(path, subblock.position, "ZISRAWSUBBLOCK")
    xml_size, pixels_size, dimension_count = read_fields_at(path, start, SUBBLOCK_HEADER.format)
    header_size = max(PADDED_HEADER_SIZE, SUBBLOCK_HEADER.size + dimension_count * DIMENSION_ENTRY.size)
    return SubblockContents(start + header_size, xml_size, pixels_size)


def read_subblock_xml(path: Path, subblock: Subblock) -> str:
    """Read a subblock's own metadata, which may give its time and the position of the stage."""
    contents = locate_subblock_contents(path, subblock)
    return read_bytes_at(path, contents.xml_start, contents.xml_size).decode(errors="replace")


def read_time_stamps(path: Path) -> Array:
    """Read the time of each time point, in seconds. There are none if their attachment is absent or damaged."""
    (directory_position,) = read_fields_at(path, SEGMENT_HEADER.size, FILE_HEADER_ATTACHMENTS.format)
    with suppress(InputError, struct.error):
        start, _ = _locate_segment(path, directory_position, "ZISRAWATTDIR")
        (count,) = read_fields_at(path, start, ATTACHMENT_DIRECTORY_HEADER.format)
        directory = read_bytes_at(path, start + PADDED_HEADER_SIZE, count * ATTACHMENT_ENTRY.size)
        for position, content_type in ATTACHMENT_ENTRY.iter_unpack(directory):
            if content_type.startswith(b"CZTIMS"):
                return _read_time_stamps_attachment(path, position)
    return np.empty(0)


def _read_time_stamps_attachment(path: Path, position: int) -> Array:
    start, _ = _locate_segment(path, position, "ZISRAWATTACH")
    start += PADDED_HEADER_SIZE
    (count,) = read_fields_at(path, start, TIME_STAMPS_HEADER.format)
    data = read_bytes_at(path, start + TIME_STAMPS_HEADER.size, count * TIME_STAMP_DTYPE.itemsize)
    return np.frombuffer(data, TIME_STAMP_DTYPE)


def _read_file_header(path: Path) -> _FileHeader:
    return _FileHeader(*read_fields_at(path, SEGMENT_HEADER.size, FILE_HEADER.format))


def _locate_segment(path: Path, position: int, name: str) -> tuple[int, int]:
    """Check that a segment of this name lies at `position`, and return the start and size of its data, in bytes."""
    found_name, allocated_size, used_size = read_fields_at(path, position, SEGMENT_HEADER.format)
    if found_name.rstrip(b"\0") != name.encode():
        raise InputError(f"{path} is damaged: it has no {name} segment at byte {position}.")
    # A segment whose UsedSize is 0 is taken to fill all the space that is allocated to it.
    return position + SEGMENT_HEADER.size, used_size or allocated_size


def _parse_directory(data: bytes) -> Iterator[Subblock]:
    (entry_count,) = DIRECTORY_HEADER.unpack_from(data)
    offset = DIRECTORY_HEADER.size
    for _ in range(entry_count):
        pixel_type, position, part, compression, pyramid, dimension_count = DIRECTORY_ENTRY.unpack_from(data, offset)
        offset += DIRECTORY_ENTRY.size
        # Every subblock gets an X and a Y, even if its entry lacks one.
        starts = {"X": 0, "Y": 0}
        sizes = {"X": 1, "Y": 1}
        stored_sizes = {"X": 1, "Y": 1}
        for _ in range(dimension_count):
            padded_name, start, size, stored_size = DIMENSION_ENTRY.unpack_from(data, offset)
            offset += DIMENSION_ENTRY.size
            name = padded_name.rstrip(b"\0").decode("latin-1")
            starts[name] = start
            sizes[name] = size
            stored_sizes[name] = stored_size or size
        yield Subblock(pixel_type, position, part, compression, pyramid != 0, starts, sizes, stored_sizes)
