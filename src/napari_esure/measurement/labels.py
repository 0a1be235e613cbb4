"""Regions from a label image, such as a segmentation, in which each pixel holds the number of its region."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Self

import numpy as np

from napari_esure.data.array_types import Array, Key
from napari_esure.data.channel import COLOUR_NAMES
from napari_esure.data.stack import Box, Stack
from napari_esure.errors import InputError

MAX_FLOAT_LABEL = 2.0**63  # a float of this size or more does not fit into a 64-bit integer


@dataclass(frozen=True)
class LabelImage:
    """A label image whose axes are matched to those of the raw stack. Along any that it lacks, it serves every plane.

    Attributes
    ----------
    stack : Stack
        The labels.
    raw : Stack
        The image that they lie on.
    raw_axes : dict
        For the position of each of the labels' axes, that of the raw stack's. Axes of length 1 are left out, and so
        are the samples of a colour image.
    """

    stack: Stack
    raw: Stack
    raw_axes: dict[int, int]

    @classmethod
    def fit_to(cls, stack: Stack, raw: Stack) -> Self:
        """Match the axes of the labels to the raw stack's: by their names where those fit, and else by their sizes."""
        if stack.dtype.kind == "c":
            raise InputError(f"{stack.name} holds complex values, so it is an image and not labels.")
        own_axes = _list_long_axes(stack)
        raw_axes = _list_long_axes(raw)
        plane_axes = {axis for axis in raw_axes if raw.axes[axis] in "YX"}
        own_sizes = [stack.shape[axis] for axis in own_axes]
        own_letters = [stack.axes[axis] for axis in own_axes]
        fitting = [
            axes
            for axes in itertools.permutations(raw_axes, len(own_axes))
            if plane_axes <= set(axes) and [raw.shape[axis] for axis in axes] == own_sizes
        ]
        by_name = [axes for axes in fitting if [raw.axes[axis] for axis in axes] == own_letters]
        in_order = [axes for axes in fitting if list(axes) == sorted(axes)]
        # Among axes of equal length, the later is taken, as napari and NumPy would.
        choices = by_name + in_order if stack.guessed else in_order + by_name
        if not choices:
            raise InputError(
                f"The labels have shape {stack.shape}, which does not fit {raw.name}, with axes {raw.axes} and shape "
                f"{raw.shape}. They need its Y and X, and may have any of its other axes."
            )
        return cls(stack, raw, dict(zip(own_axes, choices[-1], strict=True)))

    @property
    def name(self) -> str:
        """What messages call the labels."""
        return self.stack.name

    @property
    def varying_axes(self) -> tuple[int, ...]:
        """The positions of the raw stack's axes, other than Y and X, that the labels have too."""
        return tuple(axis for axis in self.raw_axes.values() if self.raw.axes[axis] not in "YX")

    def read_sheets(self, plane: Key, box: Box) -> Iterator[Array]:
        """Yield a box of the labels of one plane, as whole numbers."""
        raw_key = list(plane)
        raw_key[self.raw.axes.index("Y")] = box[0]
        raw_key[self.raw.axes.index("X")] = box[1]
        key = [raw_key[self.raw_axes[axis]] if axis in self.raw_axes else 0 for axis in range(len(self.stack.shape))]
        values = self._read_grey(key)
        letters = "".join(self.raw.axes[axis] for axis in self.raw_axes.values())
        if letters.find("X") < letters.find("Y"):
            values = values.T
        sheet = self._to_whole_numbers(values)
        yield sheet.reshape(box[0].stop - box[0].start, -1)  # a plane of one row or one column has lost that axis

    def _read_grey(self, key: list[int | slice]) -> Array:
        """Read the first sample of each pixel. A mask may be saved as RGB, but colours are not labels."""
        values = self.stack.read(tuple(key))
        if self.stack.size("S") >= len(COLOUR_NAMES):
            for sample in range(1, len(COLOUR_NAMES)):
                key[self.stack.axes.index("S")] = sample
                if not np.array_equal(self.stack.read(tuple(key)), values):
                    raise InputError(f"{self.name} is a colour picture. Save the labels as numbers, in a grey image.")
        return values

    def _to_whole_numbers(self, values: Array) -> Array:
        """Return labels as integers. NaN and the no-data value are background."""
        if "nodata" in self.stack.extras:
            values = np.where(values == self.stack.extras["nodata"], 0, values)
        if values.dtype.kind != "f":
            return values.astype(np.uint8) if values.dtype.kind == "b" else values
        values = np.where(np.isnan(values), 0, values.astype(float))
        is_wrong = (values != np.round(values)) | (np.abs(values) >= MAX_FLOAT_LABEL)
        if is_wrong.any():
            raise InputError(f"Labels are whole numbers, but {self.name} holds {values[is_wrong][0]:g}.")
        return values.astype(np.int64)


def _list_long_axes(stack: Stack) -> list[int]:
    """List the positions of the axes that are longer than 1, less that of a pixel's samples."""
    return [axis for axis, letter in enumerate(stack.axes) if letter != "S" and stack.shape[axis] > 1]
