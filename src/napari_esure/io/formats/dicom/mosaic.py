"""Siemens mosaics, which store the slices of a volume side by side in one frame.

The layout, and that of the CSA header, are as nibabel describes them in "Siemens mosaic format" and "Siemens format
DICOM with CSA header".
"""

import math
import struct
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np

from napari_esure.io.formats.dicom.attributes import Attributes
from napari_esure.io.formats.dicom.frames import Frame

CSA_IMAGE_HEADER = (0x0029, 0x10, "SIEMENS CSA HEADER")  # its group, element and private creator
CSA_MAGIC = b"SV10"
CSA_START = struct.Struct("<8xI4x")  # the number of fields
CSA_FIELD = struct.Struct("<64s12xI4x")  # its name, and its number of items
CSA_ITEM = struct.Struct("<4xI8x")  # the length of its text, which is padded to a multiple of 4 bytes

NOT_UNPACKED = "is a mosaic that does not say how its slices lie, so it is read as stored"
NO_DIRECTION = "is a mosaic that does not say which way its slices run, so a result has no place in space"


def unpack_mosaic(mosaic: Frame, dataset: Any, attributes: Attributes) -> list[Frame]:
    """Return a frame for each slice of a mosaic, or the mosaic itself if its header lacks the layout."""
    csa = _read_csa_header(dataset)
    count = int(attributes.number("SiemensImagesInMosaic") or csa.number("NumberOfImagesInMosaic"))
    tiles_per_side = math.ceil(math.sqrt(max(count, 1)))
    rows, columns = mosaic.shape
    is_placed = mosaic.position and mosaic.spacing and mosaic.slice_spacing
    if count < 1 or rows % tiles_per_side or columns % tiles_per_side or not is_placed:
        return [replace(mosaic, remarks=(NOT_UNPACKED,))]

    # The header's position is that of a single slice as large as the mosaic, with the same centre as the first one.
    height = rows // tiles_per_side
    width = columns // tiles_per_side
    along_row, down_column = np.reshape(mosaic.orientation, (2, 3))
    first_position = np.array(mosaic.position)
    first_position += down_column * mosaic.spacing[0] * (rows - height) / 2
    first_position += along_row * mosaic.spacing[1] * (columns - width) / 2

    step = mosaic.normal * mosaic.slice_spacing
    direction = csa.numbers("SliceNormalVector", 3)
    if not direction:
        mosaic = replace(mosaic, may_be_mirrored=True, remarks=(NO_DIRECTION,))
    elif step @ direction < 0:
        step = -step

    slices = []
    for number in range(count):
        row, column = divmod(number, tiles_per_side)
        position = tuple((first_position + number * step).tolist())
        slices.append(replace(mosaic, shape=(height, width), corner=(row * height, column * width), position=position))
    return slices


def _read_csa_header(dataset: Any) -> Attributes:
    with suppress(KeyError, struct.error):  # anonymisers remove it, or cut it short
        header = dataset.get_private_item(*CSA_IMAGE_HEADER).value
        if isinstance(header, bytes) and header.startswith(CSA_MAGIC):
            return Attributes(_parse_csa_fields(header))
    return Attributes({})


def _parse_csa_fields(header: bytes) -> dict[str, list[str]]:
    fields = {}
    (field_count,) = CSA_START.unpack_from(header)
    offset = CSA_START.size
    for _ in range(field_count):
        name, item_count = CSA_FIELD.unpack_from(header, offset)
        offset += CSA_FIELD.size
        items = []
        for _ in range(item_count):
            (length,) = CSA_ITEM.unpack_from(header, offset)
            offset += CSA_ITEM.size
            items.append(_decode_c_string(header[offset : offset + length]))
            offset += 4 * math.ceil(length / 4)
        fields[_decode_c_string(name)] = [item for item in items if item]
    return fields


def _decode_c_string(data: bytes) -> str:
    return data.partition(b"\0")[0].decode("latin-1").strip()
