"""PNG, with 8 or 16 bits."""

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

END = b"IEND\xaeB`\x82"  # the type and checksum of the last chunk, by the PNG standard


def _pixels(path: Path, _: None = None) -> Array:
    if END not in (data := path.read_bytes()):
        raise InputError(f"{path} is cut short: it lacks the end of a PNG.")
    return np.asarray(imagecodecs.png_decode(data))


def entries(path: Path) -> list[Entry]:
    with path.open("rb") as file:
        header = file.read(26)
    if len(header) < 26 or not imagecodecs.png_check(header):
        raise InputError(f"{path} is not a PNG file.")
    width, height, bits, colour_type = struct.unpack(">IIBB", header[16:])
    claimed = (height, width, {0: 1, 2: 3, 4: 2}.get(colour_type, 4)), max(bits // 8, 1)
    check_claim([path], *claimed)
    check_fits(path.name, *claimed)
    pixels = _pixels(path)  # a palette or a transparent colour decides the shape
    data = read_whole(_pixels, path, None, pixels.shape, pixels.dtype)
    return [Entry("", data.shape, lambda: Stack(data, "YXS"[: data.ndim], name=path.name))]


def explain_unsupported(like: Stack, dtype: np.dtype[Any]) -> str | None:
    if like.axes not in ("YX", "YXS", "YXC") or like.size("C") > 4 or dtype not in (np.uint8, np.uint16):
        return f"PNG holds one plane of 8 or 16 bits, and the result is {like.axes} of {dtype}"
    return None


@contextmanager
def create(path: Path, like: Stack, dtype: np.dtype[Any], record: str) -> Iterator[Writable]:
    pixels = np.zeros(like.shape, dtype)
    yield pixels
    path.write_bytes(imagecodecs.png_encode(pixels))
