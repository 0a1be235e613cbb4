"""Opening a file or a folder as a `Stack`, an array with named axes and calibration.

In most formats the pixels are read later, and only where they are needed. Opening reads the headers, and a few windows
of any alpha channel (`data/alpha.py`). A file is left to its format's module (`registry.py`), which lists the images in
it. A folder is either DICOM, whose headers say how its files belong together, or a series of numbered files, whose
names say so (`series.py`).
"""

import functools
import math
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from os import PathLike
from pathlib import Path

from napari_esure.data.acquisition import with_joined_acquisition
from napari_esure.data.alpha import with_true_alpha
from napari_esure.data.lazy import keep_shared_spectral_axis, stack_lazily
from napari_esure.data.stack import Stack
from napari_esure.errors import InputError, describe_error
from napari_esure.io import registry, series
from napari_esure.io.common import ANONYMOUS_NAME_KEY, Entry
from napari_esure.io.limits import check_claim
from napari_esure.io.positions import Position, Selection, make_listing_token, select_positions

MAX_CACHED_LISTINGS = 8  # files whose lists of images are kept; a batch works on only a few files at a time

_LISTING_LOCK = threading.Lock()  # so that several threads do not each list the same plate


def open_stack(path: str | PathLike[str], *, axes: str | None = None, image: str | int | None = None) -> Stack:
    """Open an image file, or a folder of numbered files or of DICOM as one stack.

    In most formats only the header is read now, so the file must stay as it is while the stack is in use.

    Parameters
    ----------
    path : path
        The file or the folder.
    axes : str, optional
        Overrides the file's axes, as in ``"TZCYX"``. The letter I names an axis of length 2 that holds the real and the
        imaginary part. The stack is then complex, and no longer has that axis.
    image : str or int, optional
        The name or number of an image, in a file that holds several. The default is the first. If the file is one of a
        set, as in OME-TIFF, it is the first image that has pixels in this file.

    Returns
    -------
    stack : Stack
        The image, with its axes and calibration.

    Examples
    --------
    >>> import numpy as np, tempfile
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     for t in range(3):
    ...         np.save(f"{folder}/cell_t{t}.npy", np.ones((8, 8)))
    ...     open_stack(folder).axes
    'TYX'
    """
    return open_image(Path(path), image, axes)


def open_image(path: Path, image: Position | str | int | None, axes: str | None = None) -> Stack:
    """Do as `open_stack` does, for an image that may also be one of those from `list_positions`."""
    path = path.absolute()  # pixels are read later, perhaps from another working folder
    if not path.exists():
        raise InputError(f"{path} does not exist.")
    stack = _open_folder(path, image) if is_folder(path) else _open_file(path, image)
    # Unless the user named the axes, a supposed alpha channel that holds noise is relabelled as data.
    return stack.with_axes(axes) if axes else with_true_alpha(stack)


def list_positions(path: Path, *, was_asked: bool, whole_set: bool) -> Selection:
    """List the positions of a file, or of a folder that is read as one stack.

    Parameters
    ----------
    path : Path
        The file or the folder.
    was_asked : bool
        Whether the user asked for all images, so that those count too which may not be positions.
    whole_set : bool
        Whether a file of a set, as in OME-TIFF, stands for all its images, and not only for those with pixels in it.
    """
    path = path.absolute()
    if not path.exists():
        raise InputError(f"{path} does not exist.")
    format_name = registry.detect_format(path)
    if is_folder(path):
        files = list_image_files(path)
        if not _select_dicom(files):
            series_files, _ = series.find_series(path, files)
            return list_positions(series_files[0], was_asked=was_asked, whole_set=True)
        format_name = "dicom"

    listing = make_listing_token()
    entries = _list_entries(path, format_name, listing)
    if format_name == "dicom":  # the description of a series may name the patient, so it stays out of results
        entries = [replace(entry, name="") for entry in entries]
    selection = select_positions(entries, _choose_entry(entries, None, path), listing, was_asked=was_asked)
    own_positions = [position for position in selection.positions if entries[position.number].in_this_file]
    return selection if whole_set or not own_positions else selection._replace(positions=own_positions)


