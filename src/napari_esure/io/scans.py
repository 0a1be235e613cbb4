"""Reading the line scans of a confocal microscope as images.

Such a microscope may scan one line again and again, along Z or in time, so that the file's Y has a length of 1. The
denoiser needs two-dimensional planes, so the axis along which the line is repeated is read as Y.
"""

from dataclasses import replace

from napari_esure.data.array_types import Array, Key
from napari_esure.data.axes import axes_from_names
from napari_esure.data.lazy_array import LazyArray
from napari_esure.data.stack import Stack
from napari_esure.io.common import drop_singletons


def as_planes(stack: Stack) -> Stack:
    """Return the stack without its axes of length 1. In a line scan, the axis of the repeated lines becomes Y."""
    data, axes = drop_singletons(stack.data, stack.axes)
    is_line_scan = stack.size("Y") == 1 and any(axis in axes for axis in "ZTQ")
    if not is_line_scan:
        return replace(stack, data=data, axes=axes)

    y_position = axes.index("Y")

    def read(key: Key) -> Array:
        return data[(*key[:y_position], 0, *key[y_position:])]

    shape = data.shape[:y_position] + data.shape[y_position + 1 :]
    stated_axes = axes.replace("Y", "")
    new_axes, _ = axes_from_names(stated_axes, shape)  # this chooses another axis to serve as Y
    slow_axis = stated_axes[new_axes.index("Y")]  # the axis of the repeated lines: Z, T or Q (any other)
    # The step along Y is a length, so a time step cannot be kept as one. A step of 0 means uncalibrated.
    y_step = stack.scale.get("Z", 0) if slow_axis == "Z" else 0

    remark = f"{stack.name} is an X{slow_axis} scan, so its {slow_axis} axis is read as Y"
    if slow_axis == "T" and "T" in stack.scale:
        remark += f", with rows {stack.scale['T']:g} s apart"
    return replace(
        stack,
        data=LazyArray(shape, data.dtype, read),
        axes=new_axes,
        scale={**stack.scale, "Y": y_step},
        remarks=(*stack.remarks, f"{remark}."),
        extras={**stack.extras, "is_line_scan": True},
    )
