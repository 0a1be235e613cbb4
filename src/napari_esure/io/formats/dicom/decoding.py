"""Decoding the pixels of one frame (one plane) of a DICOM file.

A file's transfer syntax is the identifier that says how its pixels are encoded. pydicom decodes most syntaxes, and
imagecodecs decodes those grey JPEGs for which pydicom would need further packages. References such as PS3.6 are to the
parts of the DICOM standard.
"""

from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import numpy as np

from napari_esure.data.array_types import Array
from napari_esure.errors import InputError
from napari_esure.io.common import import_optional
from napari_esure.io.formats.dicom.frames import File

# Transfer syntaxes (PS3.6, table A-1).
JPEG_BASELINE = "1.2.840.10008.1.2.4.50"
JPEG_EXTENDED = "1.2.840.10008.1.2.4.51"
JPEG_LOSSLESS = "1.2.840.10008.1.2.4.57"
JPEG_LOSSLESS_SV1 = "1.2.840.10008.1.2.4.70"
JPEG_LS_LOSSLESS = "1.2.840.10008.1.2.4.80"
JPEG_LS_NEAR_LOSSLESS = "1.2.840.10008.1.2.4.81"
JPEG_2000 = "1.2.840.10008.1.2.4.91"
HTJ2K = "1.2.840.10008.1.2.4.203"

# The values of the attribute Lossy Image Compression
DECLARED_LOSSLESS = "00"
DECLARED_LOSSY = "01"

ALWAYS_LOSSY = (JPEG_BASELINE, JPEG_EXTENDED)
# These can be lossless too, but lossless data are usually stored in a syntax that is only for them.
USUALLY_LOSSY = (JPEG_LS_NEAR_LOSSLESS, JPEG_2000, HTJ2K)
# The function of imagecodecs for each syntax that pydicom cannot decode alone. These functions are used only for grey
# frames, which need no colour transform.
GREY_DECODERS = {
    JPEG_EXTENDED: "jpeg_decode",
    JPEG_LOSSLESS: "jpeg_decode",
    JPEG_LOSSLESS_SV1: "jpeg_decode",
    JPEG_LS_LOSSLESS: "jpegls_decode",
    JPEG_LS_NEAR_LOSSLESS: "jpegls_decode",
}
INSTALL_DECODER = "Install its decoder with: pip install 'pylibjpeg[all]'"


class StoredFrame(NamedTuple):
    """A frame as its file stores it, which for a Siemens mosaic holds many slices.

    Attributes
    ----------
    file : File
        The file that holds it.
    number : int
        Its index among the file's frames.
    """

    file: File
    number: int


def is_lossy(syntax: str, declared: str | None) -> bool:
    """Tell whether a file has lost detail. `declared` is its Lossy Image Compression, which is optional."""
    if declared == DECLARED_LOSSY or syntax in ALWAYS_LOSSY:
        return True
    return syntax in USUALLY_LOSSY and declared != DECLARED_LOSSLESS


def decode_frame(path: Path, frame: StoredFrame) -> Array:
    """Return a frame's pixels as (rows, columns), or as (rows, columns, 3) in RGB.

    Any lookup table of the file is applied, but not its slope and intercept.
    """
    file = frame.file
    with path.open("rb") as stream:
        stream.seek(file.offset)
        if file.syntax in GREY_DECODERS and file.options["samples_per_pixel"] == 1:
            pixels = _decode_grey_jpeg(stream, frame)
        else:
            pixels = _decode_with_pydicom(stream, frame)
    if file.has_table:
        pixels = _apply_table(pixels, path)
    return np.asarray(pixels, pixels.dtype.newbyteorder("="))


def _decode_grey_jpeg(stream: BinaryIO, frame: StoredFrame) -> Array:
    file = frame.file
    options = file.options
    encoded = import_optional("pydicom").encaps.get_frame(
        stream,
        frame.number,
        number_of_frames=options["number_of_frames"],
        extended_offsets=options.get("extended_offsets"),
    )
    decode = getattr(import_optional("imagecodecs"), GREY_DECODERS[file.syntax])
    decoded = decode(encoded)
    if decoded.shape != file.frame_shape or 8 * decoded.itemsize > options["bits_allocated"]:
        raise InputError(f"{file.path} is damaged: its JPEG data are not of the size that its header gives.")
    # JPEG has no sign. Shifting the highest stored bit to the top and back extends the sign of a signed value.
    kind = "i" if options["pixel_representation"] else "u"
    unused_bits = options["bits_allocated"] - options["bits_stored"]
    pixels = decoded.astype(f"{kind}{options['bits_allocated'] // 8}")
    return np.asarray(pixels << unused_bits >> unused_bits)


def _decode_with_pydicom(stream: BinaryIO, frame: StoredFrame) -> Array:
    file = frame.file
    decoder = import_optional("pydicom").pixels.get_decoder(file.syntax)
    if not decoder.is_available:
        raise InputError(f"{file.path} is in {file.syntax.name}. {INSTALL_DECODER}")
    try:
        pixels, _ = decoder.as_array(stream, index=frame.number, **file.options)
    except RuntimeError as error:
        # Every installed decoder has failed. That need not mean damage: Pillow, for one, decodes colour only at 8 bits.
        if "pylibjpeg" in decoder.available_plugins or not file.syntax.is_compressed:
            raise
        problem = f"{file.path} is cut short, damaged, or in a form of {file.syntax.name} that needs another decoder."
        raise InputError(f"{problem} {INSTALL_DECODER}") from error
    return np.asarray(pixels)


def _apply_table(pixels: Array, path: Path) -> Any:
    """Look the pixels up in the file's colour palette, or in its table of physical values (the modality LUT)."""
    pydicom = import_optional("pydicom")
    dataset = pydicom.dcmread(path, stop_before_pixels=True)
    if dataset.PhotometricInterpretation == "PALETTE COLOR":
        return pydicom.pixels.apply_color_lut(pixels, dataset)
    return pydicom.pixels.apply_modality_lut(pixels, dataset)
