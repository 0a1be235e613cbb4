"""Find and read the chunks of a Nikon ND2 file, which the nd2 library does not expose.

An ND2 file is a series of named chunks: one for each frame, and others for metadata. It ends with a map of where each
chunk lies. Legacy files, from older versions of Nikon's software, have another structure, and only their ending is
checked here. The layouts are as in the source of the nd2 library.
"""

import struct
from pathlib import Path
from typing import TypeAlias

import numpy as np

from napari_esure.data.array_types import Array
from napari_esure.errors import InputError
from napari_esure.io.binary import read_bytes_at, read_fields_at, starts_with

ChunkMap: TypeAlias = dict[bytes, int]  # the byte at which each chunk starts, by its name

MAGIC = b"\xda\xce\xbe\x0a"  # the first bytes of a modern file
LEGACY_MAGIC = b"\0\0\0\x0c"  # the first bytes of a legacy file
MAP_SIGNATURE = b"ND2 CHUNK MAP SIGNATURE 0000001!"  # it ends a modern file's map, and begins the file's trailer
LEGACY_MAP_SIGNATURE = b"LABORATORY IMAGING ND BOX MAP 00"  # it begins a legacy file's trailer
TRAILER = struct.Struct("<32sQ")  # the last bytes of a file: the map's signature, and its position
CHUNK_HEADER = struct.Struct("<4xIQ")  # the lengths of the chunk's name and of its data, which follow in that order
MAP_ENTRY = struct.Struct("<Q8x")  # a chunk's position; in the map it follows the chunk's name, which ends with "!"
FRAME_PREFIX = b"ImageDataSeq|"  # the name of a frame's chunk is this, and then the frame's number
FRAME_HEADER_SIZE = 4096  # bytes of a frame's chunk before its pixels
NUMBER_DTYPE = np.dtype("<f8")  # the type of the values in the chunks of times and stage positions


def read_chunk_map(path: Path) -> ChunkMap | None:
    """Read the position of each chunk by its name. Return None for a legacy file, or for a file that is not ND2."""
    is_modern = starts_with(path, MAGIC)
    if not is_modern and not starts_with(path, LEGACY_MAGIC):
        return None  # the library refuses such a file with a message of its own
    signature, map_position = read_fields_at(path, max(path.stat().st_size - TRAILER.size, 0), TRAILER.format)
    if signature != (MAP_SIGNATURE if is_modern else LEGACY_MAP_SIGNATURE):
        raise InputError(f"{path} is cut short or still being written: it lacks the map that ends an ND2 file.")
    if not is_modern:
        return None

    listing = _read_chunk(path, map_position)
    chunks = {}
    offset = 0
    while not listing.startswith(MAP_SIGNATURE, offset):
        name_end = listing.index(b"!", offset)
        (position,) = MAP_ENTRY.unpack_from(listing, name_end + 1)
        chunks[listing[offset:name_end]] = position
        offset = name_end + 1 + MAP_ENTRY.size
    return chunks


def read_chunk_numbers(path: Path, chunks: ChunkMap, name: bytes) -> Array:
    """Read a chunk as an array of floats, which is empty if the file has no chunk of this name."""
    data = _read_chunk(path, chunks[name]) if name in chunks else b""
    return np.frombuffer(data, NUMBER_DTYPE, count=len(data) // NUMBER_DTYPE.itemsize)


def count_stored_frames(path: Path, chunks: ChunkMap, expected: int, frame_size: int) -> int:
    """Count those of the first `expected` frames that have a chunk, with room in the file for `frame_size` bytes."""
    positions = {
        int(name.removeprefix(FRAME_PREFIX)): position
        for name, position in chunks.items()
        if name.startswith(FRAME_PREFIX)
    }
    max_position = path.stat().st_size - FRAME_HEADER_SIZE - frame_size
    return sum(number < expected and position <= max_position for number, position in positions.items())


def _read_chunk(path: Path, position: int) -> bytes:
    name_length, data_length = read_fields_at(path, position, CHUNK_HEADER.format)
    return read_bytes_at(path, position + CHUNK_HEADER.size + name_length, data_length)
