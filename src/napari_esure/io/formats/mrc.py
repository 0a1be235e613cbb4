"""MRC, of electron microscopy, as CCP-EM's MRC2014 and IMOD's mrc_format.txt define it.

mrcfile supplies the header's layout, the machine stamps and the space groups. It does not open the files, because it
takes all bytes for signed and widens unsigned ones when it writes, where IMOD's flag tells the two apart. It also
keeps a mapped file open, and computes the header's statistics from the whole array at once.
"""

import json
import math
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, TypeAlias

import numpy as np

from napari_esure.data.array_types import Array, Writable
from napari_esure.data.axes import order_ending_in
from napari_esure.data.stack import Stack
from napari_esure.errors import InputError
from napari_esure.io.binary import bytes_at
from napari_esure.io.common import Entry, Reordered, import_optional
from napari_esure.io.raw import RawArray

ByteOrder: TypeAlias = Literal["<", ">"]
BYTE_ORDERS: tuple[ByteOrder, ...] = ("<", ">")

ANGSTROM = 1e-4  # micrometres

# MRC2014
HEADER, LABELS, LABEL = 1024, 10, 80  # bytes; the number of labels; and the bytes of each
MODES = {0: "i1", 1: "i2", 2: "f4", 4: "c8", 6: "u2", 12: "f2"}  # the standard's codes for pixel types
VERSION = 20141  # the standard's year, and its revision
UNDETERMINED = (0, -1, -2, -1)  # dmin, dmax, dmean and rms

# IMOD: its fields within MRC2014's spare bytes, its stamp, and two of its flags
IMOD = {
    "names": ["nint", "nreal", "stamp", "flags"],
    "formats": ["i2", "i2", "i4", "i4"],
    "offsets": [128, 130, 152, 156],
}
IMOD_STAMP, SIGNED_BYTES, HALF_BYTES = 1146047817, 1, 16  # the stamp is "IMOD" as a little-endian integer
SERIALEM_ITEMS = (2, 6, 4, 2, 2, 4, 2, 4, 2, 4, 2)  # bytes per section, for each bit of nreal

# For writing; unsigned bytes share mode 0, and IMOD's flag tells them apart
_MODE_OF = {np.dtype(code): mode for mode, code in MODES.items()} | {np.dtype(np.uint8): 0}
_STACK_SUFFIXES = {".st": "T", ".mrcs": "Q"}  # IMOD's tilt series, and RELION's particles


@dataclass(frozen=True)
class Source:
    """What a result takes from the file that it was made from."""

    header: bytes
    extended: bytes
    order: ByteOrder
    axes: str
    shape: tuple[int, ...]


def _views(data: bytearray | bytes, order: ByteOrder) -> tuple[Any, Any]:
    """A header's standard fields, and IMOD's."""
    standard = import_optional("mrcfile").dtypes.HEADER_DTYPE.newbyteorder(order)
    return np.ndarray((), standard, data), np.ndarray((), np.dtype(IMOD).newbyteorder(order), data)  # type: ignore[call-overload]


def _get_machine_stamp(order: ByteOrder) -> bytearray:
    """Return the bytes by which a header states its byte order."""
    return import_optional("mrcfile").utils.machine_stamp_from_byte_order(order)


def _byte_order(data: bytes) -> ByteOrder:
    """Old files have no machine stamp, and some programs write the wrong one."""

    def implausibility(order: ByteOrder) -> tuple[bool, bool, int]:
        header, _ = _views(data, order)
        size = math.prod(int(header[key].astype(np.uint32)) for key in ("nx", "ny", "nz"))
        return int(header["mode"]) not in MODES, header["machst"][0] != _get_machine_stamp(order)[0], size

    return min(BYTE_ORDERS, key=implausibility)


def entries(path: Path) -> list[Entry]:
    import_optional("mrcfile")
    data = bytes_at(path, 0, HEADER)
    header, imod = _views(data, order := _byte_order(data))
    dtype = _dtype(path, header, imod).newbyteorder(order)
    shape, axes = _layout(path, header)
    pixels = RawArray(path, HEADER + int(header["nsymbt"]), shape, dtype)
    source = Source(data, bytes_at(path, HEADER, int(header["nsymbt"])), order, axes, shape)
    stack = Stack(pixels, axes, _steps(header), name=path.name, guessed="T" in axes, extras={"mrc": source})
    return [Entry("", shape, lambda: stack)]