@contextmanager
def _explain_errors(path: Path) -> Iterator[None]:
    try:
        yield
    except InputError:
        raise
    except Exception as error:  # each format's library has errors of its own
        raise InputError(f"{path} cannot be read: {describe_error(error)}.") from error


def _list_entries(path: Path, format_name: str | None, listing: str | None) -> list[Entry]:
    """List a file's images. With the token of a `listing`, the list is kept for the other positions of that listing."""
    if format_name is None:
        readable = ", ".join(suffixes[0] for suffixes in registry.SUFFIXES.values())
        raise InputError(f"{path} is not in a format that can be read ({readable}).")
    with _explain_errors(path):
        status = path.stat()
        if status.st_size == 0 and path.is_file():
            raise InputError(f"{path} is empty.")
        if listing is None:
            return _read_entries(path, format_name)
        with _LISTING_LOCK:
            return _read_entries_once(path, format_name, listing, status.st_mtime_ns)


def _read_entries(path: Path, format_name: str) -> list[Entry]:
    entries: list[Entry] = registry.import_format(format_name).list_entries(path)
    return entries


@functools.lru_cache(MAX_CACHED_LISTINGS)
def _read_entries_once(path: Path, format_name: str, listing: str, modified_ns: int) -> list[Entry]:
    """List a file's images. The last two arguments only make another run, or a rewritten file, miss the cache."""
    return _read_entries(path, format_name)


def _open_file(path: Path, image: Position | str | int | None, format_name: str | None = None) -> Stack:
    """Open one image of a file, and check its size. The format is detected unless `format_name` is given."""
    listing = image.listing if isinstance(image, Position) else None
    entries = _list_entries(path, format_name or registry.detect_format(path), listing)
    with _explain_errors(path):
        stack = _choose_entry(entries, image, path).load()
    # The user is told of the other images only if none was asked for.
    images = _describe_entries(entries) if len(entries) > 1 and image is None else ()
    stack = replace(stack, images=images, files=stack.files or (path,))
    if isinstance(image, Position) and ANONYMOUS_NAME_KEY not in stack.extras:
        stack = replace(stack, name=f"{stack.name} [{image.name}]")
    plane_count = math.prod(stack.shape) // (stack.size("Y") * stack.size("X"))
    chunk_count = getattr(stack.data, "nchunks", 1)  # as a Zarr array has
    # A damaged header may claim far more pixels, planes or chunks than its files could hold. That is refused here.
    check_claim(stack.files, stack.shape, stack.dtype.itemsize, max(plane_count, chunk_count))
    return stack


def _describe_entries(entries: list[Entry]) -> tuple[str, ...]:
    descriptions = []
    for number, entry in enumerate(entries):
        parts = [f"{number}:", entry.name, str(entry.shape), entry.details]
        descriptions.append(" ".join(part for part in parts if part))
    return tuple(descriptions)


def _choose_entry(entries: list[Entry], image: Position | str | int | None, path: Path) -> Entry:
    """Return the entry with the given name or number, or by default the first whose pixels are in this file."""
    if not entries:
        raise InputError(f"{path} holds no image.")
    if image is None:
        return next((entry for entry in entries if entry.in_this_file), entries[0])
    if isinstance(image, Position):
        if image.number >= len(entries):
            raise InputError(f"{path} lacks the image {image.name}.")
        return entries[image.number]
    by_number = {str(number): entry for number, entry in enumerate(entries)}
    by_name = {entry.name: entry for entry in reversed(entries)}  # reversed, so that the first of a name wins
    choices = by_number | by_name
    wanted = str(image).lstrip("/")  # a path within HDF5 may be written with a leading slash
    if wanted not in choices:
        raise InputError(f"{path} has no image {image!r}. It holds {'; '.join(_describe_entries(entries))}.")
    return choices[wanted]


def is_folder(path: Path) -> bool:
    """Tell whether the path is a folder of files. A Zarr folder counts as one file."""
    return path.is_dir() and not registry.is_zarr(path)


