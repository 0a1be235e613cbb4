"""Opening files and folders. Pixels are read later, and only where they are needed."""

import math
from dataclasses import replace
from os import PathLike
from pathlib import Path

from napari_esure.data.acquisition import with_joined_acquisition
from napari_esure.data.alpha import with_true_alpha
from napari_esure.data.lazy import stack_lazily
from napari_esure.data.stack import Stack
from napari_esure.errors import InputError, cause
from napari_esure.io import registry, series
from napari_esure.io.common import Entry
from napari_esure.io.limits import check_claim


def open_stack(path: str | PathLike[str], *, axes: str | None = None, image: str | int | None = None) -> Stack:
    """Open an image file, or a folder of numbered files or of DICOM as one stack.

    In most formats only the header is read now, so the file must stay as it is while the stack is in use.

    Parameters
    ----------
    path : path
    axes : str, optional
        Overrides the file's axes, as in ``"TZCYX"``. I names an axis that holds the two parts of complex values.
    image : str or int, optional
        The name or number of an image, in a file that holds several. The default is the first.

    Returns
    -------
    stack : Stack

    Examples
    --------
    >>> import numpy as np, tempfile
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     for t in range(3):
    ...         np.save(f"{folder}/cell_t{t}.npy", np.ones((8, 8)))
    ...     open_stack(folder).axes
    'TYX'
    """
    path = Path(path).absolute()  # pixels are read later, perhaps from another working folder
    if not path.exists():
        raise InputError(f"{path} does not exist.")
    stack = _folder(path, image) if is_folder(path) else _file(path, image)
    return stack.with_axes(axes) if axes else with_true_alpha(stack)


def _file(path: Path, image: str | int | None, name: str | None = None) -> Stack:
    if (name := name or registry.format_of(path)) is None:
        known = ", ".join(suffixes[0] for suffixes in registry.SUFFIXES.values())
        raise InputError(f"{path} is not in a format that can be read ({known}).")
    try:
        if path.stat().st_size == 0 and path.is_file():
            raise InputError(f"{path} is empty.")
        entries: list[Entry] = registry.module(name).entries(path)
        listed = tuple(_describe(number, entry) for number, entry in enumerate(entries))
        stack = _chosen(entries, image, path, listed).load()
    except InputError:
        raise
    except Exception as error:  # each format's library has errors of its own
        raise InputError(f"{path} cannot be read: {cause(error)}.") from error
    others = listed if len(entries) > 1 and image is None else ()
    stack = replace(stack, images=others, files=stack.files or (path,))
    planes = math.prod(stack.shape) // (stack.size("Y") * stack.size("X"))
    check_claim(stack.files, stack.shape, stack.dtype.itemsize, max(planes, getattr(stack.data, "nchunks", 1)))
    return stack


def _describe(number: int, entry: Entry) -> str:
    return " ".join(filter(None, [f"{number}:", entry.name, str(entry.shape), entry.details]))


def _chosen(entries: list[Entry], image: str | int | None, path: Path, listed: tuple[str, ...]) -> Entry:
    if not entries:
        raise InputError(f"{path} holds no image.")
    if image is None:
        return next((entry for entry in entries if entry.in_this_file), entries[0])
    by_name = {str(number): entry for number, entry in enumerate(entries)} | {e.name: e for e in reversed(entries)}
    if (wanted := str(image).lstrip("/")) not in by_name:
        raise InputError(f"{path} has no image {image!r}. It holds {'; '.join(listed)}.")
    return by_name[wanted]


def is_folder(path: Path) -> bool:
    return path.is_dir() and not registry.is_zarr(path)


def image_files(folder: Path) -> list[Path]:
    """In natural order, without hidden and stray files."""
    files = [p for p in folder.iterdir() if not p.name.startswith(".") and not is_folder(p) and registry.format_of(p)]
    if not files:
        raise InputError(f"{folder} holds no image files.")
    return sorted(files, key=series.natural)


def _dicom_among(files: list[Path]) -> list[Path]:
    """None unless they are most of the files; a result or a preview may lie beside them."""
    found = [file for file in files if registry.format_of(file) == "dicom"]
    return found if 2 * len(found) > len(files) else []


def is_one_image(folder: Path) -> bool:
    """Whether its files are the slices of a DICOM volume, which make no sense one by one."""
    files = _dicom_among(image_files(folder))
    return bool(files) and registry.module("dicom").are_slices(files)


def _folder(folder: Path, image: str | int | None) -> Stack:
    if not (dicom := set(_dicom_among(files := image_files(folder)))):
        return _series(folder, files, image)
    stack = _file(folder, image, "dicom")
    remarks = (f"{file.name} is not DICOM, so it is left out." for file in files if file not in dicom)
    return replace(stack, remarks=(*stack.remarks, *remarks))


def _series(folder: Path, files: list[Path], image: str | int | None) -> Stack:
    files, remarks = series.numbered(folder, files)
    stacks: list[Stack] = []
    members: dict[Path, None] = {}
    for file in files:
        if file.resolve() not in members:  # an OME set knows its own layout, and counts once
            stacks.append(_file(file, image))
            members |= dict.fromkeys(member.resolve() for member in stacks[-1].files)
    first = stacks[0]
    if len(stacks) == 1 or (first.images and len(first.files) > 1):  # the other files of the set are other images
        return first
    for stack in stacks:
        if (stack.shape, stack.dtype) != (first.shape, first.dtype):
            raise InputError(
                f"{stack.name} is {stack.shape} of {stack.dtype}, but {first.name} is {first.shape} of {first.dtype}."
            )
    axes, lead, gaps = series.layout([stack.files[0] for stack in stacks], first.axes)
    data = stack_lazily(lead, first.shape, first.dtype, lambda number, key: stacks[number].read(key))
    whole = replace(first, data=data, axes=axes + first.axes, guessed=True, files=(folder, *members))
    whole = with_joined_acquisition(whole, stacks, axes, lead)
    return replace(whole, name=folder.resolve().name, remarks=(*first.remarks, *remarks, *gaps))