def _dtype(path: Path, header: Any, imod: Any) -> np.dtype[Any]:
    mode, stamped = int(header["mode"]), imod["stamp"] == IMOD_STAMP
    if mode not in MODES:
        raise InputError(f"{path} is not an MRC file of a mode that can be read ({', '.join(map(str, MODES))}).")
    if mode == 0 and stamped and imod["flags"] & HALF_BYTES:
        raise InputError(f"{path} packs two pixels into each byte, which cannot be read.")
    unsigned = not imod["flags"] & SIGNED_BYTES if stamped else header["dmax"] > np.iinfo(np.int8).max
    return np.dtype(np.uint8 if mode == 0 and unsigned else MODES[mode])


def _layout(path: Path, header: Any) -> tuple[tuple[int, ...], str]:
    nz, ny, nx, mz, group = (int(header[key]) for key in ("nz", "ny", "nx", "mz", "ispg"))
    mrcfile = import_optional("mrcfile")
    is_volume_stack = mrcfile.utils.spacegroup_is_volume_stack(group)
    is_image_stack = group == mrcfile.constants.IMAGE_STACK_SPACEGROUP
    if min(nz, ny, nx) < 0 or (is_volume_stack and (mz < 1 or nz % mz)):
        raise InputError(f"{path} is damaged: its header has nx {nx}, ny {ny}, nz {nz}, mz {mz} and ispg {group}.")
    axes = _mapping(header) or "ZYX"
    if is_volume_stack:
        return (nz // mz, mz, ny, nx), "Q" + axes
    # Older programs give a volume the space group 0 too, but with an mz to match.
    lead = _STACK_SUFFIXES.get(path.suffix.lower(), "T" if is_image_stack and 1 in (mz, nz) else None)
    if lead is None:
        return (nz, ny, nx), axes
    plane = axes[1:] if axes[0] == "Z" else "YX"
    return ((nz, ny, nx), lead + plane) if nz > 1 else ((ny, nx), plane)


def _mapping(header: Any) -> str | None:
    """The axes along sections, rows and columns."""
    numbers = [int(header[key]) for key in ("maps", "mapr", "mapc")]
    return "".join("XYZ"[number - 1] for number in numbers) if sorted(numbers) == [1, 2, 3] else None


def _steps(header: Any) -> dict[str, float]:
    cell = {axis: (float(header["cella"][axis]), int(header[f"m{axis}"])) for axis in "xyz"}
    return {axis.upper(): length / count * ANGSTROM for axis, (length, count) in cell.items() if count > 0}


def explain_unsupported(like: Stack, dtype: np.dtype[Any]) -> str | None:
    if len(like.axes.replace("Z", "")) > 3 or set(like.axes) & set("CS") or dtype not in _MODE_OF:
        return f"MRC holds one series of images or volumes, of one channel, and the result is {like.axes} of {dtype}"
    return None


@contextmanager
def create(path: Path, like: Stack, dtype: np.dtype[Any], record: str) -> Iterator[Writable]:
    source: Source | None = like.extras.get("mrc")
    stored = source.axes if source and sorted(source.axes) == sorted(like.axes) else "ZYX"
    order = order_ending_in(stored, like.axes)
    shape = tuple(like.shape[place] for place in order)
    if not source or source.shape != shape or not (source.axes == stored or source.axes.endswith("YX")):
        order = order_ending_in("ZYX", like.axes)
        source = _new(tuple(like.shape[place] for place in order), "Z" in like.axes, source)
    data = bytearray(source.header)
    header, imod = _views(data, source.order)
    _describe(header, imod, like, dtype, source.order)
    _label(header, record)
    path.write_bytes(data + source.extended)
    start, dtype = HEADER + len(source.extended), dtype.newbyteorder(source.order)
    with path.open("r+b") as file:
        file.truncate(start + math.prod(source.shape) * dtype.itemsize)
    yield Reordered(RawArray(path, start, source.shape, dtype).allocated(), order)
    statistics = _statistics(RawArray(path, start, (math.prod(source.shape),), dtype))
    header["dmin"], header["dmax"], header["dmean"], header["rms"] = statistics
    if dtype == np.uint8 and header["dmax"] > np.iinfo(np.int8).max:
        header["nversion"] = 0  # MRC2014 has only signed bytes
    with path.open("r+b") as file:
        file.write(data)


def _new(shape: tuple[int, ...], has_depth: bool, other: Source | None) -> Source:
    """A header with no cell. From that of an image of another shape, only the origin still holds."""
    data = bytearray(HEADER)
    header, _ = _views(data, "<")
    header["nx"] = header["mx"] = shape[-1]
    header["ny"] = header["my"] = shape[-2]
    header["nz"], header["mz"] = math.prod(shape[:-2]), shape[-3] if has_depth else 1
    constants = import_optional("mrcfile").constants
    if len(shape) == 4:
        header["ispg"] = constants.VOLUME_STACK_SPACEGROUP
    elif has_depth:
        header["ispg"] = constants.VOLUME_SPACEGROUP
    else:
        header["ispg"] = constants.IMAGE_STACK_SPACEGROUP
    header["cellb"] = (90, 90, 90)
    if other:
        header["origin"] = _views(other.header, other.order)[0]["origin"]
    return Source(bytes(data), b"", "<", "", shape)


def _describe(header: Any, imod: Any, like: Stack, dtype: np.dtype[Any], order: ByteOrder) -> None:
    """Set the type and the calibration, and what MRC2014 asks for but an older header lacks."""
    header["mode"], header["nversion"] = _MODE_OF[dtype], VERSION
    header["map"] = import_optional("mrcfile").constants.MAP_ID
    header["machst"] = _get_machine_stamp(order)
    if not _mapping(header):
        header["mapc"], header["mapr"], header["maps"] = 1, 2, 3
    steps = _steps(header)
    for axis in "xyz":
        if (size := like.scale.get(axis.upper())) and size != steps.get(axis.upper()):
            header[f"m{axis}"] = max(header[f"m{axis}"], 1)
            header["cella"][axis] = min(size / ANGSTROM * int(header[f"m{axis}"]), float(np.finfo(np.float32).max))
    if dtype.itemsize == 1:
        flags = imod["flags"] & ~SIGNED_BYTES if imod["stamp"] == IMOD_STAMP else 0
        imod["stamp"], imod["flags"] = IMOD_STAMP, flags | SIGNED_BYTES * (dtype.kind == "i")
    if header["nsymbt"] and not header["exttyp"].item().isalnum():
        nint, nreal = int(imod["nint"]), int(imod["nreal"])
        serialem = nint == sum(size for bit, size in enumerate(SERIALEM_ITEMS) if nreal >> bit & 1)
        header["exttyp"] = b"CCP4" if nint == nreal == 0 else b"SERI" if serialem else b"AGAR"


def _label(header: Any, record: str) -> None:
    """The record in printable ASCII, after as many of the input's labels as leave it room."""
    text = re.sub("[^ -~]", lambda odd: json.dumps(odd[0])[1:-1].replace("\x7f", " "), re.sub(r"\s+", " ", record))
    own = [text[start : start + LABEL].encode() for start in range(0, len(text), LABEL)]
    own = [label for label in own if label.strip()][:LABELS]
    older = [label for label in header["label"].tolist()[: max(int(header["nlabl"]), 0)] if label.strip()]
    labels = older[: LABELS - len(own)] + own
    header["label"], header["nlabl"] = labels + [b""] * (LABELS - len(labels)), len(labels)


def _statistics(values: RawArray) -> tuple[float, float, float, float]:
    """The minimum, maximum, mean and standard deviation, a part at a time."""
    rows, part = [], 2**20  # 8 MB in double precision
    for start in range(0, values.shape[0], part):
        block: Array = values[start : start + part]
        if block.dtype.kind == "c" or not np.isfinite(block).all():
            return UNDETERMINED
        block = block.astype(float)
        rows.append((block.size, block.min(), block.max(), block.mean(), block.var()))
    sizes, lows, highs, means, variances = np.transpose(rows)
    mean = np.average(means, weights=sizes)
    return lows.min(), highs.max(), mean, np.sqrt(np.average(variances + (means - mean) ** 2, weights=sizes))
