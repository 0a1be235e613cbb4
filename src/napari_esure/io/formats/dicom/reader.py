"""Listing the images of a DICOM file or folder, and loading one as a stack whose pixels stay on disk.

The frames (planes) of all files are grouped into images by `images.py`, and those of one image are arranged by
`layout.py`. This module adds the pixels, the calibration, and the position in the patient, which a result keeps if it
is written as NIfTI. References such as PS3.3 are to the parts of the DICOM standard.

A stack's `extras` are its further metadata, and its `remarks` are warnings for the user. A key is a slicing of an
array, with an integer or a slice for every axis.
"""

from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path

import numpy as np

from napari_esure.data.array_types import Array, Key, Sliceable
from napari_esure.data.extras import Extras
from napari_esure.data.lazy import stack_lazily
from napari_esure.data.stack import Stack, to_printable
from napari_esure.errors import InputError
from napari_esure.io.common import (
    ANONYMOUS_NAME_KEY,
    Entry,
    Role,
    choose_rescaled_dtype,
    drop_singletons,
    import_optional,
    read_whole,
)
from napari_esure.io.formats.dicom.decoding import StoredFrame, decode_frame
from napari_esure.io.formats.dicom.frames import Frame
from napari_esure.io.formats.dicom.headers import read_frames
from napari_esure.io.formats.dicom.images import group_into_images, tell_apart
from napari_esure.io.formats.dicom.layout import Layout, lay_out
from napari_esure.io.formats.nifti import MICROMETRES_PER_MILLIMETRE, VoxelGrid
from napari_esure.io.limits import check_fits
from napari_esure.io.registry import detect_format

# DICOM's coordinates run to the patient's left, posterior and superior (LPS), and NIfTI's to the right, anterior and
# superior (RAS). This affine matrix converts them.
LPS_TO_RAS = np.diag([-1.0, -1, 1, 1])
MILLISECONDS_PER_SECOND = 1000
NO_RESCALING = (1, 0)  # the slope and intercept that leave the stored values as they are


def list_entries(path: Path) -> list[Entry]:
    """List the images of a file, or of all the DICOM files in a folder, with the largest first."""
    members = sorted(file for file in path.iterdir() if _is_visible_dicom(file)) if path.is_dir() else [path]
    images = group_into_images(frame for file in members for frame in read_frames(file))
    return [
        Entry(
            to_printable(f"{image[0].file.series} {image[0].file.description}"),
            (len(image), *image[0].shape),
            partial(_load, path, image),
            details=to_printable(tell_apart(image, images)),
            role=Role.ALTERNATIVE,  # another series may be a localiser, or the phase
        )
        for image in images
    ]


def are_slices(files: Sequence[Path]) -> bool:
    """Tell whether several of the files are slices of one volume. Radiographs and whole movies each stand alone."""
    import_optional("pydicom")
    frames: list[Frame] = []
    for file in files:
        with suppress(InputError):  # an unreadable file is refused later, when it is opened
            frames += read_frames(file)
    return any(image[0].position and image[0].file is not image[-1].file for image in group_into_images(frames))


def _is_visible_dicom(file: Path) -> bool:
    return not file.name.startswith(".") and detect_format(file) == "dicom"


def _load(path: Path, frames: list[Frame]) -> Stack:
    first = frames[0]
    layout = lay_out(path, frames)
    data = _stack_pixels(layout.volumes)
    # Grey pixels have no last axis S, which holds the samples of a colour pixel.
    all_axes = f"{layout.volume_axis}ZYXS"[: len(data.shape)]
    data, axes = drop_singletons(data, all_axes)
    # The stack is not named after its file, since the name is saved in results and a file may be named after the
    # patient.
    name = f"DICOM {first.file.series}"
    extras: Extras = {
        ANONYMOUS_NAME_KEY: name,
        "inverted": first.file.options["photometric_interpretation"] == "MONOCHROME1",  # zero is white
    }
    if layout.step is not None and first.spacing and "S" not in axes and not first.may_be_mirrored:
        extras["grid"] = _make_nifti_grid(layout, layout.step, axes)
    stack = Stack(
        data,
        axes,
        _calibrate(layout),
        name=name,
        guessed=layout.is_guess,
        extras=extras,
        remarks=tuple(f"{name} {remark}." for remark in _list_remarks(layout, frames)),
        files=tuple(dict.fromkeys([path, *(frame.file.path for frame in frames)])),
    )
    return stack.with_spectral_kinds(
        "diffusion" if axis == "Q" and layout.is_diffusion_series else None for axis in axes
    )


