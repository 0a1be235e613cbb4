"""Read and write PNG files, which hold one plane of 8 or 16 bits, in grey or colour, with no calibration.

A pixel's samples are its stored values, such as red, green, blue and alpha. They lie along a stack's axis S, or along C
if they are channels. In writing, `like` is the stack whose shape the file is to have.
"""

import struct
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import imagecodecs
import numpy as np

from napari_esure.data.array_types import Array, Writable
from napari_esure.data.stack import Stack
from napari_esure.errors import InputError
from napari_esure.io.common import Entry, read_whole
from napari_esure.io.limits import check_claim, check_fits

# These are fixed by the PNG standard.
HEADER = struct.Struct(">16xIIBB")  # the start of a file, up to its width, height, bits per sample and colour type
END_MARKER = b"IEND\xaeB`\x82"  # the type and checksum of the chunk that ends a complete file
# The samples in a pixel of grey (0), RGB (2), and grey with alpha (4). A palette (3) and RGBA (6) count as
# `MAX_SAMPLES`.
SAMPLES_BY_COLOUR_TYPE = {0: 1, 2: 3, 4: 2}
MAX_SAMPLES = 4  # the most in a pixel: those of RGBA, to which a palette may also decode


def list_entries(path: Path) -> list[Entry]:
    """List the one image of a PNG file."""
    _check_header(path)
    pixels = _decode(path)  # a palette or a transparent colour changes the shape, so the header does not tell it
    data = read_whole(_decode, path, None, pixels.shape, pixels.dtype)
    return [Entry("", data.shape, lambda: Stack(data, "YXS"[: data.ndim], name=path.name))]


def _check_header(path: Path) -> None:
    """Refuse a file that is not a PNG, or whose stated size is implausible or too large to decode."""
    with path.open("rb") as file:
        header = file.read(HEADER.size)
    if len(header) < HEADER.size or not imagecodecs.png_check(header):
        raise InputError(f"{path} is not a PNG file.")
    width, height, bits, colour_type = HEADER.unpack(header)
    shape = (height, width, SAMPLES_BY_COLOUR_TYPE.get(colour_type, MAX_SAMPLES))
    itemsize = max(bits // 8, 1)
    check_claim([path], shape, itemsize)
    check_fits(path.name, shape, itemsize)


def _decode(path: Path, _part: None = None) -> Array:
    """Decode the whole file. `read_whole` also passes which part of a file it wants, and a PNG has only one."""
    data = path.read_bytes()
    if END_MARKER not in data:
        raise InputError(f"{path} is cut short: it lacks the end of a PNG.")
    return np.asarray(imagecodecs.png_decode(data))


def explain_unsupported(like: Stack, dtype: np.dtype[Any]) -> str | None:
    """Return why a PNG cannot hold a result like this stack, or None if it can."""
    if like.axes not in ("YX", "YXS", "YXC") or like.size("C") > MAX_SAMPLES or dtype not in (np.uint8, np.uint16):
        return f"PNG holds one plane of 8 or 16 bits, and the result is {like.axes} of {dtype}"
    return None


@contextmanager
def create(path: Path, like: Stack, dtype: np.dtype[Any], record: str) -> Iterator[Writable]:
    """Yield an array with the shape of `like` to be filled, and then save it.

    `record`, the text that says how the result was made, is not stored.
    """
    pixels = np.zeros(like.shape, dtype)
    yield pixels
    path.write_bytes(imagecodecs.png_encode(pixels))
