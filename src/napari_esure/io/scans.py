"""A confocal microscope may scan one line again and again, along Z or in time, and so have no Y."""

from dataclasses import replace

from napari_esure.data.array_types import Array, Key
from napari_esure.data.axes import axes_from_names
from napari_esure.data.lazy_array import LazyArray
from napari_esure.data.stack import Stack
from napari_esure.io.common import without_singletons


def as_planes(stack: Stack) -> Stack:
    """Without its axes of length 1. In a scan of a single line, the axis that the line moves along becomes Y."""
    data, stated = without_singletons(stack.data, stack.axes)
    if stack.size("Y") > 1 or not set(stated) & set("ZTQ"):
        return replace(stack, data=data, axes=stated)
    row = stated.index("Y")

    def read(key: Key) -> Array:
        return data[(*key[:row], 0, *key[row:])]

    shape, stated = data.shape[:row] + data.shape[row + 1 :], stated.replace("Y", "")
    axes, _ = axes_from_names(stated, shape)
    slow = stated[axes.index("Y")]
    scale = {**stack.scale, "Y": stack.scale.get("Z", 0) if slow == "Z" else 0}
    apart = f", with rows {stack.scale['T']:g} s apart" if slow == "T" and "T" in stack.scale else ""
    remark = f"{stack.name} is an X{slow} scan, so its {slow} axis is read as Y{apart}."
    stack = replace(stack, remarks=(*stack.remarks, remark), extras={**stack.extras, "is_line_scan": True})
    return replace(stack, data=LazyArray(shape, data.dtype, read), axes=axes, scale=scale)
