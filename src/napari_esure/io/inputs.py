"""Turning whatever a user passes as an image into a `Stack`, an array with named axes and calibration.

An image may be a path, a stack, a torch tensor, or an array of NumPy, xarray, Dask or the like. A companion is an image
that goes with the main one pixel for pixel, such as a second exposure. This module also crops a stack to a region, and
words the notices that tell the user how it was read.
"""

from dataclasses import replace
from os import PathLike
from typing import Any, TypeAlias

import numpy as np

from napari_esure.data.alpha import with_true_alpha
from napari_esure.data.array_types import Array, Key, Sliceable
from napari_esure.data.axes import guess_axes
from napari_esure.data.backing import find_backing_files
from napari_esure.data.lazy import transpose_lazily
from napari_esure.data.lazy_array import LazyArray
from napari_esure.data.stack import Stack
from napari_esure.errors import InputError
from napari_esure.events import Notice, Task
from napari_esure.io.fill_values import with_fill_values
from napari_esure.io.reading import open_stack

Image: TypeAlias = Sliceable | Stack | str | PathLike[str]
Region: TypeAlias = tuple[int, int, int, int]  # rows y0:y1 and columns x0:x1

MAX_LISTED_IMAGES = 12  # of a file's images, in a notice; a longer list is cut short to stay readable


def as_stack(image: Any, axes: str | None = None) -> Stack:
    """Return any kind of image as a stack, without reading its pixels if they are on disk.

    `axes` overrides the image's own axes. If it is None and the image names no axes, they are guessed from the shape.
    """
    if isinstance(image, Stack):
        return image.with_axes(axes)
    if isinstance(image, str | PathLike):
        return open_stack(image, axes=axes)
    files = find_backing_files(image)  # those of a memory map or the like, which a result must not replace
    if hasattr(image, "requires_grad"):  # a torch tensor
        image = _to_cpu_tensor(image)
    if isinstance(image, np.ma.MaskedArray):
        image = np.where(np.ma.getmaskarray(image), np.float32("nan"), image.data)
    if isinstance(image, list | tuple) and len({np.shape(part) for part in image}) > 1:
        raise InputError("These images differ in size. Train on the list, and apply the model to each.")
    has_numpy_dtype = isinstance(getattr(image, "dtype", None), np.dtype)
    data = image if has_numpy_dtype else np.asarray(image)
    dimension_names = image.dims if hasattr(image, "coords") else None  # as in xarray
    stack = Stack.from_array(data, axes, dimension_names, derived_from=files)
    stack = with_fill_values(stack, getattr(image, "attrs", {}))
    # Unless the user named the axes, a supposed alpha channel that holds noise is relabelled as data.
    return stack if axes else with_true_alpha(stack)


def _to_cpu_tensor(tensor: Any) -> Any:
    """Return a tensor that NumPy can convert. Floats of under 32 bits are widened, since NumPy lacks bfloat16."""
    tensor = tensor.detach().cpu()
    if tensor.is_floating_point() and tensor.itemsize < np.dtype(np.float32).itemsize:
        return tensor.float()
    return tensor


def as_stack_beside(image: Any, like: Stack) -> Stack:
    """Return an image as a stack, with its real and imaginary parts joined in the same way as those of `like`.

    `like` is the main image, which this one goes with. If it is complex, it may have been stored with its two parts
    along an axis that the user named I. An axis of length 2 at the same position in `image` is then named I too, which
    makes the returned stack complex.
    """
    stack = as_stack(image)
    parts_axis = like.extras.get("parts_axis", 0)  # a negative index, so 0 means that there was no such axis
    if not parts_axis or stack.dtype.kind == "c" or stack.shape == like.shape:
        return stack
    has_room_for_parts = len(stack.shape) > 2 and len(stack.shape) >= -parts_axis
    if not has_room_for_parts or stack.shape[parts_axis] != 2:
        return stack

    position = len(stack.shape) + parts_axis
    other_axes = stack.axes[:position] + stack.axes[position + 1 :]
    is_guess = stack.axes[position] in "YX" or stack.guessed
    if is_guess:  # guess again, now that the axis of the parts is known
        other_axes = guess_axes(stack.shape[:position] + stack.shape[position + 1 :])
    return replace(stack, axes=other_axes[:position] + "I" + other_axes[position:], guessed=is_guess)


def as_companion(image: Any, like: Stack, role: str) -> Stack | None:
    """Return a second exposure or a reference as a stack with the shape and axes of `like`, or None for no image.

    `like` is the main image. An image that has the same axes in another order is transposed. An image that does not fit
    raises an InputError, whose message names it by its `role`, such as "second exposure".
    """
    if image is None:
        return None
    stack = as_stack_beside(image, like)
    # The samples of a colour pixel (S) match channels (C).
    own_axes = stack.axes.replace("S", "C")
    wanted_axes = like.axes.replace("S", "C")
    has_same_axes = sorted(own_axes) == sorted(wanted_axes) and len(set(own_axes)) == len(own_axes)
    # Axes that were only guessed are no reason to transpose an image that fits already.
    may_transpose = stack.shape != like.shape or not (stack.guessed or like.guessed)
    if has_same_axes and may_transpose:
        transposed = transpose_lazily(stack, [own_axes.index(axis) for axis in wanted_axes])
        if transposed.shape == like.shape:
            stack = transposed
    if stack.shape != like.shape:
        raise InputError(f"The {role} has shape {stack.shape}, but {like.name} has {like.shape}.")
    return stack.with_axes(like.axes)


def has_region(stack: Stack, region: Region) -> bool:
    """Tell whether a region has pixels, and lies within the stack's planes."""
    top, bottom, left, right = region
    return 0 <= top < bottom <= stack.size("Y") and 0 <= left < right <= stack.size("X")


def crop_region(stack: Stack, top: int, bottom: int, left: int, right: int) -> Stack:
    """Return the rows ``top:bottom`` and the columns ``left:right`` of every plane, without reading them."""
    if not has_region(stack, (top, bottom, left, right)):
        raise InputError(
            f"The region {top}:{bottom}, {left}:{right} is not within {stack.size('Y')} × {stack.size('X')} pixels."
        )
    cropped = {"Y": range(top, bottom), "X": range(left, right)}
    kept_ranges = [cropped.get(axis, range(size)) for axis, size in zip(stack.axes, stack.shape, strict=True)]

    def read(key: Key) -> Array:
        uncropped_key: list[int | slice] = []
        for kept, part in zip(kept_ranges, key, strict=True):
            chosen = kept[part]
            if isinstance(chosen, int):
                uncropped_key.append(chosen)
            else:
                uncropped_key.append(slice(chosen.start, chosen.stop, chosen.step))
        return stack.read(tuple(uncropped_key))

    return replace(stack, data=LazyArray(tuple(map(len, kept_ranges)), stack.dtype, read))


def announce_reading(stack: Stack) -> Task[None]:
    """Yield what the user should know of how a stack was read: guessed axes, the reader's remarks, unused images."""
    if stack.guessed and len(stack.shape) > 2:
        yield Notice(
            f"{stack.name} does not name its axes; they are taken as {stack.axes}. Set the axes to correct that."
        )
    for remark in stack.remarks:
        yield Notice(remark, warning=True)
    if stack.images:
        listed = "; ".join(stack.images[:MAX_LISTED_IMAGES])
        if len(stack.images) > MAX_LISTED_IMAGES:
            listed += "; …"
        text = f"{stack.name} holds {len(stack.images)} images; only the first in this file is used: {listed}."
        yield Notice(f'{text} Choose with --image. In the script, "--image all" takes every position.', warning=True)
