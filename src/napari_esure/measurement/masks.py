"""Regions from separate masks, such as drawn shapes. They may overlap, and are the same in every plane."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from napari_esure.data.array_types import Array, Key
from napari_esure.data.boxes import box_shape, intersect_boxes, relative_box
from napari_esure.data.stack import Box


@dataclass(frozen=True)
class Masks:
    """Some masks, whose labels count from 1.

    Attributes
    ----------
    masks : sequence of (Box, array of bool)
        For each region a box of the plane, and which pixels of that box belong to it.
    name : str
        What messages call them.
    """

    varying_axes: ClassVar[tuple[int, ...]] = ()

    masks: Sequence[tuple[Box, Array]]
    name: str

    def read_sheets(self, plane: Key, box: Box) -> Iterator[Array]:
        """Yield a box of as many sheets as the overlaps call for. Each mask goes on the first that has room for it."""
        sheets: list[Array] = []
        for label, (mask_box, mask) in enumerate(self.masks, start=1):
            shared = intersect_boxes(mask_box, box)
            if min(box_shape(shared)) <= 0:
                continue
            inside = mask[relative_box(shared, mask_box)]
            place = relative_box(shared, box)
            sheet = next((sheet for sheet in sheets if not sheet[place][inside].any()), None)
            if sheet is None:
                sheet = np.zeros(box_shape(box), np.int32)
                sheets.append(sheet)
            sheet[place][inside] = label
        yield from sheets
