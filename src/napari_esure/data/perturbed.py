"""A channel to which something has been added, so that the response of the denoiser can be measured.

Deconvolution adds a little noise, to estimate its error. The recovery curve adds faint spots and transients.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from napari_esure.data.array_types import Array
from napari_esure.data.arrays import AnyArray, convert_like, copy_array
from napari_esure.data.boxes import box_shape, intersect_boxes, relative_box
from napari_esure.data.channel import Channel, Index
from napari_esure.data.correction import CorrectedPlanes
from napari_esure.data.stack import Box


@dataclass(frozen=True, kw_only=True)
class PerturbedChannel(Channel):
    """A channel that reads as if some values had been added within one box of some planes.

    Attributes
    ----------
    box : Box
        Where the values are added.
    get_added : callable
        Given the index of a plane, it returns the values as (component, y, x) in the data's units, or None if nothing
        is added to that plane.
    """

    box: Box
    get_added: Callable[[Index], Array | None]

    def correct(self, indices: Sequence[Index], recorded: AnyArray, box: Box) -> CorrectedPlanes:
        """Correct the planes as any channel does, and then add the values where the two boxes overlap."""
        planes = super().correct(indices, recorded, box)
        overlap = intersect_boxes(box, self.box)
        if min(box_shape(overlap)) < 1:
            return planes
        values = copy_array(planes.values)
        for plane, index in zip(values, indices, strict=True):
            added = self.get_added(index)
            if added is not None:
                in_overlap = added[:, *relative_box(overlap, self.box)]
                plane[:, *relative_box(overlap, box)] += convert_like(in_overlap, plane)
        return planes._replace(values=values)
