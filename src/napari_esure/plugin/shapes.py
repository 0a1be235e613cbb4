"""What was drawn in a Shapes layer, in an image's rows and columns."""

from typing import Any, NamedTuple

import numpy as np
from skimage.draw import ellipse, polygon

from napari_esure.data.array_types import Array
from napari_esure.data.stack import Box


class Outline(NamedTuple):
    kind: str
    vertices: Array

    @classmethod
    def of(cls, shapes: Any, number: int, image: Any) -> "Outline":
        world = [[0] * image.ndim + list(shapes.data_to_world(vertex)) for vertex in shapes.data[number]]
        return cls(shapes.shape_type[number], np.array([image.world_to_data(at[-image.ndim :])[-2:] for at in world]))

    @property
    def is_line(self) -> bool:
        return self.kind in ("line", "path")


def covered(outlines: list[Outline], shape: tuple[int, int]) -> tuple[Box, Array]:
    """The box around them in a plane of this shape, and which of its pixels lie inside."""
    corners = np.concatenate([vertices for _, vertices in outlines])
    low, high = np.clip([np.floor(corners.min(0)), np.floor(corners.max(0)) + 1], 0, shape).astype(int)
    mask = np.zeros(high - low, bool)
    for kind, vertices in outlines if mask.size else ():
        if kind == "ellipse":  # napari keeps the corners of its box
            first, second = (vertices[1] - vertices[0]) / 2, (vertices[3] - vertices[0]) / 2
            radii, angle = np.maximum([np.hypot(*first), np.hypot(*second)], 0.5), np.arctan2(first[1], first[0])
            mask[ellipse(*(vertices.mean(0) - low), *radii, shape=mask.shape, rotation=angle)] = True
        else:
            mask[polygon(*(vertices - low).T, mask.shape)] = True
    return (slice(int(low[0]), int(high[0])), slice(int(low[1]), int(high[1]))), mask
