"""Reading the header of a DICOM file, and describing each of its frames (planes) without decoding any.

A classic file has one set of attributes, and usually one frame. An enhanced file has many frames, and keeps their
attributes in functional groups: one set that all frames share, and one for each frame. A `dataset` is pydicom's view of
a file. References such as PS3.3 are to the parts of the DICOM standard.
"""

import functools
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from napari_esure.errors import InputError, describe_error
from napari_esure.io.binary import check_length
from napari_esure.io.common import import_optional
from napari_esure.io.formats.dicom.acquisition import Acquisition
from napari_esure.io.formats.dicom.attributes import FRAME_TIME, IMAGE_KIND, RESCALING, Attributes
from napari_esure.io.formats.dicom.decoding import is_lossy
from napari_esure.io.formats.dicom.frames import File, Frame
from napari_esure.io.formats.dicom.mosaic import unpack_mosaic
from napari_esure.io.limits import check_claim

PIXEL_KEYWORDS = ("PixelData", "FloatPixelData", "DoubleFloatPixelData")  # an image has one of these attributes
# pydicom does not read a value of more bytes than this, such as the pixels, until that value is asked for.
MAX_EAGER_BYTES = 4096
# The number of files whose headers stay in memory, at a few kB each. They are kept because a run opens its input
# several times.
MAX_CACHED_FILES = 2**14

# Geometry outside these bounds is a placeholder or damage, and counts as absent.
MIN_SPACING = 1e-9  # millimetres; far below the size of an atom
MAX_LENGTH = 1e9  # millimetres, for a spacing or a coordinate; its square must fit NIfTI's single precision
# The directions of a row and of a column should be perpendicular unit vectors. These limits are loose, and only a
# judgement: they reject placeholders such as zeros, and tighter ones could reject rounded values.
MIN_CROSS_PRODUCT = 0.5  # the length of their cross product, which should be 1
MAX_DIRECTION_COSINE = 1.5  # any one of their components, which should be at most 1


def read_frames(path: Path) -> tuple[Frame, ...]:
    """Return the frames of a file. A file without pixels, such as a report, a plan or an index, has none."""
    status = path.stat()
    try:
        return _read_frames(path, status.st_mtime_ns, status.st_size)
    except InputError:
        raise
    except Exception as error:
        # pydicom raises many kinds of error, and the message must say which file of a folder is at fault.
        raise InputError(f"{path} is cut short, damaged or not DICOM: {describe_error(error)}.") from error


@functools.lru_cache(MAX_CACHED_FILES)
def _read_frames(path: Path, modified_ns: int, size: int) -> tuple[Frame, ...]:
    """Read the header. The file's time and size are arguments only so that a rewritten file misses the cache."""
    pydicom = import_optional("pydicom")
    meta = pydicom.filereader.read_file_meta_info(path)
    if meta.TransferSyntaxUID == pydicom.uid.DeflatedExplicitVRLittleEndian:  # its size is unknown until it is unpacked
        raise InputError(f"{path} is deflated as a whole, which cannot be read. Save it uncompressed.")
    dataset = pydicom.dcmread(path, defer_size=MAX_EAGER_BYTES)
    pixel_keyword = next((keyword for keyword in PIXEL_KEYWORDS if keyword in dataset), None)
    if pixel_keyword is None:
        storage_class = pydicom.uid.UID(meta.get("MediaStorageSOPClassUID") or "").name
        if "BitsAllocated" in dataset or "Image Storage" in storage_class:
            raise InputError(f"{path} is cut short: it lacks its pixels.")
        return ()

    attributes = Attributes.from_dataset(dataset)
    if shared := dataset.get("SharedFunctionalGroupsSequence"):
        attributes = attributes.overridden_by(Attributes.from_dataset(shared[0]))
    file = _describe_file(path, dataset, pixel_keyword, attributes)
    if dataset.get("PerFrameFunctionalGroupsSequence"):
        return tuple(_describe_enhanced_frames(file, dataset, attributes))
    return tuple(_describe_classic_frames(file, dataset, attributes))


def _describe_enhanced_frames(file: File, dataset: Any, shared: Attributes) -> list[Frame]:
    groups = dataset.PerFrameFunctionalGroupsSequence
    count = file.options["number_of_frames"]
    if len(groups) != count:
        raise InputError(f"{file.path} is damaged: it describes {len(groups)} frames, and holds {count}.")
    # Each dimension of the file, such as slice or time, points to the attribute that varies along it.
    keyword_for_tag = import_optional("pydicom").datadict.keyword_for_tag
    pointers = (item.get("DimensionIndexPointer") for item in dataset.get("DimensionIndexSequence") or ())
    dimensions = tuple(keyword_for_tag(pointer or 0) for pointer in pointers)
    return [
        _describe_frame(file, index, shared.overridden_by(Attributes.from_dataset(group)), dimensions)
        for index, group in enumerate(groups)
    ]


