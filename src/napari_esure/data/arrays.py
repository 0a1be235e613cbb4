"""What lets one function serve NumPy arrays and torch tensors alike.

Masks, corrections and resampling are written once. The analysis runs them on NumPy arrays, without loading torch, and
restoring runs them on blocks of planes on its device. By the custom of the array API, `xp` names the library in use.
"""

from typing import Any, TypeAlias

import numpy as np

from napari_esure.data.array_types import Array

AnyArray: TypeAlias = Any  # a NumPy array, or a tensor on any device
TINY = 1e-30  # keeps a quotient finite, in float32 too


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

    tensor = torch.from_numpy(np.require(values, requirements=["C", "W"]))
    if device.type == "cuda":  # only a copy from pinned memory is sure not to wait
        return tensor.pin_memory().to(device, non_blocking=True)
    return tensor.to(device)


def convert_like(values: Array, other: AnyArray) -> AnyArray:
    """Return a NumPy array in the library and on the device of another array. Floats get its precision too."""
    if not is_tensor(other):
        return values
    if values.dtype.kind == "f":
        values = values.astype(f"f{other.element_size()}", copy=False)
    return to_device(values, other.device)


def is_on_host(array: AnyArray) -> bool:
    """Return whether the values can be looked at without waiting for a GPU."""
    return not is_tensor(array) or bool(array.is_cpu)


def may_have(marks: AnyArray) -> bool:
    """Return False if nothing is marked, so that work can be skipped. A GPU is not asked, and does all the work."""
    if not is_on_host(marks):
        return True
    return bool(marks.count_nonzero() if is_tensor(marks) else marks.any())


def pad_planes(planes: AnyArray, rows: tuple[int, int], columns: tuple[int, int]) -> AnyArray:
    """Add rows and columns of zeros before and after those of each plane."""
    if is_tensor(planes):
        return array_namespace(planes).nn.functional.pad(planes, (*columns, *rows))
    return np.pad(planes, [*[(0, 0)] * (planes.ndim - 2), rows, columns])


def cut_axis(planes: AnyArray, axis: int, start: int | None, stop: int | None) -> AnyArray:
    """Slice the planes' rows, if `axis` is -2, or their columns, if it is -1."""
    return planes[..., start:stop] if axis == -1 else planes[..., start:stop, :]


def box_sums(planes: AnyArray, side: int, step: int = 1) -> AnyArray:
    """Return the sum of `side` × `side` pixels around each pixel, `step` apart, with zeros beyond the edges.

    The side is odd, and at least 3. Adding shifted planes is several times as quick as either library's filter.
    """
    reach = side // 2 * step
    sums = pad_planes(planes, (reach, reach), (reach, reach))
    for axis in (-2, -1):
        length = planes.shape[axis]
        first, second, *others = (cut_axis(sums, axis, at, at + length) for at in range(0, 2 * reach + 1, step))
        sums = first + second
        for other in others:
            sums += other
    return sums


def dilate(marks: AnyArray, side: int) -> AnyArray:
    """Return whether any pixel is marked in the square around each. The side is odd."""
    margins = side // 2, side // 2
    return ~all_of_next(~pad_planes(marks, margins, margins), side, side)


def all_of_next(marks: AnyArray, rows: int, columns: int) -> AnyArray:
    """Return whether a whole rectangle is marked, for each place at which one fits. It doubles in each step."""
    for axis, length in ((-2, rows), (-1, columns)):
        covered = 1
        while step := min(covered, length - covered):
            marks = cut_axis(marks, axis, None, -step) & cut_axis(marks, axis, step, None)
            covered += step
    return marks
