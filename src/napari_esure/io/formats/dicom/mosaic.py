"""Unpacking Siemens mosaics: DICOM frames in which the slices of an MRI volume lie side by side in a square grid.

The number of slices and the direction in which they run are in the CSA header, a binary list of named fields that
Siemens keeps in a private attribute. The mosaic and that header are laid out as nibabel describes in "Siemens mosaic
format" and "Siemens format DICOM with CSA header".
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
CSA_MAGIC = b"SV10"  # how the header begins, in the only version that is read
CSA_START = struct.Struct("<8xI4x")  # the start of the header, with the number of fields
CSA_FIELD = struct.Struct("<64s12xI4x")  # the start of a field, with its name and its number of items
CSA_ITEM = struct.Struct("<4xI8x")  # the start of an item, with the length of the text that follows
CSA_ALIGNMENT = 4  # bytes; an item's text is padded to a multiple of this

# Warnings for the user, each of which follows the image's name
NOT_UNPACKED = "is a mosaic that does not say how its slices lie, so it is read as stored"
NO_DIRECTION = "is a mosaic that does not say which way its slices run, so a result has no place in space"


def unpack_mosaic(mosaic: Frame, dataset: Any, attributes: Attributes) -> list[Frame]:
    """Return a frame for each slice of a mosaic, or the mosaic itself if its header lacks the layout.

    `dataset` is pydicom's view of the file, and `attributes` are those that were read from it.
    """
    csa = _read_csa_header(dataset)
    count = int(attributes.number("SiemensImagesInMosaic") or csa.number("NumberOfImagesInMosaic"))
    tiles_per_side = math.ceil(math.sqrt(max(count, 1)))
    rows, columns = mosaic.shape
    has_geometry = mosaic.position and mosaic.spacing and mosaic.slice_spacing
    if count < 1 or rows % tiles_per_side or columns % tiles_per_side or not has_geometry:
        return [replace(mosaic, remarks=(NOT_UNPACKED,))]

    # The header gives the position of an imaginary slice that is as large as the whole mosaic, and has the same centre
    # as the first real slice. So the real slice's corner lies further in, by half the difference in size.
    height = rows // tiles_per_side
    width = columns // tiles_per_side
    along_row, down_column = np.reshape(mosaic.orientation, (2, 3))
    first_position = np.array(mosaic.position)
    first_position += down_column * mosaic.spacing[0] * (rows - height) / 2
    first_position += along_row * mosaic.spacing[1] * (columns - width) / 2

    step = mosaic.normal * mosaic.slice_spacing
    direction = csa.numbers("SliceNormalVector", count=3)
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
    """Return the texts of each field's items, by the field's name."""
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
            offset += CSA_ALIGNMENT * math.ceil(length / CSA_ALIGNMENT)
        fields[_decode_c_string(name)] = [item for item in items if item]
    return fields


def _decode_c_string(data: bytes) -> str:
    return data.partition(b"\0")[0].decode("latin-1").strip()