def _describe_classic_frames(file: File, dataset: Any, attributes: Attributes) -> list[Frame]:
    first = _describe_frame(file, 0, attributes)
    count = file.options["number_of_frames"]
    if count == 1:
        if "MOSAIC" in attributes.words("ImageType"):
            return unpack_mosaic(first, dataset, attributes)
        return [first]

    # Of the classic files with several frames, only a radiotherapy dose grid gives each a position.
    offsets = attributes.numbers("GridFrameOffsetVector", count)
    if not (offsets and first.position):
        return [replace(first, index=index, position=()) for index in range(count)]
    # A dose grid's offsets count either from its first frame or from the patient's origin (PS3.3 C.8.8.3.2).
    # Subtracting the first offset suits both.
    positions = np.outer(np.subtract(offsets, offsets[0]), first.normal) + first.position
    return [replace(first, index=index, position=tuple(position)) for index, position in enumerate(positions.tolist())]


def _describe_file(path: Path, dataset: Any, pixel_keyword: str, attributes: Attributes) -> File:
    """Describe what a file's frames share, or raise an InputError if its pixels cannot be read."""
    utils = import_optional("pydicom").pixels.utils
    element = dataset.get_item(pixel_keyword, keep_deferred=True)
    syntax = dataset.file_meta.TransferSyntaxUID
    options = utils.as_pixel_options(dataset, pixel_keyword=pixel_keyword, pixel_vr=element.VR)
    count = options["number_of_frames"]
    shape = (count, dataset.Rows, dataset.Columns, dataset.SamplesPerPixel)
    itemsize = max(dataset.BitsAllocated // 8, 1)
    # Refuse a header that claims far more pixels or frames than the file could hold.
    check_claim([path], shape, itemsize, count)
    if not syntax.is_encapsulated:  # the pixels are not compressed, so their length is known
        needed = utils.get_expected_length(dataset)
        check_length(path, element.value_tell + needed)
        if element.length < needed:
            raise InputError(f"{path} is cut short: it has {element.length} bytes of pixels, of {needed}.")
    if "TotalPixelMatrixRows" in dataset and count > 1:
        raise InputError(f"{path} holds the tiles of a whole slide, which cannot be read. Convert it to OME-Zarr.")
    is_movie = any(keyword in dataset for keyword in FRAME_TIME)
    return File(
        path,
        uid=str(dataset.get("SOPInstanceUID")),
        syntax=syntax,
        offset=element.value_tell,
        options=options,
        series=f"series {dataset.get('SeriesNumber') or ''}".strip(),
        description=str(dataset.get("SeriesDescription") or ""),
        number=int(attributes.number("InstanceNumber")) if attributes.numbers("InstanceNumber") else None,
        frame_time=attributes.number("FrameTime") if is_movie else None,
        has_table=bool(dataset.get("ModalityLUTSequence")) or dataset.PhotometricInterpretation == "PALETTE COLOR",
        is_lossy=is_lossy(syntax, dataset.get("LossyImageCompression")),
    )


def _describe_frame(file: File, index: int, attributes: Attributes, dimensions: tuple[str, ...] = ()) -> Frame:
    """Describe one frame. Geometry that is absent or implausible is left empty.

    `dimensions` is given only for an enhanced file, and names the attribute that varies along each of its dimensions.
    """
    orientation = attributes.numbers("ImageOrientationPatient", count=6)
    position = attributes.numbers("ImagePositionPatient", count=3)
    if not _is_valid_orientation(orientation) or any(abs(coordinate) > MAX_LENGTH for coordinate in position):
        position = ()
    spacing = attributes.numbers("PixelSpacing", count=2)
    # A negative spacing only says which way the slices run.
    slice_spacing = abs(attributes.number("SpacingBetweenSlices"))
    slope, intercept = _read_rescaling(file, attributes)
    return Frame(
        file,
        index,
        shape=file.frame_shape,
        kind=tuple(map(attributes.text, IMAGE_KIND)),
        acquisition=Acquisition.from_attributes(attributes, dimensions),
        position=position,
        orientation=orientation,
        spacing=spacing if all(map(_is_valid_spacing, spacing)) else (),
        slice_spacing=slice_spacing if _is_valid_spacing(slice_spacing) else 0.0,
        slope=slope,
        intercept=intercept,
    )


def _is_valid_orientation(orientation: tuple[float, ...]) -> bool:
    if not orientation or max(map(abs, orientation)) > MAX_DIRECTION_COSINE:
        return False
    return bool(np.linalg.norm(np.cross(orientation[:3], orientation[3:])) >= MIN_CROSS_PRODUCT)


def _is_valid_spacing(length: float) -> bool:
    return MIN_SPACING <= length <= MAX_LENGTH


def _read_rescaling(file: File, attributes: Attributes) -> tuple[float, float]:
    """Return the slope and intercept that turn stored values into physical ones."""
    if file.has_table:  # a lookup table does that instead
        return 1.0, 0.0
    for name in RESCALING:
        if attributes.text(name) and not attributes.numbers(name):
            raise InputError(f"{file.path} is damaged: its {name} is not a number, so its values are unknown.")
    slope = attributes.number("RescaleSlope") or attributes.number("DoseGridScaling") or 1.0
    return slope, attributes.number("RescaleIntercept")
