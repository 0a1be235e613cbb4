"""Converting what the user has drawn in a napari Shapes layer to the rows and columns of an image.

The Noise widget measures inside such shapes, and the profile plot measures along or inside them.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np
from skimage.draw import ellipse, polygon

from napari_esure.data.array_types import Array
from napari_esure.data.stack import Box

MIN_ELLIPSE_RADIUS = 0.5  # pixels; an ellipse that has only just been begun has no radius to divide by


class Outline(NamedTuple):
    """One shape, in an image's pixels.

    Attributes
    ----------
    shape_type : str
        napari's name for it: "line", "path", "rectangle", "ellipse" or "polygon".
    vertices : array of shape (N, 2)
        The row and column of each vertex. For an ellipse these are the four corners of its bounding rectangle.
    """

    shape_type: str
    vertices: Array

    @classmethod
    def from_shape(cls, shapes: Any, index: int, image: Any) -> Outline:
        """Convert the shape with this index in the layer `shapes` to the pixels of the layer `image`."""
        vertices = []
        for vertex in shapes.data[index]:
            # The image may have more axes than the shape, so the point is padded with zeros in front.
            world = [0] * image.ndim + list(shapes.data_to_world(vertex))
            vertices.append(image.world_to_data(world[-image.ndim :])[-2:])
        return cls(shapes.shape_type[index], np.array(vertices))

    @property
    def is_line(self) -> bool:
        """Whether the shape encloses no area."""
        return self.shape_type in ("line", "path")


def rasterise(outlines: list[Outline], plane_shape: tuple[int, int]) -> tuple[Box, Array]:
    """Find the pixels of a plane that lie inside any of the outlines.

    Returns
    -------
    box : tuple of slice
        The rows and columns of the rectangle around all outlines, clipped to the plane.
    mask : array of bool
        Which pixels of that box are inside. It is empty if the outlines miss the plane.
    """
    all_vertices = np.concatenate([outline.vertices for outline in outlines])
    start = np.clip(np.floor(all_vertices.min(axis=0)), 0, plane_shape).astype(int)
    stop = np.clip(np.floor(all_vertices.max(axis=0)) + 1, 0, plane_shape).astype(int)
    box = (slice(int(start[0]), int(stop[0])), slice(int(start[1]), int(stop[1])))
    mask = np.zeros(stop - start, bool)
    if not mask.size:
        return box, mask
    for shape_type, vertices in outlines:
        if shape_type == "ellipse":
            centre = vertices.mean(axis=0) - start
            first_semi_axis = (vertices[1] - vertices[0]) / 2
            second_semi_axis = (vertices[3] - vertices[0]) / 2
            radii = np.maximum([np.hypot(*first_semi_axis), np.hypot(*second_semi_axis)], MIN_ELLIPSE_RADIUS)
            angle = np.arctan2(first_semi_axis[1], first_semi_axis[0])
            mask[ellipse(*centre, *radii, shape=mask.shape, rotation=angle)] = True
        else:
            rows, columns = (vertices - start).T
            mask[polygon(rows, columns, mask.shape)] = True
    return box, mask
