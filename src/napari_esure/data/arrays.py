"""Array operations that work on NumPy arrays and torch tensors alike.

With them, masks, detector corrections and resampling are written only once. The noise analysis runs that code on NumPy
arrays, without loading torch, and denoising runs it on tensors, on the CPU or a GPU. By the custom of the array API,
`xp` names the library in use. "Planes" are images of (..., y, x), with any leading axes.
"""

from typing import Any, TypeAlias

import numpy as np

from napari_esure.data.array_types import Array

AnyArray: TypeAlias = Any  # a NumPy array, or a tensor on any device
MIN_DENOMINATOR = 1e-30  # a lower bound for denominators, against division by zero; float32 can still hold it


def is_tensor(values: object) -> bool:
    """Return whether this is a tensor, without importing torch."""
    return hasattr(values, "is_cpu")


def array_namespace(array: AnyArray) -> Any:
    """Return `numpy` or `torch`, whichever the array belongs to."""
    if not is_tensor(array):
        return np
    import torch

    return torch


def as_array(values: Any) -> AnyArray:
    """Return a tensor as it is, and anything else as a NumPy array of floats."""
    return values if is_tensor(values) else np.asarray(values, float)


def as_float32(array: AnyArray) -> AnyArray:
    """Return the values in single precision."""
    return array.float() if is_tensor(array) else array.astype(np.float32)


def copy_array(array: AnyArray) -> AnyArray:
    """Return a copy that may be changed."""
    return array.clone() if is_tensor(array) else array.copy()


def to_device(values: Array, device: Any) -> Any:
    """Copy an array to a device, without waiting for the work that is queued there."""
    import torch

    tensor = torch.from_numpy(np.require(values, requirements=["C", "W"]))  # contiguous and writable
    if device.type == "cuda":  # only a copy from pinned memory is sure not to wait
        return tensor.pin_memory().to(device, non_blocking=True)
    return tensor.to(device)


def convert_like(values: Array, other: AnyArray) -> AnyArray:
    """Return a NumPy array in the library and on the device of another array. Floats get a tensor's precision."""
    if not is_tensor(other):
        return values
    if values.dtype.kind == "f":
        values = values.astype(f"f{other.element_size()}", copy=False)
    return to_device(values, other.device)


def is_on_host(array: AnyArray) -> bool:
    """Return whether the values can be looked at without waiting for a GPU."""
    return not is_tensor(array) or bool(array.is_cpu)


def may_have_any(mask: AnyArray) -> bool:
    """Return whether a mask may have a true element, so that work can be skipped if it has none.

    On a GPU the answer is always True, because looking would wait for all the work that is queued there.
    """
    if not is_on_host(mask):
        return True
    return bool(mask.count_nonzero() if is_tensor(mask) else mask.any())


def pad_planes(planes: AnyArray, rows: tuple[int, int], columns: tuple[int, int]) -> AnyArray:
    """Pad each plane with zeros. `rows` and `columns` each give the number to add before, and the number after."""
    if is_tensor(planes):
        return array_namespace(planes).nn.functional.pad(planes, (*columns, *rows))
    leading_axes = [(0, 0)] * (planes.ndim - 2)
    return np.pad(planes, [*leading_axes, rows, columns])


def slice_axis(planes: AnyArray, axis: int, start: int | None, stop: int | None) -> AnyArray:
    """Slice the planes' rows, if `axis` is -2, or their columns, if it is -1."""
    return planes[..., start:stop] if axis == -1 else planes[..., start:stop, :]


def box_sums(planes: AnyArray, side: int, step: int = 1) -> AnyArray:
    """Return the sum of `side` × `side` pixels around each pixel, `step` apart, with zeros beyond the edges.

    The caller must give a side that is odd, and at least 3. Adding shifted planes is several times as quick as either
    library's filter.
    """
    radius = side // 2 * step
    sums = pad_planes(planes, (radius, radius), (radius, radius))
    for axis in (-2, -1):
        length = planes.shape[axis]
        shifted = [slice_axis(sums, axis, start, start + length) for start in range(0, 2 * radius + 1, step)]
        sums = shifted[0] + shifted[1]  # a new array, to which the others can be added in place
        for term in shifted[2:]:
            sums += term
    return sums


def dilate(mask: AnyArray, side: int) -> AnyArray:
    """Return the binary dilation of a mask of (..., y, x) by a square, whose `side` is odd."""
    margins = (side // 2, side // 2)
    return ~erode(~pad_planes(mask, margins, margins), side, side)


def erode(mask: AnyArray, rows: int, columns: int) -> AnyArray:
    """Return the binary erosion of a mask of (..., y, x) by a rectangle, at each position where the rectangle fits.

    A pixel of the result is true if the mask is true in the whole rectangle that has its top left corner there. So the
    result has ``rows - 1`` fewer rows and ``columns - 1`` fewer columns than the mask.
    """
    for axis, length in ((-2, rows), (-1, columns)):
        covered = 1  # the length of the run that each pixel stands for; each pass doubles it
        while covered < length:
            step = min(covered, length - covered)
            mask = slice_axis(mask, axis, None, -step) & slice_axis(mask, axis, step, None)
            covered += step
    return mask