def _calibrate(layout: Layout) -> dict[str, float]:
    """Return the steps in micrometres and seconds. A stack drops those that are 0, and those of axes that it lacks."""
    first = layout.volumes[0][0]
    scale = {axis: size * MICROMETRES_PER_MILLIMETRE for axis, size in zip("YX", first.spacing, strict=False)}
    if layout.step is not None:
        scale["Z"] = float(layout.step @ first.normal) * MICROMETRES_PER_MILLIMETRE
    elif not first.position:
        scale["Z"] = first.slice_spacing * MICROMETRES_PER_MILLIMETRE
    scale["T"] = (first.file.frame_time or 0) / MILLISECONDS_PER_SECOND
    return scale


def _list_remarks(layout: Layout, frames: list[Frame]) -> list[str]:
    remarks = []
    if frames[0].position and layout.step is None:
        remarks.append("has unevenly spaced slices, so a result has no Z step and no place in space")
    if any(frame.file.is_lossy for frame in frames):
        remarks.append("has been through lossy compression, which alters its noise")
    return [*remarks, *frames[0].remarks]


def _make_nifti_grid(layout: Layout, step: Array, axes: str) -> VoxelGrid:
    """Locate the voxels in the patient by PS3.3, equation C.7.6.2.1-1, with a column for the step between slices."""
    first = layout.volumes[0][0]
    along_row, down_column = np.reshape(first.orientation, (2, 3))
    row_spacing, column_spacing = first.spacing
    columns = [along_row * column_spacing, down_column * row_spacing, step, first.position]
    affine = LPS_TO_RAS @ np.vstack([np.column_stack(columns), [0, 0, 0, 1]])
    dims: tuple[int, ...] = (*reversed(first.shape), len(layout.volumes[0]))  # NIfTI lists X first
    if len(layout.volumes) > 1:
        dims += (len(layout.volumes),)
    return VoxelGrid(dims, axes, affine=affine)


def _stack_pixels(volumes: Sequence[Sequence[Frame]]) -> Sliceable:
    """Return the rescaled pixels as a lazy array of (volume, slice, row, column), and then any colour samples."""
    frames = [frame for volume in volumes for frame in volume]
    examples = _decode_examples(frames)
    stored_shape = examples[0].shape
    stored_type = np.result_type(*examples)
    rescalings = {(frame.slope, frame.intercept) for frame in frames} - {NO_RESCALING}
    rescaled_types = {choose_rescaled_dtype(stored_type, slope, intercept) for slope, intercept in rescalings}
    dtype = np.result_type(stored_type, *rescaled_types)
    stored_frames = [
        read_whole(decode_frame, frame.file.path, StoredFrame(frame.file, frame.index), stored_shape, stored_type)
        for frame in frames
    ]
    height, width = frames[0].shape

    def read(number: int, key: Key) -> Array:
        frame = frames[number]
        stored = stored_frames[number]
        if frame.shape != frame.file.frame_shape:  # one slice of a mosaic
            top, left = frame.corner
            block = stored[top : top + height, left : left + width][key]
        else:
            block = stored[key]
        return block * np.float64(frame.slope) + frame.intercept if rescalings else block

    return stack_lazily((len(volumes), len(volumes[0])), (height, width, *stored_shape[2:]), dtype, read)


def _decode_examples(frames: list[Frame]) -> list[Array]:
    """Decode one frame of each stored type, since lookup tables and codecs decide the type of the pixels."""
    by_type = {
        (frame.file.options["bits_allocated"], frame.file.options.get("pixel_representation")): frame
        for frame in frames
    }
    examples = []
    for (bits, _), frame in by_type.items():
        file = frame.file
        shape = (*file.frame_shape, file.options["samples_per_pixel"])
        check_fits(f"Each frame of {file.path.name}", shape, max(bits // 8, 1))
        examples.append(decode_frame(file.path, StoredFrame(file, frame.index)))
    return examples