def find_image_files(folder: Path) -> list[Path]:
    """List a folder's image files, with "t2" before "t10". Hidden files and unknown formats are left out."""
    files = [
        path
        for path in folder.iterdir()
        if not path.name.startswith(".") and not is_folder(path) and registry.detect_format(path)
    ]
    return sorted(files, key=series.to_natural_key)


def list_image_files(folder: Path) -> list[Path]:
    """Do as `find_image_files` does, but raise an InputError if there are none."""
    files = find_image_files(folder)
    if not files:
        raise InputError(f"{folder} holds no image files.")
    return files


def _select_dicom(files: list[Path]) -> list[Path]:
    """Return the DICOM files if they are the majority, and otherwise none.

    A majority is enough, since a folder of DICOM may also hold an earlier result or a preview.
    """
    dicom_files = [file for file in files if registry.detect_format(file) == "dicom"]
    return dicom_files if len(dicom_files) > len(files) / 2 else []


def is_one_image(folder: Path) -> bool:
    """Tell whether a folder must be opened as a whole, and not as a batch of separate files.

    That is so only for the slices of a DICOM volume, which make no sense one by one, even if the folder holds several
    volumes. Other numbered files can be stacked too, but each is an image in itself.
    """
    files = _select_dicom(find_image_files(folder))
    return bool(files) and registry.import_format("dicom").are_slices(files)


def _open_folder(folder: Path, image: Position | str | int | None) -> Stack:
    files = list_image_files(folder)
    dicom_files = set(_select_dicom(files))
    if not dicom_files:
        return _open_series(folder, files, image)
    stack = _open_file(folder, image, format_name="dicom")  # this format's module takes a folder too
    remarks = [f"{file.name} is not DICOM, so it is left out." for file in files if file not in dicom_files]
    return replace(stack, remarks=(*stack.remarks, *remarks))


def _open_series(folder: Path, files: list[Path], image: Position | str | int | None) -> Stack:
    """Open the numbered files of a folder, and stack them along the axes that their names give."""
    files, left_out_remarks = series.find_series(folder, files)
    # A set of OME-TIFF files may hold several separate images, which must not be stacked.
    listing = image.listing if isinstance(image, Position) else None
    entries = _list_entries(files[0], registry.detect_format(files[0]), listing)
    if not all(entry.in_this_file for entry in entries):
        return _open_file(files[0], image)
    stacks, members = _open_members(files, image)
    first = keep_shared_spectral_axis(stacks)
    if len(stacks) == 1 or (first.images and len(first.files) > 1):
        # `left_out_remarks` are not passed on. They go by names alone, and a set may well read an unnumbered file.
        return first
    for stack in stacks:
        if (stack.shape, stack.dtype) != (first.shape, first.dtype):
            raise InputError(
                f"{stack.name} is {stack.shape} of {stack.dtype}, but {first.name} is {first.shape} of {first.dtype}."
            )
    series_axes, series_shape, gap_remarks = series.lay_out([stack.files[0] for stack in stacks], first.axes)
    data = stack_lazily(series_shape, first.shape, first.dtype, lambda number, key: stacks[number].read(key))
    joined = replace(first, data=data, axes=series_axes + first.axes, guessed=True, files=(folder, *members))
    joined = with_joined_acquisition(joined, stacks, series_axes, series_shape)
    # Like the rest of the metadata, the reader's remarks are those on the first file alone.
    return replace(joined, name=folder.resolve().name, remarks=(*first.remarks, *left_out_remarks, *gap_remarks))


def _open_members(files: list[Path], image: Position | str | int | None) -> tuple[list[Stack], list[Path]]:
    """Open each file, and return the stacks and all the files that they read.

    An OME-TIFF may be a set of files that knows its own layout. Opening any of those files gives the whole set, so the
    others are skipped.
    """
    stacks = []
    members: dict[Path, None] = {}  # a set that keeps its order
    for file in files:
        if file.resolve() not in members:
            stack = _open_file(file, image)
            stacks.append(stack)
            members |= dict.fromkeys(member.resolve() for member in stack.files)
    return stacks, list(members)
