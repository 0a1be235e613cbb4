"""What the public functions take as an image."""

from dataclasses import replace
from os import PathLike
from typing import Any, TypeAlias

import numpy as np

from napari_esure.data.alpha import with_true_alpha
from napari_esure.data.array_types import Array, Key, Sliceable
from napari_esure.data.axes import guess_axes
from napari_esure.data.backing import files_behind
from napari_esure.data.lazy import transpose_lazily
from napari_esure.data.lazy_array import LazyArray
from napari_esure.data.stack import Stack
from napari_esure.errors import InputError
from napari_esure.events import Notice, Task
from napari_esure.io.fill_values import with_fill_values
from napari_esure.io.reading import open_stack

Image: TypeAlias = Sliceable | Stack | str | PathLike[str]
Region: TypeAlias = tuple[int, int, int, int]  # rows y0:y1 and columns x0:x1


def as_stack(image: Any, axes: str | None = None) -> Stack:
    """Return any kind of image as a stack, without reading its pixels if they are on disk."""
    if isinstance(image, Stack):
        return image.with_axes(axes)
    if isinstance(image, str | PathLike):
        return open_stack(image, axes=axes)
    files = files_behind(image)
    if hasattr(image, "requires_grad"):  # a tensor, perhaps on a GPU, or of a type that NumPy lacks
        image = image.detach().cpu()
        image = image.float() if image.is_floating_point() and image.itemsize < 4 else image
    if isinstance(image, np.ma.MaskedArray):
        image = np.where(np.ma.getmaskarray(image), np.float32("nan"), image.data)
    if isinstance(image, list | tuple) and len({np.shape(part) for part in image}) > 1:
        raise InputError("These images differ in size. Train on the list, and apply the model to each.")
    data = image if isinstance(getattr(image, "dtype", None), np.dtype) else np.asarray(image)
    names = image.dims if hasattr(image, "coords") else None  # as in xarray
    stack = with_fill_values(Stack.of(data, axes, names, derived_from=files), getattr(image, "attrs", {}))
    return stack if axes else with_true_alpha(stack)


def as_stack_beside(image: Any, like: Stack) -> Stack:
    """If the real and imaginary parts of `like` were joined, so are those that this image has in the same place."""
    stack, place = as_stack(image), like.extras.get("parts_axis", 0)
    if not place or stack.dtype.kind == "c" or stack.shape == like.shape or len(stack.shape) < max(3, -place):
        return stack
    shape, letters = list(stack.shape), list(stack.axes)
    if shape.pop(place) != 2:
        return stack
    guessed = letters.pop(place) in "YX" or stack.guessed
    letters = list(guess_axes(tuple(shape))) if guessed else letters
    letters.insert(len(stack.shape) + place, "I")
    return replace(stack, axes="".join(letters), guessed=guessed)


def as_companion(image: Any, like: Stack, role: str) -> Stack | None:
    """A second exposure or a reference, which must lie on the same pixels."""
    if image is None:
        return None
    stack = as_stack_beside(image, like)
    own, wanted = stack.axes.replace("S", "C"), like.axes.replace("S", "C")
    may_differ = stack.shape != like.shape or not (stack.guessed or like.guessed)
    if may_differ and sorted(own) == sorted(set(own) & set(wanted)) == sorted(wanted):  # the same axes, in any order
        turned = transpose_lazily(stack, [own.index(axis) for axis in wanted])
        stack = turned if turned.shape == like.shape else stack
    if stack.shape != like.shape:
        raise InputError(f"The {role} has shape {stack.shape}, but {like.name} has {like.shape}.")
    return stack.with_axes(like.axes)


def has_region(stack: Stack, region: Region) -> bool:
    top, bottom, left, right = region
    return 0 <= top < bottom <= stack.size("Y") and 0 <= left < right <= stack.size("X")


def crop_region(stack: Stack, top: int, bottom: int, left: int, right: int) -> Stack:
    if not has_region(stack, (top, bottom, left, right)):
        raise InputError(
            f"The region {top}:{bottom}, {left}:{right} is not within {stack.size('Y')} × {stack.size('X')} pixels."
        )
    spans = [
        {"Y": range(top, bottom), "X": range(left, right)}.get(a, range(n))
        for a, n in zip(stack.axes, stack.shape, strict=True)
    ]

    def read(key: Key) -> Array:
        parts = (span[part] for span, part in zip(spans, key, strict=True))
        return stack.read(tuple(p if isinstance(p, int) else slice(p.start, p.stop, p.step) for p in parts))

    return replace(stack, data=LazyArray(tuple(map(len, spans)), stack.dtype, read))


def reading_notices(stack: Stack) -> Task[None]:
    if stack.guessed and len(stack.shape) > 2:
        yield Notice(
            f"{stack.name} does not name its axes; they are taken as {stack.axes}. Set the axes to correct that."
        )
    for remark in stack.remarks:
        yield Notice(remark, True)
    if stack.images:
        listed = "; ".join(stack.images[:12]) + "; …" * (len(stack.images) > 12)
        text = f"{stack.name} holds {len(stack.images)} images; only the first in this file is used: {listed}."
        yield Notice(f"{text} Choose with --image.", True)
